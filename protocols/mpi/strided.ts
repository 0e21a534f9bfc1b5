/** Views of elements that are not contiguous: MPI_Type_vector and MPI_Type_create_subarray. */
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

/** All three count elements. The element at the indexes `i, j` is `offset + i * strides[0] + j * strides[1]`. */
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

type Words = Uint8Array | Uint16Array | Int32Array;

interface Axis {
  readonly count: number;
  readonly stride: number;
}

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
  readonly array: T;
  /** How many elements the view has. */
  readonly length: number;
  private readonly offset: number;
  /** At least one, outermost first. */
  private readonly axes: readonly Axis[];
  /** How many bytes `array` must have. */
  private readonly extent: number;

  /** @internal */
  constructor(array: T, offset: number, axes: readonly Axis[], length: number, end: number) {
    this.array = array;
    this.length = length;
    this.offset = offset;
    this.axes = axes;
    this.extent = end * array.BYTES_PER_ELEMENT;
    Object.freeze(this);
  }

  /** @internal Returns an array that `unpack` can take. */
  allocatePacked(): TypedArray {
    this.checkMemory();
    return allocate(typeOf(this.array), this.length * this.array.BYTES_PER_ELEMENT);
  }

  /** @internal Returns a contiguous copy of the elements: MPI_Pack. */
  pack(): TypedArray {
    const packed = this.allocatePacked();
    this.copy(packed, true);
    return packed;
  }

  /** @internal MPI_Unpack. The caller guarantees that `packed` has the view's type and length. */
  unpack(packed: TypedArray): void {
    this.checkMemory();
    this.copy(packed, false);
  }

  private checkMemory(): void {
    if (hasLostMemory(this.array, this.extent)) throw lostMemory();
  }

  private copy(packed: TypedArray, isPacking: boolean): void {
    if (this.length === 0) return;
    const { axes, array } = this;
    const width = array.BYTES_PER_ELEMENT === 8 ? 2 : 1;
    const spread = wordsOf(array, this.extent);
    const dense = wordsOf(packed, packed.byteLength);
    const { count, stride } = axes[axes.length - 1];
    let at = 0;
    const copyAxis = (depth: number, start: number): void => {
      if (depth < axes.length - 1) {
        const axis = axes[depth];
        for (let i = 0; i < axis.count; i++) copyAxis(depth + 1, start + i * axis.stride * width);
        return;
      }
      if (isPacking) copyRow(spread, start, stride * width, dense, at, width, count, width);
      else copyRow(dense, at, width, spread, start, stride * width, count, width);
      at += count * width;
    };
    copyAxis(0, this.offset * width);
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
    const rule = `within the ${array.length} elements of its array`;
    throw invalidParameter('A strided view', rule, `${first} to ${last}`);
  }
  // An axis of one element would only shorten the rows that are copied in one go.
  const longAxes = axes.filter(({ count }) => count > 1);
  return new Strided(array, offset, length === 1 ? axes.slice(-1) : longAxes, length, last + 1);
}
