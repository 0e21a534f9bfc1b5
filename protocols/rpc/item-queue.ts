import { concatWith, defer, EMPTY, finalize, map, Observable, throwError } from 'rxjs';
import { engine } from '../../runtime/engine.js';
import type { LoopRef } from '../../runtime/loop-ref.js';
import { handled, Pending } from '../../runtime/pending.js';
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

/** The items that have arrived for one reader, who subscribes or iterates. */
export class ItemQueue {
  /** The encoded size of the items. */
  bytes = 0;
  private readonly items = new Fifo<Item>();
  private readonly stream: QueueStream<Item>;
  private isEnded = false;
  /** What the reader gets in place of the end. */
  private failure: { readonly error: unknown } | undefined = undefined;
  /** Settles when the reader has finished, and watches the signal of `abortOn` until then. */
  private readonly reading = new Pending<void>(false);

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
    const end$ = defer(() => (this.failure ? throwError(() => this.failure?.error) : EMPTY));
    return this.stream.observable.pipe(
      map(({ value }) => value),
      concatWith(end$),
      finalize(() => this.reading.resolve()),
    );
  }

  next(): Promise<IteratorResult<unknown, undefined>> {
    if (this.items.length > 0 && !this.stream.hasReader) {
      return engine.ready({ done: false, value: this.take().value });
    }
    const step: Promise<IteratorResult<unknown, undefined>> = this.stream
      .nextResult()
      .then((taken) => {
        if (taken.done !== true) return { done: false, value: taken.value.value };
        this.reading.resolve();
        if (this.failure === undefined) return DONE;
        void handled(step);
        throw this.failure.error;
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
    this.isEnded = true;
    this.stream.end();
  }

  fail(error: unknown): void {
    if (!this.isEnded) this.failure = { error };
    this.end();
  }

  /** Fails the reader at once, even if all its items have arrived. */
  abort(error: DatError): void {
    this.clear();
    this.failure = { error };
    this.end();
  }

  abortOn(what: string, signal: AbortSignal | undefined, onAbort: (error: DatError) => void): void {
    if (signal === undefined) return;
    this.reading.limit(what, { signal }, (error) => {
      this.reading.resolve();
      this.abort(error);
      onAbort(error);
    });
  }

  /** The reader has left. A `next()` that is waiting gets the end. */
  close(): void {
    this.reading.resolve();
    this.clear();
    this.end();
  }

  private clear(): void {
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
      feed?.queue.close();
      feed?.cancel();
      return Promise.resolve(DONE);
    },
    [Symbol.asyncIterator]: () => iterator,
  };
  return iterator;
}
