/** What an ordinary Node program does around a socket: async context, fake timers, odd buffers. */
import { AsyncLocalStorage } from 'node:async_hooks';
import ava from 'ava';
import { firstValueFrom, take as first } from 'rxjs';
import { createSocket } from 'udapl/rds';
import { range, until } from '../../helpers.js';
import {
  bound,
  connectionsOf,
  detach,
  inFullMatrix,
  LINKS,
  numbered,
  numberOf,
  pair,
  pattern,
  program,
  take,
  vacant,
} from './helpers.js';
import { ScriptedPeer } from './scripted-peer.js';

const test = ava.serial;

function giveToByteStream(view) {
  try {
    new ReadableStream({ type: 'bytes', start: (controller) => controller.enqueue(view) });
  } catch (error) {
    if (!(error instanceof TypeError)) throw error;
  }
}

function shrunk() {
  const buffer = new ArrayBuffer(8, { maxByteLength: 8 });
  const view = new Uint8Array(buffer, 0, 8);
  buffer.resize(4);
  return view;
}

test('memory that has gone is refused by every call that takes some', async (t) => {
  const [a, b] = await pair(t);
  const to = b.address();
  const cookie = 1n;
  const invalid = { name: 'DatError', code: 'DAT_INVALID_PARAMETER' };
  for (const gone of [
    detach(new Uint8Array(8)),
    detach(new Float64Array(1)),
    detach(new DataView(new ArrayBuffer(8))),
    shrunk(),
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
