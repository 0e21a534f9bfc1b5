/** Reads the memory of another process, where the kernel allows it. */
import { addExitHook, lazyAddress, removeExitHook } from '../exit-hooks.js';
import { iovec } from '../libc/socket.js';
import { lazyLibrary } from '../native.js';
import { Scratch, writePointer } from './memory.js';

const calls = lazyLibrary(null, {
  process_vm_readv: 'long process_vm_readv(int, uintptr_t, size_t, uintptr_t, size_t, size_t)',
});

/** Adds 1 to the word at its one argument, which suits an exit hook. */
const increment = lazyAddress(null, 'sem_post');

/**
 * Makes a word change when this thread ends, before its heap is freed. The word is aligned to 8
 * bytes, is below 2^30, and is followed by zeros. Call the result before unmapping it.
 */
export function changeOnExit(address: number): () => void {
  addExitHook(increment(), address);
  return () => removeExitHook(increment(), address);
}

/** A word in another process that has this value for as long as the thread that we read lives. */
export interface Nonce {
  readonly address: number;
  readonly value: number;
}

const NONCE_SIZE = 4;
/** Two local ranges, two remote ones, and room for the nonce. */
const NONCE_AT = 4 * iovec.size;
let scratch: Scratch | undefined;

function setIovec(view: DataView, index: number, address: number, length: number): void {
  writePointer(view, index * iovec.size + iovec.at.iov_base, address);
  view.setInt32(index * iovec.size + iovec.at.iov_len, length, true);
}

/**
 * Copies a range and then the nonce, in one system call. Returns whether every byte came, from a
 * thread that was still alive afterwards. The caller guarantees that the local range is its own.
 */
export function readProcess(
  pid: number,
  nonce: Nonce,
  from: number,
  to: number,
  length: number,
): boolean {
  const { view, address } = (scratch ??= new Scratch(NONCE_AT + NONCE_SIZE));
  setIovec(view, 0, to, length);
  setIovec(view, 1, address + NONCE_AT, NONCE_SIZE);
  setIovec(view, 2, from, length);
  setIovec(view, 3, nonce.address, NONCE_SIZE);
  const copied = calls().process_vm_readv(pid, address, 2, address + 2 * iovec.size, 2, 0);
  return copied === length + NONCE_SIZE && view.getInt32(NONCE_AT, true) === nonce.value;
}
