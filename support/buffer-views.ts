/** Up to this length, a loop costs less than creating the view that `set` needs. */
const MAX_WORD_LOOP = 192;
const MAX_BYTE_LOOP = 32;

/** The views of one range of memory, made once since views are costly. */
export class BufferViews {
  readonly view: DataView;
  readonly words: Int32Array;
  readonly buffer: ArrayBufferLike;
  /** The offset of `bytes` in `buffer`. */
  readonly start: number;

  /** `bytes` must be 8-byte aligned. */
  constructor(readonly bytes: Uint8Array) {
    this.buffer = bytes.buffer;
    this.start = bytes.byteOffset;
    this.view = new DataView(this.buffer, this.start, bytes.length);
    this.words = new Int32Array(this.buffer, this.start, bytes.length >> 2);
  }

  /** Like `bytes.subarray`, but several times faster. */
  range(at: number, length: number): Uint8Array {
    return new Uint8Array(this.buffer, this.start + at, length);
  }

  /** Copies a range to the start of `target`. */
  copyOut(at: number, length: number, target: Uint8Array): void {
    const { bytes } = this;
    if (length > MAX_BYTE_LOOP) target.set(this.range(at, length));
    else for (let i = 0; i < length; i++) target[i] = bytes[at + i];
  }

  /** Copies between offsets that are multiples of 4. It may round `length` up to one too. */
  copyWords(at: number, length: number, target: BufferViews, to: number): void {
    if (length > MAX_WORD_LOOP) {
      target.bytes.set(this.range(at, length), to);
      return;
    }
    const source = this.words;
    const sink = target.words;
    for (let i = at >> 2, j = to >> 2, end = (at + length + 3) >> 2; i < end; i++, j++) {
      sink[j] = source[i];
    }
  }
}
