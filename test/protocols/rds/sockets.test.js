/** Binding, the choice of adapter, sending, receiving and closing. */
import { AsyncLocalStorage } from 'node:async_hooks';
import { networkInterfaces } from 'node:os';
import { setImmediate as turn } from 'node:timers/promises';
import ava from 'ava';
import { firstValueFrom, lastValueFrom, take as first, toArray } from 'rxjs';
import { DatError as CoreError, openAdapter } from 'udapl';
import { registerProvider } from 'udapl/provider';
import { configure, createSocket, DatError, info } from 'udapl/rds';
import { injectFault } from 'udapl/testing';
import { adapterFor } from '../../../dist/protocols/rds/hosts.js';
import { range, until } from '../../helpers.js';
import { giveToByteStream, shrunk } from '../../hostile.js';
import { quickOrFull } from '../../matrix.js';
import {
  adapterOf,
  ALL_LINKS,
  beside,
  bound,
  connectionsOf,
  counting,
  cutLinks,
  detach,
  deviceOf,
  freshAddress,
  inFullMatrix,
  LINKS,
  MIB,
  numbered,
  numberOf,
  opened,
  pair,
  pattern,
  program,
  socketInfo,
  take,
  tune,
  vacant,
} from './helpers.js';
import { ScriptedPeer } from './scripted-peer.js';

// Counters and tunables belong to the whole thread.
const test = ava.serial;
const INVALID = { code: 'DAT_INVALID_PARAMETER' };

for (const link of ALL_LINKS) {
  test(`${link}: messages of every size arrive whole, with their sender`, async (t) => {
    const [a, b] = await pair(t, { link });
    for (const size of [0, 1, 4095, 4096, 4097, 8192, 100_000, MIB]) {
      const data = pattern(size, size);
      await a.send(data, b.address());
      const message = await b.receive();
      t.true(message.data.equals(data), `${size} bytes`);
      t.like(message, a.address());
      await b.send(message.data, message);
      t.true((await a.receive()).data.equals(data), `${size} bytes, echoed`);
    }
    t.like(connectionsOf(a), [{ state: 'connected', link }]);
  });
}

for (const link of LINKS) {
  test(`${link}: sends that are not awaited keep their order, past a full buffer`, async (t) => {
    const [a, b] = await pair(t, { link, sendBufferSize: 8192 });
    const count = quickOrFull(300, 2000);
    const sends = range(count).map((n) => a.send(numbered(n, n % 50 ? 4 : 9000), b.address()));
    t.deepEqual((await take(b, count)).map(numberOf), range(count));
    await Promise.all(sends);
  });

  test(`${link}: the smallest rings carry long messages both ways at once`, async (t) => {
    tune(t, { sendRing: 8, receiveRing: 8 });
    const [a, b] = await pair(t, { link });
    const data = pattern(MIB);
    await Promise.all([a.send(data, b.address()), b.send(data, a.address())]);
    for (const socket of [a, b]) t.true((await socket.receive()).data.equals(data));
    await Promise.all([a.flush(), b.flush()]);
    t.true(connectionsOf(a)[0].credits <= 8);
  });
}

test('a first message on fresh sockets needs only addresses and ports', async (t) => {
  const here = freshAddress();
  const there = freshAddress();
  const a = await bound(t, { address: here, servicePort: undefined, adapter: undefined });
  const b = await bound(t, { address: there, port: 4000, servicePort: undefined });
  await a.send('héllo', { address: there, port: 4000 }, { timeout: 60_000 });
  const { data, ...sender } = await b.receive({ timeout: 60_000 });
  t.is(data.toString(), 'héllo');
  t.like(sender, { address: here, port: a.address().port, servicePort: 18634 });
});

test('a receive with nothing to take times out or is aborted, and loses nothing', async (t) => {
  const [a, b] = await pair(t);
  await t.throwsAsync(b.receive({ timeout: 5 }), { code: 'DAT_TIMEOUT_EXPIRED' });
  await t.throwsAsync(b.receive({ signal: AbortSignal.timeout(5) }), { code: 'DAT_ABORT' });
  await a.send('late', b.address());
  t.is(`${(await b.receive()).data}`, 'late');
});

