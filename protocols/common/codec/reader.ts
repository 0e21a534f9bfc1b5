import { Buffer } from 'node:buffer';
import { Tag } from './format.js';

/** V8 joins strings of up to this length by copying. A longer one is made by a native call. */
const MAX_JOINED_STRING = 12;
const MAX_CACHED_KEY = 32;
const KEY_CACHE_SIZE = 1024;
/** Recent keys, by a hash of their bytes. V8 need not hash and intern these again. */
const keyCache = new Array<string>(KEY_CACHE_SIZE).fill('');
const { fromCharCode } = String;

export function malformed(detail: string): RangeError {
  return new RangeError(`The value has ${detail}`);
}

/**
 * Reads the format's tags, numbers and strings from a range of a view. A peer may change the bytes
 * meanwhile, so each tag and length is read once, and checked against the end of the range.
 */
export class Reader {
  private readonly view: DataView;
  private at: number;
  private readonly end: number;
  /** The whole view, for native copies. It is made when first needed. */
  private bytes: Buffer | undefined;

  constructor(view: DataView, at: number, length: number) {
    this.view = view;
    this.at = at;
    this.end = at + length;
    this.bytes = undefined;
  }

  get isAtEnd(): boolean {
    return this.at === this.end;
  }

  readByte(): number {
    return this.view.getUint8(this.take(1));
  }

  readInt32(): number {
    return this.view.getInt32(this.take(4), true);
  }

  readFloat64(): number {
    return this.view.getFloat64(this.take(8), true);
  }

  readBigInt64(): bigint {
    return this.view.getBigInt64(this.take(8), true);
  }

  readCount(tag: number): number {
    if (tag < Tag.shortString) return tag;
    if (tag !== Tag.uint32) throw malformed(`tag ${tag} in place of a count`);
    return this.readInt32() >>> 0;
  }

  readString(tag: number): string {
    if (tag >= Tag.shortString && tag < Tag.undefined) return this.readLatin1(tag - Tag.shortString);
    if (tag === Tag.latin1) return this.readLatin1(this.readCount(this.readByte()));
    if (tag === Tag.utf16) return this.readUtf16(this.readCount(this.readByte()));
    throw malformed(`tag ${tag} in place of a string`);
  }

  /** Like `readString`, but quicker for a string that comes often. */
  readKey(tag: number): string {
    const length = tag - Tag.shortString;
    if (length < 0 || length > MAX_CACHED_KEY) return this.readString(tag);
    const { view } = this;
    const at = this.take(length);
    let hash = length;
    for (let i = 0; i < length; i++) hash = (Math.imul(hash, 31) + view.getUint8(at + i)) | 0;
    const slot = hash & (KEY_CACHE_SIZE - 1);
    const cached = keyCache[slot];
    if (cached.length === length) {
      let same = 0;
      while (same < length && cached.charCodeAt(same) === view.getUint8(at + same)) same++;
      if (same === length) return cached;
    }
    return (keyCache[slot] = this.latin1At(at, length));
  }

  /** Reads a count of bytes, and returns those bytes in place. */
  readBytes(): Uint8Array {
    const length = this.readCount(this.readByte());
    const at = this.take(length);
    const bytes = this.wholeView();
    return new Uint8Array(bytes.buffer, bytes.byteOffset + at, length);
  }

  private readLatin1(length: number): string {
    return this.latin1At(this.take(length), length);
  }

  private latin1At(start: number, length: number): string {
    const end = start + length;
    if (length > MAX_JOINED_STRING) return this.wholeView().toString('latin1', start, end);
    const { view } = this;
    let text = '';
    let at = start;
    for (; at + 4 <= end; at += 4) {
      const word = view.getInt32(at, true);
      text += fromCharCode(word & 0xff, (word >> 8) & 0xff, (word >> 16) & 0xff, word >>> 24);
    }
    if (at === end) return text;
    const first = view.getUint8(at);
    if (at + 1 === end) return text + fromCharCode(first);
    const second = view.getUint8(at + 1);
    if (at + 2 === end) return text + fromCharCode(first, second);
    return text + fromCharCode(first, second, view.getUint8(at + 2));
  }

  private readUtf16(length: number): string {
    const at = this.take(2 * length);
    return this.wholeView().toString('utf16le', at, at + 2 * length);
  }

  private wholeView(): Buffer {
    const { view } = this;
    return (this.bytes ??= Buffer.from(view.buffer, view.byteOffset, view.byteLength));
  }

  /** Returns the offset of the next `size` bytes, and moves past them. */
  private take(size: number): number {
    const { at } = this;
    if (size > this.end - at) throw malformed('too few bytes');
    this.at = at + size;
    return at;
  }
}
