import { Fifo } from '../../support/fifo.js';
import type { QueuePairEvents } from '../contract.js';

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

/** Reports requests in the order of posting, on a device where a write can finish before a read. */
export class RequestOrder {
  /** The same events, with each successful request held until those before it have completed. */
  readonly events: QueuePairEvents;
  private readonly posted = new Fifo<number>();
  private readonly done: boolean[] = [];

  constructor(private readonly target: QueuePairEvents) {
    // A failure ends the connection, whose flush then settles all that is held.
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