test('a wildcard, a foreign address and a held port are told apart', async (t) => {
  const holder = await bound(t, { port: 7 });
  const { servicePort } = holder.address();
  const socket = createSocket({ adapter: 'soft', servicePort });
  t.teardown(() => socket.close());
  for (const address of ['0.0.0.0', '::', '255.255.255.255', '224.0.0.1']) {
    await t.throwsAsync(socket.bind({ address }), { ...INVALID, message: /wildcard/ });
  }
  await t.throwsAsync(socket.bind({ address: '203.0.113.9' }), { code: 'DAT_INVALID_ADDRESS' });
  await t.throwsAsync(socket.bind({ address: 'localhost' }), { ...INVALID, message: /numeric/ });
  await t.throwsAsync(socket.bind({ port: 1 }), { ...INVALID, message: /reserves/ });
  await t.throwsAsync(socket.bind({ port: 7 }), {
    code: 'DAT_CONN_QUAL_IN_USE',
    message: /Another socket is bound to the RDS port 7/,
  });
  t.deepEqual(await socket.bind({ port: 8 }), { address: '127.0.0.1', port: 8, servicePort });
  await t.throwsAsync(socket.bind(), { code: 'DAT_INVALID_STATE' });
});

test('a service port that another listener holds is named, and nothing is left open', async (t) => {
  const other = openAdapter('soft');
  t.teardown(() => other.close());
  const { port: servicePort } = other.listen();
  await until(() => opened('interface-adapter').length === 1);
  await t.throwsAsync(bound(t, { servicePort }), {
    code: 'DAT_CONN_QUAL_IN_USE',
    message: new RegExp(`service port ${servicePort} .* another process`),
  });
  t.deepEqual(opened('interface-adapter'), [other]);
});

test('the sockets of an address share one connection for each peer and type of service', async (t) => {
  const [a, b] = await pair(t);
  const senders = [a, await beside(t, a), await beside(t, a, { typeOfService: 32 })];
  const other = await beside(t, b);
  t.deepEqual(connectionsOf(a), []);
  for (const sender of senders) for (const to of [b, other]) await sender.send('x', to.address());
  const ports = senders.map((sender) => sender.address().port).sort();
  for (const to of [b, other])
    t.deepEqual((await take(to, 3)).map(({ port }) => port).sort(), ports);
  for (const end of [a, b])
    t.deepEqual(
      connectionsOf(end)
        .map(({ typeOfService }) => typeOfService)
        .sort(),
      [0, 32],
    );
});

test('a socket reaches its own address, itself included', async (t) => {
  const a = await bound(t);
  const b = await beside(t, a);
  for (const to of [a, b]) {
    await a.send(pattern(5000), to.address());
    t.true((await to.receive()).data.equals(pattern(5000)));
  }
  await a.send('', { ...a.address(), port: 0 });
  t.like(await a.receive(), { port: 0 });
});

const hasIPv6 = networkInterfaces().lo?.some(({ address }) => address === '::1');

(hasIPv6 ? test : test.skip)('IPv6 on ::1 works in any spelling, and not with IPv4', async (t) => {
  const a = await bound(t, { address: '0:0::1' });
  const b = await bound(t, { address: '::1' });
  await a.send('x', { ...b.address(), address: '::0001' });
  t.like(await b.receive(), { address: '::1' });
  await t.throwsAsync(a.send('x', { address: '127.0.0.1', port: 2 }), {
    code: 'DAT_INVALID_ADDRESS',
  });
});

test('the buffer is reusable once a send resolves, and what is received is kept', async (t) => {
  const [a, b] = await pair(t);
  const buffer = new Uint32Array(1);
  for (buffer[0] = 0; buffer[0] < 1000; buffer[0]++) await a.send(buffer, b.address());
  const numbers = (await take(b, 1000)).map(({ data }) => data.readUInt32LE());
  t.deepEqual(numbers, range(1000));
});

