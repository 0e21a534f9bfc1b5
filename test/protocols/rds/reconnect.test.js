/** Links that break, peers that restart, and devices that go. */
import { performance } from 'node:perf_hooks';
import ava from 'ava';
import { firstValueFrom } from 'rxjs';
import { injectFault } from 'udapl/testing';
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
