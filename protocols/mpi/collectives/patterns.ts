/** The communication patterns that several collectives share: tree, ring and dissemination. */
import type { Coroutine } from '../../../runtime/coroutine.js';
import { NO_BYTES } from '../../../support/arguments.js';
import { rangeOf, type TypedArray } from '../values.js';
import type { Group } from './group.js';

/** A rank and its descendants, which have `count` consecutive relative ranks. */
export interface Subtree {
  readonly rank: number;
  /** The rank minus the root's, modulo the size. */
  readonly relativeRank: number;
  readonly count: number;
}

export interface Tree extends Subtree {
  readonly parent: number | undefined;
  /** The children's subtrees, in order of relative rank. */
  readonly children: readonly Subtree[];
}

/**
 * Returns this rank's node in the binomial tree from `root`. For eight relative ranks:
 *
 *     0 -+- 1
 *        +- 2 --- 3
 *        +- 4 -+- 5
 *              +- 6 --- 7
 */
export function treeOf(group: Group, root: number): Tree {
  const { rank, size } = group;
  const relativeRank = group.rankAt(-root);
  const span = relativeRank === 0 ? size : relativeRank & -relativeRank;
  const count = Math.min(span, size - relativeRank);
  const children = [];
  for (let step = 1; step < count; step *= 2) {
    children.push({
      rank: group.rankAt(step),
      relativeRank: relativeRank + step,
      count: Math.min(step, count - step),
    });
  }
  return {
    rank,
    relativeRank,
    count,
    children,
    parent: relativeRank === 0 ? undefined : group.rankAt(-span),
  };
}

/** Reorders a list from rank order to relative rank order or, with `-root`, back again. */
export function rotated<T>(list: readonly T[], root: number): T[] {
  return [...list.slice(root), ...list.slice(0, root)];
}

/**
 * Cuts an array into nearly equal `parts`, and returns `count` of them from `first` as one view.
 */
export function partOf(array: TypedArray, parts: number, first: number, count = 1): TypedArray {
  const edge = (part: number): number => Math.floor((array.length * part) / parts);
  return rangeOf(array, edge(first), edge(first + count));
}

export function partsOf(array: TypedArray, parts: number): TypedArray[] {
  return Array.from({ length: parts }, (_, part) => partOf(array, parts, part));
}

/** A dissemination barrier: each round doubles the number of ranks that this one has heard from. */
export function* barrier(group: Group): Coroutine<void> {
  for (let distance = 1; distance < group.size; distance *= 2) {
    group.startSend(group.rankAt(distance), NO_BYTES);
    group.startReceive(group.rankAt(-distance), NO_BYTES);
    yield group.waitAll();
  }
}

/**
 * Passes each rank's part round the ring until every rank has all of them. An undefined part is
 * skipped, and nothing is sent to the rank `source`, which has them all already.
 */
export function* ringAllGather(
  group: Group,
  parts: readonly (TypedArray | undefined)[],
  source?: number,
): Coroutine<void> {
  const left = group.rankAt(-1);
  const right = group.rankAt(1);
  for (let step = 0; step < group.size - 1; step++) {
    const outgoing = right === source ? undefined : parts[group.rankAt(-step)];
    const incoming = group.rank === source ? undefined : parts[group.rankAt(-step - 1)];
    if (outgoing !== undefined) group.startSend(right, outgoing);
    if (incoming !== undefined) group.startReceive(left, incoming);
    yield group.waitAll();
  }
}
