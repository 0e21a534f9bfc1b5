/** The collectives that move values without combining them. */
import type { Coroutine } from '../../../runtime/coroutine.js';
import { type TypedArray, valueOf } from '../values.js';
import {
  pack,
  resultBuffersOf,
  isLarge,
  type Block,
  unpack,
  valuesOf,
  type LocalBlock,
  type Targets,
} from './blocks.js';
import type { Group } from './group.js';
import {
  ringAllGather,
  partOf,
  partsOf,
  rotated,
  type Subtree,
  type Tree,
  treeOf,
} from './patterns.js';

/**
 * The bytes per rank from which a broadcast uses a ring, whose bandwidth repays its extra steps.
 */
const MIN_RING_PART = 32768;

type Into = TypedArray | undefined;

/** Sends to each child in the tree. The last child's subtree is usually the deepest, so it is first. */
function* sendDown(
  group: Group,
  tree: Tree,
  bodyFor: (child: Subtree) => TypedArray,
): Coroutine<void> {
  for (const child of tree.children.toReversed()) group.startSend(child.rank, bodyFor(child));
  yield group.waitAll();
}

/**
 * The packed block goes down a binomial tree. A large body then follows down the tree or, if it is
 * long enough, by a scatter and a ring all-gather. `own` is defined only at the root.
 */
export function* broadcast(
  group: Group,
  own: LocalBlock | undefined,
  root: number,
  into: Into,
): Coroutine<unknown> {
  const { size } = group;
  const tree = treeOf(group, root);
  const { parent } = tree;
  const packed = own === undefined ? yield* group.receive(parent as number) : pack([own]);
  const block = own === undefined ? unpack(packed, 1)[0] : { ...own, isUserBuffer: false };
  yield* sendDown(group, tree, () => packed);
  const [result] = resultBuffersOf(group, [block], into);
  if (size > 2 && block.length >= size * MIN_RING_PART) {
    const share = ({ relativeRank, count }: Subtree): TypedArray =>
      partOf(result, size, relativeRank, count);
    if (parent !== undefined) yield* group.receive(parent, share(tree));
    yield* sendDown(group, tree, share);
    yield* ringAllGather(group, rotated(partsOf(result, size), -root), root);
  } else if (isLarge(block)) {
    if (parent !== undefined) yield* group.receive(parent, result);
    yield* sendDown(group, tree, () => result);
  }
  return valueOf(block.type, result);
}

/** Packed blocks go up a binomial tree, and large bodies go straight to the root. */
export function* gather(
  group: Group,
  own: LocalBlock,
  root: number,
  into: Targets,
): Coroutine<unknown[] | undefined> {
  const { parent, children } = treeOf(group, root);
  const below: Block[] = [own];
  for (const { rank, count } of children) below.push(...unpack(yield* group.receive(rank), count));
  if (parent !== undefined) {
    yield* group.send(parent, pack(below));
    if (isLarge(own)) yield* group.send(root, own.body);
    return undefined;
  }
  const blocks = rotated(below, -root);
  const results = resultBuffersOf(group, blocks, into);
  for (const [rank, { body }] of blocks.entries()) {
    if (body === undefined) group.startReceive(rank, results[rank]);
  }
  yield group.waitAll();
  return valuesOf(blocks, results);
}

/**
 * Packed blocks go down a binomial tree, and large bodies go straight from the root. `all` is
 * defined only at the root.
 */
export function* scatter(
  group: Group,
  all: readonly LocalBlock[] | undefined,
  root: number,
  into: Into,
): Coroutine<unknown> {
  const tree = treeOf(group, root);
  const below =
    all === undefined
      ? unpack(yield* group.receive(tree.parent as number), tree.count)
      : rotated(all, root);
  yield* sendDown(group, tree, ({ relativeRank, count }) =>
    pack(below.slice(relativeRank - tree.relativeRank, relativeRank - tree.relativeRank + count)),
  );
  const [own] = below;
  const [result] = resultBuffersOf(group, [own], into);
  if (own.body === undefined) yield* group.receive(root, result);
  for (const [rank, block] of (all ?? []).entries()) {
    if (rank !== root && isLarge(block)) group.startSend(rank, block.body);
  }
  yield group.waitAll();
  return valueOf(own.type, result);
}

/** Bruck's algorithm for the packed blocks, then a ring for the large bodies. */
export function* allGather(group: Group, own: LocalBlock, into?: Targets): Coroutine<unknown[]> {
  const known: Block[] = [own];
  while (known.length < group.size) {
    const to = group.rankAt(-known.length);
    const from = group.rankAt(known.length);
    const count = Math.min(known.length, group.size - known.length);
    known.push(...unpack(yield* group.exchange(to, pack(known.slice(0, count)), from), count));
  }
  const blocks = rotated(known, -group.rank);
  const results = resultBuffersOf(group, blocks, into);
  if (blocks.some(isLarge)) {
    yield* ringAllGather(
      group,
      blocks.map((block, rank) => (isLarge(block) ? results[rank] : undefined)),
    );
  }
  return valuesOf(blocks, results);
}
