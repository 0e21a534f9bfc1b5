/** How `await using` closes a channel: like `close()`, but it cannot wait for ever. */
import { DatError } from '../../dat/index.js';
import { peerError, wasReported } from '../../runtime/peer-errors.js';
import { Timer } from '../../runtime/timers.js';
import type { Session } from './session.js';

const STALL_MS = 10_000;
/** Counting ticks, not time, means that our own thread being busy counts for one at most. */
const TICKS = 10;

/** It throws only if messages were lost, and the application has not been told of the break. */
export async function drain(session: Session): Promise<void> {
  const { outbox } = session;
  session.close();
  let stall: DatError | undefined;
  let { progress } = outbox;
  let quietTicks = 0;
  const timer = Timer.every(STALL_MS / TICKS, () => {
    quietTicks = outbox.progress === progress ? quietTicks + 1 : 0;
    ({ progress } = outbox);
    if (quietTicks < TICKS) return;
    const message = `The close was given up: the peer took nothing for ${STALL_MS} ms`;
    session.fail((stall = peerError(new DatError('DAT_TIMEOUT_EXPIRED', message))));
  });
  const error = await session.over.promise;
  timer.cancel();
  if (error === undefined || !outbox.hasLostMessages) return;
  if (!wasReported(error) && !session.isClosedObserved) throw stall ?? error;
}
