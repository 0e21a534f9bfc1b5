/**
 * The collectives that combine values. What is combined with what depends only on the number of
 * ranks and the length of the array, never on timing, so floating-point results repeat.
 */
import type { Coroutine } from '../../../runtime/coroutine.js';
import { NO_BYTES } from '../../../support/arguments.js';
import { allocate, type TypedArray, typeOf } from '../values.js';
import { Collective, type Group } from './group.js';
import { ArrayReduction, type Reduction } from './operators.js';
import { ringAllGather, partsOf, treeOf } from './patterns.js';

/**
 * The bytes per rank from which a reduction uses a ring, whose bandwidth repays its extra steps.
 */
const MIN_RING_PART = 8192;
/** About how much `reduceScatter` receives in one round. */
const BATCH_BYTES = 256 << 10;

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
function* ringReduceScatter(
  group: Group,
  reduction: ArrayReduction,
  result: TypedArray,
): Coroutine<TypedArray[]> {
  const { size } = group;
  const inputs = partsOf(reduction.operand, size);
  const parts = partsOf(result, size);
  const longest = Math.ceil(result.length / size) * result.BYTES_PER_ELEMENT;
  const scratch = result === reduction.operand ? allocate(typeOf(result), longest) : undefined;
  let outgoing = inputs[group.rankAt(-1)];
  for (let step = 2; step <= size; step++) {
    const index = group.rankAt(-step);
    const incoming = scratch?.subarray(0, parts[index].length) ?? parts[index];
    yield* group.exchange(group.rankAt(1), outgoing, group.rankAt(-1), incoming);
    outgoing = reduction.combine(incoming, inputs[index], parts[index]);
  }
  return parts;
}

export function reduce(group: Group, reduction: Reduction, root: number): Coroutine<unknown> {
  return shouldUseRing(group, reduction)
    ? reduceByRing(group, reduction, root)
    : reduceByTree(group, reduction, root);
}

function* reduceByRing(group: Group, reduction: ArrayReduction, root: number): Coroutine<unknown> {
  group.retag(Collective.ringReduce);
  if (group.size > 2) yield* reduceByTree(group, EMPTY, 0);
  const result = reduction.resultBuffer();
  const parts = yield* ringReduceScatter(group, reduction, result);
  if (group.rank !== root) return yield* group.send(root, parts[group.rank]);
  for (const [rank, part] of parts.entries()) if (rank !== root) group.startReceive(rank, part);
  yield group.waitAll();
  return result;
}

/**
 * Reduces up a binomial tree. The tree is always rooted at rank 0, so that operands combine in rank
 * order, and rank 0 forwards the result to `root`.
 */
function* reduceByTree(group: Group, reduction: Reduction, root: number): Coroutine<unknown> {
  const isRoot = group.rank === root;
  const { parent, children } = treeOf(group, 0);
  let mine = reduction.operand;
  for (const { rank } of children) {
    const theirs = yield* group.receive(rank, reduction.newOperand());
    mine = reduction.combine(mine, theirs, theirs);
  }
  if (parent !== undefined || !isRoot) yield* group.send(parent ?? root, mine);
  if (!isRoot) return undefined;
  return reduction.resultOf(root === 0 ? mine : yield* group.receive(0, reduction.newOperand()));
}

export function allReduce(group: Group, reduction: Reduction): Coroutine<unknown> {
  return shouldUseRing(group, reduction)
    ? allReduceByRing(group, reduction)
    : allReduceByDoubling(group, reduction);
}

function* allReduceByRing(group: Group, reduction: ArrayReduction): Coroutine<TypedArray> {
  group.retag(Collective.ringAllReduce);
  if (group.size > 2) yield* allReduceByDoubling(group, EMPTY);
  const result = reduction.resultBuffer();
  yield* ringAllGather(group, yield* ringReduceScatter(group, reduction, result));
  return result;
}

/**
 * All-reduce by recursive doubling, which needs the number of ranks to be a power of two. To get
 * there, the lowest ranks form pairs, in which the even rank hands its operand to the odd one and
 * only waits for the result.
 */
