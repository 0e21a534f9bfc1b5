import type { Tally, Work, WritableCompletion } from '../endpoint/work.js';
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
export function consume(entry: Entry, event: WritableCompletion): DatEvent {
  if (entry.queue === undefined) return entry.event;
  const described = entry.describe(event);
  entry.queue.free(entry);
  return described;
}

/**
 * A dispatcher's events, in order. A completion stays in its work queue's slot until it is taken. A
 * run of them is added in one step: only its last has a `nextEntry`, and the others lead on by `next`.
 * That changes only for a ring's newest slot, which can only end a run.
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
   * Calls `consume` and `handler` for the entries that are queued now, and returns how many. It ends
   * early once `consumer` is stopped, or if the handler takes entries itself.
   */
  deliver(
    handler: (event: DatEvent) => void,
    event: WritableCompletion,
    consumer: { readonly isStopped: boolean } | undefined,
  ): number {
    const due = this.length;
    /** While `event` has a plain success: its tally, which stands for its endpoint and operation. */
    let tally: Tally | undefined;
    let count = 0;
    for (; count < due && this.length > 0 && consumer?.isStopped !== true; count++) {
      const entry = this.first as Entry;
      const isPlain =
        entry.queue !== undefined && entry.status === 'success' && entry.arrival === undefined;
      if (isPlain && entry.tally === tally && entry.nextEntry === undefined && this.length > 1) {
        // This is `shift` and `consume` inside a run, where few of the event's fields change.
        this.first = entry.next;
        this.length--;
        event.length = entry.transferred;
        event.cookie = entry.cookie;
        event.segment = entry.segment;
        entry.queue.free(entry);
        handler(event);
      } else {
        const described = consume(this.shift(), event);
        tally = isPlain && described === event ? entry.tally : undefined;
        handler(described);
      }
    }
    return count;
  }
}
