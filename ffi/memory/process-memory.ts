/** Reads the memory of another process with `process_vm_readv`, where the kernel allows it. */
import { addExitHook, lazyAddress, removeExitHook } from '../exit-hooks.js';
import { iovec } from '../libc/socket.js';
import { lazyLibrary } from '../native.js';
import { Scratch, writePointer } from './memory.js';

const calls = lazyLibrary(null, {
  process_vm_readv: 'long process_vm_readv(int, uintptr_t, size_t, uintptr_t, size_t, size_t)',
});

/** `sem_post` increments the word that its one argument points to, so it can be an exit hook. */
const increment = lazyAddress(null, 'sem_post');

/**
 * Increments the word at `address` when this thread ends, before its heap is freed. The word must
 * pass for a `sem_t`: aligned to 8 bytes, below 2^30, and followed by zeros. The returned function
 * cancels this, and must be called before the word is unmapped.
 */
export function changeOnExit(address: number): () => void {
  addExitHook(increment(), address);
  return () => removeExitHook(increment(), address);
}

/** A word in the other process that equals `value` until the thread whose memory we read ends. */
export interface Nonce {
  readonly address: number;
  readonly value: number;
}

const NONCE_SIZE = 4;
/** The scratch space holds two local iovecs, two remote ones, and then the nonce that was read. */
const NONCE_AT = 4 * iovec.size;
let scratch: Scratch | undefined;

function setIovec(view: DataView, index: number, address: number, length: number): void {
  writePointer(view, index * iovec.size + iovec.at.iov_base, address);
  view.setInt32(index * iovec.size + iovec.at.iov_len, length, true);
}

/**
 * Copies a range from process `pid` and then reads the nonce, in one system call. Returns whether
 * every byte was copied and the nonce was unchanged. The caller guarantees that it may write at
 * `to`.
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
