/** Prints what init() gives a worker: before the rank's init, after it, and with no environment. */
import { once } from 'node:events';
import { isMainThread, parentPort, Worker } from 'node:worker_threads';
import { init } from 'udapl/mpi';

async function tryWorker(options) {
  const [outcome] = await once(new Worker(new URL(import.meta.url), options), 'message');
  console.log(outcome);
}

if (isMainThread) {
  await tryWorker();
  await init();
  await tryWorker();
  await tryWorker({ env: {} });
} else {
  const outcome = await init().catch((error) => error);
  parentPort.postMessage(outcome.message ?? `rank ${outcome.rank} of ${outcome.size}`);
}
