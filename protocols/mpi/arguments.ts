/** Checks on the ranks and tags that callers give, and limits on how long they wait. */
import type { DatError, WaitOptions } from '../../dat/index.js';
import { checkWait, handled, Pending, WAIT_OPTIONS } from '../../runtime/pending.js';
import { invalidParameter, readOptions } from '../../support/arguments.js';
import { RankFailedError } from './errors.js';

const MAX_TAG = 2 ** 31 - 1;

const isIndex = (value: unknown): value is number =>
  typeof value === 'number' && (value | 0) === value && value >= 0;

/** An `undefined` is refused like anything else: it is what a wrong index into a list gives. */
export function checkRank(name: string, rank: unknown, size: number): number {
  if (isIndex(rank) && rank < size) return rank | 0;
  throw invalidParameter(name, `a rank from 0 to ${size - 1}`, rank);
}

/** For the calls that carry messages, which read each option once: it makes no copy or list. */
export function checkNames<T extends object>(
  call: string,
  options: T,
  known: readonly (keyof T & string)[],
): void {
  if (typeof options !== 'object' || options === null) readOptions(call, options, known);
  for (const name in options) {
    let index = 0;
    while (index < known.length && known[index] !== name) index++;
    if (index === known.length && Object.hasOwn(options, name)) {
      readOptions(call, options, known);
    }
  }
}

export function checkTag(name: string, tag: unknown): number {
  if (isIndex(tag)) return tag | 0;
  throw invalidParameter(name, `an integer from 0 to ${MAX_TAG}`, tag);
}

/** A plain copy of the options that limit a wait, if there are any. It needs `checkWait`. */
export function limitsOf({ timeout, signal }: WaitOptions): WaitOptions | undefined {
  return timeout === undefined && signal === undefined ? undefined : { timeout, signal };
}

/** The end of a job rejects every call at once, and a program can be awaiting only one. */
export function refusal(error: unknown): Promise<never> {
  const promise = Promise.reject(error as Error);
  return error instanceof RankFailedError ? handled(promise) : promise;
}

/** The result of a call that involves no other rank. A loop of those still yields to the event loop. */
export function immediate<T>(result: T): Promise<T> {
  const pending = new Pending<T>();
  pending.resolve(result);
  return pending.promise;
}

export const isFromALimit = (error: unknown): boolean =>
  ['DAT_TIMEOUT_EXPIRED', 'DAT_ABORT'].includes((error as DatError)?.code);

/** What a call has started, as far as a timeout can still do something about it. */
export interface Errand {
  readonly isSettled: boolean;
  /** Says whether it was called off, as if it had never been made. */
  cancel(error: DatError): boolean;
}

/** What to do with a timeout that the program does not handle. */
type OnUnhandled = ((error: DatError) => void) | undefined;

/** Ends a wait early. What cannot be called off goes on, as the error's `completion`. */
export function limit<T>(
  what: string,
  completion: Promise<T>,
  options: WaitOptions,
  onUnhandled: OnUnhandled,
  errand?: Errand,
): Promise<T> {
  const limited = Pending.watched<T>(false);
  limited.limit(what, options, (error) => {
    if (errand?.isSettled) return;
    if (!errand?.cancel(error)) Object.assign(error, { completion });
    limited.rejectExpired(error, onUnhandled);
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

/** For a call that ends something, and cannot be called off. */
export function limitEnd(
  name: string,
  options: WaitOptions,
  onUnhandled: OnUnhandled,
  end: () => Promise<void>,
): Promise<void> {
  try {
    const limits = limitsOf(readOptions(name, options, WAIT_OPTIONS));
    if (limits === undefined) return end();
    checkWait(name, limits);
    return limit(name, end(), limits, onUnhandled);
  } catch (error) {
    return refusal(error);
  }
}
