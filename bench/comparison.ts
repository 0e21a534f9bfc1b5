/**
 * Groups of benchmarks, and how a figure is compared with that of its peer: the baseline program.
 */
import type { Extra } from './requirements.js';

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
  readonly peer?: { readonly name: string; readonly value: number };
  /** The median of the pairs' ratios, which noise moves less than the ratio of the medians. */
  readonly ratio?: number;
  /** A figure with no target is shown, and counts as met. */
  readonly target?: Target;
}

export interface Peer {
  readonly name: string;
  readonly unit: string;
  readonly measure: () => Promise<number>;
}

export interface Contender {
  readonly figure: string;
  readonly target?: Target;
  /** In the peer's unit. */
  readonly measure: () => Promise<number>;
}

export function isMet({ ours, ratio = ours, target }: Row): boolean {
  if (target === undefined) return true;
  return 'atMost' in target ? ratio <= target.atMost : ratio >= target.atLeast;
}

export const figure = (value: number): string =>
  value.toLocaleString('en', { maximumSignificantDigits: 3 });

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
export async function compare(pairs: number, peer: Peer, contenders: Contender[]): Promise<Row[]> {
  const [theirs, ...ours] = await interleave(pairs, [peer, ...contenders]);
  return contenders.map((contender, i) => rowOf(contender, ours[i], peer, theirs));
}

/** Like `compare`, against whichever of the peers has the best median. */
export async function compareWithBest(
  pairs: number,
  peers: readonly Peer[],
  best: 'lowest' | 'highest',
  contenders: Contender[],
): Promise<Row[]> {
  const values = await interleave(pairs, [...peers, ...contenders]);
  const medians = peers.map(({ name }, i) => checked(name, median(values[i])));
  const chosen = medians.indexOf(Math[best === 'lowest' ? 'min' : 'max'](...medians));
  return contenders.map((contender, i) =>
    rowOf(contender, values[peers.length + i], peers[chosen], values[chosen]),
  );
}

/** Builds a row from interleaved measurements, pairing `ours[i]` with `theirs[i]`. */
export function rowOf(
  { figure, target }: Omit<Contender, 'measure'>,
  ours: readonly number[],
  { name, unit }: Omit<Peer, 'measure'>,
  theirs: readonly number[],
): Row {
  const ratios = ours.map((value, pair) => checked(figure, value) / checked(name, theirs[pair]));
  const peer = { name, value: median(theirs) };
  return { figure, unit, ours: median(ours), peer, ratio: median(ratios), target };
}

function checked(name: string, value: number): number {
  if (Number.isFinite(value) && value > 0) return value;
  throw new Error(`${name} gave ${value}, which is not a measurement`);
}
