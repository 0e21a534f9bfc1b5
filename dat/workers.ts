import type { Worker } from 'node:worker_threads';
import { releaseThread } from '../ffi/ledger.js';
import { invalidParameter } from './arguments.js';

/**
 * Releases whatever a worker's adapters still hold when it ends: connections, ports, regions and
 * devices. A terminated worker runs no code of its own, so call this when you start it.
 */
export function releaseOnExit(worker: Worker): void {
  const thread = worker?.threadId;
  if (!(thread > 0)) throw invalidParameter('worker', 'a Worker that has not ended', worker);
  worker.prependOnceListener('exit', () => releaseThread(thread));
}
