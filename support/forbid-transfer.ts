import { runInThisContext } from 'node:vm';
import threads from 'node:worker_threads';

const WASM_PAGE_SIZE = 65536;

/** `undefined` before Node 21. */
const { isMarkedAsUntransferable } = threads as {
  isMarkedAsUntransferable?: (buffer: ArrayBuffer) => boolean;
};

const STOP = new Error('The transfer list was accepted');
const stopsCloning = {
  get value(): never {
    throw STOP;
  },
};

/**
 * Whether a buffer is WebAssembly memory. No API tells, but a transfer list rejects such a buffer.
 * So this starts a transfer, which a throwing getter stops before anything is detached.
 */
function isWasmMemory(buffer: ArrayBuffer): boolean {
  if (buffer.byteLength % WASM_PAGE_SIZE !== 0) return false;
  try {
    structuredClone(stopsCloning, { transfer: [buffer] });
    return false;
  } catch (error) {
    return error !== STOP;
  }
}

/**
 * Marks a buffer of unknown origin as untransferable. From Node 21 on, it skips WebAssembly memory
 * and buffers that are untransferable already, such as an addon's. Node detaches those itself, when
 * the memory grows or at exit, and newer versions abort if the buffer has this mark.
 */
export function forbidTransfer(buffer: ArrayBuffer): void {
  const mayAbort = isMarkedAsUntransferable !== undefined;
  if (mayAbort && (isMarkedAsUntransferable(buffer) || isWasmMemory(buffer))) return;
  threads.markAsUntransferable(buffer);
}

const MIN_ASM_HEAP = 4096;
const ASM_MODULE = `(function (stdlib, foreign, heap) {
  'use asm';
  var bytes = new stdlib.Uint8Array(heap);
  function nothing() {}
  return nothing;
})`;
let linkAsmHeap: ((stdlib: object, foreign: null, heap: ArrayBuffer) => unknown) | undefined;

/**
 * Whether `markAsUntransferable` in this Node sets V8's detach key, which stops every way of
 * detaching the buffer.
 */
function probeDetachKey(): boolean {
  const probe: ArrayBuffer & { transfer?: () => ArrayBuffer } = new ArrayBuffer(1);
  threads.markAsUntransferable(probe);
  try {
    probe.transfer?.();
    return false;
  } catch {
    return true;
  }
}

/** Whether `undetachableBuffer` costs no more than any other buffer. */
export const hasDetachKey = probeDetachKey();

/**
 * Returns a zeroed buffer that nothing can detach, so that a user who has one view of it cannot
 * empty the other views by a transfer. Its size is a power of two, so it may be longer than
 * `minLength`, which must be at most 16 MiB.
 *
 * On Node 20 and 22 a web byte stream detaches even an untransferable buffer, but V8 never detaches
 * the heap of an asm.js module. Linking one takes about 15 µs, and only a full collection frees it.
 */
export function undetachableBuffer(minLength: number): ArrayBuffer {
  const buffer = new ArrayBuffer(Math.max(2 ** Math.ceil(Math.log2(minLength)), MIN_ASM_HEAP));
  if (!hasDetachKey) {
    // The module is compiled from a string, because bundlers strip `'use asm'` from code.
    linkAsmHeap ??= runInThisContext(ASM_MODULE) as NonNullable<typeof linkAsmHeap>;
    linkAsmHeap({ Uint8Array }, null, buffer);
  }
  threads.markAsUntransferable(buffer);
  return buffer;
}
