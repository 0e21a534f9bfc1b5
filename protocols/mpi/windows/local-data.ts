/** The local side of a window's operations: an array, a strided view or one element. */
import { DatError } from '../../../dat/index.js';
import { checkView, invalidParameter } from '../../../support/arguments.js';
import { lostMemory } from '../errors.js';
import { isStrided, type Strided } from '../strided.js';
import {
  allocate,
  checkInto,
  copy,
  elementSize,
  fitError,
  hasLostMemory,
  holdsBigInts,
  isCompatible,
  isTypedArray,
  nameOf,
  startOf,
  type Type,
  type TypedArray,
} from '../values.js';

export type Into = TypedArray | Strided | undefined;

/** Checks `data`, and returns its elements. They are a new array unless `data` is an array. */
export function elementsOf(type: Type, data: unknown): TypedArray {
  if (isTypedArray(data) && isCompatible(type, data)) return checkView('data', data);
  if (isStrided(data) && isCompatible(type, data.array)) return data.pack();
  const element = holdsBigInts(type) ? 'bigint' : 'number';
  if (typeof data === element) return allocate(type, elementSize(type)).fill(data as never);
  const shown = isStrided(data) ? data.array : data;
  throw invalidParameter('data', `a ${nameOf(type)} or a ${element}`, shown);
}

export const readInto = (into: unknown): Into => (isStrided(into) ? into : checkInto(into));

/** Where an operation puts the `size` bytes that it reads. */
export class Sink {
  /** What to read into. */
  readonly array: TypedArray;
  /** Whether `array` is a new one, and not the application's. */
  readonly isPrivate: boolean;

  /** With `mayFillInPlace`, the operation can cope with an array that loses its memory. */
  constructor(
    type: Type,
    private readonly size: number,
    private readonly into: Into,
    mayFillInPlace: boolean,
  ) {
    if (isStrided(into)) {
      const problem = fitError(type, 0, into.array);
      if (problem !== undefined) throw problem;
      const count = size / elementSize(type);
      if (into.length < count) {
        const message = `into has room for ${into.length} elements, not ${count}`;
        throw new DatError('DAT_LENGTH_ERROR', message);
      }
      this.array = into.allocatePacked(count);
      this.isPrivate = true;
      return;
    }
    const problem = into && fitError(type, size, into);
    if (problem !== undefined) throw problem;
    this.isPrivate = into === undefined || !mayFillInPlace;
    this.array = into && !this.isPrivate ? startOf(into, size) : allocate(type, size);
  }

  /** Returns the call's result, once `array` has been filled. */
  finish(): TypedArray | Strided {
    const { array, into, size } = this;
    if (isStrided(into)) {
      into.unpack(array);
      return into;
    }
    if (into === undefined || !this.isPrivate) return startOf(array, size);
    if (hasLostMemory(into, size)) throw lostMemory();
    return copy(array, startOf(into, size));
  }
}
