/** The arguments, mostly bad ones, of ids and of the DAT objects under them. */
import dns from 'node:dns/promises';
import { syncBuiltinESMExports } from 'node:module';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { DatError } from 'udapl';
import * as cm from 'udapl/cm';
import { open } from '../../dat/helpers.js';
import { quickOrFull } from '../../matrix.js';
import { history } from './suite/world.js';
import { worldOf } from './world-of.js';

process.env.UDAPL_ADAPTER = 'soft';

test('createId names the option that is wrong', (t) => {
  const { ia, pz } = open(t);
  t.is(cm.DatError, DatError);
  for (const [options, message] of [
    [null, /must be an object/],
    [{ portspace: 'udp' }, /portspace/],
    [{ portSpace: 'ib' }, /portSpace/],
    [{ adapter: 3 }, /adapter must be/],
    [{ adapterOptions: 3 }, /must be an object/],
    [{ adapter: ia, adapterOptions: {} }, /cannot change an adapter that is open/],
    [{ zone: pz, adapterOptions: {} }, /cannot change an adapter that is open/],
    [{ zone: {} }, /zone must be/],
    [{ zone: pz, adapter: 'soft' }, /zone settles the adapter/],
    [{ framePrivateData: 'yes' }, /framePrivateData/],
  ]) {
    t.throws(() => cm.createId(options), {
      instanceOf: cm.DatError,
      code: 'DAT_INVALID_PARAMETER',
      message,
    });
  }
});

test('a bad argument is refused by name, and leaves the id idle and silent', async (t) => {
  const id = worldOf(t).id();
  for (const [call, options, message] of [
    ['bind', { port: 65536 }, /port/],
    ['bind', { host: '' }, /host/],
    ['bind', { interface: 'no such\n' }, /'no such\\n' has an address; choose from .*lo/],
    ['bind', { interface: 'lo', host: '127.0.0.1' }, /not both/],
    ['bind', { host: '192.0.2.200' }, /192\.0\.2\.200/],
    ['bind', { timeout: -1 }, /timeout must be/],
    ['listen', { signal: AbortSignal.abort() }, /aborted/],
    ['listen', { backlog: 0 }, /backlog/],
    ['listen', { answerTimeout: NaN }, /answerTimeout/],
    ['resolveAddress', {}, /port/],
    ['resolveAddress', { port: 1, timeout: -1 }, /timeout/],
    ['connect', { port: 1, privateData: 'text' }, /privateData/],
    ['connect', { port: 1, retryCount: 8 }, /retryCount/],
    ['connect', { port: 1, typeOfService: 256 }, /typeOfService/],
    ['connect', { port: 1, maxReadsIn: -1 }, /maxReadsIn/],
    ['connect', { port: 1, signal: AbortSignal.abort() }, /aborted/],
    ['connect', { port: 1, hots: 'x' }, /hots/],
  ]) {
    await t.throwsAsync(id[call](options), { name: 'DatError', message }, call);
    t.is(id.state, 'idle');
  }
  t.deepEqual(await history(id), []);
});

test('a join that is refused leaves an idle id unbound', async (t) => {
  const id = worldOf(t).udp();
  for (const options of [{ sendonly: true }, { sendOnly: 1 }, { timeout: -1 }]) {
    await t.throwsAsync(id.join('239.255.0.6', options), { code: 'DAT_INVALID_PARAMETER' });
  }
  t.is(id.state, 'idle');
});

test('an id that spans devices has no endpoint, and says how to get one', async (t) => {
  const { listener } = await worldOf(t).listener({ portSpace: 'udp' }, { host: undefined });
  t.throws(() => listener.endpoint, { message: /needs a device; bind the id to one address/ });
});

test('an interface stands for its address', async (t) => {
  t.like(await worldOf(t).udp().bind({ interface: 'lo' }), { address: '127.0.0.1' });
});

test('private data is copied when the call is made', async (t) => {
  const w = worldOf(t);
  const { listener, target } = await w.listener();
  const privateData = Uint16Array.of(0x0201);
  void w
    .id()
    .connect({ ...target, privateData })
    .catch(() => undefined);
  privateData.fill(0);
  t.deepEqual([...(await w.request(listener)).privateData.subarray(0, 3)], [1, 2, 0]);
});

