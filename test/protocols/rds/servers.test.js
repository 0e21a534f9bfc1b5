/** What a client that does not read, stops, dies or crowds can cost a server and its other clients. */
import ava from 'ava';
import { firstValueFrom } from 'rxjs';
import { createSocket } from 'udapl/rds';
import { Timer } from '../../../dist/runtime/timers.js';
import { samplesOf } from '../../docs/markdown.js';
import { range, until } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';
import {
  beside,
  bound,
  congest,
  connectionsOf,
  counting,
  freshAddress,
  inFullMatrix,
  KIB,
  LINKS,
  MIB,
  numbered,
  numberOf,
  program,
  take,
  tune,
  vacant,
} from './helpers.js';
import { ScriptedPeer } from './scripted-peer.js';

const test = ava.serial;
const matrixTest = inFullMatrix(test);
const REFUSED = 'DAT_INSUFFICIENT_RESOURCES';

/** Starts sends of numbers. Each entry of the result is what has become of its send so far. */
function sendMany(socket, to, count, length = KIB) {
  const outcomes = range(count).map(() => 'waiting');
  for (const n of range(count)) {
    socket.send(length === 0 ? '' : numbered(n, length), to).then(
      () => (outcomes[n] = 'sent'),
      ({ code }) => (outcomes[n] = code),
    );
  }
  return outcomes;
}

const countOf = (outcomes, outcome) => outcomes.filter((each) => each === outcome).length;
const isAnswered = (...lists) => lists.every((outcomes) => outcomes[0] !== 'waiting');

for (const [length, waiting] of [
  [0, 16],
  [KIB, 8],
  [MIB, 1],
]) {
  test(`maxBufferedAmount lets ${waiting} sends of ${length} bytes wait, time after time`, async (t) => {
    const sender = await bound(t, { sendBufferSize: 1, maxBufferedAmount: 16 * KIB });
    const dead = await vacant(t);
    for (const round of range(2)) {
      const outcomes = sendMany(sender, dead, 20, length);
      await until(() => outcomes[19] === REFUSED);
      t.is(countOf(outcomes, 'waiting'), waiting, `round ${round}`);
      t.is(sender.cancel(dead), waiting + 1);
    }
  });
}

test('maxBufferedAmount is a whole number or Infinity', (t) => {
  for (const maxBufferedAmount of [-1, 0.5, NaN, '5', null]) {
    t.throws(() => createSocket({ maxBufferedAmount }), { message: /^maxBufferedAmount must/ });
  }
  t.true(createSocket({ maxBufferedAmount: Infinity }).isOpen);
});

test('a waiting operation counts too, and one that is refused is not carried out', async (t) => {
  const user = await bound(t, { sendBufferSize: 1, maxBufferedAmount: 2 * KIB });
  const owner = await bound(t);
  const memory = new BigUint64Array(1);
  const { cookie } = owner.register(memory, { access: ['remote-atomic'] });
  const adds = range(5).map(() => user.fetchAdd(1, owner.address(), { cookie }));
  const outcomes = (await Promise.allSettled(adds)).map(
    ({ value, reason }) => value ?? reason.code,
  );
  t.deepEqual(outcomes, [0n, 1n, 2n, REFUSED, REFUSED]);
  await user.flush();
  t.is(memory[0], 3n);
});

