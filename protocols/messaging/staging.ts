import type { RegionOptions } from '../../dat/index.js';
import type { BufferPool, Lease } from '../common/buffer-pool.js';
import type { SessionZone } from './session-zone.js';

export const STAGING_SIZE = 1 << 20;
/** For a job's compact sessions, which register any message that is longer. */
const SMALL_SIZE = 1 << 17;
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
  /** The largest chunk. Several fit in the ring, so copying one overlaps the RDMA read of another. */
  readonly maxChunk: number;
  private readonly size: number;
  /** While no chunk is in use the pool may reclaim it, which `renewLease` checks. */
  private held: Lease | undefined = undefined;
  private head = 0;
  private tail = 0;
  private chunks = 0;

  /** With `isShared`, the ring is small, and passes between the zone's sessions while it is parked. */
  constructor(
    private readonly pool: BufferPool,
    private readonly owner: SessionZone,
    private readonly options: RegionOptions,
    private readonly isShared: boolean,
  ) {
    this.size = isShared ? SMALL_SIZE : STAGING_SIZE;
    this.maxChunk = this.size / 4;
  }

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
    } else if (at + size > this.size) {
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
    const { pool, size, options } = this;
    const { zone, registrations } = this.owner;
    this.held = this.isShared ? pool.takeOver(zone, size, options) : undefined;
    if (this.held !== undefined) return;
    this.held = registrations.evictingIfNeeded(() => pool.acquire(zone, size, options));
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
