/** Send buffers, congestion, cancelling and flushing, and the bounds that protect a server. */
import { createHook } from 'node:async_hooks';
import { setImmediate as turn, setTimeout as sleep } from 'node:timers/promises';
import ava from 'ava';
import { firstValueFrom } from 'rxjs';
import { createSocket } from 'udapl/rds';
import { PendingFlushes } from '../../../dist/protocols/rds/flushes.js';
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
  cutLinks,
  freshAddress,
  inFullMatrix,
  KIB,
  LINKS,
  MIB,
  numbered,
  numberOf,
  pair,
  program,
  socketInfo,
  take,
  tune,
  vacant,
} from './helpers.js';
import { ScriptedPeer } from './scripted-peer.js';

const test = ava.serial;
const SMALL = { receiveBufferSize: 16 * KIB };

/**
 * Whether 100 ms ever pass with almost no callbacks. Each turn of the engine is one, as is a timer.
 */
async function fallsAsleep() {
  for (let tries = 0; tries < 50; tries++) {
    let callbacks = 0;
    const hook = createHook({ before: () => callbacks++ }).enable();
    await sleep(100);
    hook.disable();
    // The sleep makes a few of its own.
    if (callbacks <= 5) return true;
  }
  return false;
}

for (const link of LINKS) {
  test(`${link}: a paused receiver holds up only what is sent to it, and gets it in order`, async (t) => {
    const [sender, paused] = await pair(t, { link, ...SMALL });
    const accepted = await congest(sender, paused.address());
    t.true(accepted > 16 && socketInfo(paused).congested);
    let isSent = false;
    const waiting = sender.send(numbered(accepted), paused.address()).then(() => (isSent = true));

    // One shares the congested port's connection, and one does not.
    for (const other of [await beside(t, paused), await bound(t, { link })]) {
      for (const n of range(50)) await sender.send(numbered(n), other.address());
      t.deepEqual((await take(other, 50)).map(numberOf), range(50));
    }
    t.true(await fallsAsleep(), 'the loop sleeps meanwhile');
    t.false(isSent);

    t.deepEqual((await take(paused, accepted + 1)).map(numberOf), range(accepted + 1));
    await waiting;
    t.like(await firstValueFrom(sender.notifications$), {
      type: 'uncongested',
      ...paused.address(),
    });
  });
}

test('a port clears only below half of its buffer, or when it closes', async (t) => {
  const [sender, receiver] = await pair(t, SMALL);
  const to = receiver.address();
  await beside(t, receiver);
  const accepted = await congest(sender, to);
  await take(receiver, accepted - 8);
  t.like(socketInfo(receiver), { receiveBuffered: 8 * KIB, congested: true });
  await receiver.receive();
  t.like(socketInfo(receiver), { congested: false });
  await firstValueFrom(sender.notifications$);

  await congest(sender, to);
  receiver.close();
  t.like(await firstValueFrom(sender.notifications$), { type: 'uncongested' });
});

test('news of a cleared port comes even if the link was down at the time', async (t) => {
  const [sender, receiver] = await pair(t, SMALL);
  const accepted = await congest(sender, receiver.address());
  const waiting = sender.send(numbered(accepted), receiver.address());
  cutLinks();
  t.deepEqual((await take(receiver, accepted + 1)).map(numberOf), range(accepted + 1));
  await waiting;
});

test('a message that is refused past the allowance holds up no other port', async (t) => {
  tune(t, { congestionAllowance: MIB });
  const [early, paused] = await pair(t, SMALL);
  const late = await bound(t);
  const other = await beside(t, paused);
  await early.send(numbered(0, MIB), paused.address());
  await early.flush();
  const risen = counting();
  // It has no link yet, so it cannot know of the congestion.
  for (const n of [1, 2, 3]) void late.send(numbered(n, 20 * KIB), paused.address());
  await until(() => risen().overruns > 0);
  await late.send('through', other.address());
  t.is(`${(await other.receive()).data}`, 'through');
  t.like(risen(), { overruns: 1 });
  t.deepEqual((await take(paused, 4)).map(numberOf), range(4));
  await late.flush();
  t.like(connectionsOf(late), [{ unsent: 0, unacknowledged: 0 }]);
});

