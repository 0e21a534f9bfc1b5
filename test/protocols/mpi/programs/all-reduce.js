/** Sums a number and a long array. Rank 0 prints the sums, and the most connections of any rank. */
import { init } from 'udapl/mpi';

const world = await init();
const small = await world.allReduce(world.rank + 1, 'sum');
const large = await world.allReduce(new Float64Array(1 << 17).fill(world.rank + 1), 'sum');
if (large.some((sum) => sum !== small)) throw new Error('The long sum is wrong');
const peers = await world.allReduce(world.job.peers.size - 1, 'max');
if (world.rank === 0) console.log(JSON.stringify({ size: world.size, sum: small, peers }));
