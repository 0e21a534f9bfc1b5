/** Promises that keep the process alive, and that a timeout or a signal can end. */
import { noop } from 'rxjs';
import { invalidParameter, readOptions } from '../support/arguments.js';
import { DatError } from '../support/errors.js';
import { Deadline } from './deadline.js';
import { engine } from './engine.js';
import { isPeerError, markReported, markPeerError, WatchedPromise } from './peer-errors.js';
import { nextMicrotask } from './timers.js';

export interface WaitOptions {
  /** Milliseconds to wait before failing with `DAT_TIMEOUT_EXPIRED`. */
  readonly timeout?: number;
  /** Fails the wait with `DAT_ABORT`, whose `cause` is the signal's reason. */
  readonly signal?: AbortSignal;
}

/** `instanceof` would fail where a library such as zone.js has replaced the global `Promise`. */
export function isPromise<T>(outcome: T | Promise<T>): outcome is Promise<T> {
  return typeof (outcome as Partial<Promise<T>> | null | undefined)?.then === 'function';
}

export const WAIT_OPTIONS = ['timeout', 'signal'] as const;

/** Longer delays overflow Node's timers, which then fire at once. */
export const MAX_TIMEOUT = 2 ** 31 - 1;

const UNMADE = new Promise<never>(noop);

/** Stops a rejection that nobody awaits from ending the process. */
export function handled<T>(promise: Promise<T>): Promise<T> {
  promise.catch(noop);
  return promise;
}

/**
 * Returns a rejected promise for an error that a call's checks threw. A closed handle counts as a
 * peer error. A peer error is rejected through `engine.settle`, so that a loop which retries the
 * call cannot starve the event loop.
 */
export function rejection(error: unknown): Promise<never> {
  if (error instanceof DatError && error.code === 'DAT_INVALID_HANDLE') markPeerError(error);
  if (!isPeerError(error)) return Promise.reject(error as Error);
  engine.wake();
  return WatchedPromise.create((_, reject) => engine.settle(reject, error));
}

function aborted(what: string, signal: AbortSignal): DatError {
  return new DatError('DAT_ABORT', `${what} was aborted`, { cause: signal.reason });
}

/** Throws if the options are malformed, or the signal has fired already. */
export function checkWait(what: string, { timeout, signal }: WaitOptions): void {
  if (timeout !== undefined && timeout !== Infinity) {
    if (typeof timeout !== 'number' || !(timeout >= 0 && timeout <= MAX_TIMEOUT)) {
      throw invalidParameter('timeout', `from 0 to ${MAX_TIMEOUT} ms, or Infinity`, timeout);
    }
  }
  if (signal === undefined) return;
  if (!(signal instanceof AbortSignal)) throw invalidParameter('signal', 'an AbortSignal', signal);
  if (signal.aborted) throw aborted(what, signal);
}

/** Checks the options of a call that takes only `timeout` and `signal`. Returns a plain copy. */
export function checkWaitOnly(call: string, given: WaitOptions): WaitOptions {
  const options = readOptions(call, given, WAIT_OPTIONS);
  checkWait(`The ${call}`, options);
  return options;
}

// The waits that each signal aborts. They share one listener, because Node warns when a signal has
// more than ten, and searches its listeners linearly.
const abortables = new WeakMap<AbortSignal, Set<() => void>>();

/** Returns the actions that run when the signal fires. Delete one that is no longer wanted. */
export function abortablesOf(signal: AbortSignal): Set<() => void> {
  const known = abortables.get(signal);
  if (known !== undefined) return known;
  const waits = new Set<() => void>();
  abortables.set(signal, waits);
  signal.addEventListener('abort', () => waits.forEach((abort) => abort()), { once: true });
  return waits;
}

/**
 * A promise with its resolvers, for a wait that has no limit. Unlike a `Pending` it takes no constructor
 * call, which is slow where V8 does not inline it.
 */
export interface Resolvers<T> {
  promise: Promise<T>;
  fulfil: (value: T) => void;
  fail: (error: DatError) => void;
  /** What `engine.lateFulfilment` fulfils it with. */
  result: T | undefined;
}

/** The executor is so short that V8 always inlines it. */
function capture<T>(into: Resolvers<T>): Promise<T> {
  return new Promise((fulfil, fail) => {
    into.fulfil = fulfil;
    into.fail = fail;
  });
}

/** Holds the engine. Fulfil the promise and release the hold, or pass both to `Pending.of`. */
export function createResolvers<T>(): Resolvers<T> {
  const resolvers: Resolvers<T> = {
    promise: UNMADE,
    fulfil: noop,
    fail: noop,
    result: undefined,
  };
  resolvers.promise = capture(resolvers);
  engine.hold();
  return resolvers;
}

/** It is a number, because V8 tests one faster than a field that is `true`. */
const enum State {
  unheld,
  /** It keeps the process alive. */
  held,
  settled,
}

/**
 * A promise with its resolvers. It keeps the process alive until it settles. The promise is made on
 * first use, since one whose result is already known costs much less.
 */
export class Pending<T> {
  private made: Promise<T> | undefined = undefined;
  private fulfil: ((value: T) => void) | undefined = undefined;
  private fail: ((error: DatError) => void) | undefined = undefined;
  /** The result, once there is one. */
  result: T | undefined = undefined;
  rejection: { readonly error: unknown } | undefined = undefined;
  private observer: (() => void) | undefined = undefined;
  private stopWatching: (() => void) | undefined = undefined;
  private state = State.unheld;