test('a slow consumer slows a flood of sends, and holds little', async (t) => {
  const [sender, receiver] = await pair(t, { ...SMALL, sendBufferSize: 16 * KIB });
  const total = quickOrFull(400, 2000);
  const sends = range(total).map((n) => sender.send(numbered(n, KIB), receiver.address()));
  let count = 0;
  let most = 0;
  for await (const message of receiver) {
    if (numberOf(message) !== count) t.fail(`message ${count} is out of place`);
    most = Math.max(most, socketInfo(receiver).receiveBuffered);
    if (++count === total) break;
    if (count % 50 === 0) await sleep(1);
  }
  await Promise.all(sends);
  t.true(most <= 64 * KIB, `${most} bytes were unread`);
});

test('a dead peer fills only its own send buffer', async (t) => {
  const [sender, alive] = await pair(t, { sendBufferSize: 2 * KIB });
  const dead = await vacant(t);
  const risen = counting();
  t.deepEqual(
    range(3).map((n) => sender.trySend(numbered(n, 1500), dead)),
    [true, true, false],
  );
  t.like(socketInfo(sender), { sendBuffered: 3000 });
  t.like(risen(), { blockedSends: 1 });
  for (const n of range(100)) await sender.send(numbered(n, KIB), alive.address());
  t.deepEqual((await take(alive, 100)).map(numberOf), range(100));
  await t.throwsAsync(sender.flush({ timeout: 5 }), { code: 'DAT_TIMEOUT_EXPIRED' });

  const revived = await bound(t, dead);
  t.like(await firstValueFrom(sender.notifications$), { type: 'drained', ...dead });
  t.deepEqual((await take(revived, 2)).map(numberOf), [0, 1]);
});

test('connectionSendLimit bounds all the sockets of a connection together', async (t) => {
  tune(t, { connectionSendLimit: 2 * KIB });
  const first = await bound(t);
  const second = await beside(t, first);
  const dead = await vacant(t);
  t.true(first.trySend(Buffer.alloc(2 * KIB), dead));
  t.false(second.trySend('x', dead));
  first.close();
  t.true(second.trySend('x', dead));
});

test('congested ports that hold all of connectionSendLimit hold up no other port', async (t) => {
  tune(t, { connectionSendLimit: 64 * KIB, sendRing: 8, receiveRing: 8 });
  const [sender, reader] = await pair(t);
  const paused = await beside(t, reader, { receiveBufferSize: 1 });
  // The link carries only the first few before it hears of the congestion.
  for (const n of range(13)) {
    await sender.send(numbered(n, n < 12 ? 4 * KIB : 64 * KIB), paused.address());
  }
  await until(() => socketInfo(paused).congested && connectionsOf(sender)[0].unacknowledged === 0);
  t.true(socketInfo(sender).sendBuffered >= 64 * KIB);
  for (const n of range(20)) void sender.send(numbered(n), reader.address());
  t.deepEqual((await take(reader, 20)).map(numberOf), range(20));
  t.deepEqual((await take(paused, 13)).map(numberOf), range(13));
});

test('a send that times out, is aborted or loses its buffer is withdrawn alone', async (t) => {
  const sender = await bound(t, { sendBufferSize: 1 });
  const dead = await vacant(t);
  const moved = new Uint8Array(8);
  await sender.send(numbered(0), dead);
  const late = sender.send('late', dead, { timeout: 1 });
  const aborted = sender.send('aborted', dead, { signal: AbortSignal.timeout(1) });
  const detached = t.throwsAsync(sender.send(moved, dead), { message: /detached/ });
  const last = sender.send(numbered(1), dead);
  structuredClone(moved.buffer, { transfer: [moved.buffer] });
  await Promise.all([
    t.throwsAsync(late, { code: 'DAT_TIMEOUT_EXPIRED' }),
    t.throwsAsync(aborted, { code: 'DAT_ABORT' }),
  ]);
  const revived = await bound(t, dead);
  await Promise.all([detached, last, sender.flush()]);
  t.deepEqual((await take(revived, 2)).map(numberOf), [0, 1]);
  t.is(socketInfo(revived).receiveBuffered, 0);
});

