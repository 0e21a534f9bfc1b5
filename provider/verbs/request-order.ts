import { Fifo } from '../../support/fifo.js';
import type { QueuePairEvents } from '../contract.js';

/** Returns events that forward to `target`, but for `requestCompleted`, which is replaced. */
export function withRequestCompleted(
  target: QueuePairEvents,
  requestCompleted: QueuePairEvents['requestCompleted'],
): QueuePairEvents {
  return {
    established: (connection) => target.established(connection),
    ended: (end) => target.ended(end),
    receiveCompleted: (id, status, length, arrival, value) =>
      target.receiveCompleted(id, status, length, arrival, value),
    requestCompleted,
  };
}

/** Works around `Profile.reordersRequests`: reports completions in the order of posting. */
export class RequestOrder {
  /**
   * Wraps the target's events, and holds each success until the requests before it have completed.
   */
  readonly events: QueuePairEvents;
  private readonly posted = new Fifo<number>();
  private readonly done: boolean[] = [];

  constructor(private readonly target: QueuePairEvents) {
    // A failure ends the connection, and the DAT layer then flushes the held requests.
    this.events = withRequestCompleted(target, (id, status) =>
      status === 'success' ? this.succeeded(id) : target.requestCompleted(id, status),
    );
  }

  post(id: number): void {
    this.posted.push(id);
    this.done[id] = false;
  }

  private succeeded(id: number): void {
    const { posted, done } = this;
    done[id] = true;
    while (posted.length > 0 && done[posted.at(0)]) {
      this.target.requestCompleted(posted.shift(), 'success');
    }
  }
}
