/** Helpers for calling rdma-core and checking its results. */
import { lastError } from '../../ffi/libc/errno.js';
import type { NativeFunction } from '../../ffi/native.js';
import { own, type ResourceKind } from '../../ffi/ownership.js';
import { DatError } from '../../support/errors.js';
import { SystemError } from '../../support/system-error.js';

/**
 * Checks a call that returns a new object, or NULL with errno, and takes ownership of the object.
 */
export function created(kind: ResourceKind, call: string, handle: number): number {
  if (handle === 0) throw lastError(call);
  own(kind, handle);
  return handle;
}

/** Checks the result of a call that returns its errno. */
export function succeeded(call: string, result: number): void {
  if (result !== 0) throw new SystemError(call, result);
}

/** Narrows an interface of the provider contract to this provider's class, or throws. */
export function downcast<Instance>(
  value: unknown,
  type: new (...args: never[]) => Instance,
): Instance {
  if (value instanceof type) return value;
  throw new DatError('DAT_INVALID_HANDLE', 'That object was made by another provider');
}

/**
 * Binds the arguments of a hot native call. V8 allocates a heap number each time that it reads an
 * address from a field to pass it, whereas the closure reuses one heap number.
 */
export function bindArguments(call: NativeFunction, a: number, b: number, c: number): () => number {
  return () => call(a, b, c);
}
