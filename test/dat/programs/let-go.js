/** Prints which of the things that were closed the library still holds on to. */
import { setImmediate } from 'node:timers/promises';
import { breakEndpoint } from 'udapl/testing';
import { connect } from '../../helpers.js';
import { connected } from './connected.js';

const { ia, pz, a, b, lmr } = await connected({ links: [process.argv[2]] });
const receives = ia.createEventDispatcher();
const sharedQueue = pz.createSharedReceiveQueue();

async function useAndClose() {
  const buffers = [0, 1, 2].map(() => new ArrayBuffer(8));
  const [first, second, sink] = buffers.map((buffer) => pz.register(buffer));
  // Two at a time, so that the later traffic leaves these slots alone.
  const other = () => [b.receive(lmr), a.send(lmr)];
  await Promise.all([...other(), b.receive(sink), a.send([first.segment(4), second.segment(4)])]);
  for (const region of [first, second, sink]) region.close();

  const client = pz.createEndpoint();
  const server = pz.createEndpoint({ receives, sharedQueue });
  await connect(client, server);
  sharedQueue.postReceive(lmr);
  await Promise.all([client.send(lmr), receives.wait()]);
  breakEndpoint(server);
  await Promise.all([client.closed, server.closed]);
  client.close();
  server.close();
  await Promise.all(other());
  const closed = { first: buffers[0], second: buffers[1], sink: buffers[2], client, server };
  return Object.entries(closed).map(([name, value]) => [name, new WeakRef(value)]);
}

const references = await useAndClose();
await setImmediate();
globalThis.gc();
console.log(references.flatMap(([name, reference]) => (reference.deref() ? name : [])).join());
ia.close();
