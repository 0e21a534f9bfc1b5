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

/**
 * A queue pair's receive queue, linked through the receives themselves. With an SRQ it holds at most one receive: the one that it has
 * claimed for the next or the arriving message.
 */
export class ReceiveQueue {
  /**
   * The number of messages, since the connection began, that have had a receive or are guaranteed
   * one. The count wraps at 32 bits.
   */
  credit = 0;
  private oldest: WorkRequest | undefined = undefined;
  private newest: WorkRequest | undefined = undefined;

  constructor(
    private readonly events: QueuePairEvents,
    private readonly sharedQueue: SoftSharedQueue | undefined,
    private readonly onSharedReceive: () => void,
    private readonly onSolicited: (() => void) | undefined,
  ) {}

  get shared(): boolean {
    return this.sharedQueue !== undefined;
  }

  post(receive: WorkRequest): void {
    receive.next = undefined;
    if (this.oldest === undefined) this.oldest = receive;
    else (this.newest as WorkRequest).next = receive;
    this.newest = receive;
    this.credit = (this.credit + 1) | 0;
  }

  /**
   * Returns the receive for the next message, and the same one until it completes. If there is
   * none, `submit()` is called when one is posted.
   */
  claim(): WorkRequest | undefined {
    return this.oldest ?? this.claimShared();
  }

  private claimShared(): WorkRequest | undefined {
    const { sharedQueue } = this;
    if (sharedQueue === undefined || sharedQueue.receives.length === 0) {
      sharedQueue?.waiters.add(this.onSharedReceive);
      return undefined;
    }
    const receive = sharedQueue.receives.shift();
    this.post(receive);
    return receive;
  }

  /** Completes the receive that `claim` returned. */
  complete(length: number, solicited: boolean, arrival: Arrival | undefined, value: number): void {
    const receive = this.oldest;
    if (receive === undefined) return;
    this.oldest = receive.next;
    this.events.receiveCompleted(receive.id, 'success', length, arrival, value);
    if (solicited) this.onSolicited?.();
  }

  fail(status: CompletionStatus): void {
    const receive = this.oldest;
    if (receive === undefined) return;
    this.oldest = receive.next;
    this.events.receiveCompleted(receive.id, status, 0);
  }

  close(): void {
    this.sharedQueue?.waiters.delete(this.onSharedReceive);
    if (this.shared) this.fail('flushed');
    this.oldest = this.newest = undefined;
  }
}
