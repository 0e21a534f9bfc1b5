/** As under zone.js, the promise of an async function is no instance of the global `Promise`. */
import { init } from 'udapl/mpi';

globalThis.Promise = class extends Promise {};

const world = await init();
const { rank } = world;
const results = await Promise.all([
  world.allGather(rank),
  world.broadcast(rank),
  world.allReduce(rank, 'sum'),
  world.allGather(rank),
]);
if (rank === 0) console.log(JSON.stringify(results));
