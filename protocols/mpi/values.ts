/** Datatypes: converts a value to a type code and a typed array, the message's body, and back. */
import { Buffer } from 'node:buffer';
import { DatError } from '../../dat/index.js';
import { checkView, invalidParameter, isGone, lengthNow } from '../../support/arguments.js';
import { type BufferViews, setElements } from '../../support/buffer-views.js';
import { decode, encode, isScratch } from '../common/codec/index.js';
import { isOwnBuffer, MIN_REGISTERED, recordOwnBuffer } from '../common/own-buffers.js';
import { lostMemory } from './errors.js';

export type NumberArray =
  | Uint8Array
  | Int8Array
  | Uint8ClampedArray
  | Int16Array
  | Uint16Array
  | Int32Array
  | Uint32Array
  | Float32Array
  | Float64Array;

export type BigIntArray = BigInt64Array | BigUint64Array;

/** The arrays that move without being serialised. A Buffer is one too. */
export type TypedArray = NumberArray | BigIntArray;

/** What a message holds: a kind of typed array, a number, or any other value. */
export type TypeName = TypedArray[typeof Symbol.toStringTag] | 'Buffer' | 'number' | 'value';

/** A typed array's constructor, such as `Float64Array`. */
export interface TypedArrayType<T extends TypedArray = TypedArray> {
  new (length: number): T;
  readonly BYTES_PER_ELEMENT: number;
}

interface ViewType<T extends TypedArray = TypedArray> extends TypedArrayType<T> {
  new (length: number): T;
  new (buffer: never, byteOffset: number, length: number): T;
}

/**
 * The type codes on the wire, like MPI_Datatype. A code is an index into `BODIES`; only those that
 * the source refers to are named here.
 */
export const Type = {
  bytes: 0,
  int32: 5,
  uint32: 6,
  float64: 8,
  bigInt64: 9,
  bigUint64: 10,
  buffer: 11,
  number: 12,
  serialized: 13,
} as const;
export type Type = number;

/** By type code, the kind of array that holds a body. */
const BODIES: readonly ViewType[] = [
  Uint8Array,
  Int8Array,
  Uint8ClampedArray,
  Int16Array,
  Uint16Array,
  Int32Array,
  Uint32Array,
  Float32Array,
  Float64Array,
  BigInt64Array,
  BigUint64Array,
  Uint8Array, // Type.buffer
  Float64Array, // Type.number
  Uint8Array, // Type.serialized
];

const NAMES = [
  ...BODIES.slice(0, Type.buffer).map(({ name }) => name),
  'Buffer',
  'number',
  'value',
];
const ELEMENT_SIZES = BODIES.map(({ BYTES_PER_ELEMENT }) => BYTES_PER_ELEMENT);
const TYPES = new Map(NAMES.map((name, type) => [name, type]));

export const MAX_LENGTH = 2 ** 30;
/** Up to this many bytes, a copy loop is cheaper than `set` and the view that it needs. */
const MAX_LOOP_COPY = 256;

export function typeOf(value: unknown): Type {
  if (!ArrayBuffer.isView(value)) return typeof value === 'number' ? Type.number : Type.serialized;
  if (value instanceof Float64Array) return Type.float64;
  if (value instanceof Uint8Array) return value instanceof Buffer ? Type.buffer : Type.bytes;
  return TYPES.get((value as TypedArray)[Symbol.toStringTag]) ?? Type.serialized;
}

export function isTypedArray(value: unknown): value is TypedArray {
  return typeOf(value) < Type.number;
}

export function checkArray(name: string, value: unknown): TypedArray {
  if (isTypedArray(value)) return lengthNow(value) > 0 ? value : checkView(name, value);
  throw invalidParameter(name, 'a typed array', value);
}

export function checkInto(into: unknown): TypedArray | undefined {
  return into === undefined ? undefined : checkArray('into', into);
}

/** Whether an array that had `length` bytes has since been detached, or has shrunk. */
export const hasLostMemory = (array: TypedArray, length: number): boolean =>
  length > 0 ? lengthNow(array) * array.BYTES_PER_ELEMENT < length : isGone(array);

export const nameOf = (type: Type): TypeName => NAMES[type] as TypeName;

export const elementSize = (type: Type): number => ELEMENT_SIZES[type];

export const holdsBigInts = (type: Type): boolean =>
  type === Type.bigInt64 || type === Type.bigUint64;

