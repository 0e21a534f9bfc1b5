/** Sums a number and a long array, and checks that each rank has few connections. */
import { openAdapter } from 'udapl';
import { init } from 'udapl/mpi';
import { until } from '../../../helpers.js';

const adapter = openAdapter();
const world = await init({ adapter });
const sum = await world.allReduce(world.rank + 1, 'sum');
const large = await world.allReduce(new Float64Array(1 << 17).fill(world.rank + 1), 'sum');
if (large.some((each) => each !== sum)) throw new Error('The long sum is wrong');
// Two ranks that connected to each other at once may still be closing the second connection.
await until(() => adapter.resources().endpoint <= Math.log2(world.size) + 2, 50);
if (world.rank === 0) console.log(JSON.stringify({ size: world.size, sum }));
