/** Lays out rows as tables: with targets for the terminal, and with plain words for the manual. */
import { hasPeer, isMet, type PairedRow, type Row } from './comparison.js';
import { formatted, inWords, rounded } from './wording.js';

export interface Table {
  readonly head: string[];
  readonly body: string[][];
}

const OWN_HEAD = ['Figure', 'Unit', 'Ours'];
const PAIRED_HEAD = [...OWN_HEAD, 'Peer', 'Ratio', 'Range'];

const ownCells = ({ figure, unit, ours }: Row): string[] => [figure, unit, formatted(ours)];

const pairedCells = (row: PairedRow): string[] => [
  ...ownCells(row),
  `${formatted(row.peer.value)} (${row.peer.name})`,
  formatted(row.ratio),
  row.range.map((ratio) => formatted(ratio)).join(' to '),
];

/** The verdict is on the unrounded ratio, which is shown if rounding would reverse the verdict. */
function verdictCells(row: Row): string[] {
  const { target } = row;
  if (target === undefined) return ['', ''];
  const bound =
    'atMost' in target ? `≤ ${formatted(target.atMost)}` : `≥ ${formatted(target.atLeast)}`;
  const isReversed = hasPeer(row) && isMet(rounded(row)) !== isMet(row);
  const note = isReversed ? ` (${formatted(row.ratio, 5)} unrounded)` : '';
  return [bound, (isMet(row) ? 'met' : 'MISSED') + note];
}

export const terminalTable = (rows: readonly Row[]): Table => ({
  head: [...PAIRED_HEAD, 'Target', 'Result'],
  body: rows.map((row) => [
    ...(hasPeer(row) ? pairedCells(rounded(row)) : [...ownCells(row), '', '', '']),
    ...verdictCells(row),
  ]),
});

/** Rows that have no peer get a table of their own, so that no cell is empty. */
export function manualTables(rows: readonly Row[]): Table[] {
  const paired = rows.filter(hasPeer).map(rounded);
  return [
    {
      head: [...PAIRED_HEAD, 'In words'],
      body: paired.map((row) => [...pairedCells(row), inWords(row)]),
    },
    { head: OWN_HEAD, body: rows.filter((row) => !hasPeer(row)).map(ownCells) },
  ].filter(({ body }) => body.length > 0);
}
