import { Fifo } from '../../support/fifo.js';
import type { QueuePairEvents } from '../contract.js';
import { isReadOrAtomic } from '../read-or-atomic.js';
import { WorkFlag, type WorkRequest } from '../work.js';
import { withRequestCompleted } from './request-order.js';

/**
 * Works around `Profile.failsMixedReads`: reads and atomics are never in flight together with other
 * requests. It also holds back fenced requests itself, so that the device never has to wait on a
 * fence.
 */
export class ReadGate {
  /** Wraps the target's events, so that a completion starts the requests that it was holding up. */
  readonly events: QueuePairEvents;
  private readonly held = new Fifo<WorkRequest>();
  private inFlight = 0;
  private reading = false;

  constructor(
    target: QueuePairEvents,
    private readonly start: (request: WorkRequest) => void,
    private readonly submit: () => void,
  ) {
    this.events = withRequestCompleted(target, (id, status) => {
      target.requestCompleted(id, status);
      // A failure ends the connection, and the DAT layer then flushes the held requests.
      if (status === 'success' && --this.inFlight === 0 && this.held.length > 0) this.release();
    });
  }

  /** Returns whether the request may be posted now. If not, it is passed to `start` later. */
  admit(request: WorkRequest): boolean {
    if (this.held.length === 0 && this.enter(request)) return true;
    this.held.push(request);
    return false;
  }

  private enter(request: WorkRequest): boolean {
    const reads = isReadOrAtomic(request);
    const fenced = this.reading && (request.flags & WorkFlag.fence) !== 0;
    if (this.inFlight > 0 && (reads !== this.reading || fenced)) return false;
    this.reading = reads;
    this.inFlight++;
    return true;
  }

  private release(): void {
    const { held } = this;
    while (held.length > 0 && this.enter(held.at(0))) this.start(held.shift());
    this.submit();
  }
}
