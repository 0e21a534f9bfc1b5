import type { Registration } from '../provider/work.js';
import { checkRange, NO_BYTES } from './arguments.js';
import type { LocalMemoryRegion } from './local-memory-region.js';

/** The local memory of an operation: a segment, a whole region, or a list to gather or scatter. */
export type LocalMemory = Segment | LocalMemoryRegion | readonly (Segment | LocalMemoryRegion)[];

/** A range of a local region: DAT's LMR triplet. Make it once and post it many times. */
export class Segment {
  /** From the start of the region. */
  readonly offset: number;
  readonly length: number;
  /** Only the segment in the completion of an operation on an empty list has none. */
  readonly region: LocalMemoryRegion;
  /** @internal */
  readonly registration: Registration;
  /** @internal */
  readonly address: number;
  private view: Uint8Array | undefined = undefined;

  /** @internal */
  constructor(region: LocalMemoryRegion | undefined, offset: number, length: number) {
    this.offset = offset;
    this.length = length;
    this.region = region as LocalMemoryRegion;
    this.registration = region?.registration as Registration;
    this.address = (region?.registration.localAddress ?? 0) + offset;
  }

  /** A view of the range, not a copy. It throws once the region is closed. */
  get bytes(): Uint8Array {
    if (this.length === 0) return NO_BYTES;
    const whole = this.region.bytes;
    return (this.view ??= whole.subarray(this.offset, this.offset + this.length));
  }

  /** A part of this segment, by default the rest of it. */
  slice(offset: number, length = this.length - offset): Segment {
    checkRange(offset, length, this.length);
    return new Segment(this.region, this.offset + offset, length);
  }
}

export const EMPTY_SEGMENT = new Segment(undefined, 0, 0);