for (const [title, makeStuck] of Object.entries({
  'one port': async (t) => [await bound(t, { receiveBufferSize: 1 })],
  'many ports of one peer': async (t) => {
    const first = await bound(t, { receiveBufferSize: 1 });
    const rest = range(quickOrFull(5, 20)).map(() => beside(t, first, { receiveBufferSize: 1 }));
    return [first, ...(await Promise.all(rest))];
  },
  'several peers': (t) => Promise.all(range(3).map(() => bound(t, { receiveBufferSize: 1 }))),
})) {
  test(`with the bound filled for ${title}, a reader loses nothing`, async (t) => {
    const server = await bound(t, { sendBufferSize: 1, maxBufferedAmount: 128 * KIB });
    const stuck = await makeStuck(t);
    const reader = await bound(t);
    for (const socket of stuck) await congest(server, socket.address());
    const flood = () => stuck.map((socket) => sendMany(server, socket.address(), 100));
    const before = flood();
    const served = sendMany(server, reader.address(), 12);
    const after = flood();
    t.deepEqual((await take(reader, 12)).map(numberOf), range(12));
    await until(() => countOf(served, 'sent') === 12);
    const outcomes = [...before, ...after].flat();
    t.true(countOf(outcomes, 'waiting') <= 64);
    t.is(countOf(outcomes, 'waiting') + countOf(outcomes, REFUSED), outcomes.length);
  });
}

test('what waited is delivered in order, without what made way for another destination', async (t) => {
  const server = await bound(t, { sendBufferSize: 1, maxBufferedAmount: 16 * KIB });
  const early = await vacant(t);
  const late = await vacant(t);
  const first = sendMany(server, early, 9);
  const second = sendMany(server, late, 3);
  await until(() => isAnswered(first, second) && countOf(first, REFUSED) === 2);
  t.deepEqual((await take(await bound(t, early), 7)).map(numberOf), [0, 3, 4, 5, 6, 7, 8]);
  t.deepEqual((await take(await bound(t, late), 3)).map(numberOf), [0, 1, 2]);
});

matrixTest(
  'a short waiting send does not keep alive the buffer that it is a view of',
  async (t) => {
    const { next } = program(
      t,
      `import { createSocket } from 'udapl/rds';
    const socket = createSocket({ servicePort: 0, sendBufferSize: 1, maxBufferedAmount: 1 << 20 });
    const self = await socket.bind();
    for (let n = 0; n < 500; n++) void socket.send(new Uint8Array(65536).subarray(0, 1), self);
    gc(), gc();
    process.send(process.memoryUsage().arrayBuffers);`,
      ['--expose-gc'],
    );
    t.true((await next()) < 8 * MIB);
  },
);

for (const link of LINKS) {
  matrixTest(`${link}: the manual's echo server outlasts a client that never reads`, async (t) => {
    const [sample] = samplesOf('docs/rds.md');
    const { child, ended, next } = program(
      t,
      `${sample.source.split('const client')[0]}
      process.send(serverAddress);
      process.once('message', () => {
        gc(), gc();
        process.send(process.memoryUsage().arrayBuffers, () => server.close());
      });`,
      ['--expose-gc'],
    );
    const server = await next();
    const deaf = await bound(t, { link });
    const other = await bound(t, { link });
    const data = Buffer.alloc(256 * KIB);
    for (let sent = 0; sent < 96 * MIB; sent += data.length) await deaf.send(data, server);
    await deaf.flush();
    for (const client of [other, await beside(t, deaf)]) {
      await client.send('stressed', server);
      t.is(`${(await client.receive()).data}`, 'desserts');
    }
    child.send('measure');
    const held = await next();
    t.true(held < 40 * MIB, `${held} bytes are held`);
    const { status, stderr } = await ended;
    t.is(status, 0, stderr);
    const warnings = stderr.match(/UDAPL_UNHANDLED.*maxBufferedAmount/g);
    t.is(warnings.length, 3, 'for the 1st, 10th and 100th');
    t.regex(warnings[0], new RegExp(`RDS port ${deaf.address().port} of 127.0.0.1`));
  });

  matrixTest(
    `${link}: a socket closes, and its address is bound again, while its peer is stopped`,
    async (t) => {
      const { child, next } = program(
        t,
        `import { createSocket } from 'udapl/rds';
      process.send(await createSocket({ servicePort: 0 }).bind());`,
      );
      const peer = await next();
      const socket = await bound(t, { link });
      const place = socket.address();
      await socket.send('first', peer);
      await socket.flush();
      child.kill('SIGSTOP');
      const outcomes = sendMany(socket, peer, 20, MIB);
      await t.throwsAsync(socket.flush({ timeout: 20 }), { code: 'DAT_TIMEOUT_EXPIRED' });
      socket.close();
      t.deepEqual((await bound(t, { ...place, link })).address(), place);
      t.is(outcomes.at(-1), 'DAT_ABORT');
    },
  );
}

