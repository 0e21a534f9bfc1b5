/** The last rank aborts with the code in the argument. Rank 0 waits for it, and the rest are idle. */
import { setTimeout as delay } from 'node:timers/promises';
import { init } from 'udapl/mpi';

console.log(`pid ${process.pid}`);
const world = await init();
if (world.rank === world.size - 1) {
  await world.receive({ from: 0 });
  world.abort(Number(process.argv[2]));
} else if (world.rank === 0) {
  await world.send('ready', { to: world.size - 1 });
  await world.receive().catch(() => console.log('survived'));
}
await delay(600_000);
