import type { AsyncResource } from 'node:async_hooks';
import { Observable, type Subscriber } from 'rxjs';
import { type Deliverer, engine } from './engine.js';
import { absorbingPeerErrors, captureContext } from './streams.js';

/** The most events that one stream delivers before others, and the clock, get a look in. */
const BATCH = 64;

export interface EventSource<T> {
  /** Takes the next event, or gives `undefined` if there is none. */
  next(): T | undefined;
  isEmpty(): boolean;
  /** Called when the first subscriber comes, and when the last one goes. */
  subscribedChanged(): void;
  /** Whether a subscriber leaves the process free to end. The answer must not change meanwhile. */
  isUnreferenced?(): boolean;
}

interface Listener<T> {
  readonly subscriber: Subscriber<T>;
  /** The async context in which it subscribed, and in which its handlers run. */
  readonly context: AsyncResource;
}

/**
 * A multicast stream over a queue. Events stay queued until someone subscribes, are taken one at a
 * time so that an unsubscribe loses none, and are delivered only from a turn of the engine.
 */
export class QueueStream<T> implements Deliverer {
  readonly observable: Observable<T>;
  /** Replaced, never changed, so that a handler can subscribe or unsubscribe during a delivery. */
  private subscribers: readonly Listener<T>[] = [];
  private scheduled = false;
  private ended = false;

  constructor(private readonly source: EventSource<T>) {
    this.observable = new Observable<T>((subscriber) => {
      const listener = { subscriber, context: captureContext() };
      this.setSubscribers([...this.subscribers, listener]);
      if (this.ended || !source.isEmpty()) this.signal();
      return () => this.setSubscribers(this.subscribers.filter((other) => other !== listener));
    }).pipe(absorbingPeerErrors);
  }

  get subscribed(): boolean {
    return this.subscribers.length > 0;
  }

  private setSubscribers(subscribers: readonly Listener<T>[]): void {
    const was = this.subscribed;
    this.subscribers = subscribers;
    if (was === this.subscribed) return;
    if (!this.source.isUnreferenced?.()) {
      if (was) engine.release();
      else engine.hold();
    }
    this.source.subscribedChanged();
  }

  /** Says that the queue has events. */
  signal(): void {
    if (this.scheduled || this.subscribers.length === 0) return;
    this.scheduled = true;
    engine.schedule(this);
  }

  /** Completes the stream, after the events that are still queued. */
  end(): void {
    this.ended = true;
    this.signal();
  }

  deliver(): void {
    const { subscribers } = this;
    // The first subscriber's context is entered once for the whole batch.
    if (subscribers.length > 0 && subscribers[0].context.runInAsyncScope(this.deliverBatch)) {
      engine.schedule(this);
      return;
    }
    this.scheduled = false;
    if (!this.ended) return;
    for (const { subscriber, context } of subscribers) {
      context.runInAsyncScope(() => subscriber.complete());
    }
  }

  /** Returns whether there may be more. It stops early if the subscribers change. */
  private readonly deliverBatch = (): boolean => {
    const { subscribers } = this;
    for (let count = 0; count < BATCH && subscribers === this.subscribers; count++) {
      const event = this.source.next();
      if (event === undefined) return false;
      subscribers[0].subscriber.next(event);
      for (let i = 1; i < subscribers.length; i++) notify(subscribers[i], event);
    }
    return true;
  };
}

function notify<T>({ subscriber, context }: Listener<T>, event: T): void {
  context.runInAsyncScope(() => subscriber.next(event));
}
