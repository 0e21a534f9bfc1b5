import test from 'ava';
import { DatError, openAdapter } from 'udapl';
import { open, pair } from './helpers.js';

const invalid = (message) => ({ instanceOf: DatError, code: 'DAT_INVALID_PARAMETER', message });

test('a misspelt or impossible option is named', (t) => {
  const { ia, pz } = open(t);
  t.throws(() => openAdapter('soft', { progres: 'busy' }), invalid(/'progres'/));
  t.throws(() => openAdapter('soft', { progress: 'fast' }), invalid(/'adaptive'.*'fast'/));
  t.throws(() => openAdapter('soft', { links: ['udp'] }), invalid(/'udp'/));
  t.throws(() => openAdapter({ links: ['tcp'] }), invalid(/name/));
  t.throws(() => pz.createEndpoint({ maxRecieves: 1 }), invalid(/'maxRecieves'/));
  t.throws(() => pz.createEndpoint({ maxRequests: 2 ** 30 }), invalid(/maxRequests/));
  t.throws(() => pz.createEndpoint({ requests: pz }), invalid(/an event dispatcher/));
  t.throws(() => pz.allocate(0), invalid(/size/));
  t.throws(() => pz.allocate(2 ** 60), invalid(/size/));
  t.throws(() => pz.allocate(8, { access: ['write'] }), invalid(/'remote-write'.*'write'/));
  t.throws(() => pz.allocate(8, { access: 'remote-read' }), invalid(/array/));
  t.throws(() => ia.createEventDispatcher({ capacity: 0 }), invalid(/capacity/));
  t.throws(() => ia.listen({ port: 65536 }), invalid(/port/));
  t.throws(() => ia.listen({ host: 'a\x1b[2J' }), {
    code: 'DAT_INVALID_ADDRESS',
    message: /\\x1B/,
  });
  t.deepEqual(
    Object.entries(ia.resources()).filter(([, count]) => count > 0),
    [['protection-zone', 1]],
  );
  t.notThrows(() => pz.close());
});

test('objects of another adapter, or for another stream, are refused', (t) => {
  const { ia, pz } = open(t);
  const foreign = open(t).ia.createEventDispatcher();
  t.throws(() => pz.createEndpoint({ requests: foreign }), invalid(/another interface adapter/));
  const dto = ia.createEventDispatcher({ streams: ['dto'] });
  t.throws(() => pz.createEndpoint({ connection: dto }), invalid(/'connection' events/));
  t.throws(() => ia.listen({ requests: dto }), invalid(/'connection-request' events/));
});

test('promise calls reject where posts throw', async (t) => {
  const { pz, a } = await pair(t);
  t.throws(() => a.ep.postSend(new Uint8Array(4)), invalid(/pz\.register/));
  await t.throwsAsync(a.ep.send(new Uint8Array(4)), invalid(/pz\.register/));
  await t.throwsAsync(a.ep.write(a.lmr, { address: 0, length: 4096, key: 1 }), invalid(/Remote/));
  await t.throwsAsync(a.ep.receive(a.lmr, { timeout: -1 }), invalid(/timeout/));
  await t.throwsAsync(a.ep.receive(a.lmr, { timeout: 2 ** 31 }), invalid(/timeout/));
  await t.throwsAsync(a.evd.wait({ signal: {} }), invalid(/AbortSignal/));
  await t.throwsAsync(pz.createEndpoint().connect({ port: 0 }), invalid(/port/));
  await t.throwsAsync(pz.createEndpoint().connect(), invalid(/options/));
  t.is(a.ep.requestsAvailable, 64);
  t.notThrows(() => a.lmr.close());
});

test('a switch must be true or false', async (t) => {
  const { pz, a } = await pair(t);
  t.throws(() => pz.allocate(8, { readOnly: 'no' }), invalid(/readOnly/));
  t.throws(() => pz.allocate(8, { zeroBased: 'no' }), invalid(/zeroBased/));
  await t.throwsAsync(a.ep.disconnect({ abrupt: 'false' }), invalid(/abrupt/));
  t.is(a.ep.state, 'connected');
});

test('a segment cannot be moved or stretched past the check of its bounds', (t) => {
  const { pz } = open(t);
  const region = pz.register(new Uint8Array(64));
  const other = pz.allocate(1);
  const segment = region.segment(8, 16);
  for (const change of [{ length: 2 ** 26 }, { offset: -8 }, { region: other }]) {
    t.throws(() => Object.assign(segment, change), { instanceOf: TypeError });
  }
  t.deepEqual([segment.offset, segment.length, segment.region === region], [8, 16, true]);
});

test('a post needs a dispatcher to complete on', (t) => {
  const { pz } = open(t);
  const post = () => pz.createEndpoint().postReceive(pz.allocate(8));
  t.throws(post, { code: 'DAT_INVALID_STATE', message: /no receives dispatcher/ });
});

test('a failed native call keeps its errno as the cause', (t) => {
  const { ia } = open(t);
  const { port } = ia.listen();
  const error = t.throws(() => ia.listen({ port }), { code: 'DAT_CONN_QUAL_IN_USE' });
  t.is(error.cause.code, 'EADDRINUSE');
});

test('every object can be disposed of, twice', (t) => {
  const { ia, pz } = open(t);
  const objects = [
    ia.listen(),
    pz.createEndpoint(),
    pz.createRemoteRegion(),
    pz.createSharedReceiveQueue(),
    pz.allocate(1),
    pz,
    ia.createEventDispatcher(),
    ia.createNotificationObject(),
    ia,
  ];
  for (const object of objects) {
    t.true(object.isOpen);
    object[Symbol.dispose]();
    object.close();
    t.false(object.isOpen);
  }
  t.throws(() => ia.createProtectionZone(), { code: 'DAT_INVALID_HANDLE' });
});
