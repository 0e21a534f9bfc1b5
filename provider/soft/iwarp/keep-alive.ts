/**
 * Detects a dead host from unanswered TCP probes and retransmissions. The peer's kernel answers
 * those, so a busy process is never taken for dead.
 */
import { enableKeepAlive } from '../../../ffi/libc/socket-options.js';
import { silenceOf } from '../../../ffi/libc/tcp-info.js';
import { Timer } from '../../../runtime/timers.js';

const DEFAULT_LIMIT_MS = 30_000;
const PROBES = 3;
const RETRANSMISSIONS = 2;

const seconds = (milliseconds: number): number => Math.max(Math.floor(milliseconds / 1000), 1);

/**
 * Calls `onSilence` once the peer's host has not answered for `limit` ms. The caller must cancel
 * the returned timer.
 */
export function keepAlive(
  socket: number,
  onSilence: (detail: string) => void,
  limit = DEFAULT_LIMIT_MS,
): Timer {
  const interval = limit / 2 / PROBES;
  enableKeepAlive(socket, {
    idleSeconds: seconds(limit / 2),
    intervalSeconds: seconds(interval),
    probes: PROBES,
  });
  // TCP keep-alive probes only an idle socket; with data in flight the kernel retransmits for a
  // quarter of an hour. TCP_USER_TIMEOUT would also end a connection whose peer is alive but not
  // reading. So we poll TCP_INFO.
  return Timer.every(interval, () => {
    const { milliseconds, probes, retransmissions } = silenceOf(socket);
    const wasAsked = probes >= PROBES || retransmissions >= RETRANSMISSIONS;
    if (wasAsked && milliseconds >= limit) {
      onSilence(`the peer's host has not answered for ${limit} ms`);
    }
  }).unref();
}
