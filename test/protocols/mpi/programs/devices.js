/** For two ranks: each path that depends on the device. */
import assert from 'node:assert/strict';
import { openAdapter } from 'udapl';
import { init } from 'udapl/mpi';

const LONG = 40_000;
const adapter = openAdapter();
const world = await init({ adapter });
const rank = world.rank;
const other = 1 - world.rank;

const sums = await world.allReduce(new Int32Array(LONG).fill(rank + 1), 'sum');
assert.ok(sums.every((sum) => sum === 3));

const window = await world.createWindow(BigInt64Array, 1 + LONG);
const mine = new BigInt64Array(LONG).fill(BigInt(rank + 1));
await window.put(mine, { to: other, offset: 1 });
await window.fence();
assert.equal(window.data.at(-1), BigInt(other + 1));
assert.deepEqual(await window.get({ from: other, offset: 1 }), mine);
const ticket = await window.fetchAdd(1, { at: 0 }).catch(({ code }) => code);
await window.close();

const hosts = await world.allGather(adapter.attributes.address);
const tickets = (await world.allGather(ticket)).sort();
if (rank === 0)
  console.log(`${world.adapter}: ${hosts.join(' and ')} agree; atomics gave ${tickets}`);
await world.finalize();
adapter.close({ graceful: true });
