import type { Work, WritableCompletion } from '../endpoint/work.js';
import type { DatEvent } from './events.js';

/** An entry that is not a completion. */
export class OtherEvent {
  nextEntry: Entry | undefined = undefined;
  /** It lies in no work queue. Testing this is faster than `instanceof`. */
  readonly queue = undefined;

  constructor(readonly event: DatEvent) {}
}

export type Entry = Work | OtherEvent;

/** Returns an entry's event. A completion is written into `event`, and its slot becomes vacant. */
export const consume = (entry: Entry, event: WritableCompletion): DatEvent => {
  if (entry.queue === undefined) return entry.event;
  const described = entry.describe(event);
  entry.queue.free(entry);
  return described;
};

/**
 * A dispatcher's events, in order. A completion stays in its work queue's slot until it is taken. A
 * run of consecutive slots is added in one step: only its last has a `nextEntry`, and the others are
 * linked by their ring's `next`. A ring changes only the `next` of its newest slot, which is never in
 * the middle of a run.
 */
export class EventList {
  length = 0;
  private first: Entry | undefined = undefined;
  private last: Entry | undefined = undefined;

  /** Adds the `count` entries from `first` to `last`, which follow each other in their ring. */
  append(first: Entry, last: Entry, count: number): void {
    if (this.length === 0) this.first = first;
    else (this.last as Entry).nextEntry = first;
    this.last = last;
    this.length += count;
  }

  push(entry: Entry): void {
    this.append(entry, entry, 1);
  }

  /** The caller guarantees that the list has one entry. */
  takeOnly(): Entry {
    const entry = this.first as Entry;
    this.first = this.last = undefined;
    this.length = 0;
    return entry;
  }

  /** The caller guarantees that the list is not empty. */
  shift(): Entry {
    const entry = this.first as Entry;
    if (--this.length === 0) this.first = this.last = undefined;
    else if (entry.nextEntry === undefined) this.first = (entry as Work).next;
    else {
      this.first = entry.nextEntry;
      // A vacant slot must not keep another endpoint from being collected.
      entry.nextEntry = undefined;
    }
    return entry;
  }

  /**
   * Calls `consume` and `handler` for as many entries as are queued now, and returns how many. It ends
   * early once `consumer` is stopped, or if the handler has emptied the list.
   */
  deliver(
    handler: (event: DatEvent) => void,
    event: WritableCompletion,
    consumer: { readonly isStopped: boolean } | undefined,
  ): number {
    const due = this.length;
    let count = 0;
    for (; count < due && this.length > 0 && consumer?.isStopped !== true; count++) {
      const entry = this.first as Entry;
      const isInRun = entry.queue !== undefined && entry.nextEntry === undefined && this.length > 1;
      // A datagram's slot has no `endpoint`.
      if (!isInRun || entry.arrival !== undefined || entry.endpoint === undefined) {
        handler(consume(this.shift(), event));
        continue;
      }
      // This is `shift` and `consume`, written out since V8 often would not inline them here.
      this.first = entry.next;
      this.length--;
      event.operation = entry.operation;
      event.status = entry.status;
      event.length = entry.transferred;
      // Storing a literal `undefined` needs no write barrier.
      event.cookie = undefined;
      if (entry.cookie !== undefined) event.cookie = entry.cookie;
      event.endpoint = entry.endpoint;
      event.segment = entry.segment;
      event.immediate = event.invalidatedKey = undefined;
      event.written = false;
      entry.queue.free(entry);
      handler(event);
    }
    return count;
  }
}
