/**
 * Ends a thread that has its adapter open, in the way that the argument names, while a peer is
 * making that adapter's descriptors readable. It takes the adapter from the environment.
 */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { isMainThread, parentPort, Worker, workerData } from 'node:worker_threads';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { connect } from '../../helpers.js';

const openZone = () => openAdapter().createProtectionZone();
const block = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);

/** The peer sends and closes once the event loop has had its last turn. */
async function talkAtExit() {
  const ours = openZone();
  const theirs = openZone();
  const receives = ours.adapter.createEventDispatcher();
  const requests = theirs.adapter.createEventDispatcher();
  const a = ours.createEndpoint({ receives });
  const b = theirs.createEndpoint({ requests });
  a.postReceive(ours.allocate(8));
  await connect(b, a);
  const word = theirs.allocate(8);
  return () => {
    b.postSend(word);
    b.close();
    block(50);
  };
}

const ENDS = {
  'running out of work': () => undefined,
  'process.exit()': () => process.exit(0),
  'an uncaught error': () => setImmediate(() => assert.fail('as planned')),
};

async function endWorker(how) {
  const zone = openZone();
  const point = zone.adapter.listen();
  const worker = new Worker(new URL(import.meta.url), { workerData: { how, port: point.port } });
  const exited = new Promise((resolve) => worker.on('error', () => undefined).on('exit', resolve));
  const listening = once(worker, 'message');
  const ep = zone.createEndpoint();
  await (await firstValueFrom(point.requests$)).accept(ep);
  const [port] = await listening;
  void ep.send(zone.allocate(8));
  if (how === 'terminate()') void worker.terminate();
  else worker.postMessage('end');
  await exited;
  // Nobody has called releaseOnExit.
  await ep.closed;
  zone.adapter.listen({ port });
  zone.adapter.close();
  console.log('released');
}

const [thread, how] = process.argv.slice(2);
if (!isMainThread) {
  const zone = openZone();
  await zone.createEndpoint().connect({ port: workerData.port });
  parentPort.postMessage(zone.adapter.listen().port);
  await once(parentPort, 'message');
  block(50);
  ENDS[workerData.how]();
} else if (thread === 'worker') await endWorker(how);
else {
  const talk = await talkAtExit();
  // The library must not depend on a listener of its own, which a program may remove.
  process.removeAllListeners('exit').on('exit', talk);
  ENDS[how]();
}
