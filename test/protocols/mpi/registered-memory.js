/** What a rank registers on an adapter with `directMemoryAccess`. Each check takes an adapter's name. */
import assert from 'node:assert/strict';
import { range } from '../../helpers.js';
import { regionsMadeBy, registeredBytes, sharesReceives, totalLength } from '../registered.js';
import { isIntact, numbers } from './hostile.js';
import { adapterOf, connectPair, connectPairs, onEach, release, startJob } from './jobs.js';

const MiB = 1 << 20;

/** Runs `program`, and checks that finalizing releases everything. */
async function inJob(adapter, size, program) {
  const worlds = await startJob(size, { adapter, ownsAdapter: false });
  try {
    const result = await program(worlds);
    await onEach(worlds, (world) => world.finalize());
    for (const world of worlds) adapterOf(world).close({ graceful: true });
    return result;
  } finally {
    worlds.forEach(release);
  }
}

/** Resolves with what rank 0 would register for 256 peers, by the slope of its last peers. */
export const bytesFor256Peers = (adapter, peers) =>
  inJob(adapter, peers + 1, async ([root, ...others]) => {
    const totals = [];
    for (const other of others) {
      await connectPair(root, other);
      // This length is staged, so the count includes those buffers.
      const [{ data }] = await Promise.all([
        root.sendReceive(numbers(4000), { to: other.rank, from: other.rank }),
        other.receive().then(({ data }) => other.send(data, { to: 0 })),
      ]);
      assert.ok(isIntact(data, 4000));
      // The first sessions keep their own staging until they are idle.
      if (other.rank === 8) for (let i = 0; i < 2; i++) sweep(root);
      totals.push(registeredBytes(adapterOf(root)));
    }
    const resources = adapterOf(root).resources();
    assert.equal(resources['protection-zone'], 1);
    assert.equal(resources['shared-receive-queue'], sharesReceives(adapterOf(root)) ? 1 : 0);

    // All send at once, more packets than a shared queue holds.
    const burst = (world) => range(15).map(() => world.send(numbers(2000, world.rank), { to: 0 }));
    const sent = Promise.all(others.slice(-12).flatMap(burst));
    for (let i = 0; i < 12 * 15; i++) {
      const { data, from } = await root.receive();
      assert.ok(isIntact(data, 2000, from));
    }
    await sent;
    const slope = Math.max(...range(4).map((i) => totals.at(-1 - i) - totals.at(-2 - i)));
    return totals.at(-1) + slope * (256 - peers);
  });

const sweep = (world) => world.job.peers.get(1).outbound.wire.session.shared.idleSweep.sweep();

/** A quarter of 256 times the 516 KiB of a full set of packet buffers. */
export const MAX_FOR_256_PEERS = 32.25 * MiB;

export const pinsOnce = (adapter) =>
  inJob(adapter, 4, async (worlds) => {
    const [root, ...others] = worlds;
    await connectPairs(worlds);
    const windows = await onEach(worlds, (world) => world.createWindow(Float64Array, 40_000));
    await windows[0].put(0, { to: 1 });
    const array = numbers(40_000);
    const move = async (other) => {
      const [{ data }] = await Promise.all([other.receive(), root.send(array, { to: other.rank })]);
      assert.ok(isIntact(data, array.length));
    };
    const made = await regionsMadeBy(adapterOf(root), async () => {
      await onEach(others, move);
      await windows[0].put(array, { to: 1 });
    });
    assert.deepEqual([made.length, made[0].buffer === array.buffer], [1, true]);
    await onEach(windows, (window) => window.close());
  });

export const copiesNothing = (adapter) =>
  inJob(adapter, 2, async (worlds) => {
    const [a, b] = worlds;
    await connectPairs(worlds);
    const watch = (action) => regionsMadeBy(adapterOf(b), action);
    const isAllOf = (made, { buffer }) => made.every((one) => one.buffer === buffer);

    // An array that a call makes is registered only while it is read into.
    let data;
    const made = await watch(async () => {
      [{ data }] = await Promise.all([b.receive(), a.send(numbers(40_000), { to: 1 })]);
    });
    assert.ok(isIntact(data, 40_000) && isAllOf(made, data));
    assert.equal(totalLength(made), data.byteLength);
    assert.ok(made.every(({ region }) => !region.isOpen));

    // Its sends share one snapshot.
    const snapshots = await watch(async () => {
      for (let i = 0; i < 3; i++) await Promise.all([a.receive(), b.send(data, { to: 0 })]);
    });
    assert.ok(snapshots.length === 1 && !isAllOf(snapshots, data));

    let result;
    const broadcast = async () => {
      [, result] = await Promise.all([a.broadcast(numbers(40_000)), b.broadcast()]);
    };
    const sinks = await watch(broadcast);
    assert.ok(isIntact(result, 40_000) && sinks.length > 0 && isAllOf(sinks, result));

    // The application could transfer this one while the device wrote to it.
    const staged = await watch(async () => {
      await Promise.all([b.receive({ into: data }), a.send(numbers(40_000, 1), { to: 1 })]);
      await Promise.all([a.broadcast(numbers(40_000, 2)), b.broadcast(undefined, { into: data })]);
    });
    assert.ok(isIntact(data, 40_000, 2) && staged.every(({ buffer }) => buffer !== data.buffer));
    structuredClone(data.buffer, { transfer: [data.buffer] });
    assert.equal(data.length, 0);
  });
