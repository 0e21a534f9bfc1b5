/**
 * Decides whether a receive polls its connection inside the call, as with `SO_BUSY_POLL`. Over shared
 * memory a reply comes in less time than the engine's turns and a pending promise take. It also decides
 * whether a turn spins for the reply to an endpoint's `send`.
 *
 * Nothing else runs during such a poll. So it is used only while the thread does nothing but await
 * one reply at a time from one connection.
 */

/** How many such waits in a row come before the first poll. */
const WARM_UP = 8;
/**
 * How many waits pass after a poll that found nothing, unless the wait before it was polled with
 * success. Such a single miss is usual, as when the peer yields to its event loop.
 */
const BACK_OFF = 64;
/**
 * One wait in this many is not polled. While every receive completes at once, concurrent callers
 * never overlap, and so cannot be told from one caller.
 */
const PROBE_INTERVAL = 256;

export class BusyPollPolicy {
  /** The connection that was last waited for. */
  private source: object | undefined = undefined;
  /** The waits for `source` since polling began; negative until it does. */
  private waits = 0;

  /** Counts a wait for a reply from `source`, and returns whether to poll for it. */
  shouldPoll(source: object): boolean {
    if (source !== this.source) {
      this.source = source;
      this.waits = -WARM_UP;
    } else if (++this.waits === PROBE_INTERVAL) this.waits = 0;
    return this.waits > 0;
  }

  missed(): void {
    this.waits = this.waits === 1 ? -BACK_OFF : 0;
  }

  /** Work for anything but the polled connection ends the polling. */
  noteWork(source: object): void {
    if (source !== this.source) this.reset();
  }

  reset(): void {
    this.source = undefined;
  }
}
