import type { CompletionQueue, CompletionQueueOptions } from '../../provider/contract.js';
import { checkInteger, invalidState } from '../../support/arguments.js';
import { DatError } from '../../support/errors.js';
import type { InterfaceAdapter } from '../adapter/interface-adapter.js';

/**
 * A dispatcher's capacity. Whatever feeds the dispatcher reserves room for all that it can have
 * outstanding, here and in the device's completion queue, so that no completion is ever lost.
 */
export class Room {
  capacity: number;
  /** How many reservations there are. */
  users = 0;
  private reserved = 0;
  /** At least the number of queued events whose reservation has been given up. */
  private orphans = 0;
  private native: CompletionQueue | undefined = undefined;
  private attached = true;

  constructor(
    private readonly adapter: InterfaceAdapter,
    capacity: number,
    private readonly queued: { readonly length: number },
    private readonly listeners: Omit<CompletionQueueOptions, 'capacity'>,
  ) {
    this.capacity = this.checkCapacity(capacity);
  }

  /** Made on first use: a dispatcher of connection or software events never needs one. */
  completionQueue(): CompletionQueue {
    const { capacity, listeners } = this;
    return (this.native ??= this.adapter.device.createCompletionQueue({ capacity, ...listeners }));
  }

  poll(): void {
    if (this.native !== undefined) this.native.poll();
    else if (this.attached) this.adapter.device.progress();
  }

  /** Makes room for `count` more events, growing if need be. */
  reserve(count: number): void {
    this.orphans = Math.min(this.orphans, this.queued.length);
    const needed = this.reserved + this.orphans + count;
    const limit = this.adapter.attributes.maxDispatcherCapacity;
    if (needed > limit) {
      throw new DatError(
        'DAT_INSUFFICIENT_RESOURCES',
        `The dispatcher would need room for ${needed} events, but the adapter's limit is ` +
          `${limit}; use smaller queues, or more dispatchers`,
      );
    }
    // Doubling keeps the cost of adding endpoints one by one in proportion to their number.
    if (needed > this.capacity) this.apply(Math.min(Math.max(needed, 2 * this.capacity), limit));
    this.reserved += count;
    this.users++;
  }

  release(count: number): void {
    this.reserved -= count;
    this.orphans = Math.min(this.orphans + count, this.queued.length);
    this.users--;
  }

  /** Changes the size of a reservation. The caller has made sure that there is room. */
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
    this.apply(capacity);
  }

  detach(): void {
    this.native?.close();
    this.native = undefined;
    this.attached = false;
  }

  private apply(capacity: number): void {
    this.native?.resize(capacity);
    this.capacity = capacity;
  }

  private checkCapacity(capacity: number): number {
    return checkInteger('capacity', capacity, 1, this.adapter.attributes.maxDispatcherCapacity);
  }
}
