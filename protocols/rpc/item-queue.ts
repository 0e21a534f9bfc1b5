import { map, Observable } from 'rxjs';
import { engine } from '../../runtime/engine.js';
import type { LoopRef } from '../../runtime/loop-ref.js';
import { handled } from '../../runtime/pending.js';
import { QueueStream } from '../../runtime/queue-stream.js';
import { handlingPeerErrors } from '../../runtime/streams.js';
import { Fifo } from '../../support/fifo.js';
import type { DatError } from '../channel/index.js';

/** A queue cannot hold a value itself, since `undefined` is one. */
interface Item {
  readonly value: unknown;
  readonly size: number;
}

const DONE = { done: true, value: undefined } as const;

const unwrap = (step: IteratorResult<Item, undefined>): IteratorResult<unknown, undefined> =>
  step.done === true ? step : { done: false, value: step.value.value };

/** The items that have arrived for one reader, who subscribes or iterates. */
export class ItemQueue {
  /** The encoded size of the items. */
  bytes = 0;
  private readonly items = new Fifo<Item>();
  private readonly stream: QueueStream<Item>;

  /** `onTaken` runs just before the reader gets an item. */
  constructor(
    ref: LoopRef,
    private readonly onTaken: () => void,
  ) {
    const { items } = this;
    const next = (): Item | undefined => (items.length === 0 ? undefined : this.take());
    this.stream = new QueueStream({ next, isEmpty: () => items.length === 0 }, ref, 'items');
  }

  get values$(): Observable<unknown> {
    return this.stream.observable.pipe(map(({ value }) => value));
  }

  next(): Promise<IteratorResult<unknown, undefined>> {
    if (this.items.length > 0 && !this.stream.hasReader) {
      return engine.ready({ done: false, value: this.take().value });
    }
    const step: Promise<IteratorResult<unknown, undefined>> = this.stream
      .nextResult()
      .then(unwrap, (error: unknown) => {
        void handled(step);
        throw error;
      });
    return step;
  }

  push(value: unknown, size: number): void {
    this.items.push({ value, size });
    this.bytes += size;
    this.stream.signal();
  }

  /** The reader sees the end, or the error, after the items that are queued. */
  end(): void {
    this.stream.end();
  }

  /** A thrown primitive is boxed, since only an object can be marked as handled. */
  fail(error: unknown): void {
    this.stream.fail(Object(error) as DatError);
  }

  clear(): void {
    this.items.clear();
    this.bytes = 0;
  }

  private take(): Item {
    const item = this.items.shift();
    this.bytes -= item.size;
    this.onTaken();
    return item;
  }
}

/** What fills an `ItemQueue` for as long as it has its reader. */
export interface Feed {
  readonly queue: ItemQueue;
  /** The reader has left. */
  cancel(): void;
}

/** Opens a feed for each subscription. */
export function observeFeed(open: () => Feed): Observable<unknown> {
  return new Observable((subscriber) => {
    const feed = open();
    subscriber.add(() => feed.cancel());
    return feed.queue.values$.subscribe(subscriber);
  }).pipe(handlingPeerErrors);
}

/** Opens a feed at the first `next()`. Unlike a generator's, its `return()` does not wait for that. */
export function iterateFeed(open: () => Feed): AsyncIterableIterator<unknown, undefined> {
  let feed: Feed | undefined;
  let hasReturned = false;
  const iterator = {
    next() {
      if (hasReturned) return Promise.resolve(DONE);
      try {
        return (feed ??= open()).queue.next();
      } catch (error) {
        hasReturned = true;
        return Promise.reject(error as Error);
      }
    },
    return() {
      hasReturned = true;
      feed?.queue.clear();
      feed?.queue.end();
      feed?.cancel();
      return Promise.resolve(DONE);
    },
    [Symbol.asyncIterator]: () => iterator,
  };
  return iterator;
}
