import { DatError } from '../../dat/index.js';
import { now, Timer } from '../../runtime/timers.js';

/** An attempt that was refused, or had no route, fails well within this time. */
const UNANSWERED_MS = 5000;
/** The pauses between refused attempts double. Together they last about half a minute. */
const FIRST_PAUSE_MS = 4;
const MAX_PAUSE_MS = 1000;
const MAX_REFUSALS = 36;

/** Whether the rank may be listening, with its backlog or its table of handshakes full. */
function mayBeCrowded({ reason, cause }: DatError): boolean {
  if (reason === 'non-peer-rejected')
    return (cause as NodeJS.ErrnoException)?.code !== 'ECONNREFUSED';
  return reason === 'peer-rejected' || reason === 'broken';
}

/**
 * Connects to a rank however long it computes before it answers. A connection manager gives up
 * after about a minute, so an attempt that went unanswered is made again. So is one for which
 * strangers at the rank's port have left no room.
 */
export async function persist<T>(
  rank: number,
  signal: AbortSignal,
  attempt: () => Promise<T>,
): Promise<T> {
  for (let refusals = 0, hasWarned = false; ;) {
    signal.throwIfAborted();
    const start = now();
    try {
      return await attempt();
    } catch (error) {
      if (!(error instanceof DatError) || error.reason === undefined) throw error;
      if (now() - start < UNANSWERED_MS) {
        if (!mayBeCrowded(error) || refusals === MAX_REFUSALS) throw error;
        const pauseMs = Math.min(FIRST_PAUSE_MS * 2 ** refusals++, MAX_PAUSE_MS);
        // Whatever needs the connection keeps the process alive.
        await new Promise<void>((resolve) => Timer.after(pauseMs, resolve).unref());
      } else if (!hasWarned) {
        hasWarned = true;
        process.emitWarning(`Rank ${rank} is busy or out of reach; trying again: ${error.message}`);
      }
    }
  }
}
