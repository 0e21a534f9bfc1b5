/** Keeps the process below `vm.max_map_count`, since V8 aborts when it cannot map memory. */
import { readFileSync } from 'node:fs';
import { Errno, SystemError } from '../../support/system-error.js';

/** How many mappings we leave free for V8, libc and the user's other libraries. */
const RESERVED = 4096;
/**
 * Counting the mappings is slow, so we count again only after using this fraction of the free ones.
 * The rest is a margin for other threads.
 */
const RECOUNT_FRACTION = 1 / 4;
const NEWLINE = 0x0a;

let mappingsUntilRecount = 1024;

function countLines(text: Buffer): number {
  let count = 0;
  for (let at = text.indexOf(NEWLINE); at !== -1; at = text.indexOf(NEWLINE, at + 1)) count++;
  return count;
}

/**
 * Returns the process's limit and use, or `undefined` if /proc is hidden or no descriptor is free.
 */
function countMappings(): { limit: number; used: number } | undefined {
  try {
    const limit = Number(readFileSync('/proc/sys/vm/max_map_count', 'latin1'));
    return { limit, used: countLines(readFileSync('/proc/self/maps')) };
  } catch {
    return undefined;
  }
}

/** Accounts for one new mapping, before it is made. Throws if the process is near the limit. */
export function claimMapping(): void {
  if (--mappingsUntilRecount >= 0) return;
  const { limit, used } = countMappings() ?? { limit: 2 * RESERVED, used: 0 };
  if (limit - used > RESERVED) {
    mappingsUntilRecount = Math.max((limit - used - RESERVED) * RECOUNT_FRACTION, RESERVED / 16);
    return;
  }
  const error = new SystemError('mmap', Errno.ENOMEM);
  error.message =
    `the process has ${used} memory mappings, and vm.max_map_count allows ${limit}; ` +
    'use segments of fewer, larger regions, or raise that with sysctl';
  throw error;
}
