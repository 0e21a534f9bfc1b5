/** Allocates until it is refused, and shows that the process is none the worse. */
import { openAdapter } from 'udapl';

const ia = openAdapter('soft');
const pz = ia.createProtectionZone();
const regions = [];
try {
  while (regions.length < Number(process.argv[2])) {
    regions.push(pz.allocate(1));
    // Neighbours would share one mapping.
    pz.allocate(1).close();
  }
} catch ({ code, message }) {
  console.log(code, message);
}
const heap = Array.from({ length: 1e6 }, (_, index) => ({ index }));
for (const region of regions.splice(0, 2000)) region.close();
console.log(heap.length, pz.allocate(1).length);
ia.close();
