import { Buffer } from 'node:buffer';
import { isIndex, Limit, Tag } from './format.js';
import { cacheKey, findKey, MAX_CACHED_KEY } from './key-cache.js';

/** V8 joins strings of up to this length by copying. A longer one is made by a native call. */
const MAX_JOINED_STRING = 12;
const { fromCharCode } = String;
/** The bytes of each view, for native copies. */
const buffers = new WeakMap<DataView, Buffer>();

export function malformed(detail: string): RangeError {
  return new RangeError(`The value has ${detail}`);
}

const truncated = (): RangeError => malformed('too few bytes');

function checkName(key: string): string {
  if (isIndex(key)) throw malformed('an index in place of a name');
  return key;
}

/**
 * Reads the format's tags, numbers and strings from a range of a view. A peer may change the bytes
 * meanwhile, so each tag and length is read once, and checked against the end of the range.
 */
export class Reader {
  private readonly view: DataView;
  private at: number;
  private readonly end: number;

  constructor(view: DataView, at: number, length: number) {
    this.view = view;
    this.at = at;
    this.end = at + length;
  }

  get isAtEnd(): boolean {
    return this.at === this.end;
  }

  readByte(): number {
    const { at } = this;
    if (at >= this.end) throw truncated();
    this.at = at + 1;
    return this.view.getUint8(at);
  }

  readInt32(): number {
    return this.view.getInt32(this.take(4), true);
  }

  readFloat64(): number {
    return this.view.getFloat64(this.take(8), true);
  }

  readBigInt(tag: number): bigint {
    if (tag === Tag.bigIntHex) {
      const digits = this.readString(this.readByte());
      return digits.startsWith('-') ? -BigInt(`0x${digits.slice(1)}`) : BigInt(`0x${digits}`);
    }
    const words = this.readByte();
    if (words < 1 || words > Limit.bigIntWords) throw malformed(`a BigInt of ${words} words`);
    const at = this.take(8 * words);
    let value = this.view.getBigInt64(at, true);
    for (let i = 1; i < words; i++)
      value = (value << 64n) + this.view.getBigUint64(at + 8 * i, true);
    return value;
  }

  readCount(tag: number): number {
    if (tag < Tag.shortString) return tag;
    if (tag !== Tag.uint32) throw malformed(`tag ${tag} in place of a count`);
    return this.readInt32() >>> 0;
  }

  readString(tag: number): string {
    if (tag >= Tag.shortString && tag < Tag.undefined)
      return this.readLatin1(tag - Tag.shortString);
    if (tag === Tag.latin1) return this.readLatin1(this.readCount(this.readByte()));
    if (tag === Tag.utf16) return this.readUtf16(this.readCount(this.readByte()));
    throw malformed(`tag ${tag} in place of a string`);
  }

  /** Reads a key that is no index. Three bytes of the message come before it: see `findKey`. */
  readName(tag: number): string {
    const length = tag - Tag.shortString;
    if (length < 1 || length > MAX_CACHED_KEY) return checkName(this.readString(tag));
    const at = this.take(length);
    return findKey(this.view, at, length) ?? cacheKey(checkName(this.latin1At(at, length)));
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
    const { view } = this;
    if (length > MAX_JOINED_STRING)
      return this.wholeView().toString('latin1', start, start + length);
    if (length <= 6) return shortText(view, start, length);
    return shortText(view, start, 6) + shortText(view, start + 6, length - 6);
  }

  private readUtf16(length: number): string {
    const at = this.take(2 * length);
    return this.wholeView().toString('utf16le', at, at + 2 * length);
  }

  private wholeView(): Buffer {
    const { view } = this;
    let bytes = buffers.get(view);
    if (!bytes || bytes.length < this.end) {
      bytes = Buffer.from(view.buffer, view.byteOffset, view.byteLength);
      if (bytes.length < this.end) throw truncated();
      buffers.set(view, bytes);
    }
    return bytes;
  }

  /** Returns the offset of the next `size` bytes, and moves past them. */
  private take(size: number): number {
    const { at } = this;
    if (size > this.end - at) throw truncated();
    this.at = at + size;
    return at;
  }
}

/** Makes a string of at most six characters, with one allocation. */
function shortText(view: DataView, at: number, length: number): string {
  if (length === 0) return '';
  const a = view.getUint8(at);
  if (length === 1) return fromCharCode(a);
  const b = view.getUint8(at + 1);
  if (length === 2) return fromCharCode(a, b);
  const c = view.getUint8(at + 2);
  if (length === 3) return fromCharCode(a, b, c);
  const d = view.getUint8(at + 3);
  if (length === 4) return fromCharCode(a, b, c, d);
  const e = view.getUint8(at + 4);
  if (length === 5) return fromCharCode(a, b, c, d, e);
  return fromCharCode(a, b, c, d, e, view.getUint8(at + 5));
}
