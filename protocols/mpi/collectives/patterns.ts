/** The shapes that several collectives share. */
import { NO_BYTES } from '../../../support/arguments.js';
import { rangeOf, type TypedArray } from '../values.js';
import type { Group } from './group.js';

/** A rank and all below it. Places count round the ring from the root, so they are consecutive. */
export interface Subtree {
  readonly rank: number;
  readonly place: number;
  readonly count: number;
}

export interface Tree extends Subtree {
  readonly parent: number | undefined;
  /** The nearest, and smallest, first. */
  readonly children: readonly Subtree[];
}

/** This rank's part in the binomial tree from `root`. */
export function treeOf(group: Group, root: number): Tree {
  const { rank, size } = group;
  const place = group.along(-root);
  const reach = place === 0 ? size : place & -place;
  const count = Math.min(reach, size - place);
  const children = [];
  for (let step = 1; step < count; step *= 2) {
    children.push({
      rank: group.along(step),
      place: place + step,
      count: Math.min(step, count - step),
    });
  }
  return { rank, place, count, children, parent: place === 0 ? undefined : group.along(-reach) };
}

/** Turns a list that is in order of rank into order of place, or with `-root` back again. */
export function rotated<T>(list: readonly T[], root: number): T[] {
  return [...list.slice(root), ...list.slice(0, root)];
}

/** Parts `first` to `first + count` of an array that is cut into `parts` of nearly one size. */
export function partOf(array: TypedArray, parts: number, first: number, count = 1): TypedArray {
  const edge = (part: number): number => Math.floor((array.length * part) / parts);
  return rangeOf(array, edge(first), edge(first + count));
}

export function partsOf(array: TypedArray, parts: number): TypedArray[] {
  return Array.from({ length: parts }, (_, part) => partOf(array, parts, part));
}

/** Dissemination: each round doubles the number of ranks that this one has heard from. */
export function barrier(group: Group, distance = 1): Promise<unknown> {
  if (distance >= group.size) return Promise.resolve();
  const round = group.exchange(group.along(distance), NO_BYTES, group.along(-distance), NO_BYTES);
  // Each promise in a chain costs a turn of the engine, so the last round has none after it.
  return 2 * distance >= group.size ? round : round.then(() => barrier(group, 2 * distance));
}

/**
 * Passes each rank's part round the ring until all have all. A part that is undefined is left out,
 * and nothing is sent to the rank `source`, which has them all already.
 */
export async function circulate(
  group: Group,
  parts: readonly (TypedArray | undefined)[],
  source?: number,
): Promise<void> {
  const [left, right] = [group.along(-1), group.along(1)];
  for (let step = 0; step < group.size - 1; step++) {
    const outgoing = right === source ? undefined : parts[group.along(-step)];
    const incoming = group.rank === source ? undefined : parts[group.along(-step - 1)];
    await Promise.all([
      outgoing && group.send(right, outgoing),
      incoming && group.receive(left, incoming),
    ]);
  }
}
