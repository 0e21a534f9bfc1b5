/**
 * Work that has timed out still keeps its regions in use, so closing one in a `finally` block throws.
 * A record on each region lets `LocalMemoryRegion.close` mark that second error as a peer error too.
 */
import { markPeerError } from '../../runtime/peer-errors.js';
import type { DatError } from '../../support/errors.js';
import type { Endpoint } from './endpoint.js';
import type { WorkQueue } from './work-queue.js';
import type { Work } from './work.js';

/** Each queue's `posted` at its last timeout. Until more is posted, its slots need no new scan. */
const postedAtTimeout = new WeakMap<WorkQueue, number>();

function record(work: Work, error: DatError): void {
  if (!work.isInFlight) return;
  const { sequence, spans, spanCount } = work;
  for (let i = 0; i < spanCount; i++) spans[i].region.timeout = { error, work, sequence };
}

/** Marks a timeout as a peer error, and records it on every region that the endpoint's work uses. */
export function noteTimeout(expired: Work, endpoint: Endpoint | undefined, error: DatError): void {
  markPeerError(error, endpoint?.connection.breakOnUnhandled());
  const queues = endpoint ? [endpoint.queues.requests, endpoint.queues.receives] : [expired.queue];
  for (const queue of queues) {
    if (postedAtTimeout.get(queue) === queue.posted) continue;
    postedAtTimeout.set(queue, queue.posted);
    for (const work of queue.slots) record(work, error);
  }
  // A region keeps only its last record. The expired work comes last, since it is the likeliest to be
  // still in flight when the region is closed.
  record(expired, error);
}
