/** Checks a row of the manual as a reader would: from its text alone. */

const numberOf = (text) => parseFloat(text.replaceAll(',', ''));

/** Whether `shown` is `exact` rounded to that many significant digits. */
function isRounded(shown, exact, digits) {
  const lastPlace = 10 ** (Math.floor(Math.log10(exact)) - digits + 1);
  return Math.abs(shown - exact) <= lastPlace * 0.500001;
}

/** Returns which of the ratio, the range and the words contradict the rest of the row. */
export function disagreements([figure, unit, ours, peer, ratioText, range, words]) {
  const ratio = numberOf(ratioText);
  const [lowest, highest] = range.split(' to ').map(numberOf);
  // A row of growth has a count in its figure, and a smaller one in its peer's name.
  const countIn = (text) => numberOf(text.match(/\d[\d,]*/g).at(-1));
  const each = words.endsWith(' for each') ? (ratio * countIn(peer)) / countIn(figure) : ratio;
  const advantage = unit.endsWith('/s') ? each : 1 / each;
  const factor = Math.max(advantage, 1 / advantage);
  const direction = advantage > 1 ? /faster|less/ : /slower|more/;
  const checks = {
    ratio: isRounded(ratio, numberOf(ours) / numberOf(peer), 3),
    range: lowest <= ratio && ratio <= highest,
    words: words.startsWith('level')
      ? isRounded(1, factor, 2)
      : isRounded(numberOf(words), factor, 2) && direction.test(words),
  };
  return Object.keys(checks).filter((name) => !checks[name]);
}
