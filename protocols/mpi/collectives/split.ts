import type { Coroutine } from '../../../runtime/coroutine.js';
import { protocolViolation } from '../errors.js';
import type { Member } from '../port.js';
import { blockOf } from './blocks.js';
import type { Group } from './group.js';
import { allGather } from './movement.js';

/**
 * A rank's arguments to `split`, and the context id that it has opened for the new communicator.
 */
export interface SplitChoice {
  readonly color: number;
  readonly key: number;
  readonly context: number;
}

/**
 * Returns the members of this rank's new communicator, in order. With no `choice` (MPI_UNDEFINED),
 * the list is empty.
 */
export function* split(group: Group, choice: SplitChoice | undefined): Coroutine<Member[]> {
  const own = choice
    ? Float64Array.of(choice.color, choice.key, choice.context)
    : new Float64Array(0);
  const all = yield* allGather(group, blockOf(own));
  const joiners = all.flatMap((theirs, rank) => {
    if (!(theirs instanceof Float64Array))
      throw protocolViolation(`Rank ${rank} sent a malformed split`);
    const [color, key, context] = theirs;
    const member = { worldRank: group.members[rank].worldRank, context: context | 0 };
    return choice !== undefined && color === choice.color ? { key, member } : [];
  });
  return joiners.sort((a, b) => a.key - b.key).map(({ member }) => member);
}
