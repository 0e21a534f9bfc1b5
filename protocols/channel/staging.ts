import { Timer } from '../../runtime/timers.js';
import type { Pinned } from './memory.js';

const SIZE = 1 << 20;
/** The largest chunk. Several fit in the ring, so copying one overlaps the RDMA read of another. */
export const MAX_CHUNK = SIZE / 4;
const IDLE_MS = 5000;
const CACHE_LINE = 64;

/**
 * A ring of bounce buffers, through which large messages in unregistered memory are copied. Its
 * memory is registered on first use, and freed after `IDLE_MS` with no chunk in use.
 *
 *     | free | chunk | chunk | free |        | chunk | free | chunk | skipped |
 *            ^ tail          ^ head                  ^ head ^ tail
 *
 * A chunk is never split: one that does not fit before the end starts at offset 0.
 */
export class Staging {
  private memory: Pinned | undefined = undefined;
  private head = 0;
  private tail = 0;
  private chunks = 0;
  private timer: Timer | undefined = undefined;

  constructor(private readonly make: (size: number) => Pinned) {}

  get pinned(): Pinned {
    return (this.memory ??= this.make(SIZE));
  }

  /** Allocates a chunk. Returns its offset, or -1 if there is no room yet. */
  take(length: number): number {
    const size = roundUp(length);
    let at = this.head;
    if (this.chunks > 0 && at <= this.tail) {
      if (at + size > this.tail) return -1;
    } else if (at + size > SIZE) {
      if (size > this.tail) return -1;
      at = 0;
    }
    this.head = at + size;
    this.chunks++;
    return at;
  }

  /** Frees a chunk. The caller guarantees that it is the oldest. */
  give(at: number, length: number): void {
    this.tail = at + roundUp(length);
    if (--this.chunks > 0) return;
    this.head = this.tail = 0;
    (this.timer ??= Timer.after(IDLE_MS, this.freeIfIdle).unref()).refresh();
  }

  close(): void {
    this.timer?.cancel();
  }

  private readonly freeIfIdle = (): void => {
    if (this.chunks > 0) return;
    this.memory?.release();
    this.memory = undefined;
  };
}

const roundUp = (length: number): number => (length + CACHE_LINE - 1) & -CACHE_LINE;