test('messages$ queues, multicasts, leaves the rest after take, and completes', async (t) => {
  const [a, b] = await pair(t);
  for (const n of range(5)) await a.send(numbered(n), b.address());
  await a.flush();
  const two = () => lastValueFrom(b.messages$.pipe(first(2), toArray()));
  const both = Promise.all([two(), two()]);
  await t.throwsAsync(b.receive(), { code: 'DAT_INVALID_STATE' });
  for (const seen of await both) t.deepEqual(seen.map(numberOf), [0, 1]);
  t.is(numberOf(await firstValueFrom(b.messages$)), 2);
  const rest = lastValueFrom(b.messages$.pipe(toArray()));
  await until(() => socketInfo(b).receiveBuffered === 0);
  b.close();
  t.deepEqual((await rest).map(numberOf), [3, 4]);
});

test('for await can be left and taken up again, and ends on close', async (t) => {
  const [a, b] = await pair(t);
  for (const n of range(4)) await a.send(numbered(n), b.address());
  const seen = [];
  for await (const message of b) if (seen.push(numberOf(message)) === 2) break;
  for await (const message of b)
    if (seen.push(numberOf(message)) === 4) setImmediate(() => b.close());
  t.deepEqual(seen, range(4));
});

test('flush resolves once all is acknowledged, also by a port that nobody has', async (t) => {
  const [a, b] = await pair(t, { port: 5 });
  const risen = counting();
  for (const port of [5, 6, 5]) void a.send('x', { ...b.address(), port });
  t.is(socketInfo(a).sendBuffered, 3 * 256);
  await a.flush();
  t.like(risen(), { sent: 3, received: 2, unbound: 1 });
  t.like(socketInfo(a), { sendBuffered: 0 });
  t.like(socketInfo(b), { receiveBuffered: 2 * 256 });
  t.like(connectionsOf(a), [{ nextSendSequence: 4, unsent: 0, unacknowledged: 0 }]);
  t.like(connectionsOf(b), [{ nextReceiveSequence: 4 }]);
});

test('a receiver that closes on its message still acknowledges it', async (t) => {
  for (const link of LINKS) {
    const [a, b] = await pair(t, { link });
    b.messages$.subscribe((message) => numberOf(message) === 9 && b.close());
    for (const n of range(10)) void a.send(numbered(n), b.address());
    await t.notThrowsAsync(a.flush());
  }
});

test('port 0 answers, unless that is turned off', async (t) => {
  const [a, b] = await pair(t);
  const target = { ...b.address(), port: 0 };
  await a.send('anyone?', target);
  t.like(await a.receive(), { ...target, data: Buffer.alloc(0) });
  tune(t, { answerPings: false });
  await a.send('', target);
  await a.flush();
  await b.send('next', a.address());
  t.is(`${(await a.receive()).data}`, 'next');
});

test('close fails what waits, frees the port at once, and leaves nothing open', async (t) => {
  const [a, b] = await pair(t, { sendBufferSize: 1 });
  const place = a.address();
  const nobody = await vacant(t);
  await a.send('x', b.address());
  await b.receive();
  await a.send('x', nobody);
  const waits = [a.send('y', nobody), a.flush(), a.receive()];
  a.close();
  a[Symbol.dispose]();
  // Nobody is looking yet, and that must not end the process.
  await turn();
  for (const wait of waits) await t.throwsAsync(wait, { code: 'DAT_ABORT' });
  await t.throwsAsync(a.send('x', nobody), { code: 'DAT_INVALID_HANDLE' });

  const again = await bound(t, place);
  await b.send('again', place);
  t.is(`${(await again.receive()).data}`, 'again');
  again.close();
  b.close();
  await until(() => opened('interface-adapter').length === 0);
  t.like(info(), { devices: [], connections: [], sockets: [] });
});

test('closing during a bind aborts it', async (t) => {
  const first = await bound(t);
  const { servicePort } = first.address();
  first.close();
  const socket = createSocket({ adapter: 'soft', servicePort });
  const binding = socket.bind();
  socket.close();
  await t.throwsAsync(binding, { code: 'DAT_ABORT' });
  t.is(info().devices.length, 0);
});

test('a bind that a close overtakes, or follows, is no unhandled rejection', async (t) => {
  const socket = createSocket({ adapter: 'soft', servicePort: 0 });
  const overtaken = socket.bind();
  socket.close();
  const late = socket.bind();
  await turn();
  await t.throwsAsync(overtaken, { code: 'DAT_ABORT' });
  await t.throwsAsync(late, { code: 'DAT_INVALID_HANDLE' });
});