// Ava fails the run on an unhandled rejection or an uncaught exception.
const UNHANDLED = {
  'a send that times out': ({ socket, dead }) => socket.send('x', dead, { timeout: 1 }),
  'a promise chained to one': ({ socket, dead }) =>
    socket.send('x', dead, { timeout: 1 }).then(() => 'sent'),
  'a flush that times out': ({ socket }) => socket.flush({ timeout: 1 }),
  'a receive that times out': ({ socket }) => socket.receive({ timeout: 1 }),
  'an operation that times out': ({ socket, dead }) =>
    socket.fetchAdd(1, dead, { cookie: 1n, timeout: 1 }),
  'an operation that the peer refuses': ({ socket, peer }) =>
    socket.read(Buffer.alloc(8), peer.address(), { cookie: 1n }),
  'a cookie whose range overflows': ({ socket, peer }) =>
    socket.fetchAdd(1, peer.address(), { cookie: (1n << 96n) - 1n, offset: 8 }),
  'a send past maxConnections': ({ socket, spare }) => socket.send('x', spare),
  'a timeout that escapes from an async handler': ({ socket, peer, dead }) => {
    socket.messages$.subscribe(async () => await socket.send('x', dead, { timeout: 1 }));
    peer.trySend('x', socket.address());
  },
  'a refusal that escapes from a handler': ({ socket, peer, spare }) => {
    socket.messages$.subscribe(() => socket.trySend('x', spare));
    peer.trySend('x', socket.address());
  },
};

for (const [title, cause] of Object.entries(UNHANDLED)) {
  test(`unhandled, ${title} is counted, and the socket goes on`, async (t) => {
    tune(t, { maxConnections: 2 });
    const socket = await bound(t, { sendBufferSize: 1 });
    const peer = await bound(t);
    const dead = await vacant(t);
    const spare = await vacant(t);
    await Promise.all([socket.send('fills its buffer', dead), socket.send('', peer.address())]);
    await peer.receive();
    const risen = counting();
    void cause({ socket, peer, dead, spare });
    await until(() => risen().unhandledErrors > 0);
    await socket.send('next', peer.address());
    t.is(`${(await peer.receive()).data}`, 'next');
    t.like(risen(), { unhandledErrors: 1, cancelled: 0 });
  });
}

test('an error that is handled, or comes of a cancel or a close, is not counted', async (t) => {
  const socket = await bound(t, { sendBufferSize: 1 });
  const dead = await vacant(t);
  const risen = counting();
  for (const end of [() => socket.cancel(dead), () => socket.close()]) {
    await socket.send('fills its buffer', dead);
    await t.throwsAsync(socket.send('x', dead, { timeout: 1 }), { code: 'DAT_TIMEOUT_EXPIRED' });
    void socket.send('x', dead).then(() => t.fail());
    void socket.fetchAdd(1, dead, { cookie: 1n });
    end();
  }
  // A later timeout takes turns of the event loop, in which an earlier error would be counted.
  await t.throwsAsync((await bound(t)).receive({ timeout: 1 }), { code: 'DAT_TIMEOUT_EXPIRED' });
  t.like(risen(), { unhandledErrors: 0, cancelled: 6 });
});

