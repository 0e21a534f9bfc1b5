import type { AsyncResource } from 'node:async_hooks';
import { Observable, type Subscriber } from 'rxjs';
import { DatError, type WaitOptions } from '../../dat/index.js';
import { Pending } from '../../runtime/pending.js';
import { absorbingPeerErrors, captureContext } from '../../runtime/streams.js';
import { nextMicrotask } from '../../runtime/timers.js';
import { Fifo } from '../../support/fifo.js';
import { WaitQueue } from '../../support/wait-queue.js';
import { reportUnhandled } from './unhandled.js';

interface Listener<T> {
  readonly subscriber: Subscriber<T>;
  /** The async context in which it subscribed, and in which its handlers run. */
  readonly context: AsyncResource;
}

interface Pull<T> {
  resolve(item: T): void;
  rejectHandled(error: DatError): void;
}

/** A pull for `for await`. Mapping the promise of a plain one would cost a turn of the engine. */
class Step<T> implements Pull<T> {
  readonly result = new Pending<IteratorResult<T, undefined>>();

  resolve(value: T): void {
    this.result.resolve({ done: false, value });
  }

  rejectHandled(): void {
    this.result.resolve({ done: true, value: undefined });
  }
}

/** A queue to be read by subscribing or by pulling. Items stay until one or the other takes them. */
export class Mailbox<T> {
  readonly observable: Observable<T>;
  private readonly items = new Fifo<T>();
  private readonly pulls = new WaitQueue<Pull<T>>();
  /** Replaced, never changed, so that a handler can subscribe or unsubscribe. */
  private subscribers: readonly Listener<T>[] = [];
  private scheduled = false;
  private closed = false;

  /** `taken` is called for each item that leaves the queue. */
  constructor(private readonly taken: (item: T) => void) {
    this.observable = new Observable<T>((subscriber) => {
      const listener = { subscriber, context: captureContext() };
      this.subscribers = [...this.subscribers, listener];
      this.schedule();
      return () => void (this.subscribers = this.subscribers.filter((each) => each !== listener));
    }).pipe(absorbingPeerErrors);
  }

  get length(): number {
    return this.items.length;
  }

  /** Says whether it was queued, as opposed to handed straight to a pull. */
  push(item: T): boolean {
    if (this.pulls.length > 0) {
      this.pulls.shift().resolve(item);
      return false;
    }
    this.items.push(item);
    if (this.subscribers.length > 0) this.schedule();
    return true;
  }

  pull(options: WaitOptions | undefined): Promise<T> {
    this.checkUnsubscribed();
    if (this.length > 0) return Promise.resolve(this.shift());
    const wait = options?.timeout === undefined ? new Pending<T>() : Pending.watched<T>();
    this.pulls.push(wait);
    if (options !== undefined) this.limit(wait, options);
    return wait.promise;
  }

  /** Like `pull`, but a close ends the iteration. */
  step(): Promise<IteratorResult<T, undefined>> {
    if (this.closed) return Promise.resolve({ done: true, value: undefined });
    this.checkUnsubscribed();
    if (this.length > 0) return Promise.resolve({ done: false, value: this.shift() });
    const step = new Step<T>();
    this.pulls.push(step);
    return step.result.promise;
  }

  private checkUnsubscribed(): void {
    if (this.subscribers.length === 0) return;
    const message = 'The messages go to a subscriber; unsubscribe before receiving them here';
    throw new DatError('DAT_INVALID_STATE', message);
  }

  private limit(wait: Pending<T>, options: WaitOptions): void {
    wait.limit('The receive', options, (error) => {
      this.pulls.remove(wait);
      wait.rejectExpired(error, reportUnhandled);
    });
  }

  /** Discards what is queued, fails the pulls, and completes the stream. */
  close(error: DatError): void {
    this.closed = true;
    this.items.clear();
    while (this.pulls.length > 0) this.pulls.shift().rejectHandled(error);
    this.schedule();
  }

  private shift(): T {
    const item = this.items.shift();
    this.taken(item);
    return item;
  }

  private schedule(): void {
    if (this.scheduled) return;
    this.scheduled = true;
    nextMicrotask(this.deliver);
  }

  /** From a microtask, so that a handler is never in the middle of the protocol's own work. */
  private readonly deliver = (): void => {
    while (this.length > 0 && this.subscribers.length > 0) {
      this.subscribers[0].context.runInAsyncScope(this.deliverBatch);
    }
    this.scheduled = false;
    if (!this.closed) return;
    for (const { subscriber, context } of this.subscribers) {
      context.runInAsyncScope(() => subscriber.complete());
    }
  };

  /** Runs in the first subscriber's context, so it stops if the subscribers change. */
  private readonly deliverBatch = (): void => {
    const { subscribers } = this;
    while (this.length > 0 && subscribers === this.subscribers) {
      const item = this.shift();
      subscribers[0].subscriber.next(item);
      for (let index = 1; index < subscribers.length; index++) notify(subscribers[index], item);
    }
  };
}

function notify<T>({ subscriber, context }: Listener<T>, item: T): void {
  context.runInAsyncScope(() => subscriber.next(item));
}