test('bad arguments are refused by name, and the socket goes on', async (t) => {
  const [a, b] = await pair(t);
  const to = b.address();
  await t.throwsAsync(a.send(Buffer.alloc(MIB + 1), to), { code: 'DAT_LENGTH_ERROR' });
  for (const [message, ...args] of [
    [/message/, 5, to],
    [/destination/, 'x'],
    [/destination/, 'x', 4000],
    [/port/, 'x', { ...to, port: 65536 }],
    [/port/, 'x', { ...to, port: undefined }],
    [/address/, 'x', { port: 2 }],
    [/wildcard/, 'x', { ...to, address: '0.0.0.0' }],
    [/servicePort/, 'x', { ...to, servicePort: 0 }],
    [/timeout/, 'x', to, { timeout: -1 }],
    [/cookie/, 'x', to, { cookie: 5 }],
    [/timout/, 'x', to, { timout: 5 }],
  ]) {
    await t.throwsAsync(a.send(...args), { ...INVALID, message });
  }
  for (const name of [
    'sendBufferSize',
    'receiveBufferSize',
    'typeOfService',
    'servicePort',
    'type',
  ]) {
    t.throws(() => createSocket({ [name]: -1 }), { ...INVALID, message: new RegExp(name) });
  }
  await t.throwsAsync(createSocket().send('x', to), { code: 'DAT_INVALID_STATE', message: /bind/ });
  await t.throwsAsync(beside(t, a, { adapter: 'other' }), { ...INVALID, message: /one adapter/ });
  await a.send('x', to);
  t.is(`${(await b.receive()).data}`, 'x');
});

test('tunables change all or none, and size the next link', async (t) => {
  const before = configure();
  t.throws(() => configure({ sendRing: 16, retryCount: 8 }), { ...INVALID, message: /retryCount/ });
  t.throws(() => configure({ reconnectMinDelay: 5000 }), INVALID);
  t.throws(() => configure({ answerPings: 1 }), INVALID);
  t.throws(() => configure({ ring: 16 }), INVALID);
  t.deepEqual(configure(), before);
  tune(t, { sendRing: 16, receiveRing: 32 });
  const [a, b] = await pair(t);
  await a.send('x', b.address());
  await a.flush();
  t.like(deviceOf(a), { adapter: 'soft', present: true, fragments: { inUse: 48, idle: 0 } });
});

test('a send to one more peer than maxConnections is refused', async (t) => {
  tune(t, { maxConnections: 1 });
  const socket = await bound(t);
  const first = await vacant(t);
  const second = await vacant(t);
  await socket.send('waits', first);
  await t.throwsAsync(socket.send('refused', second), {
    code: 'DAT_INSUFFICIENT_RESOURCES',
    message: /maxConnections/,
  });
});

test('a long message can be a subclass with a constructor of its own', async (t) => {
  class Image extends Uint8Array {
    constructor(width, height) {
      super(width * height);
    }
  }
  const [a, b] = await pair(t);
  const image = new Image(100, 100).fill(7);
  await a.send(image, b.address());
  t.deepEqual((await b.receive()).data, Buffer.from(image));
});

const listed = (name, address, problem) => ({
  name,
  transport: 'roce',
  ports: [{ number: 1, state: problem ? 'down' : 'active', addresses: [address] }],
  problem,
});

test('an address selects its device, and only a usable device rules out the default', (t) => {
  const devices = [listed('dead0', '192.0.2.1', 'port 1 is down')];
  t.teardown(registerProvider({ name: 'listed', list: () => devices, open: () => t.fail() }));
  t.is(adapterFor('192.0.2.9'), undefined);
  devices.push(listed('live0', '192.0.2.2'));
  t.is(adapterFor('192.0.2.2'), '192.0.2.2');
  t.is(adapterFor('127.0.0.1'), 'soft');
  t.throws(() => adapterFor('192.0.2.9'), {
    code: 'DAT_INVALID_ADDRESS',
    message: /: live0 has 192\.0\.2\.2\. .* the socket the adapter 'soft'/,
  });
});

