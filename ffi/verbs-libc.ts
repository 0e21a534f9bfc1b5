/** The libc calls that working with rdma-core takes. */
import { constants, int, struct, u16 } from './layout.js';
import { lazyLibrary } from './native.js';

export const verbsLibc = lazyLibrary(null, {
  if_indextoname: 'uintptr_t if_indextoname(uint32_t, uintptr_t)',
  memcpy: 'uintptr_t memcpy(uintptr_t, uintptr_t, size_t)',
  poll: 'int poll(uintptr_t, uint64_t, int)',
});

export const pollfd = struct('struct pollfd', { fd: int, events: u16, revents: u16 });

export const { POLLIN, IF_NAMESIZE } = constants({ POLLIN: 1, IF_NAMESIZE: 16 });
