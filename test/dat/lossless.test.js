/** Events that must not be lost to others, and mistakes that must not pass without a word. */
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { breakEndpoint, injectFault } from 'udapl/testing';
import { connect, until } from '../helpers.js';
import { eachDomain, variant, wrap } from '../testing/variants.js';
import { open, pair } from './helpers.js';

const INVALID = { code: 'DAT_INVALID_PARAMETER' };

function takeAll(evd) {
  const types = [];
  evd.drain(({ type }) => types.push(type));
  return types;
}

test('connection events reach a dispatcher that other events have filled', async (t) => {
  const { ia, pz } = open(t);
  const evd = ia.createEventDispatcher({ capacity: 2 });
  const a = pz.createEndpoint({ connection: evd });
  const b = pz.createEndpoint();
  evd.post();
  evd.post();
  await connect(a, b);
  await Promise.all([b.disconnect(), a.closed]);
  t.deepEqual(takeAll(evd), ['software', 'software', 'established', 'disconnected']);
});

test('a removal is reported behind any number of async events that nobody took', async (t) => {
  const { ia, pz } = open(t);
  ia.asyncDispatcher.resize(3);
  let endpoint;
  for (let i = 0; i < 5; i++) {
    await connect((endpoint = pz.createEndpoint()), pz.createEndpoint());
    breakEndpoint(endpoint);
    await endpoint.closed;
  }
  while (ia.progress());
  injectFault(ia, 'device-removed');
  ia.progress();
  const types = takeAll(ia.asyncDispatcher);
  t.is(types.length, 3);
  t.is(types.at(-1), 'device-removed');
  t.true(ia.asyncDispatcher.counters().overflows > 0);
});

test('a reset forgets a cork', async (t) => {
  const { a, b } = await pair(t);
  a.ep.cork();
  await Promise.all([b.ep.disconnect(), a.ep.closed]);
  for (const { ep } of [a, b]) ep.reset();
  await connect(a.ep, b.ep);
  const [{ length }] = await Promise.all([b.ep.receive(b.lmr), a.ep.send(a.lmr)]);
  t.is(length, 4096);
});

test('a watermark set above what is left gives its event at once', (t) => {
  const { ia, pz } = open(t);
  const srq = pz.createSharedReceiveQueue();
  srq.postReceive(pz.allocate(8));
  srq.setLowWatermark(1);
  t.deepEqual([srq.lowWatermark, takeAll(ia.asyncDispatcher)], [1, []]);
  srq.setLowWatermark(2);
  t.deepEqual([srq.lowWatermark, takeAll(ia.asyncDispatcher)], [0, ['low-watermark']]);
});

test('options that a call does not have are refused', async (t) => {
  const { ia, pz, a, b } = await pair(t);
  const rmr = pz.createRemoteRegion();
  await t.throwsAsync(a.ep.send(a.lmr, { immediate: 5 }), { ...INVALID, message: /immediate/ });
  await t.throwsAsync(a.ep.receive(a.lmr, { timeOut: 1 }), INVALID);
  await t.throwsAsync(a.ep.send(a.lmr, null), INVALID);
  await t.throwsAsync(rmr.bind(a.ep, a.lmr, { acess: [] }), INVALID);
  await t.throwsAsync(rmr.bind(a.ep, undefined), INVALID);
  t.throws(() => ia.close({ gracefull: true }), INVALID);
  t.throws(() => ia.listen({ createEndpoints: null }), INVALID);
  t.throws(() => pz.createEndpoint().modify(), INVALID);
  t.throws(() => (a.evd.enabled = 'no'), INVALID);
  await t.throwsAsync(pz.createEndpoint().connectLike(b.ep), { code: 'DAT_INVALID_STATE' });
});

test('what an object was given can be read back', async (t) => {
  const { ia, pz, a } = await pair(t);
  t.is(a.ep.attachments.receives, a.evd);
  t.is(a.evd.notify, 'all');
  const endpoint = pz.createEndpoint();
  const psp = ia.listen({ endpoint });
  t.is(psp.endpoint, endpoint);
  const connected = pz.createEndpoint().connect({ port: psp.port });
  await (await firstValueFrom(psp.requests$)).accept({ privateData: Uint8Array.of(7) });
  t.deepEqual([...(await connected).privateData], [7]);
});

