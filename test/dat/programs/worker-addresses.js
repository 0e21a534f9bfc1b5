/** Ends workers that have mapped every kind of memory, and reports the addresses still mapped. */
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { isMainThread, parentPort, Worker, workerData } from 'node:worker_threads';
import { releaseOnExit } from 'udapl';
import { Pages } from '../../../dist/ffi/memory/memory.js';

const MIB = 1 << 20;

function isMapped(address) {
  const ranges = readFileSync('/proc/self/maps', 'utf8').matchAll(/^(\w+)-(\w+)/gm);
  return [...ranges].some(([, from, to]) => +`0x${from}` <= address && address < +`0x${to}`);
}

if (isMainThread) {
  const left = [];
  for (const how of ['terminated', 'finished']) {
    const worker = new Worker(new URL(import.meta.url), { workerData: how });
    releaseOnExit(worker);
    const exited = once(worker, 'exit');
    const [addresses] = await once(worker, 'message');
    if (how === 'terminated') void worker.terminate();
    await exited;
    for (const [name, address] of Object.entries(addresses)) {
      if (isMapped(address)) left.push(`${how}: ${name}`);
    }
  }
  console.log(JSON.stringify(left));
} else {
  const closed = Pages.forUser(48 * MIB);
  // This one needs a second arena, so the rest of the first is given up.
  const open = Pages.forUser(48 * MIB);
  const [own, retired] = [new Pages(48 * MIB), new Pages(48 * MIB)];
  globalThis.kept = [closed, open, own, retired];
  for (const pages of workerData === 'finished' ? globalThis.kept : [closed, retired]) {
    pages.release();
  }
  // The middles, since whatever is mapped next may take the edge of a free range.
  const addresses = Object.entries({ closed, open, own, retired }).map(([name, { address }]) => [
    name,
    address + 24 * MIB,
  ]);
  parentPort.postMessage({ ...Object.fromEntries(addresses), reserve: open.address + 96 * MIB });
  if (workerData === 'terminated') setInterval(() => undefined, 1000);
}
