/** Getters in options and values run before a call changes anything, so they may call the library. */
import test from 'ava';
import { strided } from '../../../../dist/protocols/mpi/strided.js';
import { range } from '../../../helpers.js';
import { detach, isIntact, LENGTHS, numbers, outcomeOf, withGetter } from '../hostile.js';
import { jobFor, LINKS, onEach } from '../jobs.js';

const limits = { timeout: 60_000, signal: new AbortController().signal };

/** By name, a call that a job of one rank completes, and all its options. */
function callsOf(world, window) {
  const into = new BigInt64Array(1);
  const data = BigInt64Array.of(1n);
  const rooted = { root: 0, into };
  const parts = { counts: [1], displacements: [0] };
  return {
    send: [(options) => world.send(data, options), { to: 0, tag: 0 }],
    probe: [(options) => world.probe(options), { from: 0, tag: 0 }],
    receive: [(options) => world.receive(options), { from: 0, tag: 0, into }],
    sendReceive: [
      (options) => world.sendReceive(data, options),
      { to: 0, from: 0, tag: 0, receiveTag: 0, into },
    ],
    barrier: [(options) => world.barrier(options), {}],
    broadcast: [(options) => world.broadcast(data, options), rooted],
    reduce: [(options) => world.reduce(data, 'sum', options), rooted],
    allReduce: [(options) => world.allReduce(data, 'sum', options), { into }],
    scan: [(options) => world.scan(data, 'sum', options), { into }],
    exclusiveScan: [(options) => world.exclusiveScan(data, 'sum', options), { into }],
    reduceScatter: [(options) => world.reduceScatter(data, 'sum', options), { into, counts: [1] }],
    gather: [(options) => world.gather(data, options), { ...rooted, ...parts }],
    allGather: [(options) => world.allGather(data, options), { into, ...parts }],
    scatter: [(options) => world.scatter(data, options), { ...rooted, ...parts }],
    allToAll: [
      (options) => world.allToAll(data, options),
      { into, ...parts, receiveCounts: [1], receiveDisplacements: [0] },
    ],
    splitByHost: [(options) => world.splitByHost(options), { key: 0 }],
    duplicate: [(options) => world.duplicate(options), {}],
    createCommunicator: [(options) => world.createCommunicator([0], options), {}],
    createGrid: [(options) => world.createGrid(options), { dimensions: [1], periodic: [true] }],
    split: [(options) => world.split(0, options), { key: 0 }],
    createWindow: [
      (options) => world.createWindow(Int8Array, 1, options),
      { connect: 'all', shared: false },
    ],
    put: [(options) => window.put(data, options), { to: 0, offset: 0 }],
    get: [(options) => window.get(options), { from: 0, offset: 0, length: 1, into, atomic: true }],
    accumulate: [(options) => window.accumulate(data, 'max', options), { to: 0, offset: 0 }],
    fetchAccumulate: [
      (options) => window.fetchAccumulate(data, 'max', options),
      { to: 0, offset: 0, into },
    ],
    lock: [(options) => window.lock(0, options), { shared: true }],
    unlock: [(options) => window.unlock(0, options), {}],
    fetchAdd: [(options) => window.fetchAdd(1, options), { at: 0, offset: 0 }],
    compareSwap: [(options) => window.compareSwap(0, 1, options), { at: 0, offset: 0 }],
    fence: [(options) => window.fence(options), {}],
  };
}

test.serial('each option is read once', async (t) => {
  const [world] = await jobFor(t, 1);
  const window = await world.createWindow(BigInt64Array, 1);
  const calls = {
    ...callsOf(world, window),
    close: [(options) => window.close(options), {}],
    finalize: [(options) => world.finalize(options), {}],
  };
  for (const [name, [call, own]] of Object.entries(calls)) {
    const options = { ...own, ...limits };
    const read = [];
    await call(new Proxy(options, { get: (_, key) => (read.push(key), options[key]) }));
    t.deepEqual(read.sort(), Object.keys(options).sort(), name);
  }
});

test.serial('a call whose option closes the communicator is refused', async (t) => {
  const [world] = await jobFor(t, 1);
  for (const [name, [, own]] of Object.entries(callsOf())) {
    for (const option of Object.keys({ ...own, ...limits })) {
      const communicator = await world.split(0);
      const [call] = callsOf(communicator, await communicator.createWindow(BigInt64Array, 1))[name];
      const options = withGetter({ ...own, ...limits }, option, () => communicator.close());
      t.is(await outcomeOf(call(options)), 'DAT_INVALID_STATE', `${name}: ${option}`);
      await communicator.close();
    }
  }
});

