import { Buffer } from 'node:buffer';
import { undetachableBuffer } from '../../support/forbid-transfer.js';

const PRIVATE_SIZE = 16384;
/** An undetachable slab is slow to make, so each exposed slab is twice the size of the one before. */
const MIN_EXPOSED_SIZE = 8192;
const MAX_EXPOSED_SIZE = 65536;
const MAX_CARVED = 4096;
const ALIGNMENT = 8;

/** The least that a message is charged in a buffer: about the heap that its objects take. */
const MIN_COST = 256;

export const costOf = (length: number): number => (length > MIN_COST ? length : MIN_COST);

/**
 * Copies messages, packing the small ones into shared buffers. Each socket or connection has its
 * own, unlike Node's pool, so that a few unread messages cannot pin the memory of many that were
 * read elsewhere.
 */
export class Slab {
  private buffer = new ArrayBuffer(0);
  private size = 0;
  private used = 0;

  /**
   * `'exposed'` copies go to the application, where transferring one must not detach its
   * neighbours.
   */
  constructor(private readonly visibility: 'private' | 'exposed') {}

  copy(bytes: Uint8Array): Buffer {
    const { length } = bytes;
    const copy = length > MAX_CARVED ? Buffer.allocUnsafeSlow(length) : this.carve(length);
    if (length > 0) copy.set(bytes);
    return copy;
  }

  private carve(length: number): Buffer {
    if (this.used + length >= this.size) this.renew();
    const carved = Buffer.from(this.buffer, this.used, length);
    this.used += (length + ALIGNMENT - 1) & -ALIGNMENT;
    return carved;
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
