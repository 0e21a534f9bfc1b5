/** The collectives that move values without combining them. */
import { type TypedArray, valueOf } from '../values.js';
import {
  pack,
  resultBuffersOf,
  isLarge,
  type Block,
  unpack,
  valuesOf,
  type LocalBlock,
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
async function sendDown(
  group: Group,
  tree: Tree,
  bodyFor: (child: Subtree) => TypedArray,
): Promise<void> {
  await Promise.all(
    tree.children.toReversed().map((child) => group.send(child.rank, bodyFor(child))),
  );
}

/**
 * The packed block goes down a binomial tree. A large body then follows down the tree or, if it is
 * long enough, by a scatter and a ring all-gather. `own` is defined only at the root.
 */
export async function broadcast(
  group: Group,
  own: LocalBlock | undefined,
  root: number,
  into: Into,
): Promise<unknown> {
  const { size } = group;
  const tree = treeOf(group, root);
  const { parent } = tree;
  const packed = own === undefined ? await group.receive(parent as number) : pack([own]);
  const block = own === undefined ? unpack(packed, 1)[0] : { ...own, isUserBuffer: false };
  await sendDown(group, tree, () => packed);
  const [result] = resultBuffersOf([block], into);
  if (size > 2 && block.length >= size * MIN_RING_PART) {
    const share = ({ relativeRank, count }: Subtree): TypedArray =>
      partOf(result, size, relativeRank, count);
    if (parent !== undefined) await group.receive(parent, share(tree));
    await sendDown(group, tree, share);
    await ringAllGather(group, rotated(partsOf(result, size), -root), root);
  } else if (isLarge(block)) {
    if (parent !== undefined) await group.receive(parent, result);
    await sendDown(group, tree, () => result);
  }
  return valueOf(block.type, result);
}

/** Packed blocks go up a binomial tree, and large bodies go straight to the root. */
export async function gather(
  group: Group,
  own: LocalBlock,
  root: number,
  into: Into,
): Promise<unknown[] | undefined> {
  const { parent, children } = treeOf(group, root);
  const below: Block[] = [own];
  for (const { rank, count } of children) below.push(...unpack(await group.receive(rank), count));
  if (parent !== undefined) {
    await group.send(parent, pack(below));
    if (isLarge(own)) await group.send(root, own.body);
    return undefined;
  }
  const blocks = rotated(below, -root);
  const results = resultBuffersOf(blocks, into);
  await Promise.all(
    blocks.flatMap(({ body }, rank) =>
      body === undefined ? group.receive(rank, results[rank]) : [],
    ),
  );
  return valuesOf(blocks, results);
}

/**
 * Packed blocks go down a binomial tree, and large bodies go straight from the root. `all` is
 * defined only at the root.
 */
export async function scatter(
  group: Group,
  all: readonly LocalBlock[] | undefined,
  root: number,
  into: Into,
): Promise<unknown> {
  const tree = treeOf(group, root);
  const below =
    all === undefined
      ? unpack(await group.receive(tree.parent as number), tree.count)
      : rotated(all, root);
  await sendDown(group, tree, ({ relativeRank, count }) =>
    pack(below.slice(relativeRank - tree.relativeRank, relativeRank - tree.relativeRank + count)),
  );
  const [own] = below;
  const [result] = resultBuffersOf([own], into);
  if (own.body === undefined) await group.receive(root, result);
  await Promise.all(
    (all ?? []).flatMap((block, rank) =>
      rank !== root && isLarge(block) ? group.send(rank, block.body) : [],
    ),
  );
  return valueOf(own.type, result);
}

/** Bruck's algorithm for the packed blocks, then a ring for the large bodies. */
export async function allGather(group: Group, own: LocalBlock, into?: Into): Promise<unknown[]> {
  const known: Block[] = [own];
  while (known.length < group.size) {
    const to = group.rankAt(-known.length);
    const from = group.rankAt(known.length);
    const count = Math.min(known.length, group.size - known.length);
    known.push(...unpack(await group.exchange(to, pack(known.slice(0, count)), from), count));
  }
  const blocks = rotated(known, -group.rank);
  const results = resultBuffersOf(blocks, into);
  if (blocks.some(isLarge)) {
    await ringAllGather(
      group,
      blocks.map((block, rank) => (isLarge(block) ? results[rank] : undefined)),
    );
  }
  return valuesOf(blocks, results);
}

/** Packed blocks go to every rank at once, and large bodies by pairwise exchange. */
export async function allToAll(
  group: Group,
  outgoing: readonly LocalBlock[],
  into: Into,
): Promise<unknown[]> {
  const blocks = await Promise.all(
    outgoing.map(async (block, rank) =>
      rank === group.rank ? block : unpack(await group.exchange(rank, pack([block]), rank), 1)[0],
    ),
  );
  const results = resultBuffersOf(blocks, into);
  for (let distance = 1; distance < group.size; distance++) {
    const to = group.rankAt(distance);
    const from = group.rankAt(-distance);
    await Promise.all([
      isLarge(outgoing[to]) && group.send(to, outgoing[to].body),
      isLarge(blocks[from]) && group.receive(from, results[from]),
    ]);
  }
  return valuesOf(blocks, results);
}