test.serial('a call whose option closes the window is refused', async (t) => {
  const [world] = await jobFor(t, 1);
  for (const name of [
    'put',
    'get',
    'accumulate',
    'fetchAccumulate',
    'lock',
    'fetchAdd',
    'compareSwap',
    'fence',
  ]) {
    const window = await world.createWindow(BigInt64Array, 1);
    const [call, own] = callsOf(world, window)[name];
    const options = withGetter({ ...own, ...limits }, 'timeout', () => window.close());
    t.is(await outcomeOf(call(options)), 'DAT_INVALID_STATE', name);
  }
});

const SERIALISING = {
  send: (world, value, options) => world.send(value, { to: 1, ...options }),
  sendReceive: (world, value, options) => world.sendReceive(value, { to: 1, from: 1, ...options }),
  broadcast: (world, value, options) => world.broadcast(value, options),
  allReduce: (world, value, options) => world.allReduce(value, (left) => left, options),
  allToAll: (world, value, options) => world.allToAll([0, value], options),
};

for (const [name, call] of Object.entries(SERIALISING)) {
  test.serial(`a value that aborts or finalizes refuses its ${name}`, async (t) => {
    const [a, b] = await jobFor(t, 2);
    const controller = new AbortController();
    const aborting = withGetter({}, 'field', () => controller.abort());
    t.is(await outcomeOf(call(a, aborting, { signal: controller.signal })), 'DAT_ABORT');
    const throwing = withGetter({}, 'field', () => {
      throw null;
    });
    t.is(await outcomeOf(call(a, throwing, {})), 'DAT_INVALID_PARAMETER');
    t.deepEqual(await onEach([a, b], (world) => world.allReduce(1, 'sum')), [2, 2]);
    const finalizing = withGetter({}, 'field', () => a.finalize());
    t.is(await outcomeOf(call(a, finalizing, {})), 'DAT_INVALID_STATE');
    t.is(await outcomeOf(b.receive({ from: 0 })), 'DAT_CONNECTION_EVENT_DISCONNECTED');
    await onEach([a, b], (world) => world.finalize());
  });
}

test.serial("a getter that detaches another of the call's arrays refuses it", async (t) => {
  const [a, b] = await jobFor(t, 2);
  const spoiler = (array, object = {}, name = 'field') =>
    withGetter(object, name, () => detach(array));
  for (const call of [
    (array) => a.send(array, spoiler(array, { to: 1 }, 'timeout')),
    (array) => a.receive(spoiler(array, { into: array }, 'timeout')),
    (array) => a.sendReceive(spoiler(array), { to: 1, from: 1, into: array }),
    (array) => a.allToAll([array, spoiler(array)]),
    (array) => a.scatter([spoiler(array), array]),
    (array) => a.allGather(spoiler(array), { into: array }),
    (array) =>
      a.allToAll([0, spoiler(array)], { into: strided(array, { shape: [2], strides: [2] }) }),
    (array) => a.reduceScatter([array, spoiler(array)], (left) => left),
    (array) =>
      a.allReduce(
        spoiler(array, { value: array, location: new Int32Array(4) }, 'location'),
        'min-location',
      ),
  ]) {
    t.is(await outcomeOf(call(numbers(4))), 'DAT_INVALID_PARAMETER', `${call}`);
  }
  t.deepEqual(await onEach([a, b], (world) => world.allReduce(1, 'sum')), [2, 2]);
  t.is(b.tryProbe(), undefined);
});

test.serial('a list is taken as it was before any of its values is read', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const list = [withGetter({}, 'field', () => list.pop()), 'second'];
  t.is((await Promise.all([a.scatter(list), b.scatter()]))[1], 'second');
});

for (const link of LINKS) {
  test.serial(`${link}: a send from a getter arrives whole, before the outer one`, async (t) => {
    const worlds = await jobFor(t, 2, { links: [link] });
    const [a] = worlds;
    for (const [to, receiver] of worlds.entries()) {
      for (const length of Object.values(LENGTHS)) {
        const sends = [];
        const inner = (seed) => () => sends.push(a.send(numbers(length, seed), { to }));
        const value = withGetter({ field: numbers(length, 2) }, 'field', inner(1));
        sends.push(a.send(value, withGetter({ to }, 'to', inner(0))));
        for (const seed of range(3)) {
          const { data } = await receiver.receive();
          t.true(isIntact(data.field ?? data, length, seed));
        }
        t.is((await Promise.all(sends)).length, 3);
      }
    }
  });

  test.serial(`${link}: a collective from a getter comes before the outer one`, async (t) => {
    const [a, b] = await jobFor(t, 2, { links: [link] });
    const ours = [];
    const value = withGetter({ field: 1 }, 'field', () => ours.push(a.allReduce(2, 'max')));
    const options = withGetter({}, 'into', () => ours.push(a.allReduce(1, 'sum')));
    ours.push(a.allGather(value, options));
    const theirs = [b.allReduce(1, 'sum'), b.allReduce(5, 'max'), b.allGather('b')];
    for (const calls of [ours, theirs]) {
      t.deepEqual(await Promise.all(calls), [2, 5, [{ field: 1 }, 'b']]);
    }
  });
}
