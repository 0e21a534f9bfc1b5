import { engine } from '../../runtime/engine.js';
import { BufferViews } from '../../support/buffer-views.js';
import { Fifo } from '../../support/fifo.js';
import { uninitialised } from './copy.js';
import type { Transport } from './transport.js';
import { FRAME_HEADER, FrameKind, frameSpan } from './wire.js';

const CHUNK_SIZE = 1 << 16;

class Chunk {
  readonly block = new BufferViews(new Uint8Array(uninitialised(CHUNK_SIZE)));
  /** The offsets of the oldest frame, and of the next. */
  head = FRAME_HEADER;
  tail = FRAME_HEADER;
}

/**
 * Copies of eager messages that have credit, but no room in the transport: a socket's send buffer.
 * They are kept as frames, so a message needs no object. They keep the process alive.
 */
export class SendBuffer {
  count = 0;
  bytes = 0;
  private readonly chunks = new Fifo<Chunk>();
  private newest: Chunk | undefined = undefined;

  /** The memory of the message that `add` last returned. */
  get block(): BufferViews {
    return (this.newest as Chunk).block;
  }

  /** Whether a message of this length needs a new chunk. */
  isFullFor(length: number): boolean {
    return this.newest === undefined || this.newest.tail + frameSpan(length) > CHUNK_SIZE;
  }

  /** Adds a message, and returns the offset in `block` for the caller to fill. */
  add(length: number): number {
    if (this.isFullFor(length)) this.chunks.push((this.newest = new Chunk()));
    const chunk = this.newest as Chunk;
    const at = chunk.tail;
    chunk.block.words[at >> 2] = length;
    chunk.tail += frameSpan(length);
    if (this.count++ === 0) engine.hold();
    this.bytes += length;
    return at + FRAME_HEADER;
  }

  /** Adds as many messages to the transport as it has room for. */
  moveTo(transport: Transport): void {
    if (this.count === 0) return;
    while (this.count > 0) {
      const chunk = this.chunks.at(0);
      const length = chunk.block.words[chunk.head >> 2];
      const to = transport.add(FrameKind.message, length);
      if (to === -1) return;
      // An exact copy, since the padding is uninitialised memory.
      const at = chunk.head + FRAME_HEADER;
      if (length % 8 === 0) chunk.block.copyAligned(at, length, transport.block, to);
      else transport.block.bytes.set(chunk.block.range(at, length), to);
      chunk.head += frameSpan(length);
      this.count--;
      this.bytes -= length;
      if (chunk.head === chunk.tail) this.chunks.shift();
    }
    this.newest = undefined;
    engine.release();
  }

  clear(): void {
    if (this.count > 0) engine.release();
    this.chunks.clear();
    this.newest = undefined;
    this.count = this.bytes = 0;
  }
}
