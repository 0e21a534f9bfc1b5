/**
 * What goes over a link and what bad input costs, with a scripted peer at the far end. Then links
 * that break, peers that restart, and devices that go.
 */
import { performance } from 'node:perf_hooks';
import { mock } from 'node:test';
import ava from 'ava';
import { firstValueFrom } from 'rxjs';
import { injectFault } from 'udapl/testing';
import { Connection } from '../../../dist/protocols/rds/connection.js';
import { range, until } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';
import { Flag, fragments, frame, connectPrivate } from './frames.js';
import {
  adapterOf,
  bound,
  connectionsOf,
  counting,
  cutLinks,
  deviceOf,
  freshAddress,
  inFullMatrix,
  KIB,
  LINKS,
  MIB,
  numbered,
  numberOf,
  pair,
  pattern,
  socketInfo,
  take,
  tune,
} from './helpers.js';
import { ScriptedPeer } from './scripted-peer.js';

const test = ava.serial;
const ROUTE = { from: 4000, to: 4001 };

async function setUp(t, options) {
  const socket = await bound(t, { port: ROUTE.to, ...options });
  const peer = new ScriptedPeer(t, socket);
  return { socket, peer, there: { address: peer.address, port: ROUTE.from } };
}

const message = (sequence, flags = 0) => frame({ ...ROUTE, sequence, flags }, numbered(sequence));

test('a header with the known checksum 0xDEB8 is taken, and acknowledged', async (t) => {
  const { socket, peer, there } = await setUp(t);
  await peer.connect();
  await peer.send(frame({ ...ROUTE, sequence: 1, flags: 2, checksum: 0xdeb8 }, pattern(5)));
  t.like(await socket.receive(), { ...there, data: pattern(5) });
  const ack = await peer.next(({ ack, flags }) => ack === 1 && flags !== Flag.map);
  t.like(ack, { sequence: 0, length: 0, from: 0, to: 0, flags: 0, isSound: true });
  await peer.send(frame({ ...ROUTE, sequence: 2, checksum: 0 }, pattern(1)));
  t.like(await socket.receive(), { data: pattern(1) }, 'a checksum of 0 is not checked');
});

test('we propose 3.1, send a map, and repeat the header on each fragment', async (t) => {
  const { socket, peer, there } = await setUp(t);
  await socket.send(pattern(4097), there);
  const request = await peer.request();
  const expected = connectPrivate('127.0.0.1', peer.address);
  t.deepEqual(Buffer.from(request.privateData).subarray(0, 13), expected.subarray(0, 13));
  request.reject();
  await peer.accept();
  t.deepEqual(await peer.nextMap(), Buffer.alloc(8192));
  const head = await peer.next();
  const tail = await peer.next();
  const header = { sequence: head.sequence, length: 4097, from: 4001, to: 4000, isSound: true };
  t.like(head, { ...header, flags: Flag.ackRequired, payload: pattern(4096) });
  t.like(tail, { ...header, payload: pattern(1, 4096) });
});

test('only an acknowledgement frees a message; else it is resent with its sequence', async (t) => {
  const { socket, peer, there } = await setUp(t);
  for (const n of range(3)) await socket.send(numbered(n), there);
  await peer.accept();
  const sent = [await peer.next(), await peer.next(), await peer.next()];
  await peer.send(
    frame({ ack: sent[2].sequence + 1 }),
    frame({ ack: sent[0].sequence }),
    frame({}),
  );
  await until(() => connectionsOf(socket)[0].unacknowledged !== 3);
  t.like(connectionsOf(socket), [{ unacknowledged: 2 }]);
  peer.endpoint.close();
  await peer.accept();
  for (const { sequence, payload } of sent.slice(1)) {
    t.like(await peer.next(), { sequence, payload, flags: Flag.retransmitted | Flag.ackRequired });
  }
  await peer.send(frame({ ack: sent[2].sequence }));
  await socket.flush();
});

