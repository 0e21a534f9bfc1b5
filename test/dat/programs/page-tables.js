/** Prints by how many KiB the page tables grow over 1 GiB of regions, closed in no order. */
import { readFileSync } from 'node:fs';
import { openAdapter } from 'udapl';

const SIZE = (1 << 20) - 100;
const tables = () => /^VmPTE:\s+(\d+)/m.exec(readFileSync('/proc/self/status', 'utf8'))[1];

const pz = openAdapter('soft').createProtectionZone();
const open = [];
const before = tables();
for (let count = 0; count < 1024; count++) {
  open.push(pz.allocate(SIZE));
  open.at(-1).bytes[0] = open.at(-1).bytes[SIZE - 1] = 1;
  if (open.length < 8) continue;
  open.splice((count * count) % 7, 1)[0].close();
  if (open.some((region) => region.bytes[0] + region.bytes[SIZE - 1] !== 2)) {
    throw new Error('A neighbour was discarded');
  }
}
console.log(`${tables() - before}`);
