/** Measures this process's descriptors, objects and memory, and detects their growth. */
import { readdirSync, readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import koffi from 'koffi';

const MIB = 1 << 20;

/** Each measure, and how far above its level during the warm-up it may end. */
const COUNTS = { descriptors: 0, objects: 0, mappings: 64 };
const SIZES = {
  heap: 2 * MIB,
  malloc: 2 * MIB,
  shared: 2 * MIB,
  pageTables: MIB,
  resident: 32 * MIB,
};

const FIELDS = 'arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost';
koffi.struct('usage', Object.fromEntries(FIELDS.split(' ').map((name) => [name, 'size_t'])));
const libc = koffi.load('libc.so.6');
const mallinfo = libc.func('usage mallinfo2()');
const trim = libc.func('int malloc_trim(size_t)');

const statusOf = (name) =>
  1024 * new RegExp(`^${name}:\\s+(\\d+)`, 'm').exec(readFileSync('/proc/self/status', 'utf8'))[1];

/** The software device's table of keys has a fixed size, but takes memory only as it is touched. */
function keyTables() {
  const tables = / 0{8} .*udapl-arena.*\n(?:.*\n)*?Rss:\s+(\d+)/g;
  const matches = [...readFileSync('/proc/self/smaps', 'utf8').matchAll(tables)];
  return matches.reduce((sum, [, size]) => sum + 1024 * size, 0);
}

export const countsOf = (adapter) => ({
  descriptors: readdirSync('/proc/self/fd').length,
  objects: Object.values(adapter.resources()).reduce((sum, count) => sum + count),
});

/** Needs `--expose-gc`, and a young generation of fixed size, whose pages count as mappings. */
export async function measure(adapter) {
  // Buffers are freed by finalizers, which run a turn after a collection.
  for (let pass = 0; pass < 3; pass++) {
    globalThis.gc();
    await sleep(10);
  }
  trim(0);
  const { uordblks, hblkhd } = mallinfo();
  const { heapUsed, heapTotal, rss } = process.memoryUsage();
  return {
    ...countsOf(adapter),
    mappings: readFileSync('/proc/self/maps', 'utf8').split('\n').length,
    heap: heapUsed,
    malloc: uordblks + hblkhd,
    shared: statusOf('RssShmem') - keyTables(),
    pageTables: statusOf('VmPTE'),
    resident: rss - heapTotal,
  };
}

/** The measures in which `usage` is too far above all that were taken while warming up. */
export function growthOf(usage, warmUp) {
  return Object.entries({ ...COUNTS, ...SIZES }).flatMap(([name, allowance]) => {
    const level = Math.max(...warmUp.map((earlier) => earlier[name]));
    return usage[name] > level + allowance
      ? `A leak: ${name} grew from ${level} to ${usage[name]}`
      : [];
  });
}

export const describeUsage = (usage) =>
  [
    ...Object.keys(COUNTS).map((name) => `${usage[name]} ${name}`),
    ...Object.keys(SIZES).map((name) => `${name} ${(usage[name] / MIB).toFixed(2)}`),
  ].join(', ') + ' MiB';