test.serial(
  'a name with no address, and one that is never answered, fail the first step',
  async (t) => {
    const { lookup } = dns;
    const use = (replacement) => {
      dns.lookup = replacement;
      syncBuiltinESMExports();
    };
    t.teardown(() => use(lookup));
    const w = worldOf(t);
    use(() => Promise.reject(new Error('ENOTFOUND')));
    const unknown = await t.throwsAsync(w.id().connect({ host: 'peer.test', port: 1 }));
    t.like(unknown, { reason: 'unreachable', step: 'address', cause: { message: 'ENOTFOUND' } });
    await t.throwsAsync(w.id().listen({ host: 'peer.test' }), { code: 'DAT_INVALID_ADDRESS' });
    use(() => new Promise(() => undefined));
    const silent = await t.throwsAsync(w.id().connect({ host: 'peer.test', port: 1, timeout: 5 }));
    t.like(silent, { reason: 'timed-out', step: 'address' });
    for (const call of ['bind', 'listen']) {
      const id = w.id();
      const host = 'peer.test';
      const controller = new AbortController();
      await t.throwsAsync(id[call]({ host, timeout: 1 }), { code: 'DAT_TIMEOUT_EXPIRED' });
      const aborted = id[call]({ host, signal: controller.signal });
      controller.abort();
      await t.throwsAsync(aborted, { code: 'DAT_ABORT' });
      t.is(id.state, 'idle');
      const overtaken = id[call]({ host });
      await id.close();
      await t.throwsAsync(overtaken, { code: 'DAT_ABORT' });
      await t.throwsAsync(id[call]({ host }), { code: 'DAT_INVALID_HANDLE' });
    }
  },
);

test('a route takes its steps in order, once, and a close ends the one under way', async (t) => {
  const { ia, pz } = open(t);
  const route = ia.createRoute();
  await t.throwsAsync(route.resolveRoute(), { message: /next step is resolveAddress/ });
  const resolving = route.resolveAddress({ port: 1 });
  await t.throwsAsync(route.resolveAddress({ port: 1 }), { message: /under way/ });
  await resolving;
  await t.throwsAsync(route.connect(pz.createEndpoint()), { message: /is resolveRoute/ });
  const closing = route.resolveRoute();
  route.close();
  await t.throwsAsync(closing, { message: /closed the route/ });
  t.throws(() => ia.createRoute({ localAddress: '192.0.2.200' }), { code: 'DAT_INVALID_ADDRESS' });
});

test('a datagram endpoint refuses bad options and destinations, and survives', async (t) => {
  const { ia, pz } = open(t);
  const requests = ia.createEventDispatcher({ streams: ['dto'] });
  const receives = ia.createEventDispatcher({ notify: 'solicited' });
  for (const options of [{ qkey: 2 ** 31 }, { maxSegments: 0 }, { requests }, { receives }]) {
    const message = new RegExp(Object.keys(options)[0]);
    t.throws(() => pz.createDatagramEndpoint(options), { message });
  }
  const ep = pz.createDatagramEndpoint();
  const memory = pz.allocate(8);
  const foreign = ia.createProtectionZone().createAddressHandle(ep.local);
  for (const [to, message] of [
    [undefined, /A destination must be/],
    [{ ...ep.local, address: 'localhost' }, /has an IP address/],
    [{ ...ep.local, queuePair: 70000 }, /UDP port/],
    [{ ...ep.local, qkey: -1 }, /qkey/],
    [foreign, /another protection zone/],
  ]) {
    await t.throwsAsync(ep.send(memory, to), { message });
  }
  await t.throwsAsync(ep.send(memory, ep.local, { fence: true }), { message: /fence/ });
  t.throws(() => ep.postSend(memory, ep.local), { message: /no requests dispatcher/ });
  await t.notThrowsAsync(Promise.all([ep.receive(memory), ep.send(memory, ep.local)]));
});

