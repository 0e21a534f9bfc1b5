import { setImmediate } from 'node:timers/promises';
import { connected } from './connected.js';

const SIZE = 1 << 20;
const { pz, evd, a, b } = await connected();

function postAndForget() {
  const cookie = {};
  a.postSend(pz.register(new Uint8Array(SIZE).fill(5)), { cookie });
  return new WeakRef(cookie);
}

async function collect() {
  await setImmediate();
  globalThis.gc();
}

const cookie = postAndForget();
await collect();
const litter = Array.from({ length: 8 }, () => new Uint8Array(SIZE).fill(9));
const sink = pz.allocate(litter[0].length);
await b.receive(sink);
await evd.wait().then(() => undefined);
await collect();
const intact = sink.bytes.every((byte) => byte === 5);
console.log(intact ? 'intact' : 'damaged', cookie.deref() ? 'kept' : 'released');
