import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import test from 'ava';
import { openAdapter } from 'udapl';
import { injectFault } from 'udapl/testing';
import { range } from '../../../helpers.js';
import { quickOrFull } from '../../../matrix.js';
import { adapterOf, jobFor, onEach } from '../jobs.js';

const LONG = 20_000;
const ramp = (length, start) => Float64Array.from({ length }, (_, i) => start + i);
const equal = (a, b) => a.length === b.length && a.every((value, i) => value === b[i]);

for (const link of ['shm', 'tcp']) {
  const options = { links: [link] };
  const both = ['new memory', 'an array'];
  for (const memory of quickOrFull([both[link === 'shm' ? 0 : 1]], both)) {
    const create = (world, Type, length) =>
      memory === 'an array'
        ? world.createWindow(new Type(length))
        : world.createWindow(Type, length);

    test.serial(
      `${link}, ${memory}: puts are in place after a fence, and gets read them`,
      async (t) => {
        await onEach(await jobFor(t, 3, options), async (world) => {
          const { rank } = world;
          const window = await create(world, Float64Array, 3 * LONG + rank);
          for (const length of [1, 512, 513, LONG]) {
            for (const to of range(3))
              void window.put(ramp(length, to + rank), { to, offset: rank * LONG });
            await window.fence();
            for (const from of range(3)) {
              const offset = from * LONG;
              t.true(
                equal(window.data.subarray(offset, offset + length), ramp(length, rank + from)),
              );
              t.true(
                equal(await window.get({ from, offset: LONG, length }), ramp(length, from + 1)),
              );
            }
            await window.fence();
          }
          t.is((await window.get({ from: 2, offset: LONG })).length, 2 * LONG + 2);
          const into = window.data.subarray(0, 4);
          t.is(await window.get({ from: 2, offset: LONG, into }), into);
          t.deepEqual(into, ramp(4, 3));
          await window.close();
        });
      },
    );

    test.serial(
      `${link}, ${memory}: atomics hand out each ticket once, and make a lock`,
      async (t) => {
        const tickets = await onEach(await jobFor(t, 3, options), async (world) => {
          const window = await create(world, BigInt64Array, world.rank === 1 ? 3 : 0);
          const mine = await Promise.all(range(100).map(() => window.fetchAdd(-1, { at: 1 })));
          for (let turn = 0; turn < 10; turn++) {
            while ((await window.compareSwap(0, 1, { at: 1, offset: 1 })) !== 0n);
            const [count] = await window.get({ from: 1, offset: 2 });
            await window.put(count + 1n, { to: 1, offset: 2 });
            t.is(await window.compareSwap(1, 0, { at: 1, offset: 1 }), 1n);
          }
          await window.fence();
          if (world.rank === 1) t.deepEqual([...window.data], [-300n, 0n, 30n]);
          return mine;
        });
        t.deepEqual(
          tickets
            .flat()
            .map(Number)
            .sort((a, b) => b - a),
          range(300).map((i) => 0 - i),
        );
      },
    );
  }
}

test.serial('what is outside a window is refused, and the window goes on working', async (t) => {
  const worlds = await jobFor(t, 2);
  const [window] = await onEach(worlds, (world) => world.createWindow(Int32Array, 4 + world.rank));
  for (const [call, message] of [
    [
      () => window.put(new Int32Array(2), { to: 1, offset: 4 }),
      /from 4 in the 5 elements of rank 1/,
    ],
    [() => window.put(1, { to: 0, offset: 4 }), /from 0 to 0, not 1/],
    [() => window.put(1, { to: 0, offset: undefined }), /offset, in the 4 elements/],
    [() => window.put(1, { to: 2 }), /to must be a rank/],
    [() => window.put(new Uint32Array(1), { to: 1 }), /data must be a Int32Array or a number/],
    [() => window.get({ from: 1, offset: -1 }), /offset/],
    [() => window.get({ from: 1, length: 6 }), /from 0 to 5, not 6/],
    [() => window.get({ from: 1, length: 2, into: new Int32Array(1) }), /room for 1/],
    [() => window.fetchAdd(1, { at: 1 }), /needs a window of BigInt64Array/],
    [() => worlds[0].createWindow(Array, 4), /a typed array, or its type and a length/],
    [() => worlds[0].createWindow(Int32Array), /length must be an integer/],
  ]) {
    await t.throwsAsync(call, { name: 'DatError', message });
  }
  await window.put(9, { to: null });
  t.deepEqual(await window.get({ from: null }), new Int32Array(0));
  await window.put(9, { to: 1, offset: 4 });
  t.deepEqual(await window.get({ from: 1 }), Int32Array.of(0, 0, 0, 0, 9));
});

