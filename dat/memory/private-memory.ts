import type { Device } from '../../provider/contract.js';
import type { PrivateAllocation } from '../../provider/work.js';
import { allocateBacking, Backing } from './backing.js';
import { LocalMemoryRegion, type RegionOptions } from './local-memory-region.js';
import type { ProtectionZone } from './protection-zone.js';

/**
 * @internal A protocol's own buffer. No user ever sees it, so its addresses are freed with it. It
 * belongs to no zone, and can be registered in one after another.
 */
export class PrivateMemory {
  readonly bytes: Uint8Array;
  private readonly backing: Backing;

  constructor(device: Device, size: number) {
    this.backing = allocateBacking(device, size, true);
    this.bytes = this.backing.memory.bytes;
  }

  /** The caller guarantees that the zone is open. */
  register(zone: ProtectionZone, options: RegionOptions): LocalMemoryRegion {
    zone.adapter.checkUsable();
    return new LocalMemoryRegion(zone, new Backing(this.backing.memory), options);
  }

  /** Zeroes a range, and frees its pages if the provider can. No hardware may have it registered. */
  discard(offset: number, length: number): void {
    const memory: Partial<PrivateAllocation> = this.backing.memory;
    if (memory.discard === undefined) this.bytes.fill(0, offset, offset + length);
    else memory.discard(offset, length);
  }

  /** Frees the memory once its regions have closed. `bytes` must not be touched afterwards. */
  release(): void {
    this.backing.release();
  }
}
