/** Synchronous sends, matched probes, any tag in an exchange, and strided views in messages. */
import test from 'ava';
import fc from 'fast-check';
import { strided } from 'udapl/mpi';
import { fuzzSettings } from '../../../fuzz-settings.js';
import { range } from '../../../helpers.js';
import { isIntact, LOSSES, numbers, outcomeOf, outcomesOf } from '../hostile.js';
import { isPending, jobFor, onEach } from '../jobs.js';

const INVALID = 'DAT_INVALID_PARAMETER';
const DISCONNECTED = 'DAT_CONNECTION_EVENT_DISCONNECTED';
const SYNCHRONOUS = { synchronous: true };

for (const link of ['shm', 'tcp']) {
  const options = { links: [link] };

  test.serial(`${link}: a synchronous send resolves only once it is received`, async (t) => {
    const worlds = await jobFor(t, 2, options);
    for (const receiver of worlds) {
      for (const data of [numbers(0), numbers(1), numbers(5000), 7, 'text']) {
        const sent = worlds[0].send(data, { to: receiver.rank, ...SYNCHRONOUS });
        await worlds[0].send('later', { to: receiver.rank });
        await receiver.probe();
        const matched = await receiver.matchedProbe();
        t.true(await isPending(sent, worlds));
        t.deepEqual((await matched.receive()).data, data);
        await sent;
        t.is((await receiver.receive()).data, 'later');
      }
    }
    t.is(await outcomeOf(worlds[0].send(1, { to: 1, synchronous: 'yes' })), INVALID);
    const unreceived = outcomeOf(worlds[0].send(1, { to: 1, ...SYNCHRONOUS }));
    await onEach(worlds, (world) => world.finalize());
    t.is(await unreceived, DISCONNECTED);
  });

  test.serial(`${link}: a matched message is hidden, and is received once`, async (t) => {
    const [a, b] = await jobFor(t, 2, options);
    for (const length of [3, 5000]) {
      t.is(b.tryMatchedProbe(), undefined);
      const calls = [b.probe(), b.matchedProbe({ from: 0 }), b.receive()];
      const sent = range(3).map((tag) => a.send(numbers(length, tag), { to: 1, tag }));
      const [seen, first, second] = await Promise.all(calls);
      t.like(first, { ...seen, from: 0, tag: 0, type: 'Float64Array', length });
      t.deepEqual([second.tag, (await b.probe()).tag], [1, 2]);
      const third = b.tryMatchedProbe({ tag: 2 });
      t.is(b.tryProbe(), undefined);
      t.true(isIntact((await third.receive()).data, length, 2));
      t.is(await outcomeOf(first.receive({ into: new Float64Array(2) })), 'DAT_LENGTH_ERROR');
      t.is(await outcomeOf(first.receive({ tag: 0 })), INVALID);
      const into = new Float64Array(length);
      const twice = await outcomesOf(first.receive({ into }), first.receive());
      t.deepEqual([twice, isIntact(into, length, 0)], [['ok', 'DAT_INVALID_STATE'], true]);
      await Promise.all(sent);
    }
  });
}

test.serial(
  'a matched probe that gives up takes nothing, and a close drops its message',
  async (t) => {
    const worlds = await jobFor(t, 2);
    const [a, b] = await onEach(worlds, (world) => world.split(0, { key: -world.rank }));
    t.is(await outcomeOf(b.matchedProbe({ timeout: 1 })), 'DAT_TIMEOUT_EXPIRED');
    const sent = outcomeOf(a.send(numbers(5000), { to: b.rank }));
    const matched = await b.matchedProbe();
    t.is(matched.from, a.rank);
    await onEach([a, b], (each) => each.close());
    t.deepEqual(
      [await sent, await outcomeOf(matched.receive())],
      [DISCONNECTED, 'DAT_INVALID_STATE'],
    );
  },
);

test.serial('a strided view is filled exactly, or the message is kept', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const viewOf = (array, length) => strided(array, { shape: [length], strides: [2] });
  await a.send(numbers(3), { to: 1 });
  for (const [into, code] of [
    [viewOf(new Float64Array(8), 2), 'DAT_LENGTH_ERROR'],
    [viewOf(new Float64Array(8), 4), 'DAT_LENGTH_ERROR'],
    [viewOf(new Int32Array(8), 3), INVALID],
  ]) {
    t.is(await outcomeOf(b.receive({ into })), code);
  }
  const into = viewOf(new Float64Array(5), 3);
  t.is((await b.receive({ into })).data, into);
  t.deepEqual([...into.array], [1, 0, 2, 0, 3]);

  const waiting = outcomeOf(b.receive({ into }));
  LOSSES.detached.lose(into.array);
  await a.send(numbers(3), { to: 1 });
  t.deepEqual([await waiting, await outcomeOf(a.send(into, { to: 1 }))], [INVALID, INVALID]);
  t.true(isIntact((await b.receive()).data, 3));
});

/** Each passes a column to the next rank, and resolves with the message from the one before. */
const WAYS = {
  exchange: (world, data, { to, from, tag, into }) =>
    world.sendReceive(data, { to, from, tag, into, receiveTag: 'any' }),
  async synchronous(world, data, { to, from, tag, into }) {
    const sent = world.send(data, { to, tag, ...SYNCHRONOUS });
    return (await Promise.all([world.receive({ from, into }), sent]))[0];
  },
  async matched(world, data, { to, from, tag, into }) {
    const sent = world.send(data, { to, tag });
    const matched = await world.matchedProbe({ from });
    return (await Promise.all([matched.receive({ into }), sent]))[0];
  },
};

for (const size of range(7).map((index) => index + 1)) {
  test.serial(`${size} ranks pass columns round a ring as a serial loop does`, async (t) => {
    const worlds = await jobFor(t, size);
    const step = fc.record({
      way: fc.constantFrom(...Object.values(WAYS)),
      Type: fc.constantFrom(Uint8Array, Int16Array, Float32Array, Float64Array),
      rows: fc.constantFrom(0, 1, 7, 2500),
      source: fc.nat(2),
      target: fc.nat(2),
      distance: fc.nat(size - 1),
    });
    const property = fc.asyncProperty(
      step,
      async ({ way, Type, rows, source, target, distance }) => {
        const matrixOf = (rank) => Type.from({ length: 3 * rows }, (_, i) => 7 * i + rank);
        await onEach(worlds, async (world) => {
          const { rank } = world;
          const [to, from] = [(rank + distance) % size, (rank + size - distance) % size];
          const [matrix, expected, theirs] = [rank, rank, from].map(matrixOf);
          for (let row = 0; row < rows; row++)
            expected[3 * row + target] = theirs[3 * row + source];
          const column = (offset) => strided(matrix, { offset, shape: [rows], strides: [3] });
          const message = await way(world, column(source), {
            to,
            from,
            tag: rank,
            into: column(target),
          });
          t.deepEqual([message.from, message.tag], [from, from]);
          t.true(matrix.every((value, i) => value === expected[i]));
        });
      },
    );
    await fc.assert(property, fuzzSettings(20));
  });
}
