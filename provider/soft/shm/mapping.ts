import type { Block } from '../../../ffi/memory/copy.js';
import { Pages } from '../../../ffi/memory/memory.js';

/**
 * A mapping of part of a memfd, which is never exposed to the application. It must not be accessed
 * after `unmap`.
 */
export class Mapping implements Block {
  readonly address: number;
  readonly bytes: Uint8Array;
  readonly view: DataView;
  readonly words: Int32Array;
  private readonly pages: Pages;

  constructor(descriptor: number, offset: number, length: number) {
    this.pages = new Pages(length, { descriptor, offset });
    this.address = this.pages.address;
    this.bytes = this.pages.bytes;
    this.view = new DataView(this.bytes.buffer);
    this.words = new Int32Array(this.bytes.buffer, 0, Math.floor(length / 4));
  }

  discard(offset: number, length: number): void {
    this.pages.discard(offset, length);
  }

  unmap(): void {
    this.pages.release();
  }
}
