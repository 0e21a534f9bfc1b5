/**
 * Peer errors: those that a peer or a close can cause. A caller that handles one sees an ordinary
 * rejection. If nobody handles it, it at most breaks its connection, and never ends the process.
 */
import { noop } from 'rxjs';
import { nextMicrotask, nextImmediate } from './timers.js';

/** What to do if a peer error goes unhandled, and whether the application has received it. */
interface Disposition {
  onUnhandled: (() => void) | undefined;
  wasReported: boolean;
}

const dispositions = new WeakMap<object, Disposition>();
const dispositionOf = (error: unknown): Disposition | undefined =>
  dispositions.get(error as object);

/**
 * Marks an error as a peer error, which must not end the process. `onUnhandled` runs if the
 * application does not handle the error, usually to break the connection. Omit it if the connection
 * has already ended.
 */
export function markPeerError<E extends Error>(error: E, onUnhandled?: (error: E) => void): E {
  const disposition = dispositionOf(error) ?? { onUnhandled: undefined, wasReported: false };
  if (onUnhandled !== undefined) disposition.onUnhandled = () => onUnhandled(error);
  dispositions.set(error, disposition);
  return error;
}

export const isPeerError = (error: unknown): boolean => dispositionOf(error) !== undefined;

/**
 * Runs the `onUnhandled` action of a peer error that nobody handled. Returns `false` if `error` is
 * not a peer error.
 */
export function handlePeerError(error: unknown): boolean {
  // A `SuppressedError` from `using` wraps two errors: the block's and the disposal's.
  if (error instanceof Error && 'suppressed' in error && 'error' in error) {
    return handlePeerError(error.suppressed) && handlePeerError(error.error);
  }
  const disposition = dispositionOf(error);
  disposition?.onUnhandled?.();
  return disposition !== undefined;
}

/**
 * Runs `action` once a peer error that is about to reject promises has been handled, by the
 * application or by `handlePeerError`. That takes two turns of the event loop: a `WatchedPromise`
 * looks for a handler one turn after it rejects, and a promise derived from it rejects some
 * microtasks later.
 */
export function afterPeerErrorsHandled(action: () => void): void {
  nextImmediate(() => nextImmediate(action));
}

/** Records that the application has received this error, so that disposal need not rethrow it. */
export function markReported(error: unknown): void {
  const disposition = dispositionOf(error);
  if (disposition !== undefined) disposition.wasReported = true;
}

export const wasReported = (error: unknown): boolean => dispositionOf(error)?.wasReported === true;

type Executor<T> = (resolve: (value: T) => void, reject: (error: unknown) => void) => void;

/**
 * A promise that tracks whether it has been awaited or chained. If it rejects with a peer error and
 * is still unobserved on the next turn of the event loop, the error goes to `handlePeerError`. The
 * promises that `then`, `catch` and `finally` derive from it do the same. It costs about twice as
 * much as a native promise.
 */
export class WatchedPromise<T> extends Promise<T> {
  #isObserved = false;
  #error: unknown = undefined;

  /**
   * Creates a watched promise. One that is derived from `parent` watches only for the parent's
   * error: any other error came from its own handler, and is an ordinary rejection.
   */
  static create<T>(executor: Executor<T>, parent?: WatchedPromise<unknown>): WatchedPromise<T> {
    let settlers!: Parameters<Executor<T>>;
    const promise = new WatchedPromise<T>((...both) => (settlers = both));
    const [resolve, reject] = settlers;
    executor(resolve, (error) => {
      if (isPeerError(error) && (parent === undefined || parent.#error === error)) {
        promise.#watch(error);
      }
      reject(error);
    });
    return promise;
  }

  get isObserved(): boolean {
    return this.#isObserved;
  }

  override then<A = T, B = never>(
    onFulfilled?: ((value: T) => A | PromiseLike<A>) | null,
    onRejected?: ((error: unknown) => B | PromiseLike<B>) | null,
  ): Promise<A | B> {
    const derived = super.then(onFulfilled, onRejected);
    return WatchedPromise.create((resolve, reject) => void derived.then(resolve, reject), this);
  }

  #watch(error: unknown): void {
    const wasObserved = this.#isObserved;
    void super.then(undefined, noop);
    this.#isObserved = wasObserved;
    this.#error = error;
    // If the promise has handlers, the error counts as reported from the microtask just before they
    // run, and no sooner.
    if (wasObserved) nextMicrotask(() => markReported(error));
    else if (dispositionOf(error)?.onUnhandled)
      nextImmediate(() => this.#isObserved || handlePeerError(error));
  }

  static {
    // `await` and `then` both read `constructor`, so this getter detects both. It returns `Promise`
    // so that `await` does not wrap the promise in another.
    void Object.defineProperty(this.prototype, 'constructor', {
      get(this: object): PromiseConstructor {
        if (#isObserved in this) {
          this.#isObserved = true;
          markReported(this.#error);
        }
        return Promise;
      },
    });
  }
}
