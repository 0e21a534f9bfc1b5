/** RxJS operators for public streams: they restore async contexts, and catch peer errors. */
import { AsyncResource } from 'node:async_hooks';
import { types } from 'node:util';
import {
  defer,
  finalize,
  Observable,
  type Observer,
  type Operator,
  share,
  type Subscription,
} from 'rxjs';
import { handlePeerError } from './peer-errors.js';

/** Captures the caller's async context, for `runInAsyncScope`. It enables no async hook. */
export const captureContext = (): AsyncResource => new AsyncResource('udapl');

/** An operator that notifies each subscriber in the async context in which it subscribed. */
export function inSubscriberContext<T>(source: Observable<T>): Observable<T> {
  return new Observable((subscriber) => {
    const context = captureContext();
    const next = (value: T): void => subscriber.next(value);
    return source.subscribe({
      next: (value) => context.runInAsyncScope(next, undefined, value),
      error: (error: unknown) => context.runInAsyncScope(() => subscriber.error(error)),
      complete: () => context.runInAsyncScope(() => subscriber.complete()),
    });
  });
}

/**
 * Like RxJS's `share`, but each subscriber is notified in its own async context. `source` must
 * notify in the context in which it was subscribed, which is the first subscriber's, so only later
 * subscribers need a context switch for each value.
 */
export function shareInContext<T>(source: Observable<T>): Observable<T> {
  const shared = source.pipe(share());
  let subscribers = 0;
  return defer(() => {
    const stream = subscribers++ === 0 ? shared : inSubscriberContext(shared);
    return stream.pipe(finalize(() => subscribers--));
  });
}

/** Passes a peer error to `handlePeerError`, and rethrows any other. */
function rethrowUnlessPeerError(error: unknown): void {
  if (!handlePeerError(error)) throw error;
}

/** Wraps an observer's handler, so that a peer error which it throws goes to `handlePeerError`. */
function guard<A>(handler: (value: A) => unknown, observer: object): (value: A) => void {
  // Only an async function's promise is caught: one that a plain function returns may be handled
  // elsewhere.
  if (types.isAsyncFunction(handler)) {
    return (value) =>
      void (handler.call(observer, value) as Promise<unknown>).catch(rethrowUnlessPeerError);
  }
  return (value) => {
    try {
      handler.call(observer, value);
    } catch (error) {
      rethrowUnlessPeerError(error);
    }
  };
}

function guardObserver<T>(observer: Partial<Observer<T>>): Partial<Observer<T>> {
  const { next, error, complete } = observer;
  return {
    next: next && guard(next, observer),
    error: error ? guard(error, observer) : rethrowUnlessPeerError,
    complete: complete && (guard(complete, observer) as () => void),
  };
}

/** The observer that the application passed to `subscribe`, keyed by the resulting subscription. */
const observers = new WeakMap<Subscription, Partial<Observer<never>>>();

/**
 * Returns whether the application's observer has a handler for `notification`. If an operator sits
 * in between, the observer is unknown, and the result is `true`.
 */
export function hasHandler(subscriber: Subscription, notification: 'error' | 'complete'): boolean {
  const observer = observers.get(subscriber);
  return observer === undefined || typeof observer[notification] === 'function';
}

/* eslint-disable @typescript-eslint/no-deprecated -- In RxJS 7 `pipe` keeps a subclass only through `lift`. */
class GuardedObservable<T> extends Observable<T> {
  override lift<R>(operator?: Operator<T, R>): Observable<R> {
    return Object.assign(new GuardedObservable<R>(), { source: this, operator });
  }

  override subscribe(
    first?: Partial<Observer<T>> | ((value: T) => void) | null,
    error?: ((error: unknown) => void) | null,
    complete?: (() => void) | null,
  ): Subscription {
    // An operator subscribes with a `Subscriber`, and passes errors on to the final observer.
    if (typeof first === 'object' && first !== null && 'unsubscribe' in first) {
      return super.subscribe(first);
    }
    const isObserver = typeof first === 'object' && first !== null;
    const observer = isObserver ? first : ({ next: first, error, complete } as Observer<T>);
    const subscription = super.subscribe(guardObserver(observer));
    observers.set(subscription, observer);
    return subscription;
  }
}
/* eslint-enable @typescript-eslint/no-deprecated */

/**
 * The operator that ends a public stream. A peer error goes to `handlePeerError`, instead of
 * ending the process, if the subscriber has no error handler or if a handler, async or not, throws
 * it.
 */
export function handlingPeerErrors<T>(source: Observable<T>): Observable<T> {
  return new GuardedObservable((subscriber) => source.subscribe(subscriber));
}
