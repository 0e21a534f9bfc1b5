/**
 * Errors that a peer or a close can cause. A caller that handles one sees an ordinary rejection.
 * One that nobody handles goes to its connection, and not to the process.
 */
import { nextMicrotask, nextImmediate } from './timers.js';

interface Disposition {
  onUnhandled: (() => void) | undefined;
  wasReported: boolean;
}

const dispositions = new WeakMap<object, Disposition>();
const dispositionOf = (error: unknown): Disposition | undefined =>
  dispositions.get(error as object);

/**
 * Marks an error as one that must not end the process. `onUnhandled` breaks the connection with it,
 * and is omitted for an error which reports that the connection has already ended.
 */
export function markPeerError<E extends Error>(error: E, onUnhandled?: (error: E) => void): E {
  const disposition = dispositionOf(error) ?? { onUnhandled: undefined, wasReported: false };
  if (onUnhandled !== undefined) disposition.onUnhandled = () => onUnhandled(error);
  dispositions.set(error, disposition);
  return error;
}

export const isPeerError = (error: unknown): boolean => dispositionOf(error) !== undefined;

/** Breaks the connection of a peer error that nobody handled. Returns `false` for any other error. */
export function handlePeerError(error: unknown): boolean {
  // `using` joins the error of a block with that of its disposal.
  if (error instanceof Error && 'suppressed' in error && 'error' in error) {
    return handlePeerError(error.suppressed) && handlePeerError(error.error);
  }
  const disposition = dispositionOf(error);
  disposition?.onUnhandled?.();
  return disposition !== undefined;
}

/**
 * Runs `action` once the promises that a peer error is about to reject have been handled, by the
 * application or by `handlePeerError`. A `WatchedPromise` decides a turn of the event loop after its rejection, and one that is
 * derived from it rejects some microtasks later, so this waits for two turns.
 */
export function afterPeerErrorsHandled(action: () => void): void {
  nextImmediate(() => nextImmediate(action));
}

/** Records that the application has received this error, so that disposal need not throw it again. */
export function markReported(error: unknown): void {
  const disposition = dispositionOf(error);
  if (disposition !== undefined) disposition.wasReported = true;
}

export const wasReported = (error: unknown): boolean => dispositionOf(error)?.wasReported === true;

const ignore = (): undefined => undefined;

type Executor<T> = (resolve: (value: T) => void, reject: (error: unknown) => void) => void;

/**
 * A promise that knows whether anyone has awaited or chained it. If it rejects with a peer error
 * and nobody has by the next turn of the event loop, `handlePeerError` gets it. The same holds for the
 * promises that `then`, `catch` and `finally` derive from it. It costs about twice a native promise.
 */
export class WatchedPromise<T> extends Promise<T> {
  #isObserved = false;
  #error: unknown = undefined;

  /** A derived promise watches only for its `parent`'s error: any other is its handler's own. */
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
    void super.then(undefined, ignore);
    this.#isObserved = wasObserved;
    this.#error = error;
    // This microtask runs just before the handlers, so the error is not marked as reported any sooner.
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
