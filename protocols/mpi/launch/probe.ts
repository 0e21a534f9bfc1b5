/** Finds out at start-up whether another host can be reached, since a later send would only wait. */
import { DatError, type SocketAddress } from '../../../dat/index.js';
import { spawn } from '../../../runtime/coroutine.js';
import { Deadline } from '../../../runtime/deadline.js';
import { describePeer } from '../../../support/host-names.js';
import { dial, type Session, type SessionZone, type Settings } from '../../messaging/index.js';
import { connectWithRetry } from '../connect-retry.js';
import { ADDRESS_ADVICE } from './hosts.js';

const PROBE_LIMIT_MS = 20_000;

/** Opens a session to a rank, and drops it. `closing` fires if the job fails meanwhile. */
export async function probe(
  settings: Settings,
  zone: SessionZone | undefined,
  rank: number,
  { address: host, port }: SocketAddress,
  closing: AbortSignal,
): Promise<void> {
  closing.throwIfAborted();
  const limit = new AbortController();
  const { signal } = limit;
  const giveUp = (): void => limit.abort();
  const deadline = Deadline.after(PROBE_LIMIT_MS, giveUp);
  closing.addEventListener('abort', giveUp);
  const options = { host, port, signal, timeout: Infinity };
  const drop = (session: Session): void => session.fail('it was only a probe');
  try {
    await spawn(connectWithRetry(rank, signal, () => dial(settings, options, drop, zone))).promise;
  } catch (cause) {
    const why = signal.aborted
      ? `no answer in ${PROBE_LIMIT_MS / 1000} s`
      : (cause as Error).message;
    const advice = `look for a firewall or, on the software device, ${ADDRESS_ADVICE}`;
    const message = `It cannot reach rank ${rank} at ${describePeer(host, port)} (${why}); ${advice}`;
    throw new DatError('DAT_CONNECTION_EVENT_UNREACHABLE', message, { cause });
  } finally {
    deadline.cancel();
    closing.removeEventListener('abort', giveUp);
  }
}
