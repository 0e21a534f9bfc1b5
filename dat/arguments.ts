/** The general checks on what callers pass in, and those that only the DAT layer needs. */
import { checkInteger, checkView, invalidParameter } from '../support/arguments.js';
import { DatError } from '../support/errors.js';

export * from '../support/arguments.js';

/** Never given to a user, who could detach it. */
export const NO_BYTES = new Uint8Array(0);

export function invalidState(message: string): DatError {
  return new DatError('DAT_INVALID_STATE', message);
}

export function unsupported(subject: string, feature: string, attribute: string): DatError {
  const message = `${subject} does not support ${feature}; check attributes.${attribute} first`;
  return new DatError('DAT_MODEL_NOT_SUPPORTED', message);
}

/** The default length of a range. A bad offset is left for `checkRange` to refuse. */
export function restOf(size: number, offset: number): number {
  return typeof offset === 'number' ? size - offset : 0;
}

/** Checks `offset` and `length` against a whole of `size` bytes. */
export function checkRange(offset: number, length: number, size: number): void {
  const whole = Number.isInteger(offset) && Number.isInteger(length);
  if (!whole || offset < 0 || length < 0 || offset + length > size)
    refuseRange(offset, length, size);
}

/** Apart from the check, so that a range that is good costs no message. */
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

/** The caller guarantees that the view has its memory: see `checkView`. */
export function bytesOf(view: ArrayBufferView): Uint8Array {
  return new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
}

/** Returns a copy, since the caller may change the original while a connection is being made. */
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
