/** Which long buffers the library has made for the application. Those must stay transferable. */

/** A shorter array costs less to copy than to register, so it needs no record. */
export const MIN_REGISTERED = 1 << 16;

const made = new WeakSet<ArrayBufferLike>();

export function recordOwnBuffer(buffer: ArrayBufferLike): void {
  made.add(buffer);
}

export const isOwnBuffer = (buffer: ArrayBufferLike): boolean => made.has(buffer);
