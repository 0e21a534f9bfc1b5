import { Observable, type Subscriber } from 'rxjs';
import { type Deliverer, engine } from './engine.js';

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

/**
 * A multicast stream over a queue. Events stay queued until someone subscribes, are taken one at a
 * time so that an unsubscribe loses none, and are delivered only from a turn of the engine.
 */
export class QueueStream<T> implements Deliverer {
  readonly observable: Observable<T>;
  /** Replaced, never changed, so that a handler can subscribe or unsubscribe during a delivery. */
  private subscribers: readonly Subscriber<T>[] = [];
  private scheduled = false;
  private ended = false;

  constructor(private readonly source: EventSource<T>) {
    this.observable = new Observable((subscriber) => {
      this.setSubscribers([...this.subscribers, subscriber]);
      if (this.ended || !source.isEmpty()) this.signal();
      return () => this.setSubscribers(this.subscribers.filter((other) => other !== subscriber));
    });
  }

  get subscribed(): boolean {
    return this.subscribers.length > 0;
  }

  private setSubscribers(subscribers: readonly Subscriber<T>[]): void {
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
    for (let count = 0; count < BATCH; count++) {
      const subscribers = this.subscribers;
      const event = subscribers.length > 0 ? this.source.next() : undefined;
      if (event === undefined) {
        this.scheduled = false;
        if (this.ended) for (const subscriber of subscribers) subscriber.complete();
        return;
      }
      for (let i = 0; i < subscribers.length; i++) subscribers[i].next(event);
    }
    engine.schedule(this);
  }
}