test('a peer that is changed between two sends is two destinations', async (t) => {
  const { pz } = open(t);
  const [from, ...targets] = [0, 1, 2].map(() => pz.createDatagramEndpoint());
  const memory = pz.allocate(8);
  const peer = {};
  for (const to of targets) {
    await Promise.all([to.receive(memory), from.send(memory, Object.assign(peer, to.local))]);
    t.is(to.counters().receives, 1);
  }
});

test('a lookup is answered only by an endpoint that its requester can reach', async (t) => {
  const { ia, pz } = open(t);
  const point = ia.listen({ portSpace: 'udp' });
  const looked = worldOf(t).udp().connect({ port: point.port });
  const request = await firstValueFrom(point.requests$);
  await t.throwsAsync(request.accept(pz.createEndpoint()), { message: /answer it/ });
  t.throws(() => request.handOff(ia.listen()), { message: /other port space/ });
  const answer = (options) => request.answer(pz.createDatagramEndpoint(options));
  t.throws(() => answer({ qkey: 1 }), { message: /qkey/ });
  t.throws(() => answer({ localAddress: '127.0.0.2' }), { message: /came to 127\.0\.0\.1/ });
  answer();
  await t.notThrowsAsync(looked);
});

// What `endpoint.connect` and `request.accept` take besides an address.
for (const link of quickOrFull(['tcp'], ['tcp', 'shm'])) {
  const links = [link];

  async function meet(t, { adapter, endpoint, connect, accept } = {}) {
    const server = open(t, { links });
    const client = open(t, { links, ...adapter }).pz.createEndpoint(endpoint);
    const point = server.ia.listen();
    const connected = client.connect({ port: point.port, ...connect });
    const request = await firstValueFrom(point.requests$);
    await Promise.all([request.accept(server.pz.createEndpoint(), accept), connected]);
    return { request, client };
  }

  test(`${link}: a request shows the local address and port that were asked for`, async (t) => {
    const spare = open(t, { links }).ia.listen({ host: '127.0.0.9' });
    spare.close();
    const local = { address: '127.0.0.9', port: spare.port };
    const connect = { localAddress: local.address, localPort: local.port };
    const { request, client } = await meet(t, { connect });
    t.deepEqual([request.remote, client.local], [local, local]);
  });

  test(`${link}: an adapter's own loopback address is its source`, async (t) => {
    const { request } = await meet(t, { adapter: { address: '127.0.0.2' } });
    t.is(request.remote.address, '127.0.0.2');
  });

  test(`${link}: a local port that is taken fails the attempt`, async (t) => {
    const { ia, pz } = open(t, { links });
    const { port } = ia.listen();
    const error = await t.throwsAsync(pz.createEndpoint().connect({ port, localPort: port }));
    t.like(error, { reason: 'unreachable', cause: { code: 'EADDRINUSE' } });
  });

  test(`${link}: a caller that names its address does not reach itself instead`, async (t) => {
    const { ia, pz } = open(t, { links, address: '127.0.0.2' });
    const { port } = ia.listen();
    for (const target of [{ host: '127.0.0.3' }, { localAddress: '127.0.0.2' }]) {
      const error = await t.throwsAsync(pz.createEndpoint().connect({ port, ...target }));
      t.is(error.reason, 'non-peer-rejected');
    }
  });

  test(`${link}: a request gives the peer's read depths as this side's`, async (t) => {
    const tuning = { retryCount: 1, rnrRetryCount: 0, typeOfService: 0x20, ackTimeout: 50 };
    const endpoint = { maxReadsIn: 3, maxReadsOut: 5 };
    const { request } = await meet(t, { endpoint, connect: tuning, accept: tuning });
    t.deepEqual(request.readDepths, { maxReadsIn: 5, maxReadsOut: 3 });
  });
}

test('a bad parameter is refused by name, and the endpoint stays unconnected', async (t) => {
  const ep = open(t).pz.createEndpoint();
  const bad = { retryCount: 8, rnrRetryCount: -1, typeOfService: 256, ackTimeout: 0 };
  for (const [name, value] of Object.entries({ ...bad, localPort: 65536, localAddress: 'here' })) {
    await t.throwsAsync(ep.connect({ port: 1, [name]: value }), { message: new RegExp(name) });
  }
  t.is(ep.state, 'unconnected');
});
