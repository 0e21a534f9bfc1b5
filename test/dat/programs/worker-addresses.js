/** Ends workers that have mapped every kind of memory, and reports the addresses still mapped. */
import assert from 'node:assert/strict';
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
  for (const how of ['terminated', 'finished']) {
    const worker = new Worker(new URL(import.meta.url), { workerData: how });
    releaseOnExit(worker);
    const exited = once(worker, 'exit');
    const [{ addresses, view }] = await once(worker, 'message');
    if (how === 'terminated') void worker.terminate();
    await exited;
    // A view that has left its thread must stay readable, and show none of the freed bytes.
    assert.equal(view[0], 0);
    console.log(`${how}: ${Object.keys(addresses).filter((name) => isMapped(addresses[name]))}`);
  }
} else {
  const closed = Pages.forUser(48 * MIB);
  const open = Pages.forUser(48 * MIB);
  const [own, retired] = [new Pages(48 * MIB), new Pages(48 * MIB)];
  const escaping = Pages.forUser(4096);
  const stream = new ReadableStream({
    type: 'bytes',
    start: (to) => to.enqueue(escaping.bytes.fill(7)),
  });
  const { value: view } = await stream.getReader().read();
  globalThis.kept = [closed, open, own, retired, escaping];
  for (const pages of workerData === 'finished' ? globalThis.kept : [closed, retired]) {
    pages.release();
  }
  // The middles, since whatever is mapped next may take the edge of a free range.
  const addresses = Object.entries({ closed, open, own, retired }).map(([name, { address }]) => [
    name,
    address + 24 * MIB,
  ]);
  parentPort.postMessage({ addresses: Object.fromEntries(addresses), view }, [view.buffer]);
  if (workerData === 'terminated') setInterval(() => undefined, 1000);
}
