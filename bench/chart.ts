/** Draws a group's ratios as bars, on a logarithmic scale with the peer at 1. */
import { figure, type Row } from './comparison.js';

const [WIDTH, LABELS, MARGIN, ROW, BAR] = [860, 400, 70, 26, 16];
const [AHEAD, BEHIND, INK] = ['#1f77b4', '#e08214', '#222'];

const escaped = (text: string): string => text.replace(/[&<>]/g, (c) => `&#${c.charCodeAt(0)};`);

function label(x: number, y: number, anchor: 'start' | 'middle' | 'end', text: string): string {
  return `<text x="${x}" y="${y}" text-anchor="${anchor}">${escaped(text)}</text>`;
}

/** Gives nothing if no row has a peer and a target. */
export function drawChart(title: string, rows: readonly Row[]): string | undefined {
  const bars = rows.flatMap(({ figure: name, ratio, target }) =>
    ratio === undefined || target === undefined
      ? []
      : [{ name, speed: 'atLeast' in target ? ratio : 1 / ratio }],
  );
  if (bars.length === 0) return undefined;
  const logs = bars.map(({ speed }) => Math.log2(speed));
  const [low, high] = [Math.min(-1, ...logs), Math.max(1, ...logs)];
  const xOf = (log: number): number =>
    Math.round(LABELS + MARGIN + ((log - low) / (high - low)) * (WIDTH - LABELS - 2 * MARGIN));
  const par = xOf(0);
  const bottom = (bars.length + 1.5) * ROW;
  const shapes = bars.flatMap(({ name, speed }, index) => {
    const [x, y, ahead] = [xOf(logs[index]), (index + 2) * ROW, speed >= 1];
    return [
      label(LABELS, y + 4, 'end', name),
      `<rect x="${Math.min(x, par)}" y="${y - BAR / 2}" width="${Math.abs(x - par)}" ` +
        `height="${BAR}" fill="${ahead ? AHEAD : BEHIND}"/>`,
      label(ahead ? x + 6 : x - 6, y + 4, ahead ? 'start' : 'end', `${figure(speed)} ×`),
    ];
  });
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${bottom + 1.5 * ROW}" ` +
      `width="${WIDTH}" font-family="sans-serif" font-size="13" fill="${INK}">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    `<g font-weight="bold">${label(WIDTH / 2, ROW - 4, 'middle', title)}</g>`,
    ...shapes,
    `<path d="M${par} ${1.5 * ROW}V${bottom}" stroke="${INK}"/>`,
    label(par, bottom + ROW - 6, 'middle', 'slower ← the peer → faster'),
    '</svg>\n',
  ].join('\n');
}