const NEVER_SENT = {
  'is cancelled': (socket, to) => socket.send('x', to).then(() => socket.cancel(to)),
  'times out': (socket, to) => socket.fetchAdd(1, to, { cookie: 1n, timeout: 0 }),
  'cannot be posted': (socket, to) => void socket.fetchAdd(1, to, { cookie: 1n, offset: 4 }),
};

for (const [fate, follow] of Object.entries(NEVER_SENT)) {
  test(`an acknowledgement is asked for when what was to end a burst ${fate}`, async (t) => {
    const { socket, peer, there } = await setUp(t);
    await socket.send(numbered(0), there);
    await Promise.allSettled([follow(socket, { ...there, port: 4002 })]);
    await peer.accept();
    const { sequence, flags } = await peer.next();
    t.is(flags, 0);
    await socket.send(numbered(1), there);
    const asking = { from: 1, to: 1, length: 0, flags: Flag.ackRequired, isSound: true };
    const request = await peer.next();
    t.like(request, asking);
    t.true(request.sequence > sequence);
    t.like(await peer.next(), { sequence: request.sequence + 1, payload: numbered(1) });
    await peer.send(frame({ ack: request.sequence }));
    await until(() => connectionsOf(socket)[0].unacknowledged === 1);
  });
}

test('a flagged repeat is discarded, half a message is forgotten, a restart is taken', async (t) => {
  const { socket, peer } = await setUp(t);
  const risen = counting();
  await peer.connect();
  const long = (flags) => fragments({ ...ROUTE, sequence: 8, flags }, numbered(8, 5000));
  await peer.send(message(6), message(7), long(0)[0]);
  t.deepEqual((await take(socket, 2)).map(numberOf), [6, 7]);
  await peer.connect();
  const [head, tail] = long(Flag.retransmitted);
  await peer.send(message(7, Flag.retransmitted), head, frame({}), tail, message(1));
  t.deepEqual((await take(socket, 2)).map(numberOf), [8, 1]);
  t.like(risen(), { duplicates: 1, received: 4 });
});

test('it sends no more frames than it has credits, and keeps the last for a grant', async (t) => {
  const { socket, peer, there } = await setUp(t);
  for (const n of range(9)) await socket.send(numbered(n), there);
  await peer.accept({ credits: 5 });
  await peer.nextMap();
  await until(() => connectionsOf(socket)[0].unsent < 9);
  t.like(connectionsOf(socket), [{ credits: 1, unacknowledged: 2, unsent: 7 }]);
  await peer.send(frame({ credits: 3 }));
  await until(() => connectionsOf(socket)[0].unsent < 7);
  t.like(connectionsOf(socket), [{ credits: 0, unacknowledged: 6, unsent: 3 }]);
  t.like(await peer.next(({ credits }) => credits > 0), { credits: 1, payload: numbered(5) });
});

test('a socket that closes with no credit waits for some, to acknowledge what it took', async (t) => {
  const { socket, peer, there } = await setUp(t);
  for (const n of range(9)) await socket.send(numbered(n), there);
  await peer.accept({ credits: 3 });
  await peer.nextMap();
  await peer.send(message(1));
  await socket.receive();
  await until(() => connectionsOf(socket)[0].credits === 0);
  await peer.send(message(2));
  await socket.receive();
  socket.close();
  await peer.send(message(3), frame({ credits: 2 }));
  t.like(await peer.next(({ ack }) => ack > 1), { ack: 2, length: 0 });
});

test('each version is answered as Linux answers it', async (t) => {
  const { peer } = await setUp(t);
  for (const [terms, answer] of [
    [{ version: [3, 1] }, [3, 1]],
    [{ version: [4, 1] }, [4, 1]],
    [{ version: [4, 1], minors: 1 }, [4, 0]],
    [{ version: [0, 0] }, [4, 0]],
  ]) {
    t.deepEqual([...(await peer.connect(terms)).subarray(8, 10)], answer);
  }
});

