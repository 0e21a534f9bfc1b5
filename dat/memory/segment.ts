import { inspect, type InspectOptions } from 'node:util';
import type { Registration, Span } from '../../provider/work.js';
import { checkRange, restOf, unboxed } from '../../support/arguments.js';
import { printState } from '../../support/print-state.js';
import type { LocalMemoryRegion } from './local-memory-region.js';

/** The local memory of an operation: a segment, a whole region, or a list to gather or scatter. */
export type LocalMemory = Segment | LocalMemoryRegion | readonly (Segment | LocalMemoryRegion)[];

/** The fraction makes V8 store every serial as a double, so that none changes the shape of a span. */
const serials = { last: 0.5 };

/**
 * The scatter/gather element that a provider reads. Its bounds are checked only when it
 * is made, so it must stay out of the application's reach.
 */
export class LocalSpan implements Span {
  readonly registration: Registration;
  readonly address: number;
  readonly serial = (serials.last += 1);

  constructor(
    readonly region: LocalMemoryRegion,
    readonly offset: number,
    readonly length: number,
    registration: Registration | undefined,
  ) {
    this.registration = registration as Registration;
    this.address = (registration?.localAddress ?? 0) + offset;
  }
}

/** A range of a local region: `DAT_LMR_TRIPLET`, `ibv_sge`. Make it once and post it many times. */
export class Segment {
  /**
   * @internal The range itself. The application sees it only through getters, which make it
   * read-only: `Object.freeze` would treble the cost of making a segment.
   */
  readonly span: LocalSpan;
  private view: Uint8Array | undefined = undefined;

  /** @internal */
  constructor(region: LocalMemoryRegion | undefined, offset: number, length: number) {
    this.span = new LocalSpan(
      region as LocalMemoryRegion,
      unboxed(offset),
      unboxed(length),
      region?.registration,
    );
  }

  /** The offset in bytes from the start of the region. */
  get offset(): number {
    return this.span.offset;
  }

  get length(): number {
    return this.span.length;
  }

  /**
   * The region that the segment lies in. It is `undefined` only in the completion of an operation
   * that was given an empty list of segments.
   */
  get region(): LocalMemoryRegion {
    return this.span.region;
  }

  /** A view of the range, not a copy. It throws once the region is closed. */
  get bytes(): Uint8Array {
    if (this.length === 0) return new Uint8Array(0);
    const whole = this.region.bytes;
    return (this.view ??= whole.subarray(this.offset, this.offset + this.length));
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { offset, length, region } = this;
    return printState(this, { offset, length, region }, options);
  }

  /** A part of this segment, by default the rest of it. */
  slice(offset: number, length = restOf(this.length, offset)): Segment {
    checkRange(offset, length, this.length);
    return new Segment(this.region, this.offset + offset, length);
  }
}

/**
 * Copies `memory` if it is a list, so that no getter on the application's array runs while a work
 * request is being filled in.
 */
export function readMemory(memory: LocalMemory): LocalMemory {
  return Array.isArray(memory) ? (memory.slice() as LocalMemory) : memory;
}

export const EMPTY_SEGMENT = new Segment(undefined, 0, 0);
/** @internal */
export const EMPTY_SPAN = EMPTY_SEGMENT.span;
