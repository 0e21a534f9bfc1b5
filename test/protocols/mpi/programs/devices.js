/** For two ranks: each path that depends on the device. */
import assert from 'node:assert/strict';
import { openAdapter } from 'udapl';
import { init, strided } from 'udapl/mpi';

const LONG = 40_000;
const adapter = openAdapter();
const world = await init({ adapter });
const rank = world.rank;
const other = 1 - world.rank;

const sums = await world.allReduce(new Int32Array(LONG).fill(rank + 1), 'sum');
assert.ok(sums.every((sum) => sum === 3));

// Rank 0 computes from the moment it leaves `createWindow`, until rank 1's last put has landed.
// Without atomics it must serve the lock and the accumulate, by `progress()`.
const passive = await world.createWindow(Int32Array, 2001, { connect: 'all' });
if (rank === 0) {
  const nap = new Int32Array(new SharedArrayBuffer(4));
  while (Atomics.load(passive.data, 0) < 1) Atomics.wait(nap, 0, 0, 1);
  while (Atomics.load(passive.data, 0) < 2) {
    if (adapter.attributes.atomics || !world.progress()) Atomics.wait(nap, 0, 0, 1);
  }
} else {
  await passive.put(1, { to: 0 });
  await passive.lock(0);
  await passive.accumulate(new Int32Array(2000).fill(6), 'bit-or', { to: 0, offset: 1 });
  assert.equal(await passive.fetchAccumulate(7, 'product', { to: 0, offset: 2000 }), 6);
  await passive.unlock(0);
  await passive.put(2, { to: 0 });
}
await passive.fence();
if (rank === 0) assert.deepEqual([...passive.data.subarray(-2)], [6, 42]);

// Both contend for the lock, and for the elements of an accumulate.
for (let turn = 0; turn < 10; turn++) {
  void passive.accumulate(Int32Array.of(1, 2), 'sum', { to: 1, offset: 1 });
  await passive.lock(1);
  const [count] = await passive.get({ from: 1, length: 1 });
  void passive.put(count + 1, { to: 1 });
  await passive.unlock(1);
}
await passive.fence();
const backwards = strided(new Int32Array(3), { offset: 2, shape: [3], strides: [-1] });
await passive.get({ from: 1, into: backwards, atomic: true });
assert.deepEqual([...backwards.array], [40, 20, 20]);
await passive.close();

const window = await world.createWindow(BigInt64Array, 1 + LONG);
const mine = new BigInt64Array(LONG).fill(BigInt(rank + 1));
await window.put(mine, { to: other, offset: 1 });
await window.fence();
assert.equal(window.data.at(-1), BigInt(other + 1));
assert.deepEqual(await window.get({ from: other, offset: 1 }), mine);
const ticket = await window.fetchAdd(1, { at: 0 });
await window.fence();
await window.accumulate(new BigInt64Array(200).fill(4n << BigInt(rank)), 'bit-xor', {
  to: 0,
  offset: 1,
});
await window.fence();
assert.equal(await window.compareSwap(0, 1, { at: 0, offset: 200 }), 14n);
await window.close();

const hosts = await world.allGather(adapter.attributes.address);
const tickets = (await world.allGather(ticket)).sort();
if (rank === 0)
  console.log(`${world.adapter}: ${hosts.join(' and ')} agree; atomics gave ${tickets}`);
await world.finalize();
adapter.close({ graceful: true });
