/** Notices a vanished host by its kernel's silence, so a peer that is busy is never taken for dead. */
import { enableKeepAlive } from '../../../ffi/libc/socket-options.js';
import { silenceOf } from '../../../ffi/libc/tcp-info.js';
import { Timer } from '../../../runtime/timers.js';

const DEFAULT_LIMIT_MS = 30_000;
const PROBES = 3;
const RETRANSMISSIONS = 2;

const seconds = (milliseconds: number): number => Math.max(Math.floor(milliseconds / 1000), 1);

/** Calls `onSilence` once the peer's host has not answered for `limit` ms. Cancel the timer. */
export function keepAlive(
  socket: number,
  onSilence: (detail: string) => void,
  limit = DEFAULT_LIMIT_MS,
): Timer {
  const interval = limit / 2 / PROBES;
  const timing = { idleSeconds: seconds(limit / 2), intervalSeconds: seconds(interval) };
  enableKeepAlive(socket, { ...timing, probes: PROBES });
  // The kernel probes only an idle socket, and retransmits for a quarter of an hour. Its
  // TCP_USER_TIMEOUT is no help: that also ends a connection whose peer is only not reading.
  return Timer.every(interval, () => {
    const { milliseconds, probes, retransmissions } = silenceOf(socket);
    const wasAsked = probes >= PROBES || retransmissions >= RETRANSMISSIONS;
    if (wasAsked && milliseconds >= limit) {
      onSilence(`the peer's host has not answered for ${limit} ms`);
    }
  }).unref();
}
