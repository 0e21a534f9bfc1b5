/** Small messages wait as they came, in runs of frames, so that each costs nothing until taken. */
import { undetachableBuffer } from '../../support/forbid-transfer.js';
import { copyOut } from './copy.js';
import type { Slot } from './packet-reader.js';
import { BufferViews, FRAME_HEADER } from './wire.js';

/** Slabs double from the first size, which keeps an idle channel small, to the last, which is cheap. */
const FIRST_SLAB_SIZE = 1 << 13;
const LAST_SLAB_SIZE = 1 << 16;

export class Run {
  constructor(
    public block: BufferViews,
    /** The next frame, and the end of the last. */
    public at: number,
    public end: number,
    /** The receive that it is in and holds, until it has been moved to memory that lasts. */
    public slot: Slot | undefined,
  ) {}

  leaveSlot(): void {
    this.slot?.release();
    this.slot = undefined;
  }
}

/**
 * Memory for small messages to keep. Like `Buffer`'s pool, it is shared and never used twice. It
 * cannot be detached, which would take away a message's neighbours too.
 */
export class Slabs {
  private slab: BufferViews | undefined = undefined;
  private used = 0;

  /** Moves what is left of a run out of its receive. */
  adopt(run: Run): void {
    // The frames begin four bytes in, so that their bodies stay aligned.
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