export const holdsFloats = (type: Type): boolean => nameOf(type).startsWith('Float');

/** `array.byteLength`, which V8 does not inline on Node 20. `type` is the array's. */
export const byteLengthOf = (array: TypedArray, type: Type): number =>
  lengthNow(array) * ELEMENT_SIZES[type];

/** Whether a type code and a length in bytes, which came from a peer, are valid together. */
export function isValidLength(type: Type, length: number): boolean {
  if (type === Type.number) return length === 8;
  return (
    type <= Type.serialized && length <= MAX_LENGTH && (length & (elementSize(type) - 1)) === 0
  );
}

/** Whether a body of this type can be put in the array as it is. */
export function isCompatible(type: Type, array: TypedArray): boolean {
  const other = typeOf(array);
  return type === other || (type !== Type.serialized && BODIES[type] === BODIES[other]);
}

const NUMBER = new Float64Array(1);

/** Whether a body is valid only until the next call of `temporaryBodyOf`. */
export const isTemporary = (body: TypedArray): boolean =>
  body === NUMBER || isScratch(body as Uint8Array);

export function bodyOf(type: Type, value: unknown): TypedArray {
  const body = temporaryBodyOf(type, value);
  return type >= Type.number && isTemporary(body) ? duplicate(body) : body;
}

/** Like `bodyOf`, but it may return scratch memory: see `isTemporary`. */
export function temporaryBodyOf(type: Type, value: unknown): TypedArray {
  if (type === Type.number) {
    NUMBER[0] = value as number;
    return NUMBER;
  }
  const body = type === Type.serialized ? encode(value) : (value as TypedArray);
  const length = byteLengthOf(body, type);
  return length > 0 && length <= MAX_LENGTH ? body : checkEmptyOrLong(body);
}

function checkEmptyOrLong(body: TypedArray): TypedArray {
  if (lengthNow(body) === 0) return checkView('data', body);
  const message = `A message has at most ${MAX_LENGTH} bytes, not ${body.byteLength}; divide it`;
  throw new DatError('DAT_LENGTH_ERROR', message);
}

export function valueOf(type: Type, body: TypedArray): unknown {
  if (type < Type.number) return body;
  if (type === Type.number) return body[0];
  return decode(new DataView(body.buffer), body.byteOffset, body.byteLength);
}

const holdsDoubles = (type: Type): boolean => type === Type.float64 || type === Type.number;

/** Returns the value of a body that lies in a transport's memory. */
export function readValue(type: Type, block: BufferViews, at: number, length: number): unknown {
  if (type < Type.number) return readBody(type, block, at, length, allocate(type, length));
  return type === Type.number ? block.view.getFloat64(at, true) : decode(block.view, at, length);
}

/** Copies a body out of a transport's memory into an array of its length, and returns the array. */
export function readBody(
  type: Type,
  block: BufferViews,
  at: number,
  length: number,
  body: TypedArray,
): TypedArray {
  if (length === 8 && type === Type.float64) {
    const value = ((body as Float64Array)[0] = block.doubles[at >> 3]);
    if (value === value) return body;
  }
  return readElements(type, block, at, length, body);
}

function readElements(
  type: Type,
  block: BufferViews,
  at: number,
  length: number,
  body: TypedArray,
): TypedArray {
  const isShort = length <= MAX_LOOP_COPY && holdsDoubles(type);
  if (isShort && copyDoubles(block.doubles, at >> 3, body as Float64Array, length >> 3))
    return body;
  return length === 0 ? body : copy(viewOf(type, block.buffer, block.start + at, length), body);
}

/**
 * Copies to the start of `to`, four at a time, since V8 checks both arrays in each iteration. It
 * returns `false` if there may have been a NaN, whose bits V8 need not keep.
 */
function copyDoubles(from: Float64Array, start: number, to: Float64Array, count: number): boolean {
  let sum = 0;
  let i = 0;
  for (const end = count & -4; i < end; i = (i + 4) | 0) {
    const at = (start + i) | 0;
    const first = from[at];
    const second = from[(at + 1) | 0];
    const third = from[(at + 2) | 0];
    const fourth = from[(at + 3) | 0];
    to[i] = first;
    to[i | 1] = second;
    to[i | 2] = third;
    to[i | 3] = fourth;
    sum += first + second + (third + fourth);
  }
  for (; i < count; i++) sum += to[i] = from[(start + i) | 0];
  return sum === sum;
}

