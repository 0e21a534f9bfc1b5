import { Buffer } from 'node:buffer';
import { markAsUntransferable } from 'node:worker_threads';

const SLAB_SIZE = 16384;
const MAX_CARVED = SLAB_SIZE / 4;
const ALIGNMENT = 8;

/** The least that a message counts for in a buffer: about what its objects take of the heap. */
const MIN_COST = 256;

export const costOf = (length: number): number => (length > MIN_COST ? length : MIN_COST);

/**
 * Makes copies of messages, the small ones side by side. Each user has its own, unlike Node's
 * pool, so that a few unread messages cannot pin the memory of many that were read elsewhere.
 */
export class Slab {
  private buffer = new ArrayBuffer(0);
  private used = SLAB_SIZE;

  copy(bytes: Uint8Array): Buffer {
    const { length } = bytes;
    const copy = length > MAX_CARVED ? Buffer.allocUnsafeSlow(length) : this.carve(length);
    if (length > 0) copy.set(bytes);
    return copy;
  }

  private carve(length: number): Buffer {
    if (this.used + length >= SLAB_SIZE) {
      this.buffer = new ArrayBuffer(SLAB_SIZE);
      // Transferring one message to a worker must not take its neighbours along.
      markAsUntransferable(this.buffer);
      this.used = 0;
    }
    const carved = Buffer.from(this.buffer, this.used, length);
    this.used += (length + ALIGNMENT - 1) & -ALIGNMENT;
    return carved;
  }
}
