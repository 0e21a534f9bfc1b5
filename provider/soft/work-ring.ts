import type { WorkRequest } from '../work.js';

/**
 * The work requests that a queue pair holds, in posting order. Its indexes only rise, and wrap at 32
 * bits. A retired request is not cleared: it is a slot of the DAT layer's queue, which outlives it.
 *
 *                retired              posted
 *     | stale    | not completed yet  | stale |
 */
export class WorkRing {
  posted = 0;
  retired = 0;
  private slots: WorkRequest[] = [];
  private mask = -1;

  /** The caller guarantees that `index` is from `retired` up to, but not including, `posted`. */
  at(index: number): WorkRequest {
    return this.slots[index & this.mask];
  }

  post(request: WorkRequest): void {
    const { posted } = this;
    if (((posted - this.retired) | 0) > this.mask) this.grow(request);
    this.slots[posted & this.mask] = request;
    this.posted = (posted + 1) | 0;
  }

  /** Doubles the ring, so that a deep queue costs nothing while idle. */
  private grow(filler: WorkRequest): void {
    // Each index then finds its request in either half.
    this.slots = this.mask === -1 ? [filler] : this.slots.concat(this.slots);
    this.mask = this.slots.length - 1;
  }
}