test.serial(
  'a window closes with its communicator, and keeps its data past finalize',
  async (t) => {
    const worlds = await jobFor(t, 2);
    const kept = await onEach(worlds, async (world) => {
      const comm = await world.split(0, { key: -world.rank });
      const window = await comm.createWindow(Uint8Array, 1);
      await window.put(world.rank + 1, { to: comm.rank });
      t.is(window.data[0], world.rank + 1);
      await comm.close();
      t.throws(() => window.data, { message: /window has been closed/ });
      await t.throwsAsync(window.put(1, { to: 0 }), { code: 'DAT_INVALID_STATE' });
      const other = await world.createWindow(Uint8Array, 1);
      void other.put(5, { to: 1 - world.rank });
      await world.finalize();
      return other;
    });
    t.deepEqual(
      kept.map(({ data }) => data[0]),
      [5, 5],
    );
    await t.notThrowsAsync(kept[0].close());
  },
);

for (const [who, isEarly] of [
  ['every rank', () => true],
  ['one rank', (rank) => rank === 0],
]) {
  test.serial(`a window is freed if ${who} closes its communicator as it is made`, async (t) => {
    await onEach(await jobFor(t, 2), async (world) => {
      const comm = await world.duplicate();
      const calls = [
        comm.createWindow(Int32Array, 1),
        comm.createWindow(Int32Array, 1, { shared: true }),
      ];
      if (!isEarly(world.rank)) void (await Promise.all(calls))[0].put(7, { to: 0 });
      const closed = comm.close();
      const windows = await Promise.all(calls);
      await Promise.all([closed, windows[0].close()]);
      for (const window of windows) t.throws(() => window.data, { message: /has been closed/ });
      await world.finalize();
      t.false(adapterOf(world).isOpen);
    });
  });
}

test.serial('an array that get makes can be transferred', async (t) => {
  const [world] = await jobFor(t, 1);
  const window = await world.createWindow(ramp(LONG, 0));
  const array = await window.get({ from: 0 });
  t.true(equal(structuredClone(array, { transfer: [array.buffer] }), window.data));
  t.is(array.length, 0);
});

for (const fault of ['device-removed', 'device-failed']) {
  test.serial(`after ${fault} every rank is told that this one has failed`, async (t) => {
    const worlds = await jobFor(t, 2);
    const [window] = await onEach(worlds, (world) => world.createWindow(Uint8Array, 1));
    await window.put(1, { to: 1 });
    const waits = worlds.map((world) => world.receive());
    injectFault(adapterOf(worlds[1]), fault);
    const failure = { name: 'RankFailedError', message: /rank 1 lost its device/ };
    await Promise.all(waits.map((wait) => t.throwsAsync(wait, failure)));
  });
}

test.serial('windows of different types fail the job', async (t) => {
  const calls = (await jobFor(t, 2)).map((world) =>
    world.createWindow(world.rank ? Int8Array : Int16Array, 1),
  );
  await Promise.all(
    calls.map((call) => t.throwsAsync(call, { message: /made its window of Int/ })),
  );
});

test.serial('a stranger gets no connection to the windows', async (t) => {
  const [world] = await jobFor(t, 1);
  let port;
  const onOpen = ({ resource }) => resource.kind === 'service-point' && ({ port } = resource);
  subscribe('udapl:open', onOpen);
  t.teardown(() => unsubscribe('udapl:open', onOpen));
  await world.createWindow(Uint8Array, 1);
  const adapter = openAdapter('soft');
  t.teardown(() => adapter.close());
  for (const privateData of [undefined, new Uint8Array(16)]) {
    const endpoint = adapter.createProtectionZone().createEndpoint();
    const attempt = endpoint.connect({ port, privateData });
    await t.throwsAsync(attempt, { code: 'DAT_CONNECTION_EVENT_PEER_REJECTED' });
  }
});