test('local is the bound address and port, and errors are of the exported class', async (t) => {
  const socket = createSocket({ adapter: 'soft', servicePort: 0 });
  t.is(socket.local, undefined);
  await socket.bind({ port: 9 });
  t.deepEqual(socket.local, { address: '127.0.0.1', port: 9 });
  await socket[Symbol.asyncDispose]();
  t.is(socket.local, undefined);
  t.is(DatError, CoreError);
  t.throws(() => socket.address(), { instanceOf: DatError, code: 'DAT_INVALID_HANDLE' });
});

test('hosts share an adapter, which closes with the last, but not their cookies', async (t) => {
  const address = freshAddress();
  const [a, b] = await pair(t, { address });
  const third = await bound(t, { address });
  const adapter = adapterOf(a);
  t.is(adapterOf(b), adapter);
  const { cookie } = third.register(pattern(8));
  await t.throwsAsync(a.read(Buffer.alloc(8), b.address(), { cookie }), {
    code: 'DAT_DTO_ERR_REMOTE_ACCESS',
  });
  a.close();
  await until(() => adapter.resources()['protection-zone'] === 2);
  await b.send('x', third.address());
  t.is(`${(await third.receive()).data}`, 'x');
  b.close();
  third.close();
  await until(() => !adapter.isOpen);
});

function ownAdapter(t, options) {
  const adapter = openAdapter('soft', { address: freshAddress(), ...options });
  t.teardown(() => adapter.close());
  return adapter;
}

for (const link of LINKS) {
  test(`${link}: disposal leaves a borrowed adapter open, with nothing of RDS on it`, async (t) => {
    const adapter = ownAdapter(t, { links: [link] });
    const before = adapter.resources();
    const socket = createSocket({ adapter, servicePort: 0 });
    t.like(await socket.bind(), { address: adapter.attributes.address });
    t.is(adapterOf(socket), adapter);
    const peer = await bound(t, { link });
    const { cookie } = peer.register(pattern(MIB));
    const read = (length) => socket.read(Buffer.alloc(length), peer.address(), { cookie });
    // It leaves a region, a cached registration, an accepted link, a posted read and a dial.
    socket.register(pattern(8));
    await read(8);
    await socket.flush();
    cutLinks();
    await until(() => info().connections.every(({ state }) => state === 'idle'));
    await peer.send('x', socket.address());
    await socket.receive();
    await socket.send('x', await vacant(t));
    const posted = read(MIB).catch(() => undefined);
    await socket[Symbol.asyncDispose]();
    t.deepEqual(adapter.resources(), before);
    await Promise.all([posted, peer.flush()]);
    t.true(adapter.isOpen);
    adapter.close({ graceful: true });
  });
}

test('a bind that fails leaves nothing on a borrowed adapter', async (t) => {
  const adapter = ownAdapter(t);
  const { address, port: servicePort } = adapter.listen();
  const before = adapter.resources();
  await t.throwsAsync(bound(t, { adapter, address, servicePort }), {
    code: 'DAT_CONN_QUAL_IN_USE',
  });
  await t.throwsAsync(bound(t, { adapter, link: 'tcp' }), { ...INVALID, message: /is open/ });
  await t.throwsAsync(beside(t, await bound(t), { adapter }), { message: /one adapter/ });
  t.deepEqual(adapter.resources(), before);
  adapter.close();
  await t.throwsAsync(bound(t, { adapter, address }), { code: 'DAT_INVALID_HANDLE' });
});

for (const [fate, end] of Object.entries({
  closes: (adapter) => adapter.close(),
  'loses its device': (adapter) => injectFault(adapter, 'device-removed'),
})) {
  test(`the sockets of a borrowed adapter close when it ${fate}`, async (t) => {
    const adapter = ownAdapter(t);
    const before = adapter.resources();
    const socket = await bound(t, { adapter, address: adapter.attributes.address });
    const neighbour = await beside(t, socket, { adapter });
    const region = socket.register(pattern(8));
    await socket.send('x', (await bound(t)).address());
    await socket.flush();
    const waiting = socket.receive();
    end(adapter);
    await t.throwsAsync(waiting, { code: 'DAT_ABORT', message: /its adapter soft has closed/ });
    t.false(socket.isOpen || neighbour.isOpen || region.isOpen);
    t.is(adapter.isOpen, fate !== 'closes');
    t.deepEqual(adapter.resources(), before);
  });
}