test('cancel forgets what one socket sent to one port, and nothing else', async (t) => {
  const sender = await bound(t, { sendBufferSize: 512 });
  const other = await beside(t, sender);
  const dead = await vacant(t);
  const elsewhere = { ...dead, port: dead.port ^ 1 };
  await Promise.all([sender.send('a', dead), sender.send('b', dead)]);
  const waiting = sender.send('c', dead);
  const flushed = sender.flush();
  await Promise.all([sender.send('elsewhere', elsewhere), other.send('other', dead)]);
  t.is(sender.cancel(dead), 3);
  await t.throwsAsync(waiting, { code: 'DAT_ABORT' });
  await flushed;
  t.like(socketInfo(sender), { sendBuffered: 256 });

  const revived = await bound(t, dead);
  const neighbour = await bound(t, elsewhere);
  await Promise.all([sender.flush(), other.flush()]);
  await sender.send('d', dead);
  t.deepEqual(
    (await take(revived, 2)).map(({ data }) => `${data}`),
    ['other', 'd'],
  );
  t.is(`${(await neighbour.receive()).data}`, 'elsewhere');
});

test('cancelling all that a dead peer is owed ends the attempts to reach it', async (t) => {
  const sender = await bound(t);
  const dead = await vacant(t);
  await sender.send('x', dead);
  await until(() => connectionsOf(sender)[0].state === 'waiting');
  sender.cancel(dead);
  await until(() => connectionsOf(sender)[0].state === 'idle');
  t.regex(connectionsOf(sender)[0].lastError, /nobody is listening/);
});

const permutations = (items) =>
  items.length === 0
    ? [[]]
    : items.flatMap((item, at) => permutations(items.toSpliced(at, 1)).map((r) => [item, ...r]));

test('in every order of events, a flush resolves with the last message before it', async (t) => {
  // Flush number `at` follows this many of the three messages.
  const BEFORE = [1, 2, 2, 3];
  const aborts = quickOrFull(['abort 0', 'abort 1'], ['abort 0', 'abort 1', 'abort 3']);
  for (const events of permutations([0, 1, 2, ...aborts])) {
    const flushes = new PendingFlushes();
    const actual = BEFORE.map(() => 'pending');
    const expected = [...actual];
    const controllers = BEFORE.map((before, at) => {
      const controller = new AbortController();
      flushes.add(before, before, { signal: controller.signal }).then(
        () => (actual[at] = 'resolved'),
        () => (actual[at] = 'aborted'),
      );
      return controller;
    });
    const unsettled = new Set(range(3));
    for (const event of events) {
      if (unsettled.delete(event)) flushes.settled(event);
      else controllers[event.at(-1)].abort();
      BEFORE.forEach((before, at) => {
        if (expected[at] !== 'pending') return;
        if (event === `abort ${at}`) expected[at] = 'aborted';
        else if (Math.min(...unsettled) >= before) expected[at] = 'resolved';
      });
      await turn();
      t.deepEqual(actual, expected, `${events}`);
    }
  }
});

test('flushes that expire behind a waiting one do not accumulate', async (t) => {
  const flushes = new PendingFlushes();
  const first = flushes.add(1, 1, {});
  for (const issued of range(100).map((index) => index + 2)) {
    const controller = new AbortController();
    const flush = flushes.add(issued, issued, { signal: controller.signal });
    controller.abort();
    await t.throwsAsync(flush, { code: 'DAT_ABORT' });
    t.true(flushes.length <= 2);
  }
  flushes.settled(0);
  await first;
});

// Servers: what a client that does not read, stops, dies or crowds can cost the other clients.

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
