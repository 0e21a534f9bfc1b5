/** The conventions of rdma-core's calls. */
import { own, type ResourceKind } from '../../ffi/ledger.js';
import { lastError } from '../../ffi/libc/errno.js';
import type { NativeFunction } from '../../ffi/native.js';
import { DatError } from '../../support/errors.js';
import { SystemError } from '../../support/system-error.js';

/** Takes on the result of a call that makes an object, or returns null and sets errno. */
export function created(kind: ResourceKind, call: string, handle: number): number {
  if (handle === 0) throw lastError(call);
  own(kind, handle);
  return handle;
}

/** Checks the result of a call that returns its errno. */
export function succeeded(call: string, result: number): void {
  if (result !== 0) throw new SystemError(call, result);
}

/** Narrows an object of the contract to the class that this provider made it from. */
export function downcast<Instance>(
  value: unknown,
  type: new (...args: never[]) => Instance,
): Instance {
  if (value instanceof type) return value;
  throw new DatError('DAT_INVALID_HANDLE', 'That object was made by another provider');
}

/**
 * Fixes the arguments of a hot call. V8 boxes an address anew each time that it is read from a
 * field, while a closure keeps the one box.
 */
export function bindArguments(call: NativeFunction, a: number, b: number, c: number): () => number {
  return () => call(a, b, c);
}