test('a wrong version or bad private data is refused, and counted', async (t) => {
  const { socket, peer, there } = await setUp(t);
  const risen = counting();
  for (const terms of [{ version: [3, 0] }, { version: [5, 0] }, { version: [4, 2], minors: 4 }]) {
    const { privateData } = await t.throwsAsync(peer.connect(terms));
    t.deepEqual([...privateData], [1, 0, 0, 0]);
  }
  for (const bytes of [Buffer.alloc(5), connectPrivate(freshAddress(), '127.0.0.1')]) {
    await t.throwsAsync(peer.connect({}, bytes), { code: 'DAT_CONNECTION_EVENT_PEER_REJECTED' });
  }
  t.like(risen(), { badVersions: 3, badHandshakes: 2 });
  t.deepEqual(connectionsOf(socket), []);

  await socket.send('x', there);
  await peer.accept({ version: [3, 0] }).catch(() => undefined);
  await peer.endpoint.closed;
  t.is(risen().badVersions, 4);
  t.regex(connectionsOf(socket)[0].lastError, /speaks RDS 3\.0/);
});

const LONG = { ...ROUTE, sequence: 2, length: 5000 };
const START = frame(LONG, pattern(4096));
const BAD_INPUT = {
  'a bad checksum': ['badChecksums', frame({ ...ROUTE, sequence: 2, checksum: 1 })],
  'a length over 1 MiB': ['badLengths', frame({ ...LONG, length: MIB + 1 }, pattern(4096))],
  'a frame with half a header': ['badLengths', Buffer.alloc(24)],
  'a frame longer than a fragment': ['badLengths', frame(LONG, pattern(5000))],
  'a map of the wrong size': ['badLengths', frame({ flags: Flag.map }, pattern(100))],
  'a short first fragment': ['badFragments', frame(LONG, pattern(4000))],
  'a long last fragment': ['badFragments', START, frame(LONG, pattern(905))],
  'a sequence past 2^53': ['badFragments', frame({ ...ROUTE, sequence: 2n ** 60n })],
  ...Object.fromEntries(
    quickOrFull(['sequence'], ['sequence', 'length', 'from', 'to']).map((field) => [
      `a fragment with another '${field}'`,
      ['badFragments', START, frame({ ...LONG, [field]: 5001 }, pattern(904))],
    ]),
  ),
};

for (const [title, [counter, ...frames]] of Object.entries(BAD_INPUT)) {
  test(`${title} drops that link alone, and is counted`, async (t) => {
    const { socket, peer } = await setUp(t);
    const bystander = await bound(t);
    await bystander.send(numbered(0), socket.address());
    await Promise.all([bystander.flush(), peer.connect()]);
    const risen = counting();
    await peer.send(message(1), ...frames);
    await peer.endpoint.closed;
    await until(() => risen().disconnects > 0);
    t.like(risen(), { [counter]: 1, disconnects: 1 });
    await peer.connect();
    await peer.send(message(2));
    t.deepEqual((await take(socket, 3)).map(numberOf), [0, 1, 2]);
  });
}

for (const size of quickOrFull([64 * KIB], [0, 64 * KIB])) {
  test(`a peer that ignores congestion with ${size}-byte messages meets a limit`, async (t) => {
    tune(t, { congestionAllowance: MIB });
    const { socket, peer } = await setUp(t, { receiveBufferSize: 64 * KIB });
    const risen = counting();
    const batch = (first) =>
      range(size === 0 ? 64 : 1).flatMap((n) =>
        fragments({ ...ROUTE, sequence: first + n }, Buffer.alloc(size)),
      );
    await peer.connect();
    await peer.nextMap();
    for (let first = 1; await peer.send(...batch(first));) first += 64;
    await until(() => risen().overruns === 1);
    t.like(socketInfo(socket), { receiveBuffered: MIB + 64 * KIB, congested: true });
    await peer.connect();
    t.is((await peer.nextMap())[ROUTE.to >> 3], 1 << (ROUTE.to & 7));
  });
}

