/** Replaces workers as a pool does, with no releaseOnExit, and reports what is left of them. */
import { once } from 'node:events';
import { readdirSync, readFileSync } from 'node:fs';
import { isMainThread, parentPort, Worker } from 'node:worker_threads';
import { openAdapter } from 'udapl';

if (isMainThread) {
  const descriptors = [];
  for (let round = 0; round < 4; round++) {
    const worker = new Worker(new URL(import.meta.url));
    await once(worker, 'message');
    await worker.terminate();
    descriptors.push(readdirSync('/proc/self/fd').length);
  }
  const inodes = readFileSync('/proc/self/maps', 'utf8').match(/\d+(?= +\/memfd:udapl-arena)/g);
  const leaked = descriptors[3] - descriptors[1];
  console.log(JSON.stringify({ arenas: new Set(inodes).size, leaked }));
} else {
  const ia = openAdapter('soft', { links: ['shm', 'tcp'] });
  ia.createProtectionZone()
    .allocate(1 << 20)
    .bytes.fill(1);
  parentPort.postMessage(ia.listen().port);
}
