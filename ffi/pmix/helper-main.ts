/**
 * A process that makes a rank's PMIx calls. Each message from the rank is `[name, ...arguments]`, and
 * is answered with `{ result }` or `{ error }`. It ends when the rank or the launcher does.
 */
import { scheduler } from 'node:timers/promises';
import { setOffThreadStack } from '../native.js';
import { abort, exitWithLauncher, fence, finalize, get, init, put } from './pmix.js';

/** libpmix is written for a thread's usual stack. */
const STACK_SIZE = 2 << 20;
/** How long the launcher has to answer the last call. */
const LAST_CALL_MS = 5000;

const ignore = (): undefined => undefined;

/** Resolves with whether the rank is in the job, once `init` has ended. */
let isInJob = Promise.resolve(false);
let isEnding = false;

/** Makes a last call if the rank is still in the job, and ends this process. */
async function endWith(call: () => Promise<void>): Promise<void> {
  if (isEnding) return;
  isEnding = true;
  const last = isInJob.then((isIn) => (isIn ? call() : undefined));
  await Promise.race([last.catch(ignore), scheduler.wait(LAST_CALL_MS)]);
  // `process.exit` would wait for a pending fence.
  process.kill(process.pid, 'SIGKILL');
}

const rankEnded = (): void =>
  void endWith(() => abort(1, 'a rank ended without calling finalize()'));

const CALLS = {
  put,
  get,
  fence,
  async init(): Promise<number> {
    const started = init();
    isInJob = started.then(
      () => true,
      () => false,
    );
    const size = await started;
    await exitWithLauncher();
    return size;
  },
  finalize(): Promise<void> {
    isInJob = Promise.resolve(false);
    return finalize();
  },
  abort: (status: number, message: string) => endWith(() => abort(status, message)),
  leave: () => endWith(finalize),
};

async function answer([name, ...args]: [keyof typeof CALLS, ...unknown[]]): Promise<object> {
  try {
    return { result: await (CALLS[name] as (...given: unknown[]) => unknown)(...args) };
  } catch (error) {
    return { error: (error as Error).message };
  }
}

setOffThreadStack(STACK_SIZE);
// Launchers signal every process of a job, and the rank may handle the signal and go on.
for (const signal of ['SIGHUP', 'SIGINT', 'SIGQUIT', 'SIGTERM', 'SIGUSR1', 'SIGUSR2']) {
  process.on(signal, ignore);
}
process.on('disconnect', rankEnded);
process.on('message', (message: Parameters<typeof answer>[0]) => {
  void answer(message).then((reply) => process.send?.(reply, undefined, undefined, ignore));
});
if (!process.connected) rankEnded();
