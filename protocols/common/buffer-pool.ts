/**
 * One adapter's buffers. A connection leases a buffer and registers it in its zone, so no key of
 * another zone reaches it. A buffer is zeroed before the next lease.
 *
 *            acquire               park
 *     free ----------> in use <------------> parked
 *       ^                 |       unpark        |
 *       +---- release ----+---------------------+  the oldest, when too many are parked
 */
import {
  DatError,
  type InterfaceAdapter,
  type LocalMemoryRegion,
  type PrivateMemory,
  type ProtectionZone,
  type RegionOptions,
} from '../../dat/index.js';
import { nextMicrotask } from '../../runtime/timers.js';
import { BufferViews } from '../../support/buffer-views.js';

/** How many free buffers of each size keep their addresses. */
const MAX_FREE = 64;
/** More leases stay parked on hardware, where registering a buffer pins each of its pages. */
const MAX_PARKED = { software: 32, hardware: 256 };
/** Up to this many bytes, zeroing costs less than the page faults that follow a discard. */
const MAX_FILL = 1 << 16;

interface PooledBuffer {
  /** @internal */
  readonly memory: PrivateMemory;
  readonly block: BufferViews;
}

export class Lease {
  readonly block: BufferViews;
  /** How many leading bytes may have been written. The holder may lower it before any write. */
  dirty: number;
  isReleased = false;

  constructor(
    readonly buffer: PooledBuffer,
    readonly region: LocalMemoryRegion,
  ) {
    this.block = buffer.block;
    this.dirty = region.length;
  }
}

export class BufferPool {
  /** Keyed by size. */
  private readonly free = new Map<number, PooledBuffer[]>();
  /** Oldest first. */
  private readonly parked = new Set<Lease>();
  private readonly maxParked: number;

  constructor(private readonly adapter: InterfaceAdapter) {
    this.maxParked = MAX_PARKED[adapter.attributes.directMemoryAccess ? 'hardware' : 'software'];
  }

  /** Returns a zeroed buffer that is registered in `zone`. No user may ever see it. */
  acquire(zone: ProtectionZone, size: number, options: RegionOptions = {}): Lease {
    this.adapter.checkOpen();
    const buffer = this.free.get(size)?.pop() ?? this.allocate(size);
    try {
      return new Lease(buffer, buffer.memory.register(zone, options));
    } catch (error) {
      this.keep(buffer);
      const isOutOfMemory =
        error instanceof DatError && error.code === 'DAT_INSUFFICIENT_RESOURCES';
      if (!isOutOfMemory || this.parked.size === 0) throw error;
      // Parked leases count against `RLIMIT_MEMLOCK` too.
      for (const lease of this.parked) this.release(lease);
      return this.acquire(zone, size, options);
    }
  }

  /** Marks a lease as idle, so that the pool may release it. No operation may be using it. */
  park(lease: Lease): void {
    this.parked.add(lease);
    if (this.parked.size <= this.maxParked) return;
    const [oldest] = this.parked;
    this.release(oldest);
  }

  /** Undoes `park`. Returns `false` if the lease has been released meanwhile. */
  unpark(lease: Lease): boolean {
    return this.parked.delete(lease);
  }

  /**
   * Like `acquire`, but takes over a parked lease of the same kind, if there is one, with its
   * registration. The rkey and the contents stay the same, so the zone's peers must trust each other.
   */
  takeOver(zone: ProtectionZone, size: number, { access = [] }: RegionOptions): Lease | undefined {
    for (const lease of this.parked) {
      const { buffer, region } = lease;
      if (region.zone !== zone || region.length !== size) continue;
      if (region.access.join() !== access.join()) continue;
      this.parked.delete(lease);
      lease.isReleased = true;
      return Object.assign(new Lease(buffer, region), { dirty: lease.dirty });
    }
    return undefined;
  }

  /** Deregisters a buffer, and takes it back. No operation may be using it. */
  release(lease: Lease): void {
    if (lease.isReleased) return;
    const { buffer, dirty } = lease;
    lease.isReleased = true;
    this.parked.delete(lease);
    lease.region.close();
    if (dirty <= MAX_FILL) buffer.block.bytes.fill(0, 0, dirty);
    else buffer.memory.discard(0, dirty);
    this.keep(buffer);
  }

  /** Frees the buffers. The caller guarantees that every lease has been released. */
  close(): void {
    for (const buffers of this.free.values()) buffers.forEach(unmapSoon);
    this.free.clear();
  }

  private allocate(size: number): PooledBuffer {
    const memory = this.adapter.allocatePrivate(size);
    return { memory, block: new BufferViews(memory.bytes) };
  }

  private keep(buffer: PooledBuffer): void {
    const size = buffer.block.bytes.length;
    const buffers = this.free.get(size) ?? [];
    this.free.set(size, buffers);
    if (buffers.length < MAX_FREE) buffers.push(buffer);
    else unmapSoon(buffer);
  }
}

/** A caller up the stack may still be parsing the buffer of a connection that has just ended. */
function unmapSoon({ memory }: PooledBuffer): void {
  nextMicrotask(() => memory.release());
}
