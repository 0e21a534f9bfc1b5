/**
 * The collectives that combine values. What is combined with what depends only on the number of
 * ranks and the length of the array, never on timing, so floating-point results repeat.
 */
import { type Eventual, isPromise } from '../../../runtime/pending.js';
import { NO_BYTES } from '../../../support/arguments.js';
import { allocate, type TypedArray, typeOf } from '../values.js';
import { Collective, type Group } from './group.js';
import { ArrayReduction, type Reduction } from './operators.js';
import { ringAllGather, partsOf, treeOf } from './patterns.js';

/**
 * The bytes per rank from which a reduction uses a ring, whose bandwidth repays its extra steps.
 */
const MIN_RING_PART = 8192;

function shouldUseRing({ size }: Group, reduction: Reduction): reduction is ArrayReduction {
  if (size === 1 || !(reduction instanceof ArrayReduction)) return false;
  return reduction.byteLength >= size * MIN_RING_PART && reduction.isCommutative;
}

/**
 * A reduction of no data, which detects ranks that disagree on the length. Such ranks may choose
 * different algorithms and deadlock. So a ring first runs the short-array algorithm on `EMPTY`,
 * under the ring's tag, and a tag mismatch fails the job. Two ranks need no such pass, since each
 * has only one peer.
 */
const EMPTY: Reduction = {
  operand: NO_BYTES,
  newOperand: () => NO_BYTES,
  combine: () => NO_BYTES,
  resultOf: () => undefined,
};

/**
 * Ring reduce-scatter. Returns `result` cut into one part for each rank. Only this rank's part is
 * fully reduced.
 */
async function ringReduceScatter(
  group: Group,
  reduction: ArrayReduction,
  result: TypedArray,
): Promise<TypedArray[]> {
  const { size } = group;
  const inputs = partsOf(reduction.operand, size);
  const parts = partsOf(result, size);
  const longest = Math.ceil(result.length / size) * result.BYTES_PER_ELEMENT;
  const scratch = result === reduction.operand ? allocate(typeOf(result), longest) : undefined;
  let outgoing = inputs[group.rankAt(-1)];
  for (let step = 2; step <= size; step++) {
    const index = group.rankAt(-step);
    const incoming = scratch?.subarray(0, parts[index].length) ?? parts[index];
    await group.exchange(group.rankAt(1), outgoing, group.rankAt(-1), incoming);
    outgoing = reduction.combine(incoming, inputs[index], parts[index]);
  }
  return parts;
}

export function reduce(group: Group, reduction: Reduction, root: number): Promise<unknown> {
  return shouldUseRing(group, reduction)
    ? reduceByRing(group, reduction, root)
    : reduceByTree(group, reduction, root);
}

async function reduceByRing(
  group: Group,
  reduction: ArrayReduction,
  root: number,
): Promise<unknown> {
  group.retag(Collective.ringReduce);
  if (group.size > 2) await reduceByTree(group, EMPTY, 0);
  const result = reduction.resultBuffer();
  const parts = await ringReduceScatter(group, reduction, result);
  if (group.rank !== root) return group.send(root, parts[group.rank]);
  await Promise.all(
    parts.flatMap((part, rank) => (rank === root ? [] : group.receive(rank, part))),
  );
  return result;
}

/**
 * Reduces up a binomial tree. The tree is always rooted at rank 0, so that operands combine in rank
 * order, and rank 0 forwards the result to `root`.
 */
async function reduceByTree(group: Group, reduction: Reduction, root: number): Promise<unknown> {
  const isRoot = group.rank === root;
  const { parent, children } = treeOf(group, 0);
  let mine = reduction.operand;
  for (const { rank } of children) {
    const theirs = await group.receive(rank, reduction.newOperand());
    mine = reduction.combine(mine, theirs, theirs);
  }
  if (parent !== undefined || !isRoot) await group.send(parent ?? root, mine);
  if (!isRoot) return undefined;
  return reduction.resultOf(root === 0 ? mine : await group.receive(0, reduction.newOperand()));
}

export function allReduce(group: Group, reduction: Reduction): Eventual<unknown> {
  return shouldUseRing(group, reduction)
    ? allReduceByRing(group, reduction)
    : allReduceByDoubling(group, reduction);
}

async function allReduceByRing(group: Group, reduction: ArrayReduction): Promise<TypedArray> {
  group.retag(Collective.ringAllReduce);
  if (group.size > 2) await allReduceByDoubling(group, EMPTY);
  const result = reduction.resultBuffer();
  await ringAllGather(group, await ringReduceScatter(group, reduction, result));
  return result;
}

/**
 * All-reduce by recursive doubling, which needs the number of ranks to be a power of two. To get
 * there, the lowest ranks form pairs, in which the even rank hands its operand to the odd one and
 * only waits for the result.
 */
function allReduceByDoubling(group: Group, reduction: Reduction): Eventual<unknown> {
  if (group.rank < 2 * pairsIn(group)) return allReduceInPair(group, reduction);
  const result = exchangeByDoubling(group, reduction, reduction.operand, 1);
  return isPromise(result) ? resultAfter(result, reduction) : reduction.resultOf(result);
}

const pairsIn = ({ size }: Group): number => size - (1 << (31 - Math.clz32(size)));

const resultAfter = (operand: Promise<TypedArray>, reduction: Reduction): Promise<unknown> =>
  operand.then((all) => reduction.resultOf(all));

async function allReduceInPair(group: Group, reduction: Reduction): Promise<unknown> {
  const { operand } = reduction;
  const partner = group.rank ^ 1;
  if (partner > group.rank) {
    return reduction.resultOf(
      await group.exchange(partner, operand, partner, reduction.newOperand()),
    );
  }
  const theirs = await group.receive(partner, reduction.newOperand());
  const all = await exchangeByDoubling(
    group,
    reduction,
    reduction.combine(theirs, operand, theirs),
    1,
  );
  await group.send(partner, all);
  return reduction.resultOf(all);
}

/** The rounds from `bit` on, among the ranks that remain. It waits only where it must. */
function exchangeByDoubling(
  group: Group,
  reduction: Reduction,
  mine: TypedArray,
  bit: number,
): Eventual<TypedArray> {
  const { rank, size } = group;
  const pairs = pairsIn(group);
  if (bit >= size - pairs) return mine;
  const other = (rank < 2 * pairs ? rank >> 1 : rank - pairs) ^ bit;
  const partner = other < pairs ? 2 * other + 1 : other + pairs;
  const next = (theirs: TypedArray): Eventual<TypedArray> => {
    const both =
      partner < rank
        ? reduction.combine(theirs, mine, theirs)
        : reduction.combine(mine, theirs, theirs);
    return exchangeByDoubling(group, reduction, both, 2 * bit);
  };
  const theirs = group.exchange(partner, mine, partner, reduction.newOperand());
  return isPromise(theirs) ? theirs.then(next) : next(theirs);
}

/**
 * Recursive doubling: each round doubles the number of lower ranks in this rank's partial result.
 */
export async function scan(group: Group, reduction: Reduction): Promise<unknown> {
  const { rank, size } = group;
  let mine = reduction.operand;
  for (let distance = 1; distance < size; distance *= 2) {
    const [theirs] = await Promise.all([
      rank >= distance ? group.receive(rank - distance, reduction.newOperand()) : undefined,
      rank + distance < size ? group.send(rank + distance, mine) : undefined,
    ]);
    if (theirs !== undefined) mine = reduction.combine(theirs, mine, theirs);
  }
  return reduction.resultOf(mine);
}
