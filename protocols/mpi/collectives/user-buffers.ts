import { isGone } from '../../../support/arguments.js';
import { isTypedArray, type TypedArray } from '../values.js';

/** The caller's arrays that one collective uses, each with the length that it had at the call. */
export class UserBuffers {
  private entries: { readonly array: TypedArray; readonly length: number }[] | undefined =
    undefined;

  /**
   * Records a typed array, and returns `value`. Other values are ignored, since the call copies
   * them.
   */
  add<T>(value: T): T {
    if (isTypedArray(value)) (this.entries ??= []).push({ array: value, length: value.length });
    return value;
  }

  /** Whether any of the arrays has been detached or resized. */
  get hasLostMemory(): boolean {
    if (this.entries === undefined) return false;
    for (const { array, length } of this.entries) {
      if (array.length !== length || (length === 0 && isGone(array))) return true;
    }
    return false;
  }
}
