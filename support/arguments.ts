/** Checks on what callers pass in. Each failure names the argument, the rule and the value. */
import { inspect, types } from 'node:util';
import { DatError } from './errors.js';

/** A value as short, escaped text that is safe to print. */
export function show(value: unknown): string {
  return inspect(value, { depth: -1, maxStringLength: 80, maxArrayLength: 4, breakLength: 200 });
}

export function invalidParameter(name: string, rule: string, value: unknown): DatError {
  return new DatError('DAT_INVALID_PARAMETER', `${name} must be ${rule}, not ${show(value)}`);
}

/**
 * Returns an integer in V8's unboxed form, if it fits. Arithmetic can leave even a small one boxed, and
 * storing one such value in a field makes V8 box that field in every object of the class.
 */
export const unboxed = (integer: number): number =>
  (integer | 0) === integer ? integer | 0 : integer;

export function checkInteger(name: string, value: unknown, min: number, max: number): number {
  if (Number.isInteger(value) && (value as number) >= min && (value as number) <= max) {
    return unboxed(value as number);
  }
  throw invalidParameter(name, `an integer from ${min} to ${max}`, value);
}

export function checkBoolean(name: string, value: unknown): boolean {
  if (typeof value === 'boolean') return value;
  throw invalidParameter(name, 'true or false', value);
}

export function checkChoice<T extends string>(
  name: string,
  value: unknown,
  choices: readonly T[],
): T {
  if (choices.includes(value as T)) return value as T;
  throw invalidParameter(name, `one of ${choices.map(show).join(', ')}`, value);
}

export function checkChoices<T extends string>(
  name: string,
  values: unknown,
  choices: readonly T[],
): T[] {
  if (!Array.isArray(values)) throw invalidParameter(name, 'an array', values);
  return values.map((value) => checkChoice(`Each entry of ${name}`, value, choices));
}

export function checkObject<T>(call: string, options: T): T {
  if (typeof options === 'object' && options !== null) return options;
  throw invalidParameter(`The options of ${call}`, 'an object', options);
}

/** Refuses unknown options, since a misspelt one would otherwise be silently ignored. */
export function checkOptions<T extends object>(
  call: string,
  options: T,
  known: readonly (keyof T & string)[],
): void {
  checkObject(call, options);
  for (const name of Object.keys(options) as (keyof T & string)[]) {
    if (!known.includes(name)) checkChoice(`An option of ${call}`, name, known);
  }
}

/**
 * Checks the names of the options, and returns a plain copy. Call it before looking at any state:
 * an option's getter may call back into the library, or return another value the next time.
 */
export function readOptions<T extends object>(
  call: string,
  options: T,
  known: readonly (keyof T & string)[],
): T {
  checkOptions(call, options, known);
  const copy: Record<string, unknown> = {};
  for (const name of known) {
    const value = options[name];
    if (value === undefined && !Object.hasOwn(options, name)) continue;
    copy[name] = Array.isArray(value) && name !== 'cookie' ? value.slice() : value;
  }
  return copy as T;
}

/**
 * The length of an array that the application may have detached. On Node 20 and 22, optimised code
 * that has seen an array on a resizable or growable buffer reads the old `length` and
 * `byteLength` of a detached one. Reading an element is not affected.
 */
export function lengthNow(array: ArrayLike<unknown>): number {
  return array[0] === undefined ? 0 : array.length;
}

/**
 * Whether a view's buffer has been detached, or has shrunk so that the view is out of bounds. Such
 * a view has length 0, like a valid empty one.
 */
export function isGone(view: ArrayBufferView): boolean {
  try {
    if ((view as Uint8Array)[0] !== undefined) return false;
    // Each of these throws for a detached or out-of-bounds view, but not for an empty one.
    if (types.isDataView(view)) Reflect.get(view, 'byteLength');
    else Uint8Array.prototype.at.call(view as Uint8Array, 0);
    return false;
  } catch {
    return true;
  }
}

/** Checks that a value is a typed array or a `DataView` that still has its memory. */
export function checkView<View extends ArrayBufferView>(name: string, view: View): View;
export function checkView(name: string, view: unknown): ArrayBufferView;
export function checkView(name: string, view: unknown): ArrayBufferView {
  if (!ArrayBuffer.isView(view)) throw invalidParameter(name, 'a typed array or a DataView', view);
  if (!isGone(view)) return view;
  const message = `${name} is in memory that has been transferred, or has shrunk`;
  throw new DatError('DAT_INVALID_PARAMETER', message);
}

export const isResizable = (buffer: ArrayBufferLike): boolean =>
  'resizable' in buffer && buffer.resizable === true;

/** A shared empty array. Never hand it to the application, which could detach it. */
export const NO_BYTES = new Uint8Array(0);

export function invalidState(message: string): DatError {
  return new DatError('DAT_INVALID_STATE', message);
}

export function unsupported(subject: string, feature: string, attribute: string): DatError {
  const message = `${subject} does not support ${feature}; check attributes.${attribute} first`;
  return new DatError('DAT_MODEL_NOT_SUPPORTED', message);
}

/**
 * Returns a range's default length: from `offset` to the end. `checkRange` refuses a bad offset.
 */
export function restOf(size: number, offset: number): number {
  return typeof offset === 'number' ? size - offset : 0;
}

/** Checks that `offset` and `length` describe a range within `size` bytes. */
export function checkRange(offset: number, length: number, size: number): void {
  const whole = Number.isInteger(offset) && Number.isInteger(length);
  if (!whole || offset < 0 || length < 0 || offset + length > size)
    refuseRange(offset, length, size);
}

/** Out of line, so that a valid range builds no error message. */
function refuseRange(offset: number, length: number, size: number): void {
  checkInteger('offset', offset, 0, size);
  checkInteger(`length, at offset ${offset} of ${size} bytes,`, length, 0, size - offset);
}

export function checkUint64(name: string, value: unknown): bigint {
  const wide = Number.isSafeInteger(value) ? BigInt(value as number) : value;
  if (typeof wide === 'bigint' && wide >= -(2n ** 63n) && wide < 2n ** 64n) {
    return BigInt.asUintN(64, wide);
  }
  throw invalidParameter(name, 'a safe integer or a bigint that fits 64 bits', value);
}

/** Returns a view of the same bytes. The caller guarantees that `isGone(view)` is false. */
export function bytesOf(view: ArrayBufferView): Uint8Array {
  return new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
}

/**
 * Checks private data against `limit`. Returns a copy, since the caller may change the original
 * while a connection is being made.
 */
export function checkPrivateData(given: unknown, call: string, limit: number): Uint8Array {
  if (given === undefined) return NO_BYTES;
  const data = checkView('privateData', given);
  if (data.byteLength > limit) {
    throw new DatError(
      'DAT_INVALID_PARAMETER',
      `privateData has ${data.byteLength} bytes, but this adapter carries at most ${limit} with ` +
        `${call}; send the rest as a message`,
    );
  }
  return bytesOf(data).slice();
}
