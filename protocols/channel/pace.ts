import { nextTurn, now as clock } from '../../runtime/timers.js';

const BUDGET_MS = 4;
/** Reading the clock costs as much as delivering a message. */
const STEPS_PER_CLOCK = 64;

/** Stops a backlog of messages from keeping timers and I/O waiting. */
export class Pace {
  /** Whether to wait for `resume`. */
  paused = false;
  private steps = 0;
  private deadline: number | undefined = undefined;

  constructor(private readonly resume: () => void) {}

  step(): void {
    if (++this.steps < STEPS_PER_CLOCK) return;
    this.steps = 0;
    const now = clock();
    if (this.deadline === undefined) {
      this.deadline = now + BUDGET_MS;
      nextTurn(this.turned);
    } else this.paused = now > this.deadline;
  }

  private readonly turned = (): void => {
    this.deadline = undefined;
    if (!this.paused) return;
    this.paused = false;
    this.resume();
  };
}
