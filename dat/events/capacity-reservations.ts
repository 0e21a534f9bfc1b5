import type { CompletionQueue, CompletionQueueOptions } from '../../provider/contract.js';
import type { ReplySource } from '../../provider/work-ring.js';
import { checkInteger, invalidState } from '../../support/arguments.js';
import { DatError } from '../../support/errors.js';
import type { InterfaceAdapter } from '../adapter/interface-adapter.js';
import type { WorkQueue } from '../endpoint/work-queue.js';

/**
 * A dispatcher's capacity, and the provider's completion queue (CQ), which has the same size. Each
 * endpoint or shared queue reserves an entry for every operation that it can have outstanding, and
 * the CQ grows to fit. So a CQ overrun cannot happen, and no completion is lost.
 *
 *     |<------------------------------ capacity ------------------------------>|
 *     | reserved: the sum of the depths | unreservedEvents |       free        |
 */
export class CapacityReservations {
  capacity: number;
  /** How many reservations there are. The dispatcher cannot close until all are released. */
  count = 0;
  private reserved = 0;
  /** An upper bound on the events that are still queued after their reservation was released. */
  private unreservedEvents = 0;
  private cq: CompletionQueue | undefined = undefined;
  private isAttached = true;

  constructor(
    private readonly adapter: InterfaceAdapter,
    capacity: number,
    private readonly queued: { readonly length: number },
    private readonly callbacks: Omit<CompletionQueueOptions, 'capacity'>,
  ) {
    this.capacity = this.checkCapacity(capacity);
  }

  /** Creates the CQ on first use: a dispatcher of connection or software events never needs one. */
  completionQueue(): CompletionQueue {
    const { capacity, callbacks } = this;
    return (this.cq ??= this.adapter.device.createCompletionQueue({ capacity, ...callbacks }));
  }

  /** Polls the CQ or, if there is none, the whole device. */
  poll(): void {
    if (this.cq !== undefined) this.cq.poll();
    else if (this.isAttached) this.adapter.device.progress();
  }

  /** See `CompletionQueue.pollForOne`. */
  pollForOne(): WorkQueue | undefined {
    const { cq } = this;
    if (cq?.pollForOne !== undefined) return cq.pollForOne() as WorkQueue | undefined;
    this.poll();
    return undefined;
  }

  replySource(): ReplySource<WorkQueue> | undefined {
    // A provider has no rings but those that an endpoint gave it.
    return this.cq?.replySource?.() as ReplySource<WorkQueue> | undefined;
  }

  /** Adds a reservation, and grows the capacity if it does not fit. */
  reserve(entries: number): void {
    this.unreservedEvents = Math.min(this.unreservedEvents, this.queued.length);
    const needed = this.reserved + this.unreservedEvents + entries;
    const limit = this.adapter.attributes.maxDispatcherCapacity;
    if (needed > limit) {
      throw new DatError(
        'DAT_INSUFFICIENT_RESOURCES',
        `The dispatcher would need room for ${needed} events, but the adapter's limit is ` +
          `${limit}; use smaller queues, or more dispatchers`,
      );
    }
    // Growing by doubling keeps the total cost of resizing linear in the number of endpoints.
    if (needed > this.capacity) {
      this.setCapacity(Math.min(Math.max(needed, 2 * this.capacity), limit));
    }
    this.reserved += entries;
    this.count++;
  }

  /** Like `reserve`, but returns the function that releases the reservation. */
  hold(entries: number): () => void {
    this.reserve(entries);
    return () => this.release(entries);
  }

  release(entries: number): void {
    this.reserved -= entries;
    this.unreservedEvents = Math.min(this.unreservedEvents + entries, this.queued.length);
    this.count--;
  }

  /** Changes the size of a reservation. The caller guarantees that the capacity suffices. */
  adjust(change: number): void {
    this.reserved += change;
  }

  resize(capacity: number): void {
    this.checkCapacity(capacity);
    if (capacity < this.reserved) {
      throw invalidState(
        `The dispatcher cannot shrink to ${capacity}: its endpoints can have ${this.reserved} ` +
          'events outstanding',
      );
    }
    if (capacity < this.queued.length) {
      throw invalidState(
        `The dispatcher cannot shrink to ${capacity}: take some of its ${this.queued.length} events`,
      );
    }
    this.setCapacity(capacity);
  }

  detach(): void {
    this.cq?.close();
    this.cq = undefined;
    this.isAttached = false;
  }

  private setCapacity(capacity: number): void {
    this.cq?.resize(capacity);
    this.capacity = capacity;
  }

  private checkCapacity(capacity: number): number {
    return checkInteger('capacity', capacity, 1, this.adapter.attributes.maxDispatcherCapacity);
  }
}
