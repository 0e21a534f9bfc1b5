/** A worker that cannot note what it holds: memfds are `forbidden`, or descriptors are `scarce`. */
import { once } from 'node:events';
import { isMainThread, parentPort, Worker, workerData } from 'node:worker_threads';
import { openAdapter, releaseOnExit } from 'udapl';
import { connect } from '../../helpers.js';
import { forbid } from '../../provider/soft/shm/sandbox.js';
import { leaveDescriptors } from './scarcity.js';

if (isMainThread) {
  const worker = new Worker(new URL(import.meta.url), { workerData: process.argv[2] });
  releaseOnExit(worker);
  const [link] = await once(worker, 'message');
  await worker.terminate();
  console.log(link);
} else {
  if (workerData === 'forbidden') forbid('memfd_create');
  else {
    // Loading the native library takes descriptors too.
    openAdapter('soft').close();
    await new Promise((resolve) => setTimeout(resolve));
    const restore = leaveDescriptors(1);
    try {
      openAdapter('soft');
    } catch {
      // It got one descriptor, and then no more.
    }
    restore();
  }
  const pz = openAdapter('soft').createProtectionZone();
  const client = pz.createEndpoint();
  await connect(client, pz.createEndpoint());
  parentPort.postMessage(client.link);
  await client.closed;
}
