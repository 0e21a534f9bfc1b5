/** Rank 2 fails in the way that the argument names. The others say what they are told. */
import { setTimeout as delay } from 'node:timers/promises';
import { init, RankFailedError } from 'udapl/mpi';

const [how] = process.argv.slice(2);
console.log(`pid ${process.pid}`);
const isVictim = ['PMI_RANK', 'PMIX_RANK', 'RANK', 'SLURM_PROCID'].some(
  (name) => process.env[name] === '2',
);
if (isVictim && how === 'early') process.exit(0);

try {
  const world = await init();
  if (how === 'kill') {
    const data = new Float64Array(1 << 17);
    for (let round = 0; ; round++) {
      const sum = world.allReduce(data, 'sum');
      if (isVictim && round === 3) setImmediate(() => process.kill(process.pid, 'SIGKILL'));
      await sum;
    }
  }
  if (how === 'window') {
    const window = await world.createWindow(BigInt64Array, 1);
    await window.fetchAdd(1, { at: 2 });
    await window.fence();
    if (isVictim) process.kill(process.pid, 'SIGKILL');
    for (;;) await window.fetchAdd(1, { at: 2 });
  }
  if (isVictim && how === 'unseen') process.kill(process.pid, 'SIGKILL');
  if (isVictim && how === 'exit') process.exit(0);
  if (how === 'unhandled') {
    if (isVictim) void world.receive({ timeout: 1 });
    await world.receive({ tag: 1 });
  }
  if (isVictim) throw new RangeError('the \x1b[31mmesh is torn');
  while (how === 'spin');
  if (how === 'idle' || how === 'unseen') await world.receive();
  await world.barrier();
} catch (error) {
  if (!(error instanceof RankFailedError)) throw error;
  console.log(`told of rank ${error.rank}: ${error.message}`);
  if (how === 'idle') await delay(600_000);
}
