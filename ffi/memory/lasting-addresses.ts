/**
 * Address space for memory that a user has seen. A view of such memory may outlive its release, so
 * its addresses stay mapped for ever. They come from arenas: large reserved ranges, in which
 * released neighbours merge into one mapping and keep no page tables.
 *
 *     arena:  | discarded | discarded | in use | discarded | not yet handed out |
 *              \_ one kernel mapping _/                    ^ next               ^ end
 */
import {
  libc,
  MAP_ANONYMOUS,
  MAP_FIXED,
  MAP_NORESERVE,
  MAP_PRIVATE,
  PROT_NONE,
  PROT_READ,
  PROT_WRITE,
} from '../libc/libc.js';

/** A multiple of the address range that one page table covers, at any page size. */
const TABLE_SPAN = 2 ** 30;

/** The contiguous ranges that this thread has discarded, indexed by both ends for merging. */
const endByStart = new Map<number, number>();
const startByEnd = new Map<number, number>();

/** Each arena is twice as large as the last, up to the maximum, so that few are ever mapped. */
const FIRST_ARENA_SIZE = 2 ** 26;
const MAX_ARENA_SIZE = 2 ** 34;
let nextArenaSize = FIRST_ARENA_SIZE;
let arena = { next: 0, end: 0 };

const roundDown = (value: number, unit: number): number => Math.floor(value / unit) * unit;
const roundUp = (value: number, unit: number): number => Math.ceil(value / unit) * unit;

/**
 * Returns an address at which to map pages that will be freed with `discardPages`, or 0 to let the
 * kernel choose. Scattered among other memory, each discarded range would stay a mapping of its
 * own, and use up `vm.max_map_count`.
 */
export function lastingAddress(length: number, alignment = 1): number {
  const size = roundUp(length, libc().getpagesize());
  if (size > arena.end - roundUp(arena.next, alignment)) {
    if (size > MAX_ARENA_SIZE) return 0;
    const wanted = Math.max(nextArenaSize, size + (alignment > 1 ? alignment : 0));
    const start = libc().mmap(0, wanted, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start === -1) return 0;
    if (arena.next < arena.end) libc().munmap(arena.next, arena.end - arena.next);
    arena = { next: start, end: start + wanted };
    nextArenaSize = Math.min(2 * wanted, MAX_ARENA_SIZE);
  }
  const gap = roundUp(arena.next, alignment) - arena.next;
  if (gap > 0) discardPages(arena.next, gap);
  // A range is never reused, even if mapping it fails: that may leave a hole for another `mmap`.
  arena.next += gap + size;
  return arena.next - size;
}

/**
 * Replaces a range with untouched zero pages: its memory is freed, yet stale views stay safe. The
 * kernel frees a page table only if one call replaces all that it covers, so the `mmap` also spans
 * the adjacent ranges that were discarded earlier. The caller guarantees that the range is never
 * unmapped.
 */
export function discardPages(address: number, length: number): void {
  const limit = address + roundUp(length, libc().getpagesize());
  const start = startByEnd.get(address) ?? address;
  const end = endByStart.get(limit) ?? limit;
  startByEnd.delete(address);
  endByStart.delete(limit);
  startByEnd.set(end, start);
  endByStart.set(start, end);

  const from = Math.max(start, roundDown(address, TABLE_SPAN));
  const to = Math.min(end, roundUp(limit, TABLE_SPAN));
  const flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
  libc().mmap(from, to - from, PROT_READ | PROT_WRITE, flags, -1, 0);
}
