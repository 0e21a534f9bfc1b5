/** Runs a peer in a worker thread, and ends the thread while it has work in flight. */
import { setTimeout as sleep } from 'node:timers/promises';
import { Worker } from 'node:worker_threads';
import { releaseOnExit } from 'udapl';
import { upTo } from './bytes.js';
import { converseOverPort } from './conversation.js';
import { failIfStalled } from './faults.js';

const MAX_LIFE_MS = 500;
const THROWN = 'This worker was told to throw';
const EXIT_STATUS = 42;

/** For each way to die, the status and the error that the parent must see. */
const ENDINGS = { terminate: '1', throw: `1 ${THROWN}`, exit: `${EXIT_STATUS}` };
export const DEATHS = Object.keys(ENDINGS);

/** In the worker. It answers first, so that the parent's question is not left open. */
export function dieBy(death) {
  setTimeout(() => {
    if (death === 'exit') process.exit(EXIT_STATUS);
    throw new Error(THROWN);
  });
}

/**
 * The worker dies only after every kind of traffic has gone both ways, and so not while it loads
 * koffi, which would abort the process.
 */
export async function runAndEndWorker(settings, death, links) {
  const worker = new Worker(new URL('peer.js', import.meta.url), {
    argv: [JSON.stringify(settings)],
    env: { ...process.env, UDAPL_LINKS: links },
  });
  releaseOnExit(worker);
  let expected, cause;
  worker.on('error', (error) => (cause = error));
  const ended = new Promise((resolve) => worker.on('exit', resolve)).then((status) => {
    const ending = cause ? `${status} ${cause.message}` : `${status}`;
    if (ending !== expected) throw new Error(`A worker ended with ${ending}`, { cause });
  });
  const ask = converseOverPort(worker);
  await ask('verify');
  await sleep(upTo(MAX_LIFE_MS));
  expected = ENDINGS[death];
  const dying = death === 'terminate' ? worker.terminate() : ask('dieBy', death);
  await failIfStalled(Promise.all([dying, ended]), `A worker has outlived its ${death}`);
}
