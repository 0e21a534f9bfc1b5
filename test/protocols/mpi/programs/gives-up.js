/** Rank 0 waits in init() for ranks that never call it, and leaves in the way that the argument names. */
import { init } from 'udapl/mpi';

const [how] = process.argv.slice(2);
const WAIT_MS = 700;

if ((process.env.PMIX_RANK ?? process.env.RANK) !== '0') setTimeout(() => undefined, 600_000);
else if (how === 'timeout') {
  console.log((await init({ timeout: WAIT_MS }).catch((error) => error)).code);
  process.exitCode = 3;
} else {
  setTimeout(() => {
    if (how === 'throw') throw new RangeError('out of patience');
    process.exit(3);
  }, WAIT_MS);
  await init();
}
