import { isGone, lengthNow } from '../../../support/arguments.js';
import { isStrided, type Strided } from '../strided.js';
import { checkInto, isTypedArray, rangeOf, type TypedArray } from '../values.js';

interface Entry {
  readonly array: TypedArray;
  readonly length: number;
  readonly next: Entry | undefined;
}

/** A contiguous array that receives in place of a strided view. */
interface Staging {
  readonly view: Strided;
  readonly packed: TypedArray;
  /** The view's element at which `packed` starts, or `undefined` if the result may be shorter. */
  readonly start: number | undefined;
}

/** How many elements of `into` a collective with this result has written. */
function countOf(result: unknown): number {
  if (Array.isArray(result)) return result.reduce<number>((sum, each) => sum + countOf(each), 0);
  return isTypedArray(result) ? result.length : Number(result !== undefined);
}

/** The caller's arrays that one collective uses, each with the length that it had at the call. */
export class UserBuffers {
  private first: Entry | undefined = undefined;
  private stagings: Staging[] | undefined = undefined;

  /**
   * Records a typed array, and returns `value`. Other values are ignored, since the call copies
   * them.
   */
  add<T>(value: T): T {
    if (isTypedArray(value))
      this.first = { array: value, length: lengthNow(value), next: this.first };
    return value;
  }

  /** Like `add`, for data to send. For a strided view, it returns a contiguous copy. */
  addData(data: unknown): unknown {
    return isStrided(data) ? data.pack() : this.add(data);
  }

  /** Checks and records `into`. For a strided view, it returns an array to receive in its place. */
  addInto(into: unknown): TypedArray | undefined {
    if (into === undefined) return undefined;
    return isStrided(into) ? this.stage(into) : this.add(checkInto(into));
  }

  /**
   * Returns an array for `count` elements of a view from `start`, which the collective must fill.
   * With no range it is for the whole view, and the collective may fill only its start.
   */
  stage(view: Strided, start?: number, count?: number): TypedArray {
    const packed = view.allocatePacked(count);
    this.add(view.array);
    (this.stagings ??= []).push({ view, packed, start });
    return packed;
  }

  /** Moves what a collective has received to the strided views that it was meant for. */
  unpackViews(result: unknown): void {
    if (this.stagings === undefined) return;
    for (const { view, packed, start } of this.stagings) {
      view.unpack(start === undefined ? rangeOf(packed, 0, countOf(result)) : packed, start);
    }
  }

  /** Whether any of the arrays lies in this buffer. */
  has(buffer: ArrayBufferLike): boolean {
    let entry = this.first;
    while (entry !== undefined && entry.array.buffer !== buffer) entry = entry.next;
    return entry !== undefined;
  }

  /** Whether any of the arrays has been detached or resized. */
  get hasLostMemory(): boolean {
    for (let entry = this.first; entry !== undefined; entry = entry.next) {
      const { array, length } = entry;
      if (lengthNow(array) !== length || (length === 0 && isGone(array))) return true;
    }
    return false;
  }
}
