/** The three ways to read a queue: subscribe, pull and iterate. */
import type { AsyncResource } from 'node:async_hooks';
import { Observable, type Subscriber } from 'rxjs';
import { invalidState } from '../support/arguments.js';
import type { DatError } from '../support/errors.js';
import { WaitQueue } from '../support/wait-queue.js';
import { engine, type Dispatchable } from './engine.js';
import type { LoopRef } from './loop-ref.js';
import { Pending, rejection, type WaitOptions } from './pending.js';
import { handlingPeerErrors, captureContext } from './streams.js';

/** The most events that one stream delivers before the engine polls, and serves other streams. */
const BATCH = 64;

/** The queue under a stream. */
export interface EventSource<T> {
  /** Takes the next event, or returns `undefined` if there is none. */
  next(): T | undefined;
  /** Like `next` for an empty source, but it may spin briefly for an event that is due. */
  awaitNext?(): T | undefined;
  isEmpty(): boolean;
  /** Called when `hasReader` has changed. */
  readersChanged?(): void;
}

interface Listener<T> {
  readonly subscriber: Subscriber<T>;
  /** The async context of the call to `subscribe`, in which the subscriber's handlers run. */
  readonly context: AsyncResource;
}

/** A call that waits for one event. */
interface Pull<T> {
  resolve(event: T): void;
  end(ending: Ending): void;
}

/** How a stream has ended. */
interface Ending {
  /** What a pull rejects with. */
  readonly error: DatError | undefined;
  /** Whether subscribers and iterators get the error too, instead of completing. */
  readonly isFailure: boolean;
}

const DONE = { done: true, value: undefined } as const;

/**
 * A pull that resolves with an iterator result, for `for await`. Converting a plain pull's promise
 * with `then` would cost an extra turn of the engine.
 */
class IteratorPull<T> implements Pull<T> {
  readonly result = new Pending<IteratorResult<T, undefined>>(false);

  constructor(private readonly ref: LoopRef) {
    ref.hold();
  }

  resolve(value: T): void {
    this.ref.release();
    this.result.resolve({ done: false, value });
  }

  end({ error, isFailure }: Ending): void {
    this.ref.release();
    if (isFailure && error !== undefined) this.result.rejectHandled(error);
    else this.result.resolve(DONE);
  }
}

/**
 * Delivers the events of a queue. Each event goes to all subscribers, or to the oldest pull, which
 * is a call that waits for one event. Events stay queued until there is a reader, and are taken one
 * at a time so that an unsubscribe loses none. Subscribers are called only from a turn of the
 * engine, never from inside a call into the library.
 */
export class QueueStream<T> implements Dispatchable {
  readonly observable: Observable<T>;
  /** The array is copied on write, so that a handler can subscribe or unsubscribe in a delivery. */
  private subscribers: readonly Listener<T>[] = [];
  private readonly pulls = new WaitQueue<Pull<T>>();
  private isScheduled = false;
  private ending: Ending | undefined = undefined;

  /**
   * `noun` names the events in error messages. Subscribers and waiting iterators keep the process
   * alive through `ref`.
   */
  constructor(
    private readonly source: EventSource<T>,
    private readonly ref: LoopRef,
    private readonly noun = 'events',
  ) {
    this.observable = new Observable<T>((subscriber) => {
      const listener = { subscriber, context: captureContext() };
      subscriber.add(ref.holdForSubscriber());
      this.setSubscribers([...this.subscribers, listener]);
      if (this.ending !== undefined || !source.isEmpty()) this.signal();
      return () => this.setSubscribers(this.subscribers.filter((other) => other !== listener));
    }).pipe(handlingPeerErrors);
  }

  /** Whether there is a subscriber, or a waiting pull. */
  get hasReader(): boolean {
    return this.subscribers.length > 0 || this.pulls.length > 0;
  }

  private setSubscribers(subscribers: readonly Listener<T>[]): void {
    const hadReader = this.hasReader;
    this.subscribers = subscribers;
    if (hadReader !== this.hasReader) this.source.readersChanged?.();
  }

  /**
   * Resolves waiting pulls, and schedules delivery to subscribers. The owner calls this when the
   * source has new events. It runs no user code.
   */
  signal(): void {
    for (let event; this.pulls.length > 0 && (event = this.source.next()) !== undefined;) {
      this.resolvePull(event);
    }
    if (this.isScheduled || this.subscribers.length === 0) return;
    this.isScheduled = true;
    engine.schedule(this);
  }

