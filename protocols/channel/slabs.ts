/**
 * Memory for the eager messages that have arrived. They are queued as frames, a length and then the
 * body, so none needs an object until it is delivered.
 */
import { BufferViews } from '../../support/buffer-views.js';
import { hasDetachKey, undetachableBuffer } from '../../support/forbid-transfer.js';
import { FRAME_HEADER, type BorrowedBuffer } from '../messaging/index.js';

/**
 * Slabs double in size: a small first one suits an idle channel, and large ones mean fewer
 * allocations.
 */
const FIRST_SLAB_SIZE = 1 << 13;
const LAST_SLAB_SIZE = 1 << 16;
/**
 * A longer message that is kept gets a buffer of its own. Where only a full collection frees a
 * slab, that is quicker from about 1 KiB.
 */
const MAX_SHARED = hasDetachKey ? Infinity : 1024;

/**
 * As in `Buffer`'s pool, messages share a slab. Its `ArrayBuffer` cannot be transferred, since that
 * would destroy the other messages in it.
 */
class Slab implements BorrowedBuffer {
  readonly block: BufferViews;
  readonly size: number;
  /** The offset for the next frame. */
  used = FRAME_HEADER;
  /** A reference count of batches and borrowed messages. */
  holders = 0;
  /** Whether the application may keep a message in it. If so, it is never reused. */
  isKept = false;

  constructor(
    private readonly slabs: Slabs,
    minSize: number,
  ) {
    this.block = new BufferViews(new Uint8Array(undetachableBuffer(minSize)));
    this.size = this.block.bytes.length;
  }

  /** Returns a range for the application to keep. */
  keep(at: number, length: number): Uint8Array {
    const bytes = this.block.range(at, length);
    if (length > MAX_SHARED) return new Uint8Array(bytes);
    this.isKept = true;
    return bytes;
  }

  release(): void {
    if (--this.holders === 0 && !this.isKept) this.slabs.recycle(this);
  }
}

/** Consecutive eager messages in one slab. */
export class Batch {
  /** The offset of the next frame to deliver, and the offset at which the last one ends. */
  at: number;
  end: number;

  constructor(readonly slab: Slab) {
    this.at = this.end = slab.used;
    slab.holders++;
  }
}

export class Slabs {
  private current: Slab | undefined = undefined;
  /** Slabs to use again. They never outnumber those that were in use at once. */
  private readonly spares: Slab[] = [];

  /** Returns a slab with room for a frame that takes `span` bytes. */
  withRoomFor(span: number): Slab {
    const { current } = this;
    if (current !== undefined && current.used + span <= current.size) return current;
    const size = Math.min(current ? 2 * current.size : FIRST_SLAB_SIZE, LAST_SLAB_SIZE);
    return (this.current =
      this.spares.pop() ?? new Slab(this, Math.max(size, FRAME_HEADER + span)));
  }

  recycle(slab: Slab): void {
    slab.used = FRAME_HEADER;
    const isSpare = slab !== this.current && slab.size === LAST_SLAB_SIZE;
    if (isSpare && this.current !== undefined) this.spares.push(slab);
  }

  /** Leaves the slabs to the garbage collector. */
  trim(): void {
    this.current = undefined;
    this.spares.length = 0;
  }
}