matrixTest(
  "an abort is the caller's own doing, so it is an unhandled rejection as usual",
  async (t) => {
    const { next } = program(
      t,
      `import { createSocket } from 'udapl/rds';
    const socket = createSocket({ servicePort: 0, sendBufferSize: 1 });
    const self = await socket.bind();
    const controller = new AbortController();
    const messages = [];
    process.on('unhandledRejection', ({ message }) => messages.push(message));
    const { signal } = controller;
    socket.trySend('x', self);
    socket.send('x', self, { signal });
    socket.fetchAdd(1, self, { cookie: 1n, signal });
    controller.abort();
    await socket.flush();
    setImmediate(() => process.send(messages));`,
    );
    t.deepEqual(await next(), ['The send was aborted', 'The operation was aborted']);
  },
);

const peersOf = (socket) => connectionsOf(socket).map(({ remote }) => remote.address);

test('unfinished handshakes with one address lock out no other', async (t) => {
  tune(t, { maxConnections: 4 });
  const server = await bound(t);
  // It never answers, and the server keeps dialling even after nothing is left to send.
  const mute = new ScriptedPeer(t, server);
  for (const point of range(4).map(() => mute.adapter.listen())) {
    const to = { address: mute.address, port: 2, servicePort: point.port };
    await server.send('x', to);
    server.cancel(to);
  }
  t.deepEqual(
    connectionsOf(server).map(({ state }) => state),
    range(4).map(() => 'connecting'),
  );
  const other = new ScriptedPeer(t, server);
  await other.connect();
  t.deepEqual(peersOf(server), [mute.address, mute.address, mute.address, other.address]);
});

test('idle links of one address lock out no other', async (t) => {
  tune(t, { maxConnections: 3 });
  const server = await bound(t);
  const address = freshAddress();
  const crowd = await Promise.all(range(4).map(() => bound(t, { address })));
  for (const socket of crowd.slice(0, 3)) {
    await socket.send('crowd', server.address());
    await socket.flush();
  }
  const risen = counting();
  await crowd[3].send('refused', server.address());
  await until(() => risen().refusedConnects > 0 && connectionsOf(crowd[3])[0].lastError);
  t.regex(connectionsOf(crowd[3])[0].lastError, /server is full/);
  const other = new ScriptedPeer(t, server);
  await other.connect();
  t.deepEqual(peersOf(server), [address, address, other.address]);
});

test('dead clients lock out no new one from a bounded socket, and the loss is reported', async (t) => {
  tune(t, { maxConnections: 2 });
  const server = await bound(t, { sendBufferSize: 1, maxBufferedAmount: MIB });
  const kept = await vacant(t);
  const lost = await vacant(t);
  await (await beside(t, server)).send('from a socket with no bound', kept);
  await server.send('lost', lost);
  const waits = Promise.allSettled([server.send('lost too', lost), server.flush()]);
  t.false(server.trySend('x', lost));
  await until(() => connectionsOf(server).every(({ lastError }) => lastError !== undefined));
  const risen = counting();
  const newcomer = new ScriptedPeer(t, server);
  await newcomer.connect();
  t.like(await waits, [{ reason: { code: REFUSED } }, { reason: { code: REFUSED } }]);
  t.like(risen(), { cancelled: 2, unhandledErrors: 1 });
  t.like(await firstValueFrom(server.notifications$), { type: 'drained', ...lost });
  t.deepEqual(peersOf(server), [kept.address, newcomer.address]);
});

test('cancel needs no room under maxConnections', async (t) => {
  tune(t, { maxConnections: 1 });
  const socket = await bound(t);
  await socket.send('x', await vacant(t));
  t.is(socket.cancel(await vacant(t)), 0);
});

matrixTest('past 50 dead peers, each further one waits longer to be dialled again', async (t) => {
  tune(t, { reconnectMinDelay: 1000 });
  const server = await bound(t);
  const dead = await vacant(t);
  const { after } = Timer;
  const delays = [];
  t.teardown(() => (Timer.after = after));
  Timer.after = (delay, action) => (delays.push(delay), after(delay, action));
  for (const host of range(60)) await server.send('x', { ...dead, address: `127.0.9.${host + 1}` });
  await until(() => delays.includes(1000 + 10 * 10));
  t.true(delays.includes(1000) && delays.includes(1010));
});
