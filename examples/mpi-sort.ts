/**
 * A sample sort of random keys. The ranks agree on splitters, exchange their keys in one
 * all-to-all, and end with sorted runs that follow each other in order of rank.
 *
 *     udapl run -n 4 dist/examples/mpi-sort.js [--keys 1000000]
 */
import { randomFillSync } from 'node:crypto';
import { parseArgs } from 'node:util';
import { type Communicator, init } from 'udapl/mpi';
import { integer } from './program.js';

/** How many keys of a sorted array are less than this one. */
function countBelow(sorted: Uint32Array, key: number): number {
  let low = 0;
  let high = sorted.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] < key) low = middle + 1;
    else high = middle;
  }
  return low;
}

function evenlySpaced(sorted: Uint32Array, count: number): Uint32Array {
  const length = sorted.length === 0 ? 0 : count;
  return Uint32Array.from({ length }, (_, i) => sorted[Math.floor((i * sorted.length) / count)]);
}

function sortedUnion(runs: Uint32Array[]): Uint32Array {
  const all = new Uint32Array(runs.reduce((sum, { length }) => sum + length, 0));
  let offset = 0;
  for (const run of runs) {
    all.set(run, offset);
    offset += run.length;
  }
  return all.sort();
}

async function sampleSort(ranks: Communicator, keys: Uint32Array): Promise<Uint32Array> {
  const sorted = keys.toSorted();
  const samples = sortedUnion(await ranks.allGather(evenlySpaced(sorted, ranks.size)));
  const splitters = [...evenlySpaced(samples, ranks.size).subarray(1)];
  const edges = [0, ...splitters.map((key) => countBelow(sorted, key)), sorted.length];
  const buckets = edges.slice(1).map((end, rank) => sorted.subarray(edges[rank], end));
  return sortedUnion(await ranks.allToAll(buckets));
}

/**
 * The count, and two sums modulo 2^32, of the keys of all the ranks. Sorting must not change them.
 */
function fingerprint(ranks: Communicator, keys: Uint32Array): Promise<Uint32Array> {
  const own = Uint32Array.of(keys.length, 0, 0);
  for (const key of keys) {
    own[1] += key;
    own[2] += Math.imul(key, key ^ (key >>> 15));
  }
  return ranks.allReduce(own, 'sum');
}

const world = await init();
const { values: flags } = parseArgs({ options: { keys: { type: 'string', default: '1000000' } } });
const total = integer('--keys', flags.keys, 1, 2 ** 28);
const keys = randomFillSync(new Uint32Array(Math.floor((total + world.rank) / world.size)));

const run = await sampleSort(world, keys);

const [before, after] = await Promise.all([fingerprint(world, keys), fingerprint(world, run)]);
if (before.join() !== after.join()) throw new Error('The sort has lost or changed keys');
// Each rank learns the greatest key of all the ranks before it.
const { data: floor = 0 } = await world.sendReceive<number>(
  await world.scan(run.at(-1) ?? 0, 'max'),
  {
    to: world.rank < world.size - 1 ? world.rank + 1 : null,
    from: world.rank > 0 ? world.rank - 1 : null,
  },
);
if (run.some((key, i) => key < (i === 0 ? floor : run[i - 1])))
  throw new Error('A key is out of order');

const shares = await world.gather(run.length);
if (shares !== undefined) {
  console.log(`Sample sort of ${after[0]} keys: ${world.size} ranks on ${world.adapter}`);
  console.log(`The keys are in order, in runs of ${shares.join(', ')}`);
}
await world.finalize();
