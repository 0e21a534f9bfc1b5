/** The promises that calls return, and how `timeout` and `signal` end a wait for one. */
import type { DatError, WaitOptions } from '../../dat/index.js';
import { checkWait, handled, Pending, WAIT_OPTIONS } from '../../runtime/pending.js';
import { readOptions } from '../../support/arguments.js';
import { RankFailedError, withAwaitHint } from './errors.js';

/** An operation that has been started and may still be cancelled: MPI_Request. */
export interface Request {
  readonly isSettled: boolean;
  /** Returns whether the operation was cancelled before it had any effect: MPI_Cancel. */
  cancel(error: DatError): boolean;
}

/** Called with a timeout that the application has not handled. */
type OnUnhandled = ((error: DatError) => void) | undefined;

/**
 * How long `await using` waits for the other ranks. If its block threw, which disposal cannot tell,
 * they may never reach their own close, and an unlimited wait would hide the error for ever.
 */
export const DISPOSAL_LIMITS: WaitOptions = Object.freeze({ timeout: 10_000 });

/** Copies `timeout` and `signal`, if either is given. The caller must still call `checkWait`. */
export function limitsOf({ timeout, signal }: WaitOptions): WaitOptions | undefined {
  return timeout === undefined && signal === undefined ? undefined : { timeout, signal };
}

export const isTimeoutOrAbort = (error: unknown): boolean =>
  ['DAT_TIMEOUT_EXPIRED', 'DAT_ABORT'].includes((error as DatError)?.code);

/**
 * The promise of a call whose checks threw. A job's failure is marked as handled, since it rejects
 * every call at once and the application can be awaiting only one.
 */
export function rejectedCall(error: unknown): Promise<never> {
  const promise = Promise.reject(withAwaitHint(error) as Error);
  return error instanceof RankFailedError ? handled(promise) : promise;
}

/**
 * Returns a promise that settles like `operation`, or rejects if the timeout passes or the signal
 * fires first. `request` is then cancelled if it can be. Otherwise the operation goes on, and
 * `error.completion` has its outcome.
 */
export function limitWait<T>(
  what: string,
  operation: Promise<T>,
  options: WaitOptions,
  onUnhandled: OnUnhandled,
  request?: Request,
): Promise<T> {
  const wait = Pending.watched<T>(false);
  let outcome = wait;
  wait.limit(what, options, (error) => {
    if (request?.isSettled) return;
    if (request?.cancel(error)) wait.rejectExpired(error, onUnhandled);
    else outcome = wait.rejectInFlight(error, onUnhandled);
  });
  operation.then(
    (value) => outcome.resolve(value),
    (error: unknown) => {
      if (error instanceof RankFailedError) outcome.rejectHandled(error);
      else outcome.reject(error as DatError);
    },
  );
  return wait.promise;
}

/**
 * Checks the options of `close` or `finalize`, and starts it. A timeout or an abort ends only the
 * wait, not the operation.
 */
export function limitClose(
  name: string,
  options: WaitOptions,
  onUnhandled: OnUnhandled,
  close: () => Promise<void>,
): Promise<void> {
  try {
    const limits = limitsOf(readOptions(name, options, WAIT_OPTIONS));
    if (limits === undefined) return close();
    checkWait(name, limits);
    return limitWait(name, close(), limits, onUnhandled);
  } catch (error) {
    return rejectedCall(error);
  }
}
