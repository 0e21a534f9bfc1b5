/** Every rank reaches every other, by messages and a window. Rank 0 prints where each listens. */
import assert from 'node:assert/strict';
import { subscribe } from 'node:diagnostics_channel';
import { init } from 'udapl/mpi';

const addresses = new Set();
subscribe('udapl:open', ({ resource }) => {
  if (resource.kind === 'service-point') addresses.add(resource.address);
});

const [address] = process.argv.slice(2);
const world = await init(address === undefined ? {} : { adapterOptions: { address } });
const { rank, size } = world;

const ranks = Array.from({ length: size }, (_, each) => each);
assert.deepEqual(await world.allToAll(ranks.map(() => rank)), ranks);
const window = await world.createWindow(Int32Array, size);
for (const to of ranks) await window.put(rank, { to, offset: rank });
await window.fence();
assert.deepEqual([...window.data], ranks);
await window.close();

const all = await world.gather([...addresses].join('+'));
if (rank === 0) console.log(`${world.adapter} listens at ${all.join(' ')}`);
