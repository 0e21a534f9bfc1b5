/** Exits while it holds native memory, and prints how much a transfer has left of it. */
import { openAdapter } from 'udapl';

const pz = openAdapter('soft').createProtectionZone();
const { bytes } = pz.allocate(4096);
try {
  structuredClone(bytes.buffer, { transfer: [bytes.buffer] });
} catch {
  // Newer versions of Node throw where older ones copy.
}
globalThis.kept = pz.register(bytes);
console.log(`${bytes.length}`);
