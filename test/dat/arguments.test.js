/** Bad arguments, getters that call back into the library, and memory that has gone. */
import test from 'ava';
import { DatError, openAdapter, RemoteSegment } from 'udapl';
import { detached, shrunk, withGetter } from '../hostile.js';
import { open, pair } from './helpers.js';

const invalid = (message) => ({ instanceOf: DatError, code: 'DAT_INVALID_PARAMETER', message });

test('a misspelt or impossible option is named', (t) => {
  const { ia, pz } = open(t);
  t.throws(() => openAdapter('soft', { progres: 'busy' }), invalid(/'progres'/));
  t.throws(() => openAdapter('soft', { progress: 'fast' }), invalid(/'adaptive'.*'fast'/));
  t.throws(() => openAdapter('soft', { links: ['udp'] }), invalid(/'udp'/));
  t.throws(() => openAdapter({ links: ['tcp'] }), invalid(/name/));
  t.throws(() => pz.createEndpoint({ maxRecieves: 1 }), invalid(/'maxRecieves'/));
  t.throws(() => pz.createEndpoint({ maxRequests: 2 ** 30 }), invalid(/maxRequests/));
  t.throws(() => pz.createEndpoint({ requests: pz }), invalid(/an event dispatcher/));
  t.throws(() => pz.allocate(0), invalid(/size/));
  t.throws(() => pz.allocate(2 ** 60), invalid(/size/));
  t.throws(() => pz.allocate(8, { access: ['write'] }), invalid(/'remote-write'.*'write'/));
  t.throws(() => pz.allocate(8, { access: 'remote-read' }), invalid(/array/));
  t.throws(() => ia.createEventDispatcher({ capacity: 0 }), invalid(/capacity/));
  t.throws(() => ia.listen({ port: 65536 }), invalid(/port/));
  t.throws(() => ia.listen({ host: 'a\x1b[2J' }), {
    code: 'DAT_INVALID_ADDRESS',
    message: /\\x1B/,
  });
  t.deepEqual(
    Object.entries(ia.resources()).filter(([, count]) => count > 0),
    [['protection-zone', 1]],
  );
  t.notThrows(() => pz.close());
});

test('objects of another adapter, or for another stream, are refused', (t) => {
  const { ia, pz } = open(t);
  const foreign = open(t).ia.createEventDispatcher();
  t.throws(() => pz.createEndpoint({ requests: foreign }), invalid(/another interface adapter/));
  const dto = ia.createEventDispatcher({ streams: ['dto'] });
  t.throws(() => pz.createEndpoint({ connection: dto }), invalid(/'connection' events/));
  t.throws(() => ia.listen({ requests: dto }), invalid(/'connection-request' events/));
});

test('promise calls reject where posts throw', async (t) => {
  const { pz, a } = await pair(t);
  t.throws(() => a.ep.postSend(new Uint8Array(4)), invalid(/pz\.register/));
  await t.throwsAsync(a.ep.send(new Uint8Array(4)), invalid(/pz\.register/));
  await t.throwsAsync(a.ep.write(a.lmr, { address: 0, length: 4096, key: 1 }), invalid(/Remote/));
  await t.throwsAsync(a.ep.receive(a.lmr, { timeout: -1 }), invalid(/timeout/));
  await t.throwsAsync(a.ep.receive(a.lmr, { timeout: 2 ** 31 }), invalid(/timeout/));
  await t.throwsAsync(a.evd.wait({ signal: {} }), invalid(/AbortSignal/));
  await t.throwsAsync(pz.createEndpoint().connect({ port: 0 }), invalid(/port/));
  await t.throwsAsync(pz.createEndpoint().connect(), invalid(/options/));
  t.is(a.ep.requestsAvailable, 64);
  t.notThrows(() => a.lmr.close());
});

test('a switch must be true or false', async (t) => {
  const { pz, a } = await pair(t);
  t.throws(() => pz.allocate(8, { readOnly: 'no' }), invalid(/readOnly/));
  t.throws(() => pz.allocate(8, { zeroBased: 'no' }), invalid(/zeroBased/));
  await t.throwsAsync(a.ep.disconnect({ abrupt: 'false' }), invalid(/abrupt/));
  t.is(a.ep.state, 'connected');
});

test('a segment cannot be moved or stretched past the check of its bounds', (t) => {
  const { pz } = open(t);
  const region = pz.register(new Uint8Array(64));
  const other = pz.allocate(1);
  const segment = region.segment(8, 16);
  for (const change of [{ length: 2 ** 26 }, { offset: -8 }, { region: other }]) {
    t.throws(() => Object.assign(segment, change), { instanceOf: TypeError });
  }
  t.deepEqual([segment.offset, segment.length, segment.region === region], [8, 16, true]);
});

test('a post needs a dispatcher to complete on', (t) => {
  const { pz } = open(t);
  const post = () => pz.createEndpoint().postReceive(pz.allocate(8));
  t.throws(post, { code: 'DAT_INVALID_STATE', message: /no receives dispatcher/ });
});

test('a failed native call keeps its errno as the cause', (t) => {
  const { ia } = open(t);
  const { port } = ia.listen();
  const error = t.throws(() => ia.listen({ port }), { code: 'DAT_CONN_QUAL_IN_USE' });
  t.is(error.cause.code, 'EADDRINUSE');
});

test('every object can be disposed of, twice', (t) => {
  const { ia, pz } = open(t);
  const objects = [
    ia.listen(),
    pz.createEndpoint(),
    pz.createRemoteRegion(),
    pz.createSharedReceiveQueue(),
    pz.allocate(1),
    pz,
    ia.createEventDispatcher(),
    ia.createNotificationObject(),
    ia,
  ];
  for (const object of objects) {
    t.true(object.isOpen);
    object[Symbol.dispose]();
    object.close();
    t.false(object.isOpen);
  }
  t.throws(() => ia.createProtectionZone(), { code: 'DAT_INVALID_HANDLE' });
});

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
