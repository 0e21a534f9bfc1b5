/** A row's numbers and words as they are shown, in tables and charts alike. */
import type { PairedRow } from './comparison.js';
import { UNITS } from './units.js';

const DIGITS = 3;

export const formatted = (value: number, digits = DIGITS): string =>
  value.toLocaleString('en', { maximumSignificantDigits: digits });

const round = (value: number): number => Number(value.toPrecision(DIGITS));

/**
 * Rounds both figures before dividing, so that a reader who divides them gets the ratio shown.
 * That can move the ratio by about 1%, so the range is widened to contain it.
 */
export function rounded(row: PairedRow): PairedRow {
  const ours = round(row.ours);
  const peer = { ...row.peer, value: round(row.peer.value) };
  const ratio = round(ours / peer.value);
  const [lowest, highest] = row.range.map(round);
  return { ...row, ours, peer, ratio, range: [Math.min(lowest, ratio), Math.max(highest, ratio)] };
}

/** Converts one of the row's ratios to how many times better ours is, for the same work. */
export function advantage({ unit, scale = 1 }: PairedRow, ratio: number): number {
  return UNITS[unit].isHigherBetter ? ratio * scale : scale / ratio;
}

/** Returns the factor between the two sides, and which is ahead. A factor that rounds to 1 is level. */
export function standing(row: PairedRow): { side: 'better' | 'worse' | 'level'; factor: string } {
  const times = advantage(row, row.ratio);
  const factor = formatted(Math.max(times, 1 / times), 2);
  return { side: factor === '1' ? 'level' : times > 1 ? 'better' : 'worse', factor };
}

export function inWords(row: PairedRow): string {
  const { side, factor } = standing(row);
  const words = side === 'level' ? side : `${factor} × ${UNITS[row.unit][side]}`;
  return row.scale === undefined ? words : `${words} for each`;
}
