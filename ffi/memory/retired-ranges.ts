/**
 * Address ranges of the library's own memory that has been released. A closed object may still hold
 * a view of one, and merely printing that object reads the view. So a range stays mapped, to empty
 * pages, until its `ArrayBuffer` is collected. Until then the next mapping of its length reuses it.
 */
import { libc } from '../libc/libc.js';
import { unlistPages } from './worker-pages.js';

interface Retired {
  readonly address: number;
  readonly length: number;
  readonly buffer: WeakRef<ArrayBufferLike>;
}

const byLength = new Map<number, Set<Retired>>();

const finalizer = new FinalizationRegistry<Retired>((range) => {
  forget(range);
  unlistPages(range.address);
  libc().munmap(range.address, range.length);
});

function forget(range: Retired): void {
  const ranges = byLength.get(range.length);
  if (ranges?.delete(range) && ranges.size === 0) byLength.delete(range.length);
}

/** The caller guarantees that the range is mapped, and that `buffer` is its only `ArrayBuffer`. */
export function retireRange(address: number, length: number, buffer: ArrayBufferLike): void {
  const range = { address, length, buffer: new WeakRef(buffer) };
  byLength.set(length, (byLength.get(length) ?? new Set<Retired>()).add(range));
  finalizer.register(buffer, range, range);
}

/** Takes a retired range, which the caller must map again. */
export function reuseRange(
  length: number,
): { address: number; buffer: ArrayBufferLike } | undefined {
  for (const range of byLength.get(length) ?? []) {
    forget(range);
    const buffer = range.buffer.deref();
    if (buffer === undefined) continue;
    finalizer.unregister(range);
    return { address: range.address, buffer };
  }
  return undefined;
}
