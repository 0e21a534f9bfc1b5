/** Links that break, peers that restart, and devices that go. */
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { performance } from 'node:perf_hooks';
import ava from 'ava';
import { injectFault } from 'udapl/testing';
import { fuzzSettings } from '../../fuzz-settings.js';
import { range, until } from '../../helpers.js';
import {
  adapterOf,
  bound,
  connectionsOf,
  counting,
  cutLinks,
  deviceOf,
  freshAddress,
  LINKS,
  numbered,
  numberOf,
  pair,
  take,
  tune,
} from './helpers.js';
import { ScriptedPeer } from './scripted-peer.js';

const test = ava.serial;
const { seed: SEED } = fuzzSettings(1);

function startMember(t, settings) {
  const child = fork(new URL('member.js', import.meta.url), [JSON.stringify(settings)]);
  t.teardown(() => child.kill());
  const exited = once(child, 'exit').then(([status]) => status);
  const ended = async () => Promise.reject(new Error(`A member exited with ${await exited}`));
  return {
    child,
    exited,
    next: async () => (await Promise.race([once(child, 'message'), ended()]))[0],
  };
}

test('100,000 messages among three processes survive over 100 cuts, once and in order', async (t) => {
  const [TOTAL, CUTS] = [100_000, 120];
  const count = Math.ceil(TOTAL / 6);
  // The third has no shared memory, so both links are cut.
  const members = [LINKS, LINKS, ['tcp']].map((links, index) =>
    startMember(t, {
      links,
      count,
      cuts: CUTS / 3,
      seed: SEED * 3 + index,
      address: freshAddress(),
    }),
  );
  const addresses = await Promise.all(members.map(({ next }) => next()));
  for (const { child } of members) child.send(addresses);
  await Promise.all(members.map(({ next }) => next()));
  for (const { child } of members) child.send('report');
  const reports = await Promise.all(members.map(({ next }) => next()));
  const total = (name) => reports.reduce((sum, report) => sum + report[name], 0);
  t.log({
    seed: SEED,
    cuts: total('cuts'),
    disconnects: total('disconnects'),
    resent: total('retransmitted'),
  });
  for (const report of reports) t.like(report, { faults: [], counts: [count, count] });
  t.true(total('received') >= TOTAL && total('disconnects') / 2 >= 100);
  t.true(total('retransmitted') > 0 && total('congestedSends') > 0);
  t.deepEqual(await Promise.all(members.map(({ exited }) => exited)), [0, 0, 0]);
});

for (const link of LINKS) {
  test(`${link}: two sides that connect at once end with one link`, async (t) => {
    const risen = counting();
    for (let round = 0; round < 5; round++) {
      const [a, b] = await pair(t, { link });
      await Promise.all([a.send('a', b.address()), b.send('b', a.address())]);
      await Promise.all([a.flush(), b.flush(), a.receive(), b.receive()]);
      for (const end of [a, b]) t.is(connectionsOf(end).length, 1);
    }
    t.like(risen(), { received: 10 });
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
  const socket = await bound(t);
  const peer = new ScriptedPeer(t, socket);
  await socket.send('x', { address: peer.address, port: 2 });
  (await peer.request()).reject();
  const start = performance.now();
  for (let attempt = 0; attempt < 10; attempt++) (await peer.request()).reject();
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

for (const fault of ['device-removed', 'device-failed']) {
  test(`after '${fault}', connections wait for the device, and regions are closed`, async (t) => {
    tune(t, { reconnectMinDelay: 50 });
    const [a, b] = await pair(t);
    const region = a.register(Buffer.alloc(8));
    await a.send(numbered(0), b.address());
    await a.flush();
    const [adapter, risen] = [adapterOf(a), counting()];
    const gone = new Promise((resolve) => adapter.asyncEvents$.subscribe(resolve));
    for (const n of range(200)) void a.send(numbered(1 + n), b.address());
    injectFault(adapter, fault);
    await gone;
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

test('messages wait while the port is down', async (t) => {
  const [a, b] = await pair(t);
  await a.send(numbered(0), b.address());
  await a.flush();
  const risen = counting();
  injectFault(adapterOf(a), 'port-down');
  await a.send(numbered(1), b.address());
  await until(() => risen().failedConnects > 1);
  injectFault(adapterOf(a), 'port-up');
  t.deepEqual((await take(b, 2)).map(numberOf), [0, 1]);
});
