import { lazyLibrary } from '../../ffi/native.js';

const malloc = lazyLibrary(null, { malloc_trim: 'int malloc_trim(size_t)' });

/**
 * Resident memory, less the free space of V8's and malloc's heaps, which would hide small growth.
 */
export function usedKibibytes(): number {
  globalThis.gc?.();
  malloc().malloc_trim(0);
  const { rss, heapTotal, heapUsed } = process.memoryUsage();
  return (rss - heapTotal + heapUsed) / 1024;
}
