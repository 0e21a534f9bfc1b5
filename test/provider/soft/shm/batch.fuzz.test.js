/** Short sends that share a descriptor behave as if each had its own. */
import test from 'ava';
import fc from 'fast-check';
import { REQUEST_RING } from '../../../../dist/provider/soft/shm/format.js';
import { RingReader } from '../../../../dist/provider/soft/shm/ring.js';
import { open, pair } from '../../../dat/helpers.js';
import { fuzzSettings } from '../../../fuzz-settings.js';
import { connect, range } from '../../../helpers.js';

const ROOM = 2100;
const DEPTH = 600;
const MAX_TURNS = 100_000;
const REFRESH_INTERVAL = 2 ** 24;

const calls = { receiveBatch: 0, unpack: 0 };
for (const name of Object.keys(calls)) {
  const method = RingReader.prototype[name];
  RingReader.prototype[name] = function (...args) {
    calls[name]++;
    return method.apply(this, args);
  };
}

function corked({ ep }, items, post) {
  ep.cork();
  items.forEach(post);
  ep.uncork();
}

/** Polls until there are `count` events, and a little longer, which would show any more. */
function taken(ia, evd, count = 0) {
  for (let turn = 0; turn < MAX_TURNS && evd.length < count; turn++) ia.progress();
  for (let turn = 0; turn < 50; turn++) ia.progress();
  const events = [];
  evd.drain((event) => events.push({ ...event }));
  return events;
}

const message = fc.record({
  length: fc.oneof(
    { weight: 5, arbitrary: fc.integer({ min: 1, max: 40 }) },
    fc.constantFrom(0, 512, 513, 2047, 2048),
  ),
  solicited: fc.nat(15).map((n) => n === 0),
});
const step = fc.oneof(
  fc.record({ sends: fc.array(message, { maxLength: 8 }), times: fc.constantFrom(1, 1, 40) }),
  fc.record({ receives: fc.constantFrom(1, 2, 5, 100, 300), isScattered: fc.boolean() }),
);

test.serial('each send completes when it has filled its receive, and no sooner', async (t) => {
  const { ia, pz } = open(t);
  const source = pz.allocate(DEPTH + ROOM);
  source.bytes.set(range(source.length).map((index) => index % 251));
  const sink = pz.allocate(DEPTH * ROOM);
  const [requests, receives] = range(2).map(() => ia.createEventDispatcher());

  const run = async (steps, isShared) => {
    const sharedQueue = isShared
      ? pz.createSharedReceiveQueue({ maxReceives: DEPTH, maxSegments: 2 })
      : undefined;
    const a = { ep: pz.createEndpoint({ requests, maxRequests: DEPTH }) };
    const b = pz.createEndpoint({
      receives,
      ...(isShared ? { sharedQueue } : { maxReceives: DEPTH }),
    });
    await connect(a.ep, b);
    sink.bytes.fill(0xff);
    const lengths = [];
    let [posted, sent, received] = [0, 0, 0];
    for (const { sends = [], times = 0, receives: count = 0, isScattered } of steps) {
      const burst = range(times).flatMap(() => sends);
      corked(a, burst.slice(0, DEPTH - lengths.length), ({ length, solicited }) => {
        a.ep.postSend(source.segment(lengths.length, length), { solicited });
        lengths.push(length);
      });
      for (const end = Math.min(DEPTH, posted + count); posted < end; posted++) {
        const whole = sink.segment(posted * ROOM, ROOM);
        const memory = isScattered ? [whole.slice(0, 5), whole.slice(5)] : whole;
        (sharedQueue ?? b).postReceive(memory, { cookie: posted });
      }
      const due = Math.min(posted, lengths.length);
      for (const { status, length, cookie } of taken(ia, receives, due - received)) {
        const bytes = Buffer.from(sink.bytes.subarray(cookie * ROOM, cookie * ROOM + length + 1));
        const isRight = status === 'success' && cookie === received && length === lengths[cookie];
        const wanted = Buffer.of(...source.bytes.subarray(cookie, cookie + length), 0xff);
        if (!isRight || !bytes.equals(wanted)) throw new Error(`message ${received} is wrong`);
        received++;
      }
      sent += taken(ia, requests, due - sent).length;
      if (sent !== due || received !== due) throw new Error(`${sent} and ${received} of ${due}`);
    }
    for (const each of [a.ep, b, sharedQueue]) each?.close();
    for (const evd of [requests, receives]) taken(ia, evd);
  };
  const steps = fc.array(step, { minLength: 2, maxLength: 10 });
  await fc.assert(fc.asyncProperty(steps, fc.boolean(), run), fuzzSettings(200));
  t.true(calls.unpack > 0 && calls.receiveBatch > calls.unpack);
});

test.serial('a receive that is too short fails its own send of a batch', async (t) => {
  const { ia, a, b } = await pair(t);
  const before = calls.receiveBatch;
  for (const room of [8, 8, 7, 8]) b.ep.postReceive(b.lmr.segment(0, room));
  corked(a, range(4), () => a.ep.postSend(a.lmr.segment(0, 8)));
  await a.ep.closed;
  const statuses = ({ evd }) => taken(ia, evd).map(({ status }) => status);
  t.deepEqual(statuses(a), ['success', 'success', 'remote-responder', 'flushed']);
  t.deepEqual(statuses(b), ['success', 'success', 'local-length', 'flushed']);
  t.is(calls.receiveBatch, before + 1);
});

test.serial('no descriptor keeps its ticket until tickets wrap', async (t) => {
  const { ia, a, b } = await pair(t, { maxRequests: 128, maxReceives: 128 });
  const [{ requestsOut }, { requestsIn }] = [a, b].map(
    ({ ep }) => ep.queues.queuePair.connection.shared,
  );
  const start = REFRESH_INTERVAL - 4 * REQUEST_RING.slots - 1;
  requestsOut.sent = requestsOut.taken = requestsIn.taken = start;
  requestsIn.acknowledge();
  const before = calls.receiveBatch;
  for (let burst = 0; burst < 12; burst++) {
    corked(b, range(128), () => b.ep.postReceive(b.lmr));
    corked(a, range(128), () => a.ep.postSend(a.lmr.segment(0, 8)));
    t.deepEqual([taken(ia, a.evd, 128).length, taken(ia, b.evd, 128).length], [128, 128]);
  }
  t.is(b.ep.counters().receives, 12 * 128);
  t.is(calls.receiveBatch - before, 9);
  const ticketAt = (ahead) => requestsOut.words[requestsIn.slotAt(ahead)];
  t.true(range(REQUEST_RING.slots).every((ahead) => ticketAt(ahead) > start));
});

test.serial('a short send that waits behind a bind is not left in progress', async (t) => {
  const { ia, pz, a, b } = await pair(t, { maxRequests: 64, maxReceives: 64 });
  for (let sends = 0; sends < 32; sends++) a.ep.postSend(a.lmr.segment(0, 2040));
  a.ep.cork();
  void pz.createRemoteRegion().bind(a.ep, a.lmr, { access: ['remote-read'] });
  a.ep.postSend(a.lmr.segment(0, 100));
  a.ep.uncork();
  t.is(a.ep.queues.queuePair.connection.requester.current, undefined);
  corked(b, range(33), () => b.ep.postReceive(b.lmr));
  t.like(taken(ia, b.evd, 33).at(32), { status: 'success', length: 100 });
});
