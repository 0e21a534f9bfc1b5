import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { breakEndpoint, DatError, injectFault } from 'udapl/testing';
import { connect } from '../helpers.js';
import './providers.js';

function open(t, name = 'soft') {
  const ia = openAdapter(name);
  t.teardown(() => ia.close());
  return { ia, pz: ia.createProtectionZone() };
}

async function connectedPair(local, remote, options) {
  const ep = local.pz.createEndpoint(options);
  const peer = remote.pz.createEndpoint();
  await connect(ep, peer);
  return { ep, peer };
}

async function assertWorks(t, { ep, peer }) {
  const source = ep.zone.allocate(3);
  const sink = peer.zone.allocate(3);
  source.bytes.set([1, 2, 3]);
  await Promise.all([peer.receive(sink), ep.send(source)]);
  t.deepEqual([...sink.bytes], [1, 2, 3]);
}

/** The type of each queued event; for a completion, its status. */
function queued(evd) {
  const seen = [];
  evd.drain((event) => seen.push(event.status ?? event.type));
  return seen;
}

test('port-down breaks each connection once, and after port-up new ones work', async (t) => {
  const local = open(t);
  const remote = open(t);
  const evd = local.ia.createEventDispatcher();
  const { ep, peer } = await connectedPair(local, remote, { receives: evd, connection: evd });
  const other = await connectedPair(remote, local);
  ep.postReceive(local.pz.allocate(8));

  injectFault(local.ia, 'port-down');
  t.deepEqual(await Promise.all([ep.closed, other.peer.closed]), ['broken', 'broken']);
  await Promise.all([peer.closed, other.ep.closed]);
  t.regex(ep.error.message, /port is down/);
  t.deepEqual(queued(evd), ['established', 'flushed', 'broken']);
  t.deepEqual(queued(local.ia.asyncDispatcher), [
    'port-down',
    'endpoint-broken',
    'endpoint-broken',
  ]);

  const { port } = remote.ia.listen();
  const error = await t.throwsAsync(local.pz.createEndpoint().connect({ port }));
  t.is(error.reason, 'unreachable');

  injectFault(local.ia, 'port-up');
  t.is((await firstValueFrom(local.ia.asyncEvents$)).type, 'port-up');
  await assertWorks(t, await connectedPair(local, remote));
});

test('a service point survives its port going down and up', async (t) => {
  const local = open(t);
  const remote = open(t);
  const point = local.ia.listen();
  injectFault(local.ia, 'port-down');
  await t.throwsAsync(remote.pz.createEndpoint().connect({ port: point.port }));
  injectFault(local.ia, 'port-up');
  const ep = remote.pz.createEndpoint();
  const peer = local.pz.createEndpoint();
  const accepted = firstValueFrom(point.requests$).then((request) => request.accept(peer));
  await Promise.all([ep.connect({ port: point.port }), accepted]);
  await assertWorks(t, { ep, peer });
});

test('address-changed names the adapter, and leaves connections alone', async (t) => {
  const local = open(t);
  const pair = await connectedPair(local, open(t));
  injectFault(local.ia, 'address-changed');
  const event = await local.ia.asyncDispatcher.wait();
  t.true(event.type === 'address-changed' && event.adapter === local.ia);
  await assertWorks(t, pair);
});

for (const fault of ['device-failed', 'device-removed']) {
  test(`${fault} ends all work, keeps the memory, and lets everything close`, async (t) => {
    const local = open(t);
    const remote = open(t);
    const { ia, pz } = local;
    const evd = ia.createEventDispatcher();
    const { ep, peer } = await connectedPair(local, remote, { requests: evd, connection: evd });
    const memory = pz.allocate(8);
    const rmr = pz.createRemoteRegion();
    await rmr.bind(ep, memory);
    const srq = pz.createSharedReceiveQueue();
    srq.postReceive(memory);
    const point = ia.listen();
    const knocking = t.throwsAsync(remote.pz.createEndpoint().connect({ port: point.port }));
    const request = await firstValueFrom(point.requests$);
    memory.bytes.fill(7);
    const received = ep.receive(memory);
    ep.postSend(memory);

    injectFault(ia, fault);
    await t.throwsAsync(received, { code: 'DAT_DTO_ERR_FLUSHED' });
    await Promise.all([peer.closed, knocking]);
    t.deepEqual(queued(evd), ['established', 'flushed', 'broken']);
    t.deepEqual(queued(ia.asyncDispatcher), [fault, 'endpoint-broken']);
    t.deepEqual([point.isOpen, request.isOpen], [false, false]);
    t.deepEqual([...memory.bytes], Array(8).fill(7));
    // The device was let go without waiting for a close, so its port is free.
    t.is(remote.ia.listen({ port: point.port }).port, point.port);

    const gone = { code: 'DAT_INVALID_STATE', message: /has gone/ };
    t.throws(() => pz.allocate(8), gone);
    t.throws(() => ep.reset(), gone);
    t.throws(() => injectFault(ia, 'port-up'), gone);
    for (const resource of [ep, rmr, srq, memory, pz, evd]) resource.close();
    ia.close({ graceful: true });
    await assertWorks(t, await connectedPair(open(t), remote));
  });
}

test('breakEndpoint breaks that one connection', async (t) => {
  const local = open(t);
  const remote = open(t);
  const doomed = await connectedPair(local, remote);
  const healthy = await connectedPair(local, remote);
  const received = doomed.ep.receive(local.pz.allocate(8));
  breakEndpoint(doomed.ep);
  t.is((await t.throwsAsync(received)).reason, 'broken');
  await doomed.peer.closed;
  t.deepEqual(queued(local.ia.asyncDispatcher), ['endpoint-broken']);
  t.throws(() => breakEndpoint(doomed.ep), { code: 'DAT_INVALID_STATE' });
  await assertWorks(t, healthy);
});

test('an adapter that cannot pretend says so', (t) => {
  t.throws(() => injectFault(open(t, 'no-faults').ia, 'port-down'), {
    code: 'DAT_MODEL_NOT_SUPPORTED',
    message: /openAdapter\('soft'\)/,
  });
});

test('bad arguments are refused', (t) => {
  const { ia, pz } = open(t);
  const code = 'DAT_INVALID_PARAMETER';
  t.throws(() => injectFault(ia, 'fire'), { code, message: /'port-down'/ });
  t.throws(() => injectFault(pz, 'port-down'), { code, instanceOf: DatError });
  t.throws(() => breakEndpoint(ia), { code });
  t.throws(() => breakEndpoint(pz.createEndpoint()), { code: 'DAT_INVALID_STATE' });
  ia.close();
  t.throws(() => injectFault(ia, 'port-down'), { code: 'DAT_INVALID_HANDLE' });
});