// What an ordinary Node program does around a socket: async context, fake timers, odd buffers.

test('memory that has gone is refused by every call that takes some', async (t) => {
  const [a, b] = await pair(t);
  const to = b.address();
  const cookie = 1n;
  const invalid = { name: 'DatError', code: 'DAT_INVALID_PARAMETER' };
  for (const gone of [
    detach(new Uint8Array(8)),
    detach(new Float64Array(1)),
    detach(new DataView(new ArrayBuffer(8))),
    shrunk(Uint8Array, 8, 4),
    Object.create(Uint8Array.prototype),
  ]) {
    await t.throwsAsync(a.send(gone, to), invalid);
    t.throws(() => a.trySend(gone, to), invalid);
    t.throws(() => a.register(gone), invalid);
    await t.throwsAsync(a.read(gone, to, { cookie }), invalid);
    await t.throwsAsync(a.write(gone, to, { cookie }), invalid);
    await t.throwsAsync(a.fetchAdd(1, to, { cookie, message: gone }), invalid);
  }
  t.deepEqual(connectionsOf(a), []);
});

test('a message that goes to a byte stream takes no other along', async (t) => {
  const [a, b] = await pair(t);
  const sizes = range(120).map((n) => [0, 5, 4096, 4097][n % 4]);
  for (const round of range(2)) {
    for (const [n, size] of sizes.entries()) await a.send(pattern(size, n), b.address());
    const messages = await take(b, sizes.length);
    for (const [n, { data }] of messages.entries()) if (n % 3 === round) giveToByteStream(data);
    const spoilt = range(sizes.length).filter(
      (n) =>
        n % 3 !== round &&
        (messages[n].data.length !== sizes[n] || !messages[n].data.equals(pattern(sizes[n], n))),
    );
    t.deepEqual(spoilt, []);
  }
});

test("waiting text does not depend on Node's Buffer pool", async (t) => {
  const [a, b] = await pair(t, { sendBufferSize: 1 });
  Buffer.allocUnsafe((Buffer.poolSize >> 1) - 1);
  const before = Buffer.from('before');
  const sends = ['one', 'two'].map((text) => a.send(text, b.address()));
  const after = Buffer.from('after');
  // Node cannot go on without its present pool, so that is used up first.
  for (let n = 0; n < 3; n++) Buffer.allocUnsafe((Buffer.poolSize >> 1) - 1);
  for (const neighbour of [before, after]) giveToByteStream(neighbour);
  await Promise.all(sends);
  t.deepEqual(
    (await take(b, 2)).map(({ data }) => `${data}`),
    ['one', 'two'],
  );
});

test('each option and each part of a destination is read once', async (t) => {
  const reads = [];
  const spied = (object) =>
    new Proxy(object, { get: (_, name) => (name in object && reads.push(name), object[name]) });
  const once = async (call, ...objects) => {
    reads.length = 0;
    await call(...objects.map(spied));
    t.deepEqual(reads.sort(), objects.flatMap(Object.keys).sort());
  };
  let socket;
  const wait = { timeout: 600_000, signal: new AbortController().signal };
  await once((options) => (socket = createSocket(options)), { adapter: 'soft', servicePort: 0 });
  t.teardown(() => socket.close());
  await once((options) => socket.bind(options), { address: '127.0.0.1', port: 9 });
  const self = socket.address();
  const { cookie } = socket.register(pattern(8));
  await once((...args) => socket.send('x', ...args), self, { cookie, ...wait });
  await once((...args) => socket.trySend('x', ...args), self, { cookie });
  await once((options) => socket.receive(options), wait);
  await once((...args) => socket.read(Buffer.alloc(8), ...args), self, { cookie, ...wait });
  await once((options) => socket.flush(options), wait);
  await once((to) => socket.cancel(to), self);
  await once((options) => socket.register(pattern(8), options), { access: ['remote-read'] });
});

