/** Getters that call back into the library, and memory that has gone. */
import test from 'ava';
import { DatError, RemoteSegment } from 'udapl';
import { detached, shrunk, withGetter } from '../hostile.js';
import { open, pair } from './helpers.js';

const textOf = ({ segment, length }) => Buffer.from(segment.bytes.subarray(0, length)).toString();

/** Each sends `outer`, and runs `action` from a getter on the way. */
const SENDS = {
  'an option of send': (ep, outer, action) => ep.send(outer, withGetter({}, 'cookie', action)),
  'the timeout of send': (ep, outer, action) => ep.send(outer, withGetter({}, 'timeout', action)),
  'an option of postSend': (ep, outer, action) =>
    ep.postSend(outer, withGetter({}, 'fence', action)),
  'the list of send': (ep, outer, action) => ep.send(withGetter([outer], 0, action)),
  'the list of postSend': (ep, outer, action) => ep.postSend(withGetter([outer], 0, action)),
};

for (const [name, send] of Object.entries(SENDS)) {
  test(`a send from a getter in ${name} has a slot of its own`, async (t) => {
    const { pz, a, b } = await pair(t);
    const [outer, inner] = ['outer', 'inner!'].map((text) => pz.register(Buffer.from(text)));
    const received = [b.ep.receive(pz.allocate(8)), b.ep.receive(pz.allocate(8))];
    const sends = [];
    await send(a.ep, outer, () => sends.push(a.ep.send(inner)));
    t.deepEqual((await Promise.all(received)).map(textOf), ['inner!', 'outer']);
    t.is((await Promise.all(sends)).length, 1, 'the getter runs once');
  });

  test(`a region that is closed by a getter in ${name} is not sent`, async (t) => {
    const { a } = await pair(t);
    const sending = (async () => send(a.ep, a.lmr, () => a.lmr.close()))();
    await t.throwsAsync(sending, { code: 'DAT_INVALID_HANDLE' });
    t.is(a.ep.status().requests, 0);
  });
}

const KEY = RemoteSegment.from({ address: 0, length: 4096, key: 1 });

/** Each is given a function that adds a getter which closes the adapter. */
const CALLS = {
  allocate: ({ pz }, trap) => pz.allocate(8, trap({}, 'access')),
  register: ({ pz }, trap) => pz.register(new Uint8Array(8), { access: trap(['remote-read'], 0) }),
  createEndpoint: ({ pz }, trap) => pz.createEndpoint(trap({}, 'maxRequests')),
  createDatagramEndpoint: ({ pz }, trap) => pz.createDatagramEndpoint(trap({}, 'qkey')),
  createAddressHandle: ({ pz, peer }, trap) => pz.createAddressHandle(trap({ ...peer }, 'qkey')),
  createRemoteRegion: ({ pz }, trap) => pz.createRemoteRegion(trap({}, 'endpoint')),
  createSharedReceiveQueue: ({ pz }, trap) => pz.createSharedReceiveQueue(trap({}, 'maxReceives')),
  createEventDispatcher: ({ ia }, trap) => ia.createEventDispatcher(trap({}, 'capacity')),
  createNotificationObject: ({ ia }, trap) => ia.createNotificationObject(trap({}, 'agent')),
  createRoute: ({ ia }, trap) => ia.createRoute(trap({}, 'localPort')),
  listen: ({ ia }, trap) => ia.listen(trap({}, 'port')),
  connect: ({ pz }, trap) => pz.createEndpoint().connect(trap({ port: 1 }, 'timeout')),
  modify: ({ pz }, trap) => pz.createEndpoint().modify(trap({}, 'maxSegments')),
  wait: ({ a }, trap) => a.evd.wait(trap({}, 'timeout')),
  receive: ({ a }, trap) => a.ep.receive(a.lmr, trap({}, 'cookie')),
  postReceive: ({ a }, trap) => a.ep.postReceive(a.lmr, trap({}, 'cookie')),
  write: ({ a }, trap) => a.ep.write(a.lmr, KEY, trap({}, 'immediate')),
  postRead: ({ a }, trap) => a.ep.postRead(a.lmr, KEY, trap({}, 'suppress')),
  postFetchAdd: ({ a }, trap) => a.ep.postFetchAdd(a.lmr.segment(0, 8), KEY, 1, trap({}, 'fence')),
  bind: ({ pz, a }, trap) => pz.createRemoteRegion().bind(a.ep, a.lmr, trap({}, 'access')),
  postBind: ({ pz, a }, trap) => pz.createRemoteRegion().postBind(a.ep, a.lmr, trap({}, 'cookie')),
  "a shared queue's post": ({ pz, a }, trap) =>
    pz.createSharedReceiveQueue().postReceive(a.lmr, trap({}, 'cookie')),
  "a datagram's send": ({ pz, a, peer }, trap) =>
    pz.createDatagramEndpoint().send(a.lmr.segment(0, 8), trap({ ...peer }, 'queuePair')),
};

for (const [name, call] of Object.entries(CALLS)) {
  test(`${name} is refused if its getter closes the adapter, and holds nothing`, async (t) => {
    const world = await pair(t);
    const { ia, pz } = world;
    const peer = pz.createDatagramEndpoint().local;
    const trap = (object, key) => withGetter(object, key, () => ia.close());
    const outcome = (async () => call({ ...world, peer }, trap))();
    await t.throwsAsync(outcome, { code: 'DAT_INVALID_HANDLE' });
    t.deepEqual(new Set(Object.values(ia.resources())), new Set([0]));
  });
}

test('views whose memory has gone, and offsets that are no numbers, get a DatError', async (t) => {
  const { pz } = open(t);
  const lmr = pz.allocate(64, { access: ['remote-read'] });
  const refusal = { instanceOf: DatError, code: 'DAT_INVALID_PARAMETER' };
  for (const lose of [detached, shrunk]) {
    for (const view of [lose(Uint8Array, 40), lose(DataView, 40)]) {
      t.throws(() => pz.register(view), refusal);
      t.throws(() => pz.allocateShared(view, 8), refusal);
      t.throws(() => RemoteSegment.decode(view), refusal);
      await t.throwsAsync(pz.createEndpoint().connect({ port: 1, privateData: view }), refusal);
    }
  }
  for (const offset of [8n, Symbol('offset'), Object.create(null)]) {
    for (const call of ['segment', 'remote', 'sync']) t.throws(() => lmr[call](offset), refusal);
    for (const whole of [lmr.segment(), lmr.remote()]) t.throws(() => whole.slice(offset), refusal);
  }
});

test("empty private data is the user's to transfer", async (t) => {
  for (let round = 0; round < 2; round++) {
    const { ia, pz } = open(t);
    const connection = ia.createEventDispatcher();
    const point = ia.listen({ createEndpoints: { zone: pz } });
    point.requests$.subscribe((request) => request.accept());
    const ep = pz.createEndpoint({ connection });
    await ep.connect({ port: point.port });
    await ep.disconnect();
    for (const { privateData } of [connection.dequeue(), connection.dequeue()]) {
      t.is(structuredClone(privateData, { transfer: [privateData.buffer] }).length, 0);
    }
  }
});

test('a send whose buffer is detached before the peer has pulled it does not succeed', async (t) => {
  const { pz, a, b } = await pair(t, {}, { links: ['shm'] });
  const memory = new WebAssembly.Memory({ initial: 1 });
  const sent = a.ep.send(pz.register(memory.buffer));
  memory.grow(1);
  void b.ep.receive(pz.allocate(1 << 16));
  t.like(await t.throwsAsync(sent), { status: 'local-protection' });
});