/** Copies bodies into a transport's memory. */
export class BodyWriter {
  /** A view of all the memory for each type code, made on first use. */
  private readonly views: (TypedArray | undefined)[] = BODIES.map(() => undefined);

  constructor(readonly block: BufferViews) {}

  write(type: Type, body: TypedArray, length: number, at: number): void {
    if (!holdsDoubles(type)) this.writeOther(type, body, at);
    else if (length === 8 && !Number.isNaN(body[0]))
      this.block.doubles[at >> 3] = body[0] as number;
    else setElements(this.block.doubles, body, at >> 3);
  }

  private writeOther(type: Type, body: TypedArray, at: number): void {
    const { buffer, start, bytes } = this.block;
    const all = (this.views[type] ??= viewOf(type, buffer, start, bytes.length));
    setElements(all, body, at / elementSize(type));
  }
}

/** Returns a zeroed body of `length` bytes. */
export function allocate(type: Type, length: number): TypedArray {
  const body =
    type === Type.buffer ? Buffer.alloc(length) : new BODIES[type](length / elementSize(type));
  if (length >= MIN_REGISTERED) recordOwnBuffer(body.buffer);
  return body;
}

/**
 * Whether an array is long enough to register, and was not made by a call. Those are seldom used
 * twice, and once registered they could not be transferred to a worker.
 */
export function isWorthRegistering(array: TypedArray): boolean {
  return array.byteLength >= MIN_REGISTERED && !isOwnBuffer(array.buffer);
}

/** `length` bytes of a buffer, as an array of this type. */
export function viewOf(
  type: Type,
  buffer: ArrayBufferLike,
  at: number,
  length: number,
): TypedArray {
  // V8 inlines neither constructor through the table, and these two are the common ones.
  if (type === Type.float64) return new Float64Array(buffer, at, length / 8);
  if (type === Type.bytes) return new Uint8Array(buffer, at, length);
  return new BODIES[type](buffer as never, at, length / elementSize(type));
}

export const allocateLike = (array: TypedArray): TypedArray =>
  allocate(typeOf(array), array.byteLength);

/** Returns `to`. The caller guarantees that both arrays have the same element type. */
export function copy(from: TypedArray, to: TypedArray): TypedArray {
  if (from !== to) setElements(to, from, 0);
  return to;
}

/** Like `slice`, except that it also copies a Buffer. */
export const duplicate = (array: TypedArray): TypedArray => copy(array, allocateLike(array));

/** Like `subarray`, but also works for a subclass whose constructor takes other arguments. */
export function rangeOf(array: TypedArray, start: number, end: number): TypedArray {
  const type = typeOf(array);
  const { constructor } = array;
  if (constructor === BODIES[type] || constructor === Buffer) return array.subarray(start, end);
  const range = viewOf(type, array.buffer, array.byteOffset, array.byteLength).subarray(start, end);
  try {
    const own = array.subarray(start, end);
    const isSame = own.buffer === range.buffer && own.byteOffset === range.byteOffset;
    return isSame && own.length === range.length ? own : range;
  } catch {
    return range;
  }
}

/** The first `length` bytes of an array. */
export function startOf(array: TypedArray, length: number): TypedArray {
  return array.byteLength === length ? array : rangeOf(array, 0, length / array.BYTES_PER_ELEMENT);
}

/** Returns the body, or a copy of it if receiving into `into` would overwrite it. */
export function copyIfOverlapping(body: TypedArray, into: TypedArray | undefined): TypedArray {
  const overlaps =
    into !== undefined &&
    body.buffer === into.buffer &&
    body.byteOffset < into.byteOffset + into.byteLength &&
    into.byteOffset < body.byteOffset + body.byteLength;
  return overlaps ? duplicate(body) : body;
}

/**
 * Returns the error if `into` cannot take `length` bytes of this type, and otherwise `undefined`.
 */
export function fitError(type: Type, length: number, into: TypedArray): DatError | undefined {
  if (lengthNow(into) === 0 && isGone(into)) return lostMemory();
  if (!isCompatible(type, into)) {
    const message = `into is a ${nameOf(typeOf(into))}, which cannot take a ${nameOf(type)}`;
    return new DatError('DAT_INVALID_PARAMETER', message);
  }
  if (length <= byteLengthOf(into, type)) return undefined;
  const message = `into has room for ${into.length} elements, not ${length / elementSize(type)}`;
  return new DatError('DAT_LENGTH_ERROR', message);
}
