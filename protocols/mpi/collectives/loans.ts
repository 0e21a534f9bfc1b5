import { isGone } from '../../../support/arguments.js';
import { isTypedArray, type TypedArray } from '../values.js';

/** The caller's arrays that one collective uses, each with the length that it had at the call. */
export class Loans {
  private entries: { readonly array: TypedArray; readonly length: number }[] | undefined =
    undefined;

  /** Returns the value. Anything but a typed array is ignored, since the call copies it. */
  add<T>(value: T): T {
    if (isTypedArray(value)) (this.entries ??= []).push({ array: value, length: value.length });
    return value;
  }

  /** Whether one of them has been detached or resized. */
  get isBroken(): boolean {
    if (this.entries === undefined) return false;
    for (const { array, length } of this.entries) {
      if (array.length !== length || (length === 0 && isGone(array))) return true;
    }
    return false;
  }
}
