/** Views of elements that are not contiguous: MPI_Type_vector and MPI_Type_create_subarray. */
import { DatError } from '../../dat/index.js';
import { checkInteger, invalidParameter, readOptions } from '../../support/arguments.js';
import { setElements } from '../../support/buffer-views.js';
import { lostMemory } from './errors.js';
import {
  allocate,
  checkArray,
  hasLostMemory,
  MAX_LENGTH,
  type TypedArray,
  typeOf,
} from './values.js';

/**
 * All three count elements. The element at the indexes `i, j` is
 * `array[offset + i * strides[0] + j * strides[1]]`.
 */
export interface StridedOptions {
  /** The first element; 0 by default. */
  readonly offset?: number;
  /** How many elements there are along each axis. The last axis varies fastest. */
  readonly shape: readonly number[];
  /** The distance between neighbours along each axis. It may be negative. */
  readonly strides: readonly number[];
}

const MAX_AXES = 32;
/** From this many words, `set` copies a contiguous run faster than a loop. */
const MIN_RUN = 48;

/** The serialiser's error for a symbol quotes its description. */
const NOT_A_VALUE = Symbol('a strided view, which cannot be part of another value');

type Words = Uint8Array | Uint16Array | Int32Array;

interface Axis {
  readonly count: number;
  readonly stride: number;
}

const ONE: Axis = { count: 1, stride: 1 };

/** Integers keep the bits of a NaN, and need no bigints. An 8-byte element is two words. */
function wordsOf(
  { buffer, byteOffset, BYTES_PER_ELEMENT: size }: TypedArray,
  bytes: number,
): Words {
  if (size === 1) return new Uint8Array(buffer, byteOffset, bytes);
  return size === 2
    ? new Uint16Array(buffer, byteOffset, bytes / 2)
    : new Int32Array(buffer, byteOffset, bytes / 4);
}

/**
 * Some elements of a typed array, which `strided` has chosen. A call sends them, or receives into
 * them, as if they were a typed array of `length` elements.
 */
export class Strided<T extends TypedArray = TypedArray> {
  /** Makes every serialiser refuse the view, where it would otherwise send the whole array. */
  private readonly brand = NOT_A_VALUE;
  readonly array: T;
  /** How many elements the view has. */
  readonly length: number;
  private readonly offset: number;
  /** At least one, outermost first. */
  private readonly axes: readonly Axis[];
  /** How many bytes `array` must have. */
  private readonly extent: number;
  private readonly words: Words;

  /** @internal */
  constructor(array: T, offset: number, axes: readonly Axis[], length: number, end: number) {
    this.array = array;
    this.length = length;
    this.offset = offset;
    this.axes = axes;
    this.extent = end * array.BYTES_PER_ELEMENT;
    this.words = wordsOf(array, this.extent);
    Object.freeze(this);
  }

  /** @internal Returns an array that `unpack` can take. */
  allocatePacked(length = this.length): TypedArray {
    this.checkMemory();
    return allocate(typeOf(this.array), length * this.array.BYTES_PER_ELEMENT);
  }

  /** @internal Returns a contiguous copy of the elements: MPI_Pack. */
  pack(): TypedArray {
    const packed = this.allocatePacked();
    this.copy(packed, 0, true);
    return packed;
  }

  /**
   * @internal Writes `packed` to the view's elements from the index `start`, and leaves the others
   * alone: MPI_Unpack. The caller guarantees that `packed` has the view's type, and fits.
   */
  unpack(packed: TypedArray, start = 0): void {
    this.checkMemory();
    this.copy(packed, start, false);
  }

  private checkMemory(): void {
    if (hasLostMemory(this.array, this.extent)) throw lostMemory();
  }

