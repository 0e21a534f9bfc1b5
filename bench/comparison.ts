/**
 * Groups of benchmarks, and how a figure is compared with that of its peer: the baseline program.
 */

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

export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

/** Interleaves the peer's measurements with ours, so that background load affects both alike. */
export async function compare(pairs: number, peer: Peer, contenders: Contender[]): Promise<Row[]> {
  const theirs: number[] = [];
  const ours = contenders.map((): number[] => []);
  for (let pair = 0; pair < pairs; pair++) {
    theirs.push(await peer.measure());
    for (const [i, { measure }] of contenders.entries()) ours[i].push(await measure());
  }
  return contenders.map((contender, i) => rowOf(contender, ours[i], peer, theirs));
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
