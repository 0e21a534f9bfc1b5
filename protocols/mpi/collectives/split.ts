/** Finds the members of a new communicator. */
import { DatError } from '../../../dat/index.js';
import type { Coroutine } from '../../../runtime/coroutine.js';
import { invalidParameter } from '../../../support/arguments.js';
import { checkIntegers } from '../arguments.js';
import { protocolViolation } from '../errors.js';
import type { Job } from '../job.js';
import type { Member } from '../port.js';
import { blockOf } from './blocks.js';
import type { Group } from './group.js';
import { allGather } from './movement.js';

/** A rank's arguments to `split`, or to a call that is built on it. */
export interface SplitChoice {
  readonly color: number;
  readonly key: number;
  /** Describes the arguments that every rank must have given alike. */
  readonly request?: string;
  /** The ranks that must turn out to be the members, in order. */
  readonly ranks?: readonly number[];
}

/** What a rank tells the others. It has no `contexts` if it joins no communicator. */
interface Entry extends Omit<SplitChoice, 'ranks'> {
  readonly contexts: readonly number[];
}

/** Opens all the contexts of a new communicator, or none. */
export function openContexts(job: Job, count: number): number[] {
  const contexts: number[] = [];
  try {
    while (contexts.length < count) contexts.push(job.openContext());
  } catch (error) {
    for (const context of contexts) job.closeContext(context, error as DatError);
    throw error;
  }
  return contexts;
}

/** Checks the list of `createCommunicator`. Returns `undefined` for a rank that is not in it. */
export function choiceOfRanks(list: unknown, { rank, size }: Group): SplitChoice | undefined {
  const ranks = checkIntegers('ranks', list, undefined, 0, size - 1);
  if (new Set(ranks).size < ranks.length) throw invalidParameter('ranks', 'all different', ranks);
  return ranks.includes(rank) ? { color: ranks[0], key: ranks.indexOf(rank), ranks } : undefined;
}

function checkEntry(entry: unknown, rank: number): Entry {
  const { color, key, contexts } = (entry ?? {}) as Partial<Entry>;
  if (Array.isArray(contexts) && [color, key, ...(contexts as unknown[])].every(Number.isInteger)) {
    return entry as Entry;
  }
  throw protocolViolation(`Rank ${rank} sent a malformed split`);
}

const disagreement = (message: string): DatError => new DatError('DAT_INVALID_PARAMETER', message);

/**
 * Returns the members of this rank's new communicator in order, once for each of its `contexts`. A
 * rank with no `choice` (MPI_UNDEFINED) has no contexts.
 */
export function* split(
  group: Group,
  choice: SplitChoice | undefined,
  contexts: readonly number[],
): Coroutine<Member[][]> {
  const { color = 0, key = 0, request, ranks } = choice ?? {};
  const all = yield* allGather(group, blockOf({ color, key, request, contexts } satisfies Entry));
  const entries = all.map(checkEntry);
  if (choice === undefined) return [];
  const other = entries.findIndex((entry) => entry.request !== request);
  if (other >= 0) {
    const theirs = entries[other].request ?? 'no grid';
    throw disagreement(`Rank ${other} asked for ${theirs}, and this rank for ${request ?? 'none'}`);
  }
  const joiners = [...entries.keys()]
    .filter((rank) => entries[rank].contexts.length > 0 && entries[rank].color === color)
    .sort((a, b) => entries[a].key - entries[b].key);
  if (ranks !== undefined && ranks.join() !== joiners.join()) {
    throw disagreement(`The ranks ${ranks.join(', ')} did not all give this same list of ranks`);
  }
  return contexts.map((_, index) =>
    joiners.map((rank) => ({
      worldRank: group.members[rank].worldRank,
      context: entries[rank].contexts[index] | 0,
    })),
  );
}
