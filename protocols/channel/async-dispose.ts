/** How `await using` closes a channel: like `close()`, but it cannot wait for ever. */
import { DatError } from '../../dat/index.js';
import { markPeerError, wasReported } from '../../runtime/peer-errors.js';
import { Timer } from '../../runtime/timers.js';
import type { Session } from '../messaging/index.js';

const STALL_MS = 10_000;
/** A stall is counted in timer ticks, so a stall of our own thread counts as one tick at most. */
const STALL_TICKS = 10;

/**
 * Waits for a closing session to finish, and breaks it if the peer accepts no data for `STALL_MS`. Throws only if
 * messages were lost, and the break has not been reported to the application.
 */
export async function finishUnlessStalled(session: Session): Promise<void> {
  const { sendQueue } = session;
  let stallError: DatError | undefined;
  let signature = sendQueue.stallSignature;
  let stalledTicks = 0;
  const timer = Timer.every(STALL_MS / STALL_TICKS, () => {
    stalledTicks = sendQueue.stallSignature === signature ? stalledTicks + 1 : 0;
    signature = sendQueue.stallSignature;
    if (stalledTicks < STALL_TICKS) return;
    const message = `The close was given up: the peer took nothing for ${STALL_MS} ms`;
    stallError = markPeerError(new DatError('DAT_TIMEOUT_EXPIRED', message));
    session.fail(stallError);
  });
  const error = await session.finished.promise;
  timer.cancel();
  if (error === undefined || !sendQueue.hasLostMessages) return;
  if (!wasReported(error) && !session.isClosedObserved) throw stallError ?? error;
}