  private copy(packed: TypedArray, start: number, isPacking: boolean): void {
    const { length } = packed;
    if (length === 0) return;
    const { axes, words } = this;
    const width = packed.BYTES_PER_ELEMENT === 8 ? 2 : 1;
    const dense = wordsOf(packed, length * packed.BYTES_PER_ELEMENT);
    const { count: columns, stride } = axes[axes.length - 1];
    const { count: rows, stride: rowStride } = axes.length > 1 ? axes[axes.length - 2] : ONE;
    let column = start % columns;
    // Finding an element takes divisions, so it is done once for each plane of the last two axes.
    for (let done = 0; done < length;) {
      let rowStart = this.indexOf(start + done - column);
      let row = Math.floor((start + done) / columns) % rows;
      for (; row < rows && done < length; row++, rowStart += rowStride, column = 0) {
        const count = Math.min(columns - column, length - done);
        const at = (rowStart + column * stride) * width;
        if (isPacking) copyRow(words, at, stride * width, dense, done * width, width, count, width);
        else copyRow(dense, done * width, width, words, at, stride * width, count, width);
        done += count;
      }
    }
  }

  /** Returns the index in `array` of one of the view's elements. */
  private indexOf(element: number): number {
    const { axes } = this;
    let index = this.offset;
    for (let axis = axes.length - 1; element > 0; axis--) {
      const { count, stride } = axes[axis];
      index += (element % count) * stride;
      element = Math.floor(element / count);
    }
    return index;
  }
}

/** Copies `count` elements of `width` words each. The steps are in words. */
function copyRow(
  from: Words,
  source: number,
  sourceStep: number,
  to: Words,
  target: number,
  targetStep: number,
  count: number,
  width: number,
): void {
  if (sourceStep === width && targetStep === width && count * width >= MIN_RUN) {
    setElements(to, from.subarray(source, source + count * width), target);
    return;
  }
  for (let i = 0; i < count; i++, source += sourceStep, target += targetStep) {
    to[target] = from[source];
    if (width === 2) to[target + 1] = from[source + 1];
  }
}

/** Drops axes of one element, and joins those that continue each other, so that rows are long. */
function simplified(axes: readonly Axis[]): Axis[] {
  const joined: Axis[] = [];
  for (const { count, stride } of axes) {
    if (count === 1) continue;
    const outer = joined.at(-1)?.stride === count * stride ? joined.pop() : undefined;
    joined.push({ count: count * (outer?.count ?? 1), stride });
  }
  return joined.length > 0 ? joined : [ONE];
}

function checkIntegers(name: string, list: unknown, min: number): number[] {
  if (!Array.isArray(list) || list.length < 1 || list.length > MAX_AXES) {
    throw invalidParameter(name, `an array of 1 to ${MAX_AXES} integers`, list);
  }
  return Array.from(list, (value) => checkInteger(`Each entry of ${name}`, value, min, 2 ** 32));
}

/**
 * Returns a view of some elements of an array, as NumPy's `as_strided` does, but in elements. For a
 * matrix of `rows` by `columns`, column `j` is `{ offset: j, shape: [rows], strides: [columns] }`,
 * and the transpose is `{ shape: [columns, rows], strides: [1, columns] }`.
 */
export function strided<T extends TypedArray>(array: T, options: StridedOptions): Strided<T> {
  const read = readOptions('strided', options, ['offset', 'shape', 'strides']);
  const offset = 'offset' in read ? checkInteger('offset', read.offset, 0, 2 ** 32) : 0;
  const shape = checkIntegers('shape', read.shape, 0);
  const strides = checkIntegers('strides', read.strides, -(2 ** 32));
  if (strides.length !== shape.length) {
    throw invalidParameter('strides', `as long as shape, which has ${shape.length}`, strides);
  }
  checkArray('array', array);
  const axes = shape.map((count, axis) => ({ count, stride: strides[axis] }));
  if (shape.includes(0)) return new Strided(array, 0, axes, 0, 0);
  const length = shape.reduce((product, count) => product * count);
  checkInteger('The product of shape', length, 0, MAX_LENGTH / array.BYTES_PER_ELEMENT);
  const reaches = axes.map(({ count, stride }) => (count - 1) * stride);
  const first = reaches.reduce((sum, reach) => sum + Math.min(reach, 0), offset);
  const last = reaches.reduce((sum, reach) => sum + Math.max(reach, 0), offset);
  if (first < 0 || last >= array.length) {
    const message = `The view reaches from index ${first} to ${last}, but its array has ${array.length} elements`;
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }
  return new Strided(array, offset, simplified(axes), length, last + 1);
}

export const isStrided = (value: unknown): value is Strided => value instanceof Strided;
