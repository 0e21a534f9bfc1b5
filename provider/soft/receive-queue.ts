import type { CompletionStatus } from '../../support/errors.js';
import { Fifo } from '../../support/fifo.js';
import type { Arrival, QueuePairEvents, SharedQueue } from '../contract.js';
import type { WorkRequest } from '../work.js';

/** A shared receive queue (SRQ). */
export class SoftSharedQueue implements SharedQueue {
  readonly receives = new Fifo<WorkRequest>();
  /** A callback for each queue pair that found the queue empty, the longest waiting first. */
  readonly waiters = new Set<() => void>();

  post(receive: WorkRequest): void {
    this.receives.push(receive);
    if (this.waiters.size === 0) return;
    for (const notify of this.waiters) {
      this.waiters.delete(notify);
      notify();
      if (this.receives.length === 0) return;
    }
  }

  resize(): void {
    // Nothing to do: the `Fifo` grows on demand.
  }

  close(): void {
    this.receives.clear();
  }
}

/** A queue pair's receive queue: either its own receives, or its view of an SRQ. */
export class ReceiveQueue {
  private readonly receives: Fifo<WorkRequest>;
  /** The receive that has been taken off the queue for the next or the arriving message. */
  private claimed: WorkRequest | undefined = undefined;
  private completed = 0;

  constructor(
    private readonly events: QueuePairEvents,
    private readonly sharedQueue: SoftSharedQueue | undefined,
    private readonly onSharedReceive: () => void,
    private readonly onSolicited: (() => void) | undefined,
  ) {
    this.receives = sharedQueue?.receives ?? new Fifo();
  }

  get shared(): boolean {
    return this.sharedQueue !== undefined;
  }

  /**
   * The number of messages, since the connection began, that have had a receive or are guaranteed
   * one. An SRQ guarantees only the claimed receive. The count wraps at 32 bits.
   */
  get credit(): number {
    const unclaimed = this.sharedQueue === undefined ? this.receives.length : 0;
    return (this.completed + (this.claimed === undefined ? 0 : 1) + unclaimed) | 0;
  }

  post(receive: WorkRequest): void {
    this.receives.push(receive);
  }

  /**
   * Takes the receive for the next message, and returns the same one until it completes. If there
   * is none, `submit()` is called when one is posted.
   */
  claim(): WorkRequest | undefined {
    if (this.claimed !== undefined) return this.claimed;
    if (this.receives.length > 0) return (this.claimed = this.receives.shift());
    this.sharedQueue?.waiters.add(this.onSharedReceive);
    return undefined;
  }

  /** Completes the claimed receive. */
  complete(length: number, solicited: boolean, arrival: Arrival | undefined, value: number): void {
    this.settle('success', length, arrival, value);
    if (solicited) this.onSolicited?.();
  }

  fail(status: CompletionStatus): void {
    this.settle(status, 0, undefined, 0);
  }

  close(): void {
    if (this.sharedQueue === undefined) {
      this.claimed = undefined;
      this.receives.clear();
    } else {
      this.sharedQueue.waiters.delete(this.onSharedReceive);
      this.fail('flushed');
    }
  }

  private settle(
    status: CompletionStatus,
    length: number,
    arrival: Arrival | undefined,
    value: number,
  ): void {
    const receive = this.claimed;
    if (receive === undefined) return;
    this.claimed = undefined;
    this.completed = (this.completed + 1) | 0;
    this.events.receiveCompleted(receive.id, status, length, arrival, value);
  }
}
