/** Draws a group's ratios as bars, on a logarithmic scale with the peer at 1. */
import { figure, type Row } from './comparison.js';

// In pixels.
const WIDTH = 860;
const LABEL_WIDTH = 400;
const MARGIN = 70;
const ROW_HEIGHT = 26;
const BAR_HEIGHT = 16;

const AHEAD = '#1f77b4';
const BEHIND = '#e08214';
const INK = '#222';

const escaped = (text: string): string => text.replace(/[&<>]/g, (c) => `&#${c.charCodeAt(0)};`);

function label(x: number, y: number, anchor: 'start' | 'middle' | 'end', text: string): string {
  return `<text x="${x}" y="${y}" text-anchor="${anchor}">${escaped(text)}</text>`;
}

/** Returns undefined if no row has a peer and a target. */
export function drawChart(title: string, rows: readonly Row[]): string | undefined {
  const bars = rows.flatMap(({ figure: name, ratio, target }) =>
    ratio === undefined || target === undefined
      ? []
      : [{ name, speed: 'atLeast' in target ? ratio : 1 / ratio }],
  );
  if (bars.length === 0) return undefined;
  const logs = bars.map(({ speed }) => Math.log2(speed));
  const low = Math.min(-1, ...logs);
  const high = Math.max(1, ...logs);
  const xOf = (log: number): number =>
    Math.round(
      LABEL_WIDTH + MARGIN + ((log - low) / (high - low)) * (WIDTH - LABEL_WIDTH - 2 * MARGIN),
    );
  const peerX = xOf(0);
  const bottom = (bars.length + 1.5) * ROW_HEIGHT;
  const shapes = bars.flatMap(({ name, speed }, index) => {
    const x = xOf(logs[index]);
    const y = (index + 2) * ROW_HEIGHT;
    const ahead = speed >= 1;
    return [
      label(LABEL_WIDTH, y + 4, 'end', name),
      `<rect x="${Math.min(x, peerX)}" y="${y - BAR_HEIGHT / 2}" width="${Math.abs(x - peerX)}" ` +
        `height="${BAR_HEIGHT}" fill="${ahead ? AHEAD : BEHIND}"/>`,
      label(ahead ? x + 6 : x - 6, y + 4, ahead ? 'start' : 'end', `${figure(speed)} ×`),
    ];
  });
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${bottom + 1.5 * ROW_HEIGHT}" ` +
      `width="${WIDTH}" font-family="sans-serif" font-size="13" fill="${INK}">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    `<g font-weight="bold">${label(WIDTH / 2, ROW_HEIGHT - 4, 'middle', title)}</g>`,
    ...shapes,
    `<path d="M${peerX} ${1.5 * ROW_HEIGHT}V${bottom}" stroke="${INK}"/>`,
    label(peerX, bottom + ROW_HEIGHT - 6, 'middle', 'slower ← the peer → faster'),
    '</svg>\n',
  ].join('\n');
}
