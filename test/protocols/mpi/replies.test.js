/** A receive that finds its reply while it polls takes it from the ring, and only if it may. */
import test from 'ava';
import { RingTransport } from '../../../dist/protocols/messaging/ring-transport.js';
import { engine } from '../../../dist/runtime/engine.js';
import { range } from '../../helpers.js';
import { isPending, jobFor, onEach } from './jobs.js';

// Both ranks share this thread, so the policy would never let either poll.
engine.busyPollPolicy.shouldPoll = () => true;

let takenInPlace = 0;
const { skipMessage } = RingTransport.prototype;
RingTransport.prototype.skipMessage = function () {
  takenInPlace++;
  skipMessage.call(this);
};

async function pair(t) {
  const ranks = await jobFor(t, 2, { progress: 'busy', links: ['shm'] });
  await onEach(ranks, (rank) => rank.barrier());
  return ranks;
}

/** Calls `start` on a rank that has just sent, and returns how many replies it took in place. */
function afterSending(rank, start) {
  const before = takenInPlace;
  void rank.send(0, { to: 1 - rank.rank, tag: 99 });
  return { outcome: start(), inPlace: takenInPlace - before };
}

const doubles = (length) => Float64Array.from(range(length), (i) => i + 0.5);

test.serial('a reply that fills its array is taken in place, at any length', async (t) => {
  const [a, b] = await pair(t);
  const arrays = [...range(40).map(doubles), doubles(2048), Int16Array.of(1, -2, 3)];
  for (const data of arrays) {
    const into = new data.constructor(data.length);
    void b.send(data, { to: 0, tag: 3 });
    const { outcome, inPlace } = afterSending(a, () => a.receive({ from: 1, tag: 3, into }));
    t.deepEqual([await outcome, inPlace], [{ data, from: 1, tag: 3 }, 1]);
    t.is((await outcome).data, into);
  }
});

test.serial('doubles keep their bits, even those of a NaN, once the code is hot', async (t) => {
  const [a, b] = await pair(t);
  const changed = new Set();
  for (let i = 0; i < 20_000; i++) {
    const sent = new BigUint64Array(1 + (i % 6));
    sent[i % 7] = 0xfff0_0000_0000_0001n + BigInt(i);
    const into = new Float64Array(sent.length);
    void b.send(new Float64Array(sent.buffer), { to: 0, tag: 3 });
    await afterSending(a, () => a.receive({ from: 1, tag: 3, into })).outcome;
    await b.receive({ from: 0, tag: 99 });
    if (!Buffer.from(into.buffer).equals(Buffer.from(sent.buffer))) changed.add(sent.length);
  }
  t.deepEqual([...changed], []);
});

test.serial('replies that are taken in place return their credit', async (t) => {
  const [a, b] = await pair(t);
  const data = doubles(2048);
  for (let i = 0; i < 100; i++) {
    void b.send(data, { to: 0, tag: 3 });
    const into = new Float64Array(data.length);
    t.is(afterSending(a, () => a.receive({ from: 1, tag: 3, into })).inPlace, 1);
    await b.receive({ from: 0, tag: 99 });
  }
});

test.serial('a reply has the rank of its communicator, in sendReceive too', async (t) => {
  const ranks = await pair(t);
  const [a, b] = await onEach(ranks, (rank) => rank.split(0, { key: -rank.rank }));
  void b.send(doubles(2), { to: 1, tag: 4 });
  const options = { to: 0, from: 0, tag: 3, receiveTag: 4, into: new Float64Array(2) };
  const { outcome, inPlace } = afterSending(a, () => a.sendReceive(7, options));
  t.deepEqual([await outcome, inPlace], [{ data: doubles(2), from: 0, tag: 4 }, 1]);
});

test.serial('a shorter or longer message, or one of another type, is matched', async (t) => {
  const [a, b] = await pair(t);
  const receiveTwo = (data) => {
    void b.send(data, { to: 0, tag: 3 });
    const into = new Float64Array(2);
    const { outcome, inPlace } = afterSending(a, () => a.receive({ from: 1, tag: 3, into }));
    t.is(inPlace, 0);
    return outcome;
  };
  t.deepEqual((await receiveTwo(doubles(1))).data, doubles(1));
  for (const [data, code] of [
    [doubles(3), 'DAT_LENGTH_ERROR'],
    [new Int32Array(4), 'DAT_INVALID_PARAMETER'],
  ]) {
    await t.throwsAsync(receiveTwo(data), { code });
    t.deepEqual((await a.receive({ from: 1 })).data, data);
  }
});

test.serial('a message with another tag or communicator is left for its receive', async (t) => {
  const ranks = await pair(t);
  const [a, b] = ranks;
  const [otherA, otherB] = await onEach(ranks, (rank) => rank.split(0));
  for (const [from, to, tag] of [
    [b, a, 4],
    [otherB, otherA, 3],
  ]) {
    void from.send(Float64Array.of(1), { to: 0, tag });
    const into = new Float64Array(1);
    const { outcome } = afterSending(a, () => a.receive({ from: 1, tag: 3, into }));
    t.true(await isPending(outcome, ranks));
    await b.send(Float64Array.of(2), { to: 0, tag: 3 });
    t.deepEqual([(await outcome).data[0], (await to.receive({ from: 1, tag })).data[0]], [2, 1]);
  }
});

test.serial('a reply overtakes no earlier receive, and no earlier message', async (t) => {
  const ranks = await pair(t);
  const [a, b] = ranks;
  const send = (value) => void b.send(Float64Array.of(value), { to: 0, tag: 3 });
  const receiveOne = () => a.receive({ from: 1, tag: 3, into: new Float64Array(1) });
  const valuesOf = async (...receives) => (await Promise.all(receives)).map(({ data }) => data[0]);

  const earlier = a.receive();
  [1, 2].forEach(send);
  t.deepEqual(await valuesOf(earlier, afterSending(a, receiveOne).outcome), [1, 2]);

  send(3);
  await a.probe();
  send(4);
  t.deepEqual(await valuesOf(afterSending(a, receiveOne).outcome, receiveOne()), [3, 4]);
});

test.serial('a collective takes its own reply in place, and refuses that of another', async (t) => {
  const [a, b] = await pair(t);
  const before = takenInPlace;
  const sums = [b, a].map((rank) => rank.allReduce(doubles(3), 'sum'));
  t.is(takenInPlace - before, 1);
  t.deepEqual(await Promise.all(sums), [Float64Array.of(1, 3, 5), Float64Array.of(1, 3, 5)]);
  const other = b.scan(doubles(3), 'sum').catch(() => undefined);
  await t.throwsAsync(Promise.all([a.allReduce(doubles(3), 'sum'), other]), {
    message: /scan|allReduce/,
  });
});
