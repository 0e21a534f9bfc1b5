/**
 * Groups of benchmarks, and how a figure is compared with that of its peer: the baseline program.
 */
import type { Extra } from './requirements.js';
import { type Unit, UNITS } from './units.js';

export interface Settings {
  /** How many times each figure is measured, each time straight after its peer. */
  readonly pairs: number;
  /** The processors of the client and of the server. */
  readonly cpus: readonly [client: number, server: number];
}

export interface Group {
  /** Selects the group on the command line. */
  readonly name: string;
  readonly title: string;
  /** Maps each Debian package needed to a program or absolute path that shows it is installed. */
  readonly needs: Readonly<Record<string, string>>;
  /** The peers that it needs from elsewhere. */
  readonly extras?: readonly Extra[];
  /** Peers that it can run without, though its ratios may then be too good for the manual. */
  readonly optionalExtras?: readonly Extra[];
  run(settings: Settings): Promise<Row[]>;
}

/** A bound on the ratio or, for a figure that has no peer, on the figure itself. */
export type Target = { readonly atMost: number } | { readonly atLeast: number };

export interface Row {
  readonly figure: string;
  readonly unit: string;
  readonly ours: number;
  /** A figure with no target is shown, and counts as met. */
  readonly target?: Target;
}

/** Its `ours`, `peer` and `ratio` are all those of one pair: the pair with the median ratio. */
export interface PairedRow extends Row {
  readonly unit: Unit;
  readonly peer: { readonly name: string; readonly value: number };
  readonly ratio: number;
  /** The lowest and the highest of the pairs' ratios. */
  readonly range: readonly [number, number];
  /** How many times the peer's work ours does, where they differ. */
  readonly scale?: number;
}

export interface Peer<Measured = number> {
  readonly name: string;
  readonly unit: Unit;
  readonly measure: () => Promise<Measured>;
}

export interface Heading {
  readonly figure: string;
  readonly target?: Target;
}

interface Contender extends Heading {
  /** In the peer's unit. */
  readonly measure: () => Promise<number>;
}

export const hasPeer = (row: Row): row is PairedRow => 'peer' in row;

export function isMet(row: Row): boolean {
  const { target } = row;
  if (target === undefined) return true;
  const value = hasPeer(row) ? row.ratio : row.ours;
  return 'atMost' in target ? value <= target.atMost : value >= target.atLeast;
}

/** Returns the median of `count` measurements, for a figure that has no peer. */
export async function medianOf(count: number, measure: () => Promise<number>): Promise<number> {
  const [values] = await interleave(count, [{ measure }]);
  return median(values);
}

export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

/** Measures each in turn, `pairs` times over, and returns each one's values. */
export async function interleave<T>(
  pairs: number,
  programs: readonly { readonly measure: () => Promise<T> }[],
): Promise<T[][]> {
  const values = programs.map((): T[] => []);
  for (let pair = 0; pair < pairs; pair++) {
    for (const [i, { measure }] of programs.entries()) values[i].push(await measure());
  }
  return values;
}

/** Interleaves the peer's measurements with ours, so that background load affects both alike. */
export function compare(pairs: number, peer: Peer, contenders: Contender[]): Promise<PairedRow[]> {
  return compareWithBest(pairs, [peer], contenders);
}

/** Like `compare`, against whichever of the peers has the best median. They share one unit. */
export async function compareWithBest(
  pairs: number,
  peers: readonly Peer[],
  contenders: Contender[],
): Promise<PairedRow[]> {
  const values = await interleave(pairs, [...peers, ...contenders]);
  const medians = peers.map(({ name }, i) => checked(name, median(values[i])));
  const best = UNITS[peers[0].unit].isHigherBetter ? Math.max : Math.min;
  const chosen = medians.indexOf(best(...medians));
  return contenders.map((contender, i) =>
    rowOf(contender, values[peers.length + i], peers[chosen], values[chosen]),
  );
}

/** Like `compare`, where one run of either side returns a value for each of the headings. */
export async function compareLists(
  pairs: number,
  peer: Peer<number[]>,
  measure: () => Promise<number[]>,
  headings: readonly Heading[],
): Promise<PairedRow[]> {
  const [theirs, ours] = await interleave(pairs, [peer, { measure }]);
  return headings.map((heading, i) => {
    const column = (runs: number[][]): number[] => runs.map((values) => values[i]);
    return rowOf(heading, column(ours), peer, column(theirs));
  });
}

/**
 * Pairs `ours[i]` with `theirs[i]`, and builds a row from the pair with the median ratio. An even
 * count has two middle pairs, of which it takes the one that is worse for us.
 */
export function rowOf(
  { figure, target }: Heading,
  ours: readonly number[],
  { name, unit }: Omit<Peer, 'measure'>,
  theirs: readonly number[],
): PairedRow {
  const pairs = ours
    .map((value, i) => ({
      ours: value,
      peer: { name, value: theirs[i] },
      ratio: checked(figure, value) / checked(name, theirs[i]),
    }))
    .sort((a, b) => a.ratio - b.ratio);
  const last = pairs.length - 1;
  const middle = UNITS[unit].isHigherBetter ? Math.floor(last / 2) : Math.ceil(last / 2);
  return { figure, unit, ...pairs[middle], range: [pairs[0].ratio, pairs[last].ratio], target };
}

function checked(name: string, value: number): number {
  if (Number.isFinite(value) && value > 0) return value;
  throw new Error(`${name} gave ${value}, which is not a measurement`);
}