function* allReduceByDoubling(group: Group, reduction: Reduction): Coroutine<unknown> {
  const { rank, size } = group;
  const pairs = size - (1 << (31 - Math.clz32(size)));
  const isPaired = rank < 2 * pairs;
  let mine = reduction.operand;
  if (isPaired && rank % 2 === 0) {
    return reduction.resultOf(
      yield* group.exchange(rank + 1, mine, rank + 1, reduction.newOperand()),
    );
  }
  if (isPaired) {
    const theirs = yield* group.receive(rank - 1, reduction.newOperand());
    mine = reduction.combine(theirs, mine, theirs);
  }
  for (let bit = 1; bit < size - pairs; bit *= 2) {
    const other = (isPaired ? rank >> 1 : rank - pairs) ^ bit;
    const partner = other < pairs ? 2 * other + 1 : other + pairs;
    // `exchange`, without the cost of a second generator.
    group.startSend(partner, mine);
    const incoming = group.startReceive(partner, reduction.newOperand());
    yield group.waitAll();
    const theirs = incoming.result;
    mine =
      partner < rank
        ? reduction.combine(theirs, mine, theirs)
        : reduction.combine(mine, theirs, theirs);
  }
  if (isPaired) yield* group.send(rank - 1, mine);
  return reduction.resultOf(mine);
}

/**
 * Recursive doubling among the ranks from `first`: each round doubles the number of lower ranks in
 * this rank's partial result.
 */
export function* scan(
  group: Group,
  reduction: Reduction,
  mine = reduction.operand,
  first = 0,
): Coroutine<unknown> {
  const { rank, size } = group;
  for (let distance = 1; first + distance < size; distance *= 2) {
    if (rank + distance < size) group.startSend(rank + distance, mine);
    const from = rank - distance;
    const theirs = from >= first ? group.startReceive(from, reduction.newOperand()) : undefined;
    yield group.waitAll();
    if (theirs !== undefined) mine = reduction.combine(theirs.result, mine, theirs.result);
  }
  return reduction.resultOf(mine);
}

/** Each operand moves up by one rank, and the ranks from 1 then scan what they have received. */
export function* exclusiveScan(group: Group, reduction: Reduction): Coroutine<unknown> {
  const { rank, size } = group;
  if (rank + 1 < size) group.startSend(rank + 1, reduction.operand);
  const lower = rank > 0 ? group.startReceive(rank - 1, reduction.newOperand()) : undefined;
  yield group.waitAll();
  return lower && (yield* scan(group, reduction, lower.result, 1));
}

/**
 * Pairwise exchange: `shares` has this rank's contribution to each rank's result. Operands come
 * from ever lower ranks, and then from the last rank downwards. The two runs are combined apart and
 * then joined, which keeps the ranks in order.
 */
export function* reduceScatter(group: Group, shares: readonly Reduction[]): Coroutine<unknown> {
  const { rank, size } = group;
  if (!group.hasConnectedAhead) yield* group.connectAhead();
  const reduction = shares[rank];
  let lower = reduction.operand;
  let upper: TypedArray | undefined;
  // The ranks' batches may differ. That cannot deadlock: every rank has started the lowest distance
  // that any has not finished.
  const batch = Math.ceil(BATCH_BYTES / (lower.byteLength + 1));
  for (let first = 1; first < size; first += batch) {
    const incoming = [];
    for (let distance = first; distance < Math.min(first + batch, size); distance++) {
      group.startSend(group.rankAt(distance), shares[group.rankAt(distance)].operand);
    }
    for (let distance = first; distance < Math.min(first + batch, size); distance++) {
      incoming.push(group.startReceive(group.rankAt(-distance), reduction.newOperand()));
    }
    yield group.waitAll();
    for (const [index, { result: theirs }] of incoming.entries()) {
      if (first + index <= rank) lower = reduction.combine(theirs, lower, theirs);
      else upper = upper === undefined ? theirs : reduction.combine(theirs, upper, theirs);
    }
  }
  return reduction.resultOf(upper === undefined ? lower : reduction.combine(lower, upper, upper));
}
