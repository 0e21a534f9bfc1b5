/** Prints what 1 GiB of regions leaves behind, when they are closed in no order among other memory. */
import { readFileSync } from 'node:fs';
import { openAdapter } from 'udapl';
import { libc } from '../../../dist/ffi/libc/libc.js';
import { Pages } from '../../../dist/ffi/memory/memory.js';

const SIZE = (1 << 20) - 100;
const tables = () => /^VmPTE:\s+(\d+)/m.exec(readFileSync('/proc/self/status', 'utf8'))[1];
const mappings = () => readFileSync('/proc/self/maps', 'utf8').split('\n').length;

const pz = openAdapter('soft').createProtectionZone();
const open = [];
const others = [];
const before = [tables(), mappings()];
for (let count = 0; count < 1024; count++) {
  others.push(new Pages(SIZE));
  open.push(pz.allocate(SIZE));
  open.at(-1).bytes[0] = open.at(-1).bytes[SIZE - 1] = 1;
  if (open.length < 8) continue;
  open.splice((count * count) % 7, 1)[0].close();
  if (open.some((region) => region.bytes[0] + region.bytes[SIZE - 1] !== 2)) {
    throw new Error('A neighbour was discarded');
  }
}
for (const { address } of others) libc().munmap(address, SIZE);
console.log(JSON.stringify({ kibibytes: tables() - before[0], mappings: mappings() - before[1] }));