test('a graceful disconnect ends when the last request that it waits for is cancelled', async (t) => {
  const { ia, a, b } = await pair(t, { maxRequests: 1 });
  // Its event is not taken, so it keeps the only slot.
  a.ep.postWrite(a.lmr, b.lmr.remote());
  while (a.evd.length === 0) ia.progress();
  const controller = new AbortController();
  const waiting = a.ep.send(a.lmr, { signal: controller.signal });
  const disconnected = a.ep.disconnect();
  controller.abort();
  await t.throwsAsync(waiting, { code: 'DAT_ABORT' });
  t.is(await disconnected, 'disconnected');
});

test("a closed dispatcher's events can be taken once its notification object has no subscriber", async (t) => {
  const { ia } = open(t);
  const notificationObject = ia.createNotificationObject();
  const evd = ia.createEventDispatcher({ notificationObject });
  evd.post(1);
  evd.post(2);
  const first = firstValueFrom(notificationObject.events$);
  evd.close();
  t.throws(() => evd.dequeue(), { code: 'DAT_INVALID_STATE' });
  t.is((await first).data, 1);
  t.is(evd.dequeue().data, 2);
});

test('a failure keeps its place behind earlier work that is flushed', async (t) => {
  // A device may report a request's own failure while those before it are still outstanding.
  const failSecond = (create) => (options, events) => {
    const queuePair = create(options, events);
    const ids = [];
    queuePair.postRequest = ({ id }) => {
      if (ids.push(id) === 3)
        setImmediate(() => events.requestCompleted(ids[1], 'remote-responder'));
    };
    return queuePair;
  };
  variant(
    'fails-second',
    eachDomain((domain) => wrap(domain, 'createQueuePair', failSecond)),
  );
  const ia = openAdapter('fails-second');
  t.teardown(() => ia.close());
  const pz = ia.createProtectionZone();
  const requests = ia.createEventDispatcher();
  const ep = pz.createEndpoint({ requests });
  await connect(ep, pz.createEndpoint());
  for (const cookie of [1, 2, 3]) ep.postSend([], { cookie });
  t.is(await ep.closed, 'broken');
  const seen = [];
  requests.drain(({ cookie, status }) => seen.push(`${cookie} ${status}`));
  t.deepEqual(seen, ['1 flushed', '2 remote-responder', '3 flushed']);
});

test('takeEvents delivers what is queued, stops at once, and loses nothing to a close', async (t) => {
  const { ia, a, b } = await pair(t);
  const seen = [];
  for (const cookie of [1, 2, 3, 4]) b.ep.postReceive(b.lmr, { cookie });
  await Promise.all([a.ep.send(a.lmr), a.ep.send(a.lmr)]);
  const stop = b.evd.takeEvents(({ cookie }) => {
    seen.push(cookie);
    stop();
  });
  t.throws(() => b.evd.dequeue(), { code: 'DAT_INVALID_STATE' });
  await until(() => seen.length > 0);
  t.deepEqual([seen, b.evd.dequeue().cookie], [[1], 2]);

  b.evd.takeEvents(({ cookie, status }) => seen.push(`${cookie} ${status}`));
  await a.ep.send(a.lmr);
  ia.close();
  await until(() => seen.length === 3);
  t.deepEqual(seen, [1, '3 success', '4 flushed']);
});

test('a slot that is reused checks its memory again, and forgets its failure', async (t) => {
  const { pz, a, b } = await pair(t);
  const readOnly = pz.allocate(8, { readOnly: true });
  await Promise.all([a.ep.send(readOnly), b.ep.receive(b.lmr)]);
  await t.throwsAsync(a.ep.read(readOnly, b.lmr.remote()), { code: 'DAT_PRIVILEGES_VIOLATION' });
  await Promise.all([a.ep.send(readOnly), b.ep.receive(b.lmr)]);
  readOnly.close();
  t.throws(() => a.ep.postSend(readOnly), { code: 'DAT_INVALID_HANDLE' });

  await Promise.all([a.ep.send(a.lmr), b.ep.receive(b.lmr)]);
  b.ep.postReceive(b.lmr);
  await Promise.all([a.ep.disconnect(), b.ep.closed]);
  t.is(b.evd.dequeue().status, 'flushed');
  for (const { ep } of [a, b]) ep.reset();
  a.ep.modify({ zone: pz.adapter.createProtectionZone() });
  await connect(a.ep, b.ep);
  t.throws(() => a.ep.postSend(a.lmr), { code: 'DAT_PROTECTION_VIOLATION' });
  const [, received] = await Promise.all([a.ep.send(a.ep.zone.allocate(8)), b.ep.receive(b.lmr)]);
  t.like(received, { status: 'success', length: 8 });
});
