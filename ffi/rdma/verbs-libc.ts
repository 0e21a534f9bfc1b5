/** The libc calls that the verbs provider needs. */
import { constants } from '../layout.js';
import { lazyLibrary } from '../native.js';

export const verbsLibc = lazyLibrary(null, {
  if_indextoname: 'uintptr_t if_indextoname(uint32_t, uintptr_t)',
  memcpy: 'uintptr_t memcpy(uintptr_t, uintptr_t, size_t)',
});

export const { IF_NAMESIZE } = constants({ IF_NAMESIZE: 16 });
