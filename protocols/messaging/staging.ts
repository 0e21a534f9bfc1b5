import type { ProtectionZone, RegionOptions } from '../../dat/index.js';
import type { BufferPool, Lease } from '../common/buffer-pool.js';

const SIZE = 1 << 20;
/** The largest chunk. Several fit in the ring, so copying one overlaps the RDMA read of another. */
export const MAX_CHUNK = SIZE / 4;
const CACHE_LINE = 64;

/**
 * A ring of bounce buffers, through which large messages in unregistered memory are copied. Its
 * memory is leased from the adapter's pool, and is parked there while no chunk is in use.
 *
 *     | free | chunk | chunk | free |        | chunk | free | chunk | skipped |
 *            ^ tail          ^ head                  ^ head ^ tail
 *
 * A chunk is never split: one that does not fit before the end starts at offset 0.
 */
export class Staging {
  /** While no chunk is in use the pool may reclaim it, which `renewLease` checks. */
  private held: Lease | undefined = undefined;
  private head = 0;
  private tail = 0;
  private chunks = 0;

  constructor(
    private readonly pool: BufferPool,
    private readonly zone: ProtectionZone,
    private readonly options: RegionOptions,
  ) {}

  /** The caller guarantees that a chunk is in use. */
  get lease(): Lease {
    return this.held as Lease;
  }

  /** Allocates a chunk. Returns its offset, or -1 if there is no room yet. */
  take(length: number): number {
    const size = roundUp(length);
    let at = this.head;
    if (this.chunks === 0) this.renewLease();
    else if (at <= this.tail) {
      if (at + size > this.tail) return -1;
    } else if (at + size > SIZE) {
      if (size > this.tail) return -1;
      at = 0;
    }
    this.head = at + size;
    this.lease.dirty = Math.max(this.lease.dirty, this.head);
    this.chunks++;
    return at;
  }

  private renewLease(): void {
    if (this.held !== undefined && this.pool.unpark(this.held)) return;
    this.held = this.pool.acquire(this.zone, SIZE, this.options);
    this.held.dirty = 0;
  }

  /** Frees a chunk. The caller guarantees that it is the oldest. */
  give(at: number, length: number): void {
    this.tail = at + roundUp(length);
    if (--this.chunks > 0) return;
    this.head = this.tail = 0;
    this.pool.park(this.lease);
  }

  /** Returns the memory to the pool, unless a chunk is in use. */
  trim(): void {
    if (this.chunks === 0) this.close();
  }

  /** The caller guarantees that no operation is using a chunk. */
  close(): void {
    if (this.held !== undefined) this.pool.release(this.held);
    this.held = undefined;
  }
}

const roundUp = (length: number): number => (length + CACHE_LINE - 1) & -CACHE_LINE;
