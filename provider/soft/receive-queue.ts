import type { CompletionStatus } from '../../support/errors.js';
import { Fifo } from '../../support/fifo.js';
import type { Arrival, QueuePairEvents, SharedQueue } from '../contract.js';
import type { WorkRequest } from '../work.js';
import { WorkRing } from './work-ring.js';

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
 * A queue pair's receive queue. With an SRQ it holds at most one receive: the one that it has
 * claimed for the next or the arriving message.
 */
export class ReceiveQueue extends WorkRing {
  constructor(
    private readonly events: QueuePairEvents,
    private readonly sharedQueue: SoftSharedQueue | undefined,
    private readonly onSharedReceive: () => void,
    private readonly onSolicited: (() => void) | undefined,
  ) {
    super();
  }

  get shared(): boolean {
    return this.sharedQueue !== undefined;
  }

  /**
   * The number of messages, since the connection began, that have had a receive or are guaranteed
   * one. The count wraps at 32 bits.
   */
  get credit(): number {
    return this.posted;
  }

  /**
   * Returns the receive for the next message, and the same one until it completes. If there is
   * none, `submit()` is called when one is posted.
   */
  claim(): WorkRequest | undefined {
    return this.retired !== this.posted ? this.at(this.retired) : this.claimShared();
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
    if (this.retired === this.posted) return;
    this.events.receiveCompleted(this.retire(), 'success', length, arrival, value);
    if (solicited) this.onSolicited?.();
  }

  fail(status: CompletionStatus): void {
    if (this.retired !== this.posted) this.events.receiveCompleted(this.retire(), status, 0);
  }

  close(): void {
    this.sharedQueue?.waiters.delete(this.onSharedReceive);
    if (this.shared) this.fail('flushed');
    this.retired = this.posted;
  }

  /** Removes the oldest receive, and returns its id. */
  private retire(): number {
    const { retired } = this;
    this.retired = (retired + 1) | 0;
    return this.at(retired).id;
  }
}