inFullMatrix(test)(
  'a peer that pings and never acknowledges gets a bounded number of answers',
  async (t) => {
    const { socket, peer } = await setUp(t);
    await peer.connect();
    await peer.send(...range(5000).map((n) => frame({ sequence: n + 1, from: 2 + n })));
    await until(() => connectionsOf(socket)[0].nextReceiveSequence === 5001);
    const [{ unsent, unacknowledged }] = connectionsOf(socket);
    t.is(unsent + unacknowledged, 4096);
  },
);

for (const [title, messages, state] of [
  ['is dialled once, and its answer forgotten', 0, 'idle'],
  ['is dialled on while a socket has a message for it', 1, 'waiting'],
]) {
  test(`a pinger that has gone ${title}`, async (t) => {
    const { socket, peer, there } = await setUp(t);
    await peer.connect();
    await peer.send(frame({ sequence: 1, from: ROUTE.from }));
    t.like(await peer.next(), { from: 0, to: ROUTE.from });
    if (messages > 0) await socket.send('x', there);
    const risen = counting();
    peer.adapter.close();
    await until(
      () => risen().failedConnects > 0 && connectionsOf(socket)[0].state !== 'connecting',
    );
    t.like(connectionsOf(socket), [{ state, unacknowledged: 2 * messages }]);
  });
}

test('peers cannot make it keep more than maxConnections', async (t) => {
  tune(t, { maxConnections: 2 });
  const { socket, peer } = await setUp(t);
  const second = new ScriptedPeer(t, socket);
  const third = new ScriptedPeer(t, socket);
  const risen = counting();
  await Promise.all([peer.connect(), second.connect()]);
  const refusal = await t.throwsAsync(third.connect(), {
    code: 'DAT_CONNECTION_EVENT_PEER_REJECTED',
  });
  t.notRegex(refusal.message, /full/);
  t.is(refusal.privateData.length, 0, 'Linux tries again only after an empty rejection');
  peer.endpoint.close();
  await until(() => risen().disconnects === 1);
  await third.connect();
  const addresses = connectionsOf(socket).map(({ remote }) => remote.address);
  t.deepEqual(addresses, [second.address, third.address]);
  t.is(risen().refusedConnects, 1);
});

for (const link of LINKS) {
  test(`${link}: two sides that connect at once end with one link`, async (t) => {
    const risen = counting();
    const rounds = quickOrFull(2, 5);
    for (let round = 0; round < rounds; round++) {
      const [a, b] = await pair(t, { link });
      await Promise.all([a.send('a', b.address()), b.send('b', a.address())]);
      await Promise.all([a.flush(), b.flush(), a.receive(), b.receive()]);
      for (const end of [a, b]) t.is(connectionsOf(end).length, 1);
    }
    t.like(risen(), { received: 2 * rounds });
    t.true(risen().races > 0);
  });

  test(`${link}: a restarted peer gets what is owed, and its count starts anew`, async (t) => {
    const [survivor, first] = await pair(t, { link });
    const place = first.address();
    for (const n of range(5)) await first.send(numbered(n), survivor.address());
    await first.flush();
    await take(survivor, 5);
    first.close();
    await survivor.send('owed', place);

    const risen = counting();
    const second = await bound(t, { link, ...place });
    t.is(`${(await second.receive()).data}`, 'owed');
    // These go again as retransmissions, with sequences that the survivor has seen before.
    cutLinks();
    for (const n of range(3)) void second.send(numbered(n), survivor.address());
    t.deepEqual((await take(survivor, 3)).map(numberOf), range(3));
    t.is(risen().peerRestarts, 1);
  });
}

