import { Buffer } from 'node:buffer';
import { isIndex, Limit, Tag } from './format.js';

/** A longer string is copied by a native call, which costs as much as this many characters. */
const MAX_LOOPED_STRING = 40;
const BEYOND_LATIN1 = /[^\0-\xff]/;
/** Room for the tags that follow a long string or array, so that they cause no second copy. */
const SPARE_BYTES = 1024;

const KEY_SLOTS = 256;
const KEY_BYTES = 16;
/** Short keys, and the four words that hold the tag and characters of each. All start as ''. */
const recentKeys = new Array<string>(KEY_SLOTS).fill('');
const recentWords = new Int32Array(4 * KEY_SLOTS).fill(Tag.shortString);

/** Writes the format's tags, numbers and strings to a buffer, or to a larger one if need be. */
export class Writer {
  /** The bytes written so far. */
  length = 0;
  bytes: Buffer;
  #view: DataView;
  #capacity: number;

  constructor(bytes: Buffer) {
    this.bytes = bytes;
    this.#view = new DataView(bytes.buffer);
    this.#capacity = bytes.length;
  }

  /** Continues in another buffer, which must span the whole of its ArrayBuffer. */
  moveTo(bytes: Buffer): void {
    this.bytes = bytes;
    this.#view = new DataView(bytes.buffer);
    this.#capacity = bytes.length;
  }

  writeByte(byte: number): void {
    const at = this.length;
    if (at === this.#capacity) this.#grow(at + 1);
    this.bytes[at] = byte;
    this.length = at + 1;
  }

  writeCount(count: number): void {
    if (count < Tag.shortString) {
      this.writeByte(count);
      return;
    }
    if (count > Limit.count) throw new RangeError(`${count} bytes are too many for one array`);
    const at = this.#claim(5);
    this.bytes[at] = Tag.uint32;
    this.#view.setUint32(at + 1, count, true);
  }

  writeNumber(value: number): void {
    const at = this.#claim(9);
    const view = this.#view;
    const integer = value | 0;
    if (integer !== value || (integer === 0 && 1 / value < 0)) {
      view.setUint8(at, Tag.float64);
      view.setFloat64(at + 1, value, true);
    } else if (integer >>> 0 < Tag.shortString) {
      view.setUint8(at, integer);
      this.length = at + 1;
    } else {
      view.setUint8(at, Tag.int32);
      view.setInt32(at + 1, integer, true);
      this.length = at + 5;
    }
  }

  writeFloat64(value: number): void {
    const at = this.#claim(8);
    this.#view.setFloat64(at, value, true);
  }

  writeBigInt(value: bigint): void {
    let words = 1;
    while (BigInt.asIntN(64 * words, value) !== value) {
      if (++words <= Limit.bigIntWords) continue;
      this.writeByte(Tag.bigIntHex);
      this.writeString(value.toString(16));
      return;
    }
    this.writeByte(Tag.bigIntWords);
    this.writeByte(words);
    const at = this.#claim(8 * words);
    let rest = value;
    for (let i = words - 1; i > 0; i--, rest >>= 64n)
      this.#view.setBigInt64(at + 8 * i, rest, true);
    this.#view.setBigInt64(at, rest, true);
  }

  writeString(text: string): void {
    const { length } = text;
    if (length > MAX_LOOPED_STRING) {
      this.#writeLongString(text);
      return;
    }
    const at = this.#claim(1 + length);
    const { bytes } = this;
    bytes[at] = Tag.shortString + length;
    let bits = 0;
    for (let i = 0; i < length; i++) {
      const code = text.charCodeAt(i);
      bits |= code;
      bytes[at + 1 + i] = code;
    }
    if (bits <= 0xff) return;
    this.length = at;
    this.#writeUtf16(text);
  }

  writeKey(key: string): void {
    if (isIndex(key)) this.writeCount(+key);
    else this.writeString(key);
  }

  /**
   * Like `writeKey`, but copies the bytes of the key that was last written with this `hint`, if it
   * is the same key. Any hint is correct; a good one depends on the key's place in its object.
   */
  writeLikelyKey(key: string, hint: number): void {
    const slot = hint & (KEY_SLOTS - 1);
    const at = this.#claim(KEY_BYTES);
    const view = this.#view;
    const word = 4 * slot;
    if (recentKeys[slot] !== key) {
      this.#writeNewKey(key, slot, at);
      return;
    }
    view.setInt32(at, recentWords[word], true);
    view.setInt32(at + 4, recentWords[word + 1], true);
    view.setInt32(at + 8, recentWords[word + 2], true);
    view.setInt32(at + 12, recentWords[word + 3], true);
    this.length = at + 1 + key.length;
  }

  /** Writes consecutive elements of an array. */
  writeStrings(strings: string[]): void {
    if (strings.length === 1) {
      this.writeString(strings[0]);
      return;
    }
    this.writeByte(Tag.stringRun);
    this.writeCount(strings.length);
    this.writeString(strings.join(''));
    for (let i = 0; i < strings.length; i++) this.writeCount(strings[i].length);
  }

  /** Writes the count of bytes, then the bytes. */
  writeBytes(source: Uint8Array): void {
    this.writeCount(source.length);
    const at = this.#claim(source.length);
    this.bytes.set(source, at);
  }

  #writeNewKey(key: string, slot: number, at: number): void {
    this.length = at;
    this.writeKey(key);
    if (key.length >= KEY_BYTES || this.bytes[at] !== Tag.shortString + key.length) return;
    // The padding is copied too, and no bytes of this message may reach another.
    for (let i = this.length; i < at + KEY_BYTES; i++) this.bytes[i] = 0;
    for (let i = 0; i < 4; i++) recentWords[4 * slot + i] = this.#view.getInt32(at + 4 * i, true);
    recentKeys[slot] = key;
  }

  #writeLongString(text: string): void {
    if (BEYOND_LATIN1.test(text)) {
      this.#writeUtf16(text);
      return;
    }
    this.writeByte(Tag.latin1);
    this.writeCount(text.length);
    const at = this.#claim(text.length);
    this.bytes.write(text, at, text.length, 'latin1');
  }

  #writeUtf16(text: string): void {
    const { length } = text;
    this.writeByte(Tag.utf16);
    this.writeCount(length);
    const at = this.#claim(2 * length);
    if (length > MAX_LOOPED_STRING) this.bytes.write(text, at, 2 * length, 'utf16le');
    else
      for (let i = 0; i < length; i++) this.#view.setUint16(at + 2 * i, text.charCodeAt(i), true);
  }

  /** Returns the offset of `size` more bytes. Read `bytes` only afterwards, since it may change. */
  #claim(size: number): number {
    const at = this.length;
    if (at + size > this.#capacity) this.#grow(at + size);
    this.length = at + size;
    return at;
  }

  /** The new buffer is zeroed, because a peer may be allowed to read the whole of it. */
  #grow(needed: number): void {
    const larger = Buffer.alloc(Math.max(needed + SPARE_BYTES, 2 * this.#capacity));
    this.bytes.copy(larger, 0, 0, this.length);
    this.moveTo(larger);
  }
}
