import { DatError, type LocalMemoryRegion, type ProtectionZone } from '../../dat/index.js';
import { Timer } from '../../runtime/timers.js';

const MAX_IDLE = 64;
/**
 * The longest that a registration stays idle in the cache, where it keeps the user's memory locked
 * and alive.
 */
const EVICT_AFTER_MS = 1000;

/**
 * A registration cache for the local memory of reads and writes. An entry matches only exactly the
 * same range. Regions that are open to peers are never cached: closing one must revoke its key.
 */
export class RegistrationCache {
  inUse = 0;
  /** The cached registrations that no operation uses, least recently used first. */
  private idleRegions: LocalMemoryRegion[] = [];
  private readonly memory = new WeakMap<LocalMemoryRegion, Uint8Array>();
  private timer: Timer | undefined = undefined;

  constructor(private readonly zone: ProtectionZone) {}

  get idle(): number {
    return this.idleRegions.length;
  }

  acquire(bytes: Uint8Array, readOnly: boolean): LocalMemoryRegion {
    const index = this.idleRegions.findLastIndex((region) => {
      const known = this.memory.get(region);
      const same = known?.buffer === bytes.buffer && known.byteOffset === bytes.byteOffset;
      return same && region.length === bytes.length && (readOnly || !region.readOnly);
    });
    const region =
      index < 0
        ? this.evictingIfNeeded(() => this.zone.register(bytes, { readOnly }))
        : this.idleRegions.splice(index, 1)[0];
    this.memory.set(region, bytes);
    this.inUse++;
    return region;
  }

  /** Returns a region to the cache. The caller guarantees that no posted operation uses it. */
  release(region: LocalMemoryRegion): void {
    this.inUse--;
    this.idleRegions.push(region);
    if (this.idleRegions.length > MAX_IDLE) this.idleRegions.shift()?.close();
    this.timer ??= Timer.after(EVICT_AFTER_MS, () => this.evictAll()).unref();
  }

  /**
   * Runs `register`. If that fails for lack of resources, as at `RLIMIT_MEMLOCK`, evicts the idle
   * entries and retries once.
   */
  evictingIfNeeded<T>(register: () => T): T {
    try {
      return register();
    } catch (error) {
      const isOutOfMemory =
        error instanceof DatError && error.code === 'DAT_INSUFFICIENT_RESOURCES';
      if (!isOutOfMemory || this.idleRegions.length === 0) throw error;
      this.evictAll();
      return register();
    }
  }

  close(): void {
    this.evictAll();
  }

  private evictAll(): void {
    this.timer?.cancel();
    this.timer = undefined;
    for (const region of this.idleRegions) region.close();
    this.idleRegions = [];
  }
}
