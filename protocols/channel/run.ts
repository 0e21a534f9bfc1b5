/** Small messages wait as they came, in runs of frames, so that each costs nothing until taken. */
import { markAsUntransferable } from 'node:worker_threads';
import { copyOut, uninitialised } from './copy.js';
import type { Slot } from './packet-reader.js';
import { Block, FRAME_HEADER } from './wire.js';

const SLAB_SIZE = 8192;

export class Run {
  constructor(
    public block: Block,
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

/** Memory for small messages to keep. Like `Buffer`'s pool, it is shared and never used twice. */
export class Slabs {
  private slab: Block | undefined = undefined;
  private used = 0;

  /** Moves what is left of a run out of its receive. */
  adopt(run: Run): void {
    // The frames begin four bytes in, so that their bodies stay aligned.
    const from = run.at - FRAME_HEADER;
    const length = run.end - from;
    let block = this.slab;
    let at = this.used;
    if (length > SLAB_SIZE / 2) {
      block = shared(uninitialised(length));
      at = 0;
    } else {
      if (block === undefined || at + length > SLAB_SIZE) {
        block = this.slab = shared(new ArrayBuffer(SLAB_SIZE));
        at = 0;
      }
      this.used = (at + length + 7) & ~7;
    }
    copyOut(block.bytes, at, run.block, from, length);
    run.block = block;
    run.at = at + FRAME_HEADER;
    run.end = at + length;
    run.leaveSlot();
  }
}

/** Transferring one message's buffer must not take away its neighbours. */
function shared(buffer: ArrayBufferLike): Block {
  markAsUntransferable(buffer);
  return new Block(buffer);
}
