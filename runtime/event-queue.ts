import { WaitQueue } from '../support/wait-queue.js';
import type { LoopRef } from './loop-ref.js';
import { QueueStream } from './queue-stream.js';

/** A `QueueStream` with its own queue. The queued events must be distinct objects. */
export class EventQueue<T extends object> extends QueueStream<T> {
  private readonly events: WaitQueue<T>;

  /** `onTaken` is called for each queued event, just before a reader gets it. */
  constructor(ref: LoopRef, noun?: string, onTaken?: (event: T) => void) {
    const events = new WaitQueue<T>();
    const next = (): T | undefined => {
      if (events.length === 0) return undefined;
      const event = events.shift();
      onTaken?.(event);
      return event;
    };
    super({ next, isEmpty: () => events.length === 0 }, ref, noun);
    this.events = events;
  }

  get length(): number {
    return this.events.length;
  }

  /** Returns whether the event was queued, as opposed to handed straight to a waiting pull. */
  push(event: T): boolean {
    if (this.resolvePull(event)) return false;
    this.events.push(event);
    this.signal();
    return true;
  }

  /** Removes an event in constant time. Returns whether it was still queued. */
  remove(event: T): boolean {
    return this.events.remove(event);
  }

  /** Removes and returns all queued events. */
  clear(): T[] {
    const events = [...this.events];
    this.events.clear();
    return events;
  }
}
