/** Reads the memory of another process, where the kernel allows it. */
import { Scratch, writePointer } from './memory.js';
import { lazyLibrary } from './native.js';
import { iovec } from './socket.js';

const calls = lazyLibrary(null, {
  process_vm_readv: 'long process_vm_readv(int, uintptr_t, size_t, uintptr_t, size_t, size_t)',
});

let vectors: Scratch | undefined;

/** Says whether every byte was copied. The caller guarantees that the local range is its own. */
export function readProcess(pid: number, from: number, to: number, length: number): boolean {
  const { view, address } = (vectors ??= new Scratch(2 * iovec.size));
  writePointer(view, iovec.at.iov_base, to);
  view.setInt32(iovec.at.iov_len, length, true);
  writePointer(view, iovec.size + iovec.at.iov_base, from);
  view.setInt32(iovec.size + iovec.at.iov_len, length, true);
  return calls().process_vm_readv(pid, address, 1, address + iovec.size, 1, 0) === length;
}
