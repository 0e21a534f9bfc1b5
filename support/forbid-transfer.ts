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

/** Only a transfer tells WebAssembly's memory from other, so this starts one and stops it in time. */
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
