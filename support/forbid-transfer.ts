import { runInThisContext } from 'node:vm';
import threads from 'node:worker_threads';

const WASM_PAGE_SIZE = 65536;

/** Since Node 21. */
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
 * No API identifies WebAssembly's memory, but a transfer list rejects it. This starts a transfer, and
 * a getter that throws stops it before anything is detached.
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
 * Marks a buffer of unknown origin as untransferable, unless it is so already. Newer versions of
 * Node abort if they have to detach one that was marked this way, as they do with an addon's at
 * exit, and with WebAssembly's memory when it grows.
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

/** Whether this Node gives an untransferable buffer a detach key, so that nothing can detach it. */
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

const hasDetachKey = probeDetachKey();

/**
 * A zeroed buffer that nothing can detach, for memory of which users get views. Its size is a power
 * of two, so it may be longer than `minLength`, which is at most 16 MiB.
 *
 * On Node 20 and 22 a web byte stream detaches even an untransferable buffer, but V8 never detaches
 * the heap of an asm.js module. Linking one takes about 15 µs, and only a full collection frees it.
 */
export function undetachableBuffer(minLength: number): ArrayBuffer {
  const buffer = new ArrayBuffer(Math.max(2 ** Math.ceil(Math.log2(minLength)), MIN_ASM_HEAP));
  if (!hasDetachKey) {
    // It is text because bundlers strip the directive from code.
    linkAsmHeap ??= runInThisContext(ASM_MODULE) as NonNullable<typeof linkAsmHeap>;
    linkAsmHeap({ Uint8Array }, null, buffer);
  }
  threads.markAsUntransferable(buffer);
  return buffer;
}
