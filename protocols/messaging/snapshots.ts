import { DatError } from '../../dat/index.js';
import { Timer } from '../../runtime/timers.js';
import type { BufferPool, Lease } from '../common/buffer-pool.js';
import { returnMemlock, takeMemlock } from './memlock.js';
import type { SessionZone } from './session-zone.js';

const READABLE = { access: ['remote-read'] } as const;
const MIN_SIZE = 1 << 15;
/** Sizes are powers of two up to this one, and then its multiples. */
const SIZE_STEP = 1 << 22;
/** The most bytes that this thread's snapshots take at once, and that one session keeps idle. */
const MAX_IN_USE = 1 << 28;
const MAX_IDLE = 1 << 26;
/** Idle buffers are freed this often, since other traffic keeps a session from being trimmed. */
const TRIM_MS = 2000;

let bytesInUse = 0;

function sizeFor(length: number): number {
  if (length > SIZE_STEP) return Math.ceil(length / SIZE_STEP) * SIZE_STEP;
  return length <= MIN_SIZE ? MIN_SIZE : 1 << (32 - Math.clz32(length - 1));
}

/**
 * Pooled buffers that each hold a copy of a whole message, which the peer can read at any time. Unlike
 * staging they are returned in any order. Idle ones pass between the sessions of a job's zone.
 */
export class Snapshots {
  private readonly inUse = new Set<Lease>();
  /** Oldest first. They are parked, so the pool may have released them, or given them away. */
  private idle: Lease[] = [];
  private timer: Timer | undefined = undefined;

  constructor(
    private readonly pool: BufferPool,
    private readonly owner: SessionZone,
    private readonly pinsPages: boolean,
  ) {}

  /** Returns a buffer of at least `length` bytes, or `undefined` if memory is short. */
  take(length: number): Lease | undefined {
    const size = sizeFor(length);
    if (bytesInUse + size > MAX_IN_USE || (this.pinsPages && !takeMemlock(size))) return undefined;
    bytesInUse += size;
    try {
      const lease = this.reuse(size) ?? this.acquire(size);
      lease.dirty = Math.max(lease.dirty, length);
      this.inUse.add(lease);
      return lease;
    } catch (error) {
      this.uncount(size);
      if (error instanceof DatError) return undefined;
      throw error;
    }
  }

  /** The caller guarantees that the peer reads no more of it. */
  give(lease: Lease): void {
    if (!this.inUse.delete(lease)) return;
    this.uncount(lease.region.length);
    this.pool.park(lease);
    this.idle.push(lease);
    this.timer ??= Timer.after(TRIM_MS, () => this.trim()).unref();
    this.idle = this.idle.filter(({ isReleased }) => !isReleased);
    let bytes = this.idle.reduce((sum, { region }) => sum + region.length, 0);
    while (bytes > MAX_IDLE) {
      const oldest = this.idle.shift() as Lease;
      bytes -= oldest.region.length;
      this.pool.release(oldest);
    }
  }

  private trim(): void {
    this.timer?.cancel();
    this.timer = undefined;
    for (const lease of this.idle.splice(0)) this.pool.release(lease);
  }

  /** The caller guarantees that the endpoint is closed. */
  close(): void {
    for (const lease of this.inUse) this.give(lease);
    this.trim();
  }

  private reuse(size: number): Lease | undefined {
    const at = this.idle.findLastIndex((each) => !each.isReleased && each.region.length === size);
    if (at === -1) return this.pool.takeOver(this.owner.zone, size, READABLE);
    const [lease] = this.idle.splice(at, 1);
    this.pool.unpark(lease);
    return lease;
  }

  private acquire(size: number): Lease {
    const { zone, registrations } = this.owner;
    const lease = registrations.evictingIfNeeded(() => this.pool.acquire(zone, size, READABLE));
    lease.dirty = 0;
    return lease;
  }

  private uncount(size: number): void {
    bytesInUse -= size;
    if (this.pinsPages) returnMemlock(size);
  }
}
