/** Up to this length, a loop costs less than creating the view that `set` needs. */
const MAX_ALIGNED_LOOP = 256;
const MAX_BYTE_LOOP = 32;

// eslint-disable-next-line @typescript-eslint/unbound-method -- It is used through `call`.
const { set } = Uint8Array.prototype;

/** `target.set(source, index)` for typed arrays of any one type. Node 20 looks `set` up slowly. */
export const setElements = (
  target: ArrayBufferView,
  source: ArrayBufferView,
  index: number,
): void => set.call(target, source as Uint8Array, index);

/** The views of one range of memory, made once since views are costly. */
export class BufferViews {
  readonly view: DataView;
  readonly words: Int32Array;
  readonly doubles: Float64Array;
  private readonly longs: BigInt64Array;
  readonly buffer: ArrayBufferLike;
  /** The offset of `bytes` in `buffer`. */
  readonly start: number;

  /** `bytes` must be 8-byte aligned. */
  constructor(readonly bytes: Uint8Array) {
    this.buffer = bytes.buffer;
    this.start = bytes.byteOffset;
    this.view = new DataView(this.buffer, this.start, bytes.length);
    this.words = new Int32Array(this.buffer, this.start, bytes.length >> 2);
    this.doubles = new Float64Array(this.buffer, this.start, bytes.length >> 3);
    this.longs = new BigInt64Array(this.buffer, this.start, bytes.length >> 3);
  }

  /** Like `bytes.subarray`, but several times faster. */
  range(at: number, length: number): Uint8Array {
    return new Uint8Array(this.buffer, this.start + at, length);
  }

  /** Copies a range to the start of `target`. */
  copyOut(at: number, length: number, target: Uint8Array): void {
    const { bytes } = this;
    if (length > MAX_BYTE_LOOP) setElements(target, this.range(at, length), 0);
    else for (let i = 0; i < length; i++) target[i] = bytes[at + i];
  }

  /** Copies between offsets that are multiples of 8. It may round `length` up to one too. */
  copyAligned(at: number, length: number, target: BufferViews, to: number): void {
    if (length > MAX_ALIGNED_LOOP) {
      setElements(target.bytes, this.range(at, length), to);
      return;
    }
    const source = this.longs;
    const sink = target.longs;
    const end = (at + length + 7) >> 3;
    let i = at >> 3;
    let j = to >> 3;
    // V8 checks both arrays again in each iteration, so one of them copies four elements.
    for (; i + 4 <= end; i += 4, j += 4) {
      const first = source[i];
      const second = source[i + 1];
      const third = source[i + 2];
      const fourth = source[i + 3];
      sink[j] = first;
      sink[j + 1] = second;
      sink[j + 2] = third;
      sink[j + 3] = fourth;
    }
    for (; i < end; i++, j++) sink[j] = source[i];
  }
}
