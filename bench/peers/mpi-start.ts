/** With the argument `job`, init and one allToAll. Without it, only the import. */
import { ok } from 'node:assert';
import { init } from '../../protocols/mpi/index.js';

if (process.argv[2] === 'job') {
  const world = await init({ adapter: 'soft' });
  const parts = await world.allToAll(new Int32Array(world.size).fill(world.rank));
  ok(parts.every(([from], rank) => from === rank));
  await world.finalize();
}
