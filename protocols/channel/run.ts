/**
 * Eager messages are queued in their wire format, so none needs an object until it is delivered.
 */
import { undetachableBuffer } from '../../support/forbid-transfer.js';
import { copyOut } from './copy.js';
import type { Slot } from './packet-reader.js';
import { BufferViews, FRAME_HEADER } from './wire.js';

/**
 * Slabs double in size: a small first one suits an idle channel, and large ones mean fewer
 * allocations.
 */
const FIRST_SLAB_SIZE = 1 << 13;
const LAST_SLAB_SIZE = 1 << 16;

/** A batch of consecutive message frames from one packet. */
export class Run {
  constructor(
    public block: BufferViews,
    /** The offset in `block` of the next frame to deliver. */
    public at: number,
    /** The offset at which the last frame ends. */
    public end: number,
    /** The receive slot that holds the frames, until they have been copied to a slab. */
    public slot: Slot | undefined,
  ) {}

  leaveSlot(): void {
    this.slot?.release();
    this.slot = undefined;
  }
}

/**
 * Memory for eager messages that the application may keep. As in `Buffer`'s pool, messages share a
 * slab, which is never reused. A slab's `ArrayBuffer` cannot be transferred, since that would
 * destroy the other messages in it.
 */
export class Slabs {
  private slab: BufferViews | undefined = undefined;
  private used = 0;

  /** Copies the undelivered frames of a run to a slab, and releases its receive slot. */
  adopt(run: Run): void {
    // The copy starts four bytes before the first frame, so that the bodies stay 8-byte aligned.
    const from = run.at - FRAME_HEADER;
    const length = run.end - from;
    let block = this.slab;
    if (block === undefined || this.used + length > block.bytes.length) {
      const size = Math.min(block ? 2 * block.bytes.length : FIRST_SLAB_SIZE, LAST_SLAB_SIZE);
      block = this.slab = new BufferViews(undetachableBuffer(Math.max(size, length)));
      this.used = 0;
    }
    const at = this.used;
    this.used = (at + length + 7) & ~7;
    copyOut(block.bytes, at, run.block, from, length);
    run.block = block;
    run.at = at + FRAME_HEADER;
    run.end = at + length;
    run.leaveSlot();
  }
}
