import { Buffer } from 'node:buffer';
import { undetachableBuffer } from '../../support/forbid-transfer.js';

/** The size of each backing buffer of a `'private'` slab, whose copies stay inside the library. */
const PRIVATE_SIZE = 16384;
/**
 * The size range for the backing buffers of an `'exposed'` slab, whose copies go to the
 * application. Those buffers are protected against transfer, which is slow, so each is twice the
 * size of the last.
 */
const MIN_EXPOSED_SIZE = 8192;
const MAX_EXPOSED_SIZE = 65536;
/** The longest message that is packed into a backing buffer. A longer one gets its own buffer. */
const MAX_PACKED_LENGTH = 4096;
const ALIGNMENT = 8;

/**
 * The fewest bytes that a message counts against a socket's send or receive buffer size: about the
 * heap that its objects take.
 */
const MIN_COST = 256;

export const costOf = (length: number): number => (length > MIN_COST ? length : MIN_COST);

/**
 * A bump allocator for copies of messages, which packs the small ones into shared `ArrayBuffer`s.
 * Each socket and connection has its own. With one pool for all, a few unread messages would keep
 * other sockets' consumed messages from being garbage-collected.
 */
export class Slab {
  private buffer = new ArrayBuffer(0);
  private size = 0;
  private used = 0;

  /**
   * With `'exposed'` the backing buffers cannot be detached, so an application that transfers one
   * message cannot empty the others in its buffer.
   */
  constructor(private readonly visibility: 'private' | 'exposed') {}

  copy(bytes: Uint8Array): Buffer {
    const { length } = bytes;
    const copy =
      length > MAX_PACKED_LENGTH ? Buffer.allocUnsafeSlow(length) : this.allocate(length);
    if (length > 0) copy.set(bytes);
    return copy;
  }

  private allocate(length: number): Buffer {
    if (this.used + length >= this.size) this.renew();
    const view = Buffer.from(this.buffer, this.used, length);
    this.used += (length + ALIGNMENT - 1) & -ALIGNMENT;
    return view;
  }

  private renew(): void {
    this.buffer =
      this.visibility === 'private'
        ? new ArrayBuffer(PRIVATE_SIZE)
        : undetachableBuffer(Math.min(Math.max(2 * this.size, MIN_EXPOSED_SIZE), MAX_EXPOSED_SIZE));
    this.size = this.buffer.byteLength;
    this.used = 0;
  }
}