  /** With `awaited` false the process is not kept alive until `wanted()` is called. */
  constructor(
    awaited = true,
    private readonly isWatched = false,
  ) {
    if (isWatched) void this.makePromise();
    if (awaited) this.hold();
  }

  get promise(): Promise<T> {
    return (this.made ??= this.isSettled ? engine.resolved(this.result as T) : this.makePromise());
  }

  private makePromise(): Promise<T> {
    const executor = (resolve: (value: T) => void, reject: (error: DatError) => void): void => {
      this.fulfil = resolve;
      this.fail = reject;
    };
    return (this.made = this.isWatched ? WatchedPromise.create(executor) : new Promise(executor));
  }

  /**
   * Creates a `Pending` with a `WatchedPromise`. Use it for a wait that can fail while its
   * connection stays up, as on a timeout, so that an unhandled failure is noticed.
   */
  static watched<T>(awaited = true): Pending<T> {
    return new Pending<T>(awaited, true);
  }

  /** Takes over a promise, and its hold on the engine. */
  static of<T>({ promise, fulfil, fail }: Resolvers<T>): Pending<T> {
    const pending = new Pending<T>(false);
    pending.made = promise;
    pending.fulfil = fulfil;
    pending.fail = fail;
    pending.state = State.held;
    return pending;
  }

  get isSettled(): boolean {
    return this.state === State.settled;
  }

  /** Returns the promise, and from now on keeps the process alive until it settles. */
  wanted(): Promise<T> {
    this.hold();
    return this.promise;
  }

  /**
   * For the library's own waits, which must not depend on microtasks: calls `observer` from inside
   * `resolve` or `reject`, unless this has settled already. A rejection then counts as handled.
   */
  observe(observer: () => void): void {
    const { observer: earlier } = this;
    if (this.rejection !== undefined) void handled(this.promise);
    if (this.isSettled) return;
    if (earlier === undefined) this.observer = observer;
    else {
      this.observer = () => {
        earlier();
        observer();
      };
    }
  }

  /** Keeps the process alive until this has settled. */
  hold(): void {
    if (this.state !== State.unheld) return;
    this.state = State.held;
    engine.hold();
  }

  /** Calls `expire` if the timeout passes or the signal fires first. See also `checkWait`. */
  limit(what: string, { timeout, signal }: WaitOptions, expire: (error: DatError) => void): void {
    let deadline: Deadline | undefined;
    if (timeout !== undefined && timeout !== Infinity) {
      deadline = Deadline.after(timeout, () =>
        expire(new DatError('DAT_TIMEOUT_EXPIRED', `${what} timed out after ${timeout} ms`)),
      );
    }
    const abort = (): void => signal && expire(aborted(what, signal));
    if (signal !== undefined) abortablesOf(signal).add(abort);
    this.stopWatching = () => {
      deadline?.cancel();
      if (signal !== undefined) abortablesOf(signal).delete(abort);
    };
  }

  /** Runs `action` just before the handlers of the promise. Settle the promise right after. */
  beforeHandlers(action: () => void): void {
    engine.settle(nextMicrotask, action);
  }

  resolve(value: T): void {
    if (!this.finish()) return;
    this.result = value;
    if (this.fulfil !== undefined) engine.settle(this.fulfil, value);
    this.observer?.();
  }

  /**
   * Rejects the promise. A peer error never becomes an unhandled rejection: a watched promise
   * passes it to `handlePeerError` if nobody handles it, and a plain promise is marked as handled.
   */
  reject(error: DatError): void {
    const { promise } = this;
    if (!this.finish()) return;
    this.rejection = { error };
    if (this.observer !== undefined) void handled(promise);
    else if (!this.isWatched && isPeerError(error)) {
      void handled(promise);
      this.beforeHandlers(() => markReported(error));
    }
    // The engine must be awake to make a loop of calls that fail at once yield to the event loop.
    engine.wake();
    engine.settle(this.fail as (error: DatError) => void, error);
    this.observer?.();
  }

  /** Marks `error` as a peer error, so that it cannot end the process, and rejects with it. */
  rejectHandled(error: DatError): void {
    this.reject(markPeerError(error));
  }

  /** Rejects with the error from `limit`. A timeout counts as a peer error; an abort does not. */
  rejectExpired(error: DatError, onUnhandled?: (error: DatError) => void): void {
    this.reject(error.code === 'DAT_TIMEOUT_EXPIRED' ? markPeerError(error, onUnhandled) : error);
  }

  /**
   * Like `rejectExpired`, for an operation that has begun and cannot be cancelled. Returns
   * `outcome`, which the caller settles with the operation's real result, and whose promise is
   * `error.completion`. If `outcome` is watched, its failure counts as reported only once the
   * application has awaited it.
   */
  rejectInFlight(
    error: DatError,
    onUnhandled?: (error: DatError) => void,
    outcome = new Pending<T>(false),
  ): Pending<T> {
    if (!outcome.isWatched) void handled(outcome.promise);
    // The getter makes `outcome` keep the process alive. It is not enumerable, so that logging the
    // error does not call it.
    Object.defineProperty(error, 'completion', { get: () => outcome.wanted() });
    this.rejectExpired(error, onUnhandled);
    return outcome;
  }

  private finish(): boolean {
    const { state } = this;
    if (state === State.settled) return false;
    this.state = State.settled;
    this.stopWatching?.();
    if (state === State.held) engine.release();
    return true;
  }
}
