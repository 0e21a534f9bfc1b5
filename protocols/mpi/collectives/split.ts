import { violation } from '../errors.js';
import type { Member } from '../port.js';
import type { Group } from './group.js';
import { allGather } from './movement.js';
import { pieceOf } from './pieces.js';

/** Which new communicator a rank wants to be in, where, and its context for that. */
export interface Wish {
  readonly color: number;
  readonly key: number;
  readonly context: number;
}

/** The members of this rank's new communicator, in order. With no wish there are none. */
export async function split(group: Group, wish: Wish | undefined): Promise<Member[]> {
  const own = wish ? Float64Array.of(wish.color, wish.key, wish.context) : new Float64Array(0);
  const all = await allGather(group, pieceOf(own));
  const joiners = all.flatMap((theirs, rank) => {
    if (!(theirs instanceof Float64Array)) throw violation(`Rank ${rank} sent a malformed split`);
    const [color, key, context] = theirs;
    const member = { worldRank: group.members[rank].worldRank, context: context | 0 };
    return wish !== undefined && color === wish.color ? { key, member } : [];
  });
  return joiners.sort((a, b) => a.key - b.key).map(({ member }) => member);
}
