import { DatError, type LocalMemoryRegion, type ProtectionZone } from '../../dat/index.js';
import { Timer } from '../../runtime/timers.js';

const MAX_IDLE = 64;
/** Idle registrations keep the user's memory locked and alive, so they are not kept for long. */
const FLUSH_AFTER_MS = 1000;

/**
 * Registrations for the local side of RDMA, kept for the next operation on the same memory. Those
 * that are open to peers never come here: their keys must die when they are freed.
 */
export class RegistrationCache {
  inUse = 0;
  private spare: LocalMemoryRegion[] = [];
  private readonly memory = new WeakMap<LocalMemoryRegion, Uint8Array>();
  private timer: Timer | undefined = undefined;

  constructor(private readonly zone: ProtectionZone) {}

  get idle(): number {
    return this.spare.length;
  }

  take(bytes: Uint8Array, readOnly: boolean): LocalMemoryRegion {
    const index = this.spare.findLastIndex((region) => {
      const known = this.memory.get(region);
      const same = known?.buffer === bytes.buffer && known.byteOffset === bytes.byteOffset;
      return same && region.length === bytes.length && (readOnly || !region.readOnly);
    });
    const region =
      index < 0
        ? this.makingRoom(() => this.zone.register(bytes, { readOnly }))
        : this.spare.splice(index, 1)[0];
    this.memory.set(region, bytes);
    this.inUse++;
    return region;
  }

  /** The caller guarantees that it is not posted. */
  give(region: LocalMemoryRegion): void {
    this.inUse--;
    this.spare.push(region);
    if (this.spare.length > MAX_IDLE) this.spare.shift()?.close();
    this.timer ??= Timer.after(FLUSH_AFTER_MS, () => this.evictAll()).unref();
  }

  /** Runs something that locks memory, and again without the idle registrations if that fails. */
  makingRoom<T>(register: () => T): T {
    try {
      return register();
    } catch (error) {
      const short = error instanceof DatError && error.code === 'DAT_INSUFFICIENT_RESOURCES';
      if (!short || this.spare.length === 0) throw error;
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
    for (const region of this.spare) region.close();
    this.spare = [];
  }
}
