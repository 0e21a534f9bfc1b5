/** Gives memory back to the system while its addresses stay safe to touch. */
import { libc, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE } from './libc.js';
import { PROT_READ, PROT_WRITE } from './libc.js';

/** A multiple of what one page table covers, at any page size. */
const TABLE_SPAN = 2 ** 30;

/** The unbroken runs of addresses that this thread has discarded, found from either side. */
const endByStart = new Map<number, number>();
const startByEnd = new Map<number, number>();

const roundDown = (value: number, unit: number): number => Math.floor(value / unit) * unit;
const roundUp = (value: number, unit: number): number => Math.ceil(value / unit) * unit;

/**
 * Replaces a range with untouched zero pages: its memory is freed, yet stale views stay safe. The
 * kernel frees a page table only if one call replaces all that it covers, so discarded neighbours
 * are replaced again with it. The caller guarantees that the range is never unmapped.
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