test('a reconnect reuses the fragments of the last link', async (t) => {
  const [a, b] = await pair(t);
  for (const n of range(10)) {
    await a.send(numbered(n), b.address());
    await a.flush();
    cutLinks();
  }
  await until(() => deviceOf(a).fragments.inUse === 0);
  t.deepEqual(deviceOf(a).fragments, { inUse: 0, idle: 256 });
  t.deepEqual((await take(b, 10)).map(numberOf), range(10));
});

test('attempts to connect back off', async (t) => {
  tune(t, { reconnectMinDelay: 10, reconnectMaxDelay: 40 });
  const retryLater = mock.method(Connection.prototype, 'retryLater').mock;
  t.teardown(() => retryLater.restore());
  const socket = await bound(t);
  const peer = new ScriptedPeer(t, socket);
  await socket.send('x', { address: peer.address, port: 2 });
  (await peer.request()).reject();
  const start = performance.now();
  const ceilings = [];
  while (ceilings.length < 10) {
    const request = await peer.request();
    ceilings.push(retryLater.calls[0].this.backoffCeiling);
    request.reject();
  }
  t.deepEqual(ceilings, [10, 20, ...new Array(8).fill(40)]);
  t.true(performance.now() - start > 10 * 9);
});

test('an attempt that nobody answers times out, and is made again', async (t) => {
  tune(t, { connectTimeout: 50 });
  const socket = await bound(t);
  const peer = new ScriptedPeer(t, socket);
  await socket.send('x', { address: peer.address, port: 2 });
  await until(() => /within 50 ms/.test(connectionsOf(socket)[0].lastError));
  const risen = counting();
  await until(() => risen().failedConnects > 0);
  t.like(connectionsOf(socket), [{ unsent: 1 }]);
});

for (const fault of quickOrFull(['device-failed'], ['device-removed', 'device-failed'])) {
  test(`after '${fault}', connections wait for the device, and regions are closed`, async (t) => {
    tune(t, { reconnectMinDelay: 50 });
    const a = await bound(t, { address: freshAddress() });
    const b = await bound(t);
    const region = a.register(Buffer.alloc(8));
    await a.send(numbered(0), b.address());
    await a.flush();
    const adapter = adapterOf(a);
    const risen = counting();
    for (const n of range(200)) void a.send(numbered(1 + n), b.address());
    injectFault(adapter, fault);
    await firstValueFrom(adapter.asyncEvents$);
    t.like(deviceOf(a), { present: false, regions: 0 });
    t.like(connectionsOf(a), [{ state: 'no-device' }]);
    t.false(region.isOpen || adapter.isOpen);
    t.throws(() => a.register(Buffer.alloc(8)), { message: /has gone/ });
    await Promise.all([a.send(numbered(201), b.address()), b.send('back', a.address())]);

    t.deepEqual((await take(b, 202)).map(numberOf), range(202));
    t.is(`${(await a.receive()).data}`, 'back');
    t.like(risen(), { deviceRemovals: 1, deviceReturns: 1, peerRestarts: 0 });
  });
}

test('hosts that share an adapter both outlast its device, and share the next', async (t) => {
  const [a, b] = await pair(t, { address: freshAddress() });
  await a.send(numbered(0), b.address());
  await a.flush();
  const first = adapterOf(a);
  const risen = counting();
  injectFault(first, 'device-removed');
  await until(() => risen().deviceReturns === 2);
  await a.send(numbered(1), b.address());
  t.deepEqual((await take(b, 2)).map(numberOf), [0, 1]);
  t.false(first.isOpen);
  t.is(adapterOf(a), adapterOf(b));
});

test('messages wait while the port is down', async (t) => {
  const a = await bound(t, { address: freshAddress() });
  const b = await bound(t);
  await a.send(numbered(0), b.address());
  await a.flush();
  const risen = counting();
  injectFault(adapterOf(a), 'port-down');
  await a.send(numbered(1), b.address());
  await until(() => risen().failedConnects > 1);
  injectFault(adapterOf(a), 'port-up');
  t.deepEqual((await take(b, 2)).map(numberOf), [0, 1]);
});
