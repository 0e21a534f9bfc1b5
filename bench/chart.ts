/** Draws a group's ratios as bars, on a logarithmic scale with the peer at 1. */
import { hasPeer, type PairedRow, type Row } from './comparison.js';
import { advantage, formatted, inWords, rounded, standing } from './wording.js';

// In pixels. Each row has its figures on the left, its bar in the middle and its words on the right.
const WIDTH = 920;
const BARS_LEFT = 400;
const BARS_RIGHT = 700;
const GAP = 14;
const ROW_HEIGHT = 38;
const BAR_HEIGHT = 16;

const FILLS = { better: '#5ba3d9', worse: '#f0a04b', level: '#aaa' };
const INK = '#222';
const NOTE = 'font-size="11" fill="#666"';

const escaped = (text: string): string => text.replace(/[&<>]/g, (c) => `&#${c.charCodeAt(0)};`);

const label = (x: number, y: number, anchor: string, text: string, style = ''): string =>
  `<text x="${x}" y="${y}" text-anchor="${anchor}"${style && ` ${style}`}>${escaped(text)}</text>`;

function drawRow(row: PairedRow, y: number, xOf: (advantage: number) => number): string[] {
  const { figure, unit, ours, peer, ratio, range } = row;
  const [x, from, to] = [ratio, ...range].map((each) => xOf(advantage(row, each)));
  const values = `${formatted(ours)} against ${formatted(peer.value)} ${unit} (${peer.name})`;
  return [
    label(BARS_LEFT - GAP, y - 2, 'end', figure),
    label(BARS_LEFT - GAP, y + 12, 'end', values, NOTE),
    `<rect x="${Math.min(x, xOf(1))}" y="${y - BAR_HEIGHT / 2}" width="${Math.abs(x - xOf(1))}" ` +
      `height="${BAR_HEIGHT}" fill="${FILLS[standing(row).side]}"/>`,
    `<path d="M${from} ${y - 3}v6m0 -3H${to}m0 -3v6" fill="none" stroke="${INK}"/>`,
    label(BARS_RIGHT + GAP, y + 4, 'start', inWords(row)),
  ];
}

/** Returns undefined if no row has a peer. */
export function drawChart(title: string, rows: readonly Row[]): string | undefined {
  const bars = rows.filter(hasPeer).map(rounded);
  if (bars.length === 0) return undefined;
  const logs = bars.flatMap((row) => row.range.map((ratio) => Math.log2(advantage(row, ratio))));
  const low = Math.min(-1, ...logs);
  const high = Math.max(1, ...logs);
  const xOf = (times: number): number =>
    Math.round(BARS_LEFT + ((Math.log2(times) - low) / (high - low)) * (BARS_RIGHT - BARS_LEFT));
  const bottom = (bars.length + 1) * ROW_HEIGHT;
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${bottom + ROW_HEIGHT}" ` +
      `width="${WIDTH}" font-family="sans-serif" font-size="13" fill="${INK}">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    label(WIDTH / 2, ROW_HEIGHT - GAP, 'middle', title, 'font-weight="bold"'),
    ...bars.flatMap((row, index) => drawRow(row, (index + 1.5) * ROW_HEIGHT, xOf)),
    `<path d="M${xOf(1)} ${ROW_HEIGHT}V${bottom}" stroke="${INK}"/>`,
    label(xOf(1), bottom + GAP, 'middle', 'worse ← the peer → better', NOTE),
    '</svg>\n',
  ].join('\n');
}
