/** A short wait for a coroutine that polls. Unlike a `Timer`, it also ends under `progress()` alone. */
import { engine } from './engine.js';
import { Pending } from './pending.js';
import { now, Timer } from './timers.js';

/** The engine polls it as it does a device, and a timer ends it if the engine sleeps. */
export class Pause extends Pending<void> {
  private readonly due: number;
  private readonly timer: Timer | undefined = undefined;

  /** With a delay of 0 it ends in the engine's next turn. */
  constructor(delayMs: number) {
    super(false);
    this.due = now() + delayMs;
    if (delayMs === 0) engine.defer(() => this.end());
    else {
      this.timer = Timer.after(delayMs, () => this.end()).unref();
      engine.add(this, 'interrupt');
    }
  }

  /** Ends the pause now. */
  end(): void {
    if (this.isSettled) return;
    if (this.timer !== undefined) {
      this.timer.cancel();
      engine.remove(this);
    }
    this.resolve();
  }

  progress(): boolean {
    if (now() >= this.due) this.end();
    // The coroutine that this resumes counts as the work.
    return false;
  }

  arm(): boolean {
    return false;
  }
}
