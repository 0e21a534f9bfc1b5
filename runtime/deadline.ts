import { engine } from './engine.js';
import { Timer } from './timers.js';

/**
 * A time limit on a peer's answer. If our own thread was stalled, the answer may be waiting unread
 * in a socket or a completion queue, so both are polled before the deadline expires.
 */
export class Deadline {
  private readonly timer: Timer;
  private isCancelled = false;

  private constructor(delayMs: number, expire: () => void) {
    const expireUnlessMet = (): void => {
      if (!this.isCancelled) engine.step();
      if (!this.isCancelled) expire();
    };
    // Waits for two turns of the event loop: what is read in the first may only start the exchange
    // that cancels the deadline.
    this.timer = Timer.after(delayMs, () =>
      engine.afterEventLoop(() => engine.afterEventLoop(expireUnlessMet)),
    );
  }

  /** Calls `expire` after the delay and one last poll, unless `cancel()` is called by then. */
  static after(delayMs: number, expire: () => void): Deadline {
    return new Deadline(delayMs, expire);
  }

  /** Lets the process end before the deadline. */
  unref(): this {
    this.timer.unref();
    return this;
  }

  cancel(): void {
    this.isCancelled = true;
    this.timer.cancel();
  }
}
