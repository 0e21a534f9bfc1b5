/**
 * The collectives that combine values. What is combined with what depends only on the number of
 * ranks and the length of the array, never on timing, so floating-point results repeat.
 */
import { NO_BYTES } from '../../../support/arguments.js';
import { allocate, type TypedArray, typeOf } from '../values.js';
import { Collective, type Group } from './group.js';
import { ArrayReduction, type Reduction } from './operators.js';
import { circulate, partsOf, treeOf } from './patterns.js';

/** From this many bytes for each rank, a ring's bandwidth is worth its extra steps. */
const MIN_RING_PART = 8192;

function suitsRing({ size }: Group, reduction: Reduction): reduction is ArrayReduction {
  const isLong = size > 1 && reduction.operand.byteLength >= size * MIN_RING_PART;
  return isLong && reduction instanceof ArrayReduction && reduction.isCommutative;
}

/**
 * Ranks with different lengths may choose different algorithms and deadlock, each receiving from a
 * rank that never sends to it. So a ring first runs the short algorithm on this empty reduction, and
 * the tag mismatch fails the job. Two ranks need no such pass: each has only one peer.
 */
const EMPTY: Reduction = {
  operand: NO_BYTES,
  blank: () => NO_BYTES,
  combine: () => NO_BYTES,
  resultOf: () => undefined,
};

/** Leaves in part number `rank` of `home` that part of the result, and gives the parts. */
async function reduceScatter(
  group: Group,
  reduction: ArrayReduction,
  home: TypedArray,
): Promise<TypedArray[]> {
  const { size } = group;
  const inputs = partsOf(reduction.operand, size);
  const parts = partsOf(home, size);
  const longest = Math.ceil(home.length / size) * home.BYTES_PER_ELEMENT;
  const scratch = home === reduction.operand ? allocate(typeOf(home), longest) : undefined;
  let outgoing = inputs[group.along(-1)];
  for (let step = 2; step <= size; step++) {
    const index = group.along(-step);
    const landing = scratch?.subarray(0, parts[index].length) ?? parts[index];
    await group.exchange(group.along(1), outgoing, group.along(-1), landing);
    outgoing = reduction.combine(landing, inputs[index], parts[index]);
  }
  return parts;
}

export function reduce(group: Group, reduction: Reduction, root: number): Promise<unknown> {
  return suitsRing(group, reduction)
    ? byRingToRoot(group, reduction, root)
    : byTree(group, reduction, root);
}

async function byRingToRoot(
  group: Group,
  reduction: ArrayReduction,
  root: number,
): Promise<unknown> {
  group.runAs(Collective.ringReduce);
  if (group.size > 2) await byTree(group, EMPTY, 0);
  const home = reduction.home();
  const parts = await reduceScatter(group, reduction, home);
  if (group.rank !== root) return group.send(root, parts[group.rank]);
  await Promise.all(
    parts.flatMap((part, rank) => (rank === root ? [] : group.receive(rank, part))),
  );
  return home;
}

/** The tree's top is rank 0, whatever the root, so that operands meet in order of rank. */
async function byTree(group: Group, reduction: Reduction, root: number): Promise<unknown> {
  const isRoot = group.rank === root;
  const { parent, children } = treeOf(group, 0);
  let mine = reduction.operand;
  for (const { rank } of children) {
    const theirs = await group.receive(rank, reduction.blank());
    mine = reduction.combine(mine, theirs, theirs);
  }
  if (parent !== undefined || !isRoot) await group.send(parent ?? root, mine);
  if (!isRoot) return undefined;
  return reduction.resultOf(root === 0 ? mine : await group.receive(0, reduction.blank()));
}

export function allReduce(group: Group, reduction: Reduction): Promise<unknown> {
  return suitsRing(group, reduction) ? byRing(group, reduction) : byDoubling(group, reduction);
}

async function byRing(group: Group, reduction: ArrayReduction): Promise<TypedArray> {
  group.runAs(Collective.ringAllReduce);
  if (group.size > 2) await byDoubling(group, EMPTY);
  const home = reduction.home();
  await circulate(group, await reduceScatter(group, reduction, home));
  return home;
}

/** Recursive doubling needs a power of two, so the first ranks pair up and one of each sits out. */
async function byDoubling(group: Group, reduction: Reduction): Promise<unknown> {
  const { rank, size } = group;
  const seats = 2 ** (31 - Math.clz32(size));
  const pairs = size - seats;
  const isPaired = rank < 2 * pairs;
  let mine = reduction.operand;
  if (isPaired && rank % 2 === 0) {
    return reduction.resultOf(await group.exchange(rank + 1, mine, rank + 1, reduction.blank()));
  }
  if (isPaired) {
    const theirs = await group.receive(rank - 1, reduction.blank());
    mine = reduction.combine(theirs, mine, theirs);
  }
  const seat = isPaired ? rank >> 1 : rank - pairs;
  for (let bit = 1; bit < seats; bit *= 2) {
    const other = seat ^ bit;
    const partner = other < pairs ? 2 * other + 1 : other + pairs;
    const theirs = await group.exchange(partner, mine, partner, reduction.blank());
    mine =
      other < seat
        ? reduction.combine(theirs, mine, theirs)
        : reduction.combine(mine, theirs, theirs);
  }
  if (isPaired) await group.send(rank - 1, mine);
  return reduction.resultOf(mine);
}

/** Each round doubles the number of lower ranks that this one has taken in. */
export async function scan(group: Group, reduction: Reduction): Promise<unknown> {
  const { rank, size } = group;
  let mine = reduction.operand;
  for (let distance = 1; distance < size; distance *= 2) {
    const [theirs] = await Promise.all([
      rank >= distance ? group.receive(rank - distance, reduction.blank()) : undefined,
      rank + distance < size ? group.send(rank + distance, mine) : undefined,
    ]);
    if (theirs !== undefined) mine = reduction.combine(theirs, mine, theirs);
  }
  return reduction.resultOf(mine);
}
