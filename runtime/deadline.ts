import { engine } from './engine.js';
import { Timer } from './timers.js';

/**
 * A time limit on a peer's answer. Our own thread may have been the slow one, with the answer
 * waiting in a socket or a completion queue, so both are polled before the limit counts as missed.
 */
export class Deadline {
  private readonly timer: Timer;
  private isCancelled = false;

  private constructor(delayMs: number, expire: () => void) {
    const expireUnlessMet = (): void => {
      if (!this.isCancelled) engine.step();
      if (!this.isCancelled) expire();
    };
    // Two turns: a read in the first may only start the exchange that meets the deadline.
    this.timer = Timer.after(delayMs, () =>
      engine.afterEventLoop(() => engine.afterEventLoop(expireUnlessMet)),
    );
  }

  /** Calls `expire` after the delay, unless what had arrived by then leads to `cancel()`. */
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