test('a token that is an array comes back as itself', async (t) => {
  const socket = await bound(t);
  const dead = await vacant(t);
  const token = [];
  void socket.fetchAdd(1, dead, { cookie: 1n, token });
  socket.cancel(dead);
  t.is((await firstValueFrom(socket.notifications$)).token, token);
});

for (const link of LINKS) {
  test(`${link}: each handler runs in the async context in which it subscribed`, async (t) => {
    const storage = new AsyncLocalStorage();
    const [a, b] = await storage.run('binder', () => pair(t, { link, sendBufferSize: 1 }));
    const seen = {};
    const watch = (name, stream) => {
      const note = () => (seen[name] ??= []).push(storage.getStore());
      storage.run(name, () => stream.subscribe({ next: note, complete: note }));
    };
    watch('brief', b.messages$.pipe(first(1)));
    watch('second', b.messages$);
    watch('third', b.messages$);
    watch('notified', a.notifications$);
    await storage.run('sender', async () => {
      for (const n of range(3)) void a.send(numbered(n), b.address());
      t.false(a.trySend('refused', b.address()));
      await until(() => seen.third?.length === 3 && seen.notified?.length === 1);
      for (const socket of [a, b]) socket.close();
    });
    await until(() => seen.notified.length === 2 && seen.third.length === 4);
    const calls = { brief: 2, second: 4, third: 4, notified: 2 };
    for (const [name, count] of Object.entries(calls)) {
      t.deepEqual(seen[name], Array(count).fill(name));
    }
  });

  inFullMatrix(test)(`${link}: messages move under fake timers, and afterwards`, async (t) => {
    const helpers = new URL('helpers.js', import.meta.url);
    const { next } = program(
      t,
      `import { mock } from 'node:test';
      import { cutLinks, numbered, numberOf, pair } from '${helpers}';
      const t = { teardown() {} };
      async function talk(a, b) {
        let total = 0;
        for (let n = 0; n < 300; n++) {
          if (n === 100) cutLinks();
          await a.send(numbered(n), b.address());
          await b.send((await b.receive()).data, a.address());
          total += numberOf(await a.receive());
        }
        await Promise.all([a.flush(), b.flush()]);
        return [total, await a.receive({ timeout: 1 }).catch(({ code }) => code)];
      }
      mock.timers.enable();
      const [a, b] = await pair(t, { link: '${link}' });
      const during = await talk(a, b);
      mock.timers.reset();
      process.send([during, await talk(a, b)]);`,
    );
    const expected = [(299 * 300) / 2, 'DAT_TIMEOUT_EXPIRED'];
    t.deepEqual(await next(), [expected, expected]);
  });
}

test('a fake Date does not lower the sequence numbers that Linux is sent', async (t) => {
  const socket = await bound(t);
  const peer = new ScriptedPeer(t, socket);
  const { now } = Date;
  const anHourAgo = now() - 3_600_000;
  Date.now = () => 0;
  t.teardown(() => (Date.now = now));
  await socket.send(numbered(7), { address: peer.address, port: 2 });
  await peer.accept();
  const { sequence, payload } = await peer.next(({ to }) => to === 2);
  t.is(numberOf({ data: payload }), 7);
  t.true(sequence > anHourAgo * 1000);
});

test('an unreferenced socket lets the process end, but not while a promise is pending', async (t) => {
  const { next, ended } = program(
    t,
    `import { createSocket } from 'udapl/rds';
    const [a, b] = [0, 1].map(() => createSocket({ servicePort: 0 }).unref());
    await Promise.all([a.bind(), b.bind()]);
    createSocket().messages$.subscribe();
    a.messages$.subscribe();
    a.notifications$.subscribe();
    await a.send('x', b.address());
    const events = [String((await b.receive()).data)];
    events.push(await b.receive({ timeout: 20 }).catch(({ code }) => code));
    void b[Symbol.asyncIterator]().next();
    // Only the referenced socket keeps the process alive until this timer fires.
    const isChained = a.ref() === a;
    setTimeout(() => process.send([...events, isChained, a.unref() === a]), 50).unref();`,
  );
  t.deepEqual(await next(), ['x', 'DAT_TIMEOUT_EXPIRED', true, true]);
  t.deepEqual(await ended, { status: 0, stderr: '' });
});
