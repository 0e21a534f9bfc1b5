/** Accumulates, mapped windows, and how the ranks agree on a way to reach a window. */
import { readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { mock } from 'node:test';
import test from 'ava';
import { strided } from 'udapl/mpi';
import { Endpoint } from '../../../../dist/dat/endpoint/endpoint.js';
import { HostMemory } from '../../../../dist/runtime/host-memory.js';
import { failureOf, range } from '../../../helpers.js';
import { detach, gone, isIntact, numbers, outcomeOf } from '../hostile.js';
import { adapterOf, connectPairs, jobFor, join, launcherFor, onEach } from '../jobs.js';
import { KINDS, windowsOf } from '../window-kinds.js';

const INVALID = 'DAT_INVALID_PARAMETER';
const SHARED = { shared: true };

function spread(worlds, hostOf) {
  for (const { job } of worlds) job.isOnThisHost = (rank) => hostOf(rank) === hostOf(job.rank);
}

for (const [name, kind] of Object.entries(KINDS)) {
  test.serial(`${name}: a long accumulate goes in pieces, and fetches all of them`, async (t) => {
    const worlds = await jobFor(t, 2, { ...kind.job, ownsAdapter: false });
    const length = 70_001;
    const windows = await windowsOf(worlds, Float64Array, length + 1, kind.window);
    const at = { to: 1, offset: 1 };
    const data = numbers(length);
    const first = windows[0].accumulate(data, 'sum', at);
    t.true(detach(data), 'the call has copied it');
    const old = await windows[0].fetchAccumulate(new Float64Array(length).fill(1e6), 'sum', at);
    await first;
    t.true(isIntact(old, length) && isIntact(windows[1].data.subarray(1), length, 1));
    await onEach(windows, (window) => window.close());
    await onEach(worlds, (world) => world.finalize());
    for (const world of worlds) t.notThrows(() => adapterOf(world).close({ graceful: true }));
  });

  test.serial(
    `${name}: progress() alone runs operations, a contended lock and a fence`,
    async (t) => {
      const worlds = await jobFor(t, 2, kind.job);
      const [a, b] = await windowsOf(worlds, Int32Array, 2, kind.window);
      const [mine, theirs] = [a.data, b.data];
      const spinUntil = (condition) => {
        while (!condition()) worlds[0].progress();
      };
      await a.lock(1);
      const calls = [b.lock(1), a.put(3, { to: 1 }), b.accumulate(4, 'sum', { to: 0 })];
      const { claim } = b.targets.at(1).lock;
      spinUntil(() => theirs[0] === 3 && mine[0] === 4 && claim.isPolling);
      calls.push(a.unlock(1));
      spinUntil(() => b.targets.at(1).lockState === 'held');
      calls.push(b.unlock(1), a.fence(), b.fence(), a.close(), b.close());
      spinUntil(() => a.isFreed && b.isFreed);
      await t.notThrowsAsync(Promise.all(calls));
    },
  );
}

test.serial('a bad accumulate is refused, and changes nothing', async (t) => {
  const [window] = await windowsOf(await jobFor(t, 2), Float64Array, 4);
  const [one, to] = [Float64Array.of(1), { to: 1 }];
  const column = (Type) => strided(new Type(6), { shape: [3], strides: [2] });
  const lost = column(Float64Array);
  detach(lost.array);
  for (const [call, message] of [
    [() => window.accumulate(1, 'mean', to), /operator must be one of 'replace', 'sum'/],
    [() => window.accumulate(1, (a, b) => a + b, to), /operator must be one of/],
    [() => window.accumulate(1, 'bit-or', { to: null }), /combines integers/],
    [() => window.accumulate(1n, 'sum', to), /data must be a Float64Array or a number/],
    [() => window.accumulate(column(Int32Array), 'sum', to), /data must be a Float64Array/],
    [() => window.accumulate(gone('detached'), 'sum', to), /data/],
    [() => window.accumulate(lost, 'sum', to), /transferred or resized/],
    [() => window.accumulate(numbers(5), 'sum', to), /from 0 to 4, not 5/],
    [() => window.accumulate(1, 'sum', { at: 1 }), /at/],
    [() => window.fetchAccumulate(1, 'sum', { to: null }), /to must be a rank/],
    [() => window.fetchAccumulate(1, 'sum', { ...to, into: one }), /into/],
    [() => window.fetchAccumulate(numbers(2), 'sum', { ...to, into: one }), /room for 1/],
    [
      () => window.fetchAccumulate(numbers(4), 'sum', { ...to, into: column(Float64Array) }),
      /room for 3/,
    ],
    [() => window.get({ from: 1, into: column(Int32Array) }), /cannot take a Float64Array/],
    [() => window.get({ from: 1, into: lost }), /transferred or resized/],
    [() => window.get({ from: 1, atomic: 'yes' }), /atomic must be true or false/],
  ]) {
    await t.throwsAsync(call, { name: 'DatError', message });
  }
  await window.accumulate(1, 'sum', { to: null });
  t.deepEqual(await window.fetchAccumulate(one, 'sum', { to: null }), new Float64Array(0));
  t.deepEqual(await window.get({ from: 1 }), new Float64Array(4));
  const view = strided(numbers(6), { shape: [3], strides: [2] });
  t.is(await window.get({ from: 1, length: 2, into: view }), view);
  t.deepEqual([...view.array], [0, 2, 0, 4, 5, 6]);
  t.throws(() => window.dataOf(0), { message: /needs a window made with shared: true/ });
});

test.serial('an into that is detached during a fetch fails only that call', async (t) => {
  const [window] = await windowsOf(await jobFor(t, 2, { links: ['tcp'] }), Float64Array, 2);
  const arrays = [new Float64Array(2), new Float64Array(2)];
  const intos = [arrays[0], strided(arrays[1], { shape: [2], strides: [1] })];
  const calls = intos.map((into) => window.fetchAccumulate(numbers(2), 'sum', { to: 1, into }));
  arrays.forEach(detach);
  t.deepEqual(await onEach(calls, outcomeOf), [INVALID, INVALID]);
  t.deepEqual(await window.get({ from: 1 }), Float64Array.of(2, 4));
});

test.serial(
  'createWindow connects the ranks of a host once, and with connect: all the rest',
  async (t) => {
    const worlds = await jobFor(t, 4);
    await connectPairs(worlds);
    spread(worlds, (rank) => rank >> 1);
    const connect = mock.method(Endpoint.prototype, 'connect').mock;
    t.teardown(() => connect.restore());
    await t.throwsAsync(worlds[0].createWindow(Int8Array, 1, { connect: true }), { code: INVALID });
    const [first] = await windowsOf(worlds, Int8Array, 1);
    await windowsOf(worlds, Int8Array, 1);
    t.is(connect.callCount(), 4 + 2);
    await first.put(1, { to: 2 });
    t.is(connect.callCount(), 4 + 2 + 1);
    const windows = await onEach(worlds, (world) =>
      world.createWindow(Int8Array, 4, world.rank === 3 ? { connect: 'all' } : {}),
    );
    windows.forEach((window, offset) => range(4).forEach((to) => window.put(1, { to, offset })));
    // No microtask has run, so each put was made inside its call.
    for (const { data } of windows) t.deepEqual([...data], [1, 1, 1, 1]);
    t.is(connect.callCount(), 4 + 6);
  },
);

test.serial('if one rank has no atomics, all send requests', async (t) => {
  const launch = launcherFor(2);
  const worlds = await onEach(range(2), async (rank) =>
    join(await launch(rank), { links: ['tcp'], iwarp: { extensions: rank === 0 } }),
  );
  const windows = await windowsOf(worlds, BigInt64Array, 1);
  const tickets = await onEach([...windows, ...windows], (each) => each.fetchAdd(-1, { at: 0 }));
  t.deepEqual(tickets.sort(), [-1n, -2n, -3n, 0n]);
  await onEach(windows, (window) => window.close());
  await onEach(worlds, (world) => world.finalize());
});

test.serial(
  'a request for what is outside a window fails the job, and names its sender',
  async (t) => {
    const worlds = await jobFor(t, 2, KINDS['TCP without atomics'].job);
    const [window] = await windowsOf(worlds, Int32Array, 1);
    Object.defineProperty(window.targets.at(1).access, 'size', { value: 8 });
    await t.throwsAsync(window.accumulate(1, 'sum', { to: 1, offset: 1 }), {
      name: 'RankFailedError',
      message: /rank 0 broke the protocol: .* is outside its window/,
    });
  },
);

test.serial('a descriptor that is wrong fails the job', async (t) => {
  for (const wrong of [{ token: 'x' }, { port: 0 }, { host: 'name' }]) {
    const worlds = await jobFor(t, 2);
    const { rma } = worlds[1].job;
    Object.defineProperty(rma, 'listener', { value: { ...rma.listener, ...wrong } });
    const errors = await onEach(worlds, (world) => failureOf(world.createWindow(Int8Array, 1)));
    for (const { message } of errors) t.regex(message, /Rank 1 described its window wrongly/);
  }
  const errors = await onEach(await jobFor(t, 2), (world) =>
    failureOf(world.createWindow(Int8Array, 1, { shared: world.rank === 0 })),
  );
  for (const { message } of errors) t.regex(message, /made its window with shared: \w+, unlike/);
});

/** The mappings and descriptors of mapped windows in this process. */
function hostMemories() {
  const linkOf = (entry) => {
    try {
      return readlinkSync(`/proc/self/fd/${entry}`);
    } catch {
      return '';
    }
  };
  const maps = readFileSync('/proc/self/maps', 'utf8').split('\n');
  const all = [...maps, ...readdirSync('/proc/self/fd').map(linkOf)];
  return all.filter((line) => line.includes('/memfd:udapl-host-')).length;
}

test.serial(
  'the parts of a mapped window lie end to end, and are harmless once closed',
  async (t) => {
    const before = hostMemories();
    const windows = await onEach(await jobFor(t, 3), (world) =>
      world.createWindow(Int16Array, [3, 0, 2][world.rank], SHARED),
    );
    t.is(hostMemories(), before + 3);
    const parts = range(3).map((rank) => windows[1].dataOf(rank));
    t.is(windows[2].dataOf(2), windows[2].data);
    new Int16Array(parts[0].buffer, parts[0].byteOffset, 5).set([1, 2, 3, 4, 5]);
    await onEach(windows, (window) => window.fence());
    t.deepEqual(
      windows.map(({ data }) => [...data]),
      [[1, 2, 3], [], [4, 5]],
    );
    t.throws(() => windows[0].dataOf(3), { code: INVALID });
    await onEach(windows, (window) => window.close());
    t.throws(() => windows[0].dataOf(0), { message: /window has been closed/ });
    t.deepEqual([hostMemories(), ...parts[2].fill(9, 1)], [before, 0, 9]);
  },
);

test.serial(
  'a window that cannot be mapped is refused on every rank, and the job goes on',
  async (t) => {
    const worlds = await jobFor(t, 3);
    const before = hostMemories();
    const refuses = async (length, code, message) => {
      const calls = worlds.map((world) => world.createWindow(Float64Array, length, SHARED));
      await onEach(calls, (call) => t.throwsAsync(call, { code, message }));
    };
    await t.throwsAsync(worlds[0].createWindow(new Int8Array(1), SHARED), {
      message: /makes its own memory/,
    });
    const { open } = HostMemory;
    const { mock: opens } = mock.method(HostMemory, 'open');
    t.teardown(() => opens.restore());
    // The descriptor is then another file, as for a rank that sees another /proc.
    opens.mockImplementationOnce((handle, size) => open(handle.replace(/ \d+ /, ' 1 '), size));
    await refuses(1, 'DAT_INSUFFICIENT_RESOURCES', /Rank [12] could not map .* share a user/);
    opens.mockImplementationOnce((handle, size) => open(handle, size + 8));
    await refuses(1, 'DAT_INSUFFICIENT_RESOURCES', /another size/);
    t.throws(() => open('1 0 ../x', 8), { message: /handle cannot be read/ });
    spread(worlds, (rank) => rank >> 1);
    await refuses(1, INVALID, /needs all its ranks on one host, but rank \d is not/);
    t.is(hostMemories(), before);
    t.deepEqual(await onEach(worlds, (world) => world.allReduce(1, 'sum')), [3, 3, 3]);
  },
);
