/** Checks on the ranks and tags that callers give, and limits on how long they wait. */
import type { DatError, WaitOptions } from '../../dat/index.js';
import { checkOptions, checkWait, handled, invalidParameter, Pending } from '../../dat/support.js';
import { WAIT_OPTIONS } from '../../dat/support.js';
import { RankFailedError } from './errors.js';

const MAX_TAG = 2 ** 31 - 1;

const isIndex = (value: unknown): value is number =>
  typeof value === 'number' && (value | 0) === value && value >= 0;

/** An `undefined` is refused like anything else: it is what a wrong index into a list gives. */
export function checkRank(name: string, rank: unknown, size: number): number {
  if (isIndex(rank) && rank < size) return rank | 0;
  throw invalidParameter(name, `a rank from 0 to ${size - 1}`, rank);
}

/** `checkOptions` for the calls that carry messages: it makes no list of the keys. */
export function checkNames<T extends object>(
  call: string,
  options: T,
  known: readonly (keyof T & string)[],
): void {
  if (typeof options !== 'object' || options === null) checkOptions(call, options, known);
  for (const name in options) {
    let index = 0;
    while (index < known.length && known[index] !== name) index++;
    if (index === known.length) checkOptions(call, options, known);
  }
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

/** Whether a call that had begun failed because something ended: the job, a rank or a communicator. */
export function isFromAnEnd(error: unknown): boolean {
  const codes = ['DAT_CONNECTION_EVENT_DISCONNECTED', 'DAT_INVALID_STATE'];
  return error instanceof RankFailedError || codes.includes((error as DatError)?.code);
}

export const isFromALimit = (error: unknown): boolean =>
  ['DAT_TIMEOUT_EXPIRED', 'DAT_ABORT'].includes((error as DatError)?.code);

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
      if (isFromAnEnd(error)) limited.rejectHandled(error as DatError);
      else limited.reject(error as DatError);
    },
  );
  return limited.promise;
}

/** For a call that ends something, and cannot be called off. */
export function limitEnd(
  name: string,
  options: WaitOptions,
  end: () => Promise<void>,
): Promise<void> {
  try {
    checkOptions(name, options, WAIT_OPTIONS);
    return isLimited(name, options) ? limit(name, end(), options) : end();
  } catch (error) {
    return refusal(error);
  }
}
