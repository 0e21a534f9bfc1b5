import { DatError } from '../../dat/index.js';
import type { Coroutine } from '../../runtime/coroutine.js';
import { Pause } from '../../runtime/pause.js';
import { now } from '../../runtime/timers.js';
import { MAX_BACKLOG } from '../../support/connection-options.js';

/**
 * An attempt that takes this long to fail counts as unanswered. A rejection or a routing error is
 * quicker.
 */
const UNANSWERED_MS = 5000;
/** The back-off doubles after each rejection, and all the retries take about half a minute. */
const FIRST_BACK_OFF_MS = 4;
const MAX_BACK_OFF_MS = 1000;
const MAX_REJECTIONS = 36;

/** The backlog of a rank's listener: room for all the ranks of a job of `size`, and some strangers. */
export const backlogFor = (size: number): number => Math.min(2 * size + 128, MAX_BACKLOG);

/**
 * Whether the error may mean that the rank is listening, but its backlog or handshake table is
 * full.
 */
function mayBeFull({ reason, cause }: DatError): boolean {
  if (reason === 'non-peer-rejected')
    return (cause as NodeJS.ErrnoException)?.code !== 'ECONNREFUSED';
  return reason === 'peer-rejected' || reason === 'broken';
}

/**
 * Calls `attempt`, and retries two kinds of failure. An unanswered attempt is retried without
 * limit: a rank that is computing does not answer, and a connection manager gives up after about a
 * minute. A rejection is retried with back-off: clients from outside the job may have filled the
 * rank's backlog.
 */
export function* connectWithRetry<T>(
  rank: number,
  signal: AbortSignal,
  attempt: () => Coroutine<T>,
): Coroutine<T> {
  for (let rejections = 0, hasWarned = false; ;) {
    signal.throwIfAborted();
    const start = now();
    try {
      return yield* attempt();
    } catch (error) {
      if (!(error instanceof DatError) || error.reason === undefined) throw error;
      if (now() - start < UNANSWERED_MS) {
        if (!mayBeFull(error) || rejections === MAX_REJECTIONS) throw error;
        const backOffMs = Math.min(FIRST_BACK_OFF_MS * 2 ** rejections++, MAX_BACK_OFF_MS);
        yield new Pause(backOffMs);
      } else if (!hasWarned) {
        hasWarned = true;
        process.emitWarning(`Rank ${rank} is busy or out of reach; trying again: ${error.message}`);
      }
    }
  }
}
