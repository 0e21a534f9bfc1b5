import type { Worker } from 'node:worker_threads';
import { freePagesOf } from '../../ffi/memory/worker-pages.js';
import { invalidParameter } from '../../support/arguments.js';

/**
 * Frees the memory that a worker has allocated as soon as the worker ends. Without this call, the
 * next worker that uses udapl frees it. Connections, ports and devices are released either way.
 * On Bun and Deno, the thread may outlast the worker, whose memory is then left to the next one too.
 */
export function releaseOnExit(worker: Worker): void {
  const thread = worker?.threadId;
  if (!(thread > 0)) throw invalidParameter('worker', 'a Worker that has not ended', worker);
  worker.prependOnceListener('exit', () => freePagesOf(thread));
}
