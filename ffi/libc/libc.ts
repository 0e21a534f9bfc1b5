/** The libc calls for descriptors and memory. Deno's `node:fs` refuses descriptors that it did not open. */
import { constants, int, struct, u16 } from '../layout.js';
import { lazyLibrary } from '../native.js';

export const libc = lazyLibrary(null, {
  close: 'int close(int)',
  dup3: 'int dup3(int, int, int)',
  fallocate: 'int fallocate(int, int, int64_t, int64_t)',
  fcntl: 'int fcntl(int, int, long)',
  flock: 'int flock(int, int)',
  ftruncate: 'int ftruncate(int, int64_t)',
  getpagesize: 'int getpagesize()',
  getsockopt: 'int getsockopt(int, int, int, void *, void *)',
  lseek: 'int64_t lseek(int, int64_t, int)',
  memfd_create: 'int memfd_create(const char *, uint32_t)',
  mmap: 'intptr_t mmap(uintptr_t, size_t, int, int, int, int64_t)',
  madvise: 'int madvise(uintptr_t, size_t, int)',
  mremap: 'intptr_t mremap(uintptr_t, size_t, size_t, int, uintptr_t)',
  munmap: 'int munmap(uintptr_t, size_t)',
  poll: 'int poll(uintptr_t, uint64_t, int)',
  pwrite: 'long pwrite(int, void *, size_t, int64_t)',
  sched_yield: 'int sched_yield()',
  setsockopt: 'int setsockopt(int, int, int, void *, uint32_t)',
  socket: 'int socket(int, int, int)',
});

export const { O_CLOEXEC, O_NONBLOCK, F_GETFL, F_SETFL, MFD_CLOEXEC } = constants({
  O_CLOEXEC: 0o2000000,
  O_NONBLOCK: 0o4000,
  F_GETFL: 3,
  F_SETFL: 4,
  MFD_CLOEXEC: 1,
});

export const { PROT_NONE, PROT_READ, PROT_WRITE } = constants({
  PROT_NONE: 0,
  PROT_READ: 1,
  PROT_WRITE: 2,
});

export const { MAP_SHARED, MAP_PRIVATE, MAP_FIXED, MAP_ANONYMOUS, MAP_NORESERVE } = constants({
  MAP_SHARED: 0x1,
  MAP_PRIVATE: 0x2,
  MAP_FIXED: 0x10,
  MAP_ANONYMOUS: 0x20,
  MAP_NORESERVE: 0x4000,
});

export const { AF_INET, AF_INET6, SOCK_DGRAM, SOCK_CLOEXEC } = constants({
  AF_INET: 2,
  AF_INET6: 10,
  SOCK_DGRAM: 2,
  SOCK_CLOEXEC: 0o2000000,
});

export const pollfd = struct('struct pollfd', { fd: int, events: u16, revents: u16 });

export const { POLLIN, POLLRDHUP } = constants({ POLLIN: 1, POLLRDHUP: 0x2000 });
