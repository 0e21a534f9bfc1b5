/** Checks on the ranks and tags that callers give, and limits on how long they wait. */
import type { DatError, WaitOptions } from '../../dat/index.js';
import { checkWait, handled, invalidParameter, Pending } from '../../dat/support.js';
import { RankFailedError } from './errors.js';

const MAX_TAG = 2 ** 31 - 1;

export const WAIT_OPTIONS = ['timeout', 'signal'] as const;

const isIndex = (value: unknown): value is number =>
  typeof value === 'number' && (value | 0) === value && value >= 0;

/** An `undefined` is refused like anything else: it is what a wrong index into a list gives. */
export function checkRank(name: string, rank: unknown, size: number): number {
  if (isIndex(rank) && rank < size) return rank | 0;
  throw invalidParameter(name, `a rank from 0 to ${size - 1}`, rank);
}

export function checkTag(name: string, tag: unknown): number {
  if (isIndex(tag)) return tag | 0;
  throw invalidParameter(name, `an integer from 0 to ${MAX_TAG}`, tag);
}

/** Says whether the options limit the wait. It throws if they are malformed, or the signal has fired. */
export function isLimited(what: string, options: WaitOptions): boolean {
  if (options.timeout === undefined && options.signal === undefined) return false;
  checkWait(what, options);
  return true;
}

/** The end of a job rejects every call at once, and a program can be awaiting only one. */
export function refusal(error: unknown): Promise<never> {
  const promise = Promise.reject(error as Error);
  return error instanceof RankFailedError ? handled(promise) : promise;
}

/** What a call has started, as far as a timeout can still do something about it. */
export interface Errand {
  readonly isSettled: boolean;
  /** Says whether it was called off, as if it had never been made. */
  cancel(error: DatError): boolean;
}

/** Ends a wait early. What cannot be called off goes on, as the error's `completion`. */
export function limit<T>(
  what: string,
  completion: Promise<T>,
  options: WaitOptions,
  errand?: Errand,
): Promise<T> {
  const limited = new Pending<T>(false);
  limited.limit(what, options, (error) => {
    if (errand?.isSettled) return;
    limited.reject(errand?.cancel(error) ? error : Object.assign(error, { completion }));
  });
  completion.then(
    (value) => limited.resolve(value),
    (error: unknown) => {
      if (error instanceof RankFailedError) limited.rejectHandled(error);
      else limited.reject(error as DatError);
    },
  );
  return limited.promise;
}