  /**
   * Resolves the oldest pull with `event`, bypassing the source. Returns whether a pull was
   * waiting.
   */
  resolvePull(event: T): boolean {
    if (this.pulls.length === 0) return false;
    this.pulls.shift().resolve(event);
    if (!this.hasReader) this.source.readersChanged?.();
    return true;
  }

  /**
   * Takes one event, and throws if there is a subscriber. The caller has checked the options, and
   * guarantees that the stream has not ended. `onUnhandled` gets a timeout that nobody handles.
   */
  pull(what: string, options?: WaitOptions, onUnhandled?: (error: DatError) => void): Promise<T> {
    const event = this.takeForPull();
    if (event !== undefined) return Promise.resolve(event);
    const pending = new Pending<T>(true, options?.timeout !== undefined);
    const pull: Pull<T> = {
      resolve: (value) => pending.resolve(value),
      end: ({ error }) =>
        pending.rejectHandled(error ?? invalidState(`The ${this.noun} have ended`)),
    };
    this.addPull(pull);
    if (options === undefined) return pending.promise;
    pending.limit(what, options, (error) => {
      this.removePull(pull);
      pending.rejectExpired(error, onUnhandled);
    });
    return pending.promise;
  }

  /** Returns an iterator for `for await`. Leaving the loop closes nothing, and loses no event. */
  iterate(): AsyncIterableIterator<T, undefined> {
    const iterator = { next: () => this.nextResult(), [Symbol.asyncIterator]: () => iterator };
    return iterator;
  }

  /** One step of an iteration, for an owner with an iterator of its own. */
  nextResult(): Promise<IteratorResult<T, undefined>> {
    let value;
    try {
      if (this.ending === undefined || !this.source.isEmpty()) value = this.takeForPull();
    } catch (error) {
      return rejection(error);
    }
    if (value !== undefined) return Promise.resolve({ done: false, value });
    const pull = new IteratorPull<T>(this.ref);
    if (this.ending === undefined) this.addPull(pull);
    else pull.end(this.ending);
    return pull.result.promise;
  }

  private takeForPull(): T | undefined {
    if (this.subscribers.length === 0) return this.source.next();
    throw invalidState(
      `The ${this.noun} go to a subscriber; unsubscribe before receiving them here`,
    );
  }

  private addPull(pull: Pull<T>): void {
    this.pulls.push(pull);
    if (this.pulls.length === 1) this.source.readersChanged?.();
  }

  private removePull(pull: Pull<T>): void {
    this.pulls.remove(pull);
    if (!this.hasReader) this.source.readersChanged?.();
  }

  /** Completes subscribers and iterators after the queued events. Pulls reject with `pullError`. */
  end(pullError?: DatError): void {
    this.finish({ error: pullError, isFailure: false });
  }

  /** Like `end`, but every reader gets the error. */
  fail(error: DatError): void {
    this.finish({ error, isFailure: true });
  }

  private finish(ending: Ending): void {
    if (this.ending !== undefined) return;
    this.ending = ending;
    this.signal();
    while (this.pulls.length > 0) {
      const pull = this.pulls.at(0);
      this.removePull(pull);
      pull.end(ending);
    }
  }

  dispatch(): void {
    const { subscribers } = this;
    // The first subscriber's context is entered once for the whole batch.
    if (subscribers.length > 0 && subscribers[0].context.runInAsyncScope(this.dispatchBatch)) {
      engine.schedule(this);
      return;
    }
    this.isScheduled = false;
    const { ending } = this;
    if (ending === undefined) return;
    for (const { subscriber, context } of subscribers) {
      context.runInAsyncScope(() =>
        ending.isFailure ? subscriber.error(ending.error) : subscriber.complete(),
      );
    }
  }

  /**
   * Delivers up to `BATCH` events, and stops early if the subscribers change. Returns whether the
   * source may have more.
   */
  private readonly dispatchBatch = (): boolean => {
    const { subscribers } = this;
    for (let count = 0; count < BATCH && subscribers === this.subscribers; count++) {
      const event = this.source.next() ?? this.source.awaitNext?.();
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
