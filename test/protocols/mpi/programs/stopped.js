/** Rank 0 stops rank 1, sees each kind of call time out, and lets it go on to complete them all. */
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { init } from 'udapl/mpi';
import { failureOf, until } from '../../../helpers.js';

const world = await init();
// The program's own memory is served by its rank's thread, on any link.
const window = await world.createWindow(new BigInt64Array(1));
await window.fetchAdd(1, { at: 1 });
const pid = await world.broadcast(process.pid, { root: 1 });
const long = new Float64Array(1e6).fill(1);
await world.barrier();

if (world.rank === 1) {
  assert.deepEqual((await world.receive()).data, long);
  await world.allReduce(long, 'sum');
  await window.close();
  await world.finalize();
} else {
  process.kill(pid, 'SIGSTOP');
  await until(() => /\) T /.test(readFileSync(`/proc/${pid}/stat`, 'utf8')));
  const timeout = 5;
  const errors = [];
  for (const call of [
    () => world.receive({ from: 1, timeout }),
    () => world.probe({ timeout }),
    () => world.send(long, { to: 1, timeout }),
    () => window.put(5n, { to: 1, timeout }),
    () => window.fetchAdd(1, { at: 1, timeout }),
    () => world.allReduce(long, 'sum', { timeout }),
    () => window.close({ timeout }),
    () => world.finalize({ timeout }),
  ]) {
    errors.push(await failureOf(call()));
  }
  process.kill(pid, 'SIGCONT');
  for (const { code } of errors) assert.equal(code, 'DAT_TIMEOUT_EXPIRED');
  await Promise.all(errors.map(({ completion }) => completion));
  console.log('done');
}
