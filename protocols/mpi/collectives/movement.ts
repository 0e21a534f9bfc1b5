/** The collectives that move values without combining them. */
import { type TypedArray, valueOf } from '../values.js';
import type { Group } from './group.js';
import {
  circulate,
  partOf,
  partsOf,
  rotated,
  type Subtree,
  type Tree,
  treeOf,
} from './patterns.js';
import {
  bundle,
  homesOf,
  isLarge,
  type Piece,
  unbundle,
  valuesOf,
  type WholePiece,
} from './pieces.js';

/** From this many bytes for each rank, a ring's bandwidth is worth its extra steps. */
const MIN_RING_PART = 32768;

type Into = TypedArray | undefined;

/** The largest subtree has the furthest to go, so it is served first. */
async function sendDown(
  group: Group,
  tree: Tree,
  bodyFor: (child: Subtree) => TypedArray,
): Promise<void> {
  await Promise.all(
    tree.children.toReversed().map((child) => group.send(child.rank, bodyFor(child))),
  );
}

/** Only the root has a piece. */
export async function broadcast(
  group: Group,
  own: WholePiece | undefined,
  root: number,
  into: Into,
): Promise<unknown> {
  const { size } = group;
  const tree = treeOf(group, root);
  const { parent } = tree;
  const news = own === undefined ? await group.receive(parent as number) : bundle([own]);
  const piece = own === undefined ? unbundle(news, 1)[0] : { ...own, borrowed: false };
  await sendDown(group, tree, () => news);
  const [home] = homesOf([piece], into);
  if (size > 2 && piece.length >= size * MIN_RING_PART) {
    const share = ({ place, count }: Subtree): TypedArray => partOf(home, size, place, count);
    if (parent !== undefined) await group.receive(parent, share(tree));
    await sendDown(group, tree, share);
    await circulate(group, rotated(partsOf(home, size), -root), root);
  } else if (isLarge(piece)) {
    if (parent !== undefined) await group.receive(parent, home);
    await sendDown(group, tree, () => home);
  }
  return valueOf(piece.type, home);
}

export async function gather(
  group: Group,
  own: WholePiece,
  root: number,
  into: Into,
): Promise<unknown[] | undefined> {
  const { parent, children } = treeOf(group, root);
  const below: Piece[] = [own];
  for (const { rank, count } of children) below.push(...unbundle(await group.receive(rank), count));
  if (parent !== undefined) {
    await group.send(parent, bundle(below));
    if (isLarge(own)) await group.send(root, own.body);
    return undefined;
  }
  const pieces = rotated(below, -root);
  const homes = homesOf(pieces, into);
  await Promise.all(
    pieces.flatMap(({ body }, rank) =>
      body === undefined ? group.receive(rank, homes[rank]) : [],
    ),
  );
  return valuesOf(pieces, homes);
}

/** Only the root has pieces. */
export async function scatter(
  group: Group,
  all: readonly WholePiece[] | undefined,
  root: number,
  into: Into,
): Promise<unknown> {
  const tree = treeOf(group, root);
  const below =
    all === undefined
      ? unbundle(await group.receive(tree.parent as number), tree.count)
      : rotated(all, root);
  await sendDown(group, tree, ({ place, count }) =>
    bundle(below.slice(place - tree.place, place - tree.place + count)),
  );
  const [own] = below;
  const [home] = homesOf([own], into);
  if (own.body === undefined) await group.receive(root, home);
  await Promise.all(
    (all ?? []).flatMap((piece, rank) =>
      rank !== root && isLarge(piece) ? group.send(rank, piece.body) : [],
    ),
  );
  return valueOf(own.type, home);
}

/** Bruck's algorithm for the bundles, then a ring for the large pieces. */
export async function allGather(group: Group, own: WholePiece, into?: Into): Promise<unknown[]> {
  const known: Piece[] = [own];
  while (known.length < group.size) {
    const [to, from] = [group.along(-known.length), group.along(known.length)];
    const count = Math.min(known.length, group.size - known.length);
    known.push(...unbundle(await group.exchange(to, bundle(known.slice(0, count)), from), count));
  }
  const pieces = rotated(known, -group.rank);
  const homes = homesOf(pieces, into);
  if (pieces.some(isLarge)) {
    await circulate(
      group,
      pieces.map((piece, rank) => (isLarge(piece) ? homes[rank] : undefined)),
    );
  }
  return valuesOf(pieces, homes);
}

/** The bundles go to every rank at once; the large pieces by pairwise exchange. */
export async function allToAll(
  group: Group,
  outgoing: readonly WholePiece[],
  into: Into,
): Promise<unknown[]> {
  const pieces = await Promise.all(
    outgoing.map(async (piece, rank) =>
      rank === group.rank
        ? piece
        : unbundle(await group.exchange(rank, bundle([piece]), rank), 1)[0],
    ),
  );
  const homes = homesOf(pieces, into);
  for (let distance = 1; distance < group.size; distance++) {
    const [to, from] = [group.along(distance), group.along(-distance)];
    await Promise.all([
      isLarge(outgoing[to]) && group.send(to, outgoing[to].body),
      isLarge(pieces[from]) && group.receive(from, homes[from]),
    ]);
  }
  return valuesOf(pieces, homes);
}
