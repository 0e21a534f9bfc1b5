/** Checks on ranks, tags, lists and option names. */
import { checkInteger, invalidParameter, readOptions } from '../../support/arguments.js';
import { isTypedArray } from './values.js';

const MAX_TAG = 2 ** 31 - 1;

const isIndex = (value: unknown): value is number =>
  typeof value === 'number' && (value | 0) === value && value >= 0;

/** Checks a rank. `undefined` is refused, since it usually comes from a bad index into a list. */
export function checkRank(name: string, rank: unknown, size: number): number {
  if (isIndex(rank) && rank < size) return rank | 0;
  throw invalidParameter(name, `a rank from 0 to ${size - 1}`, rank);
}

/** Throws unless `options` is an object that has only known names. */
export type NameCheck = (call: string, options: object) => void;

/**
 * Returns a check that refuses unknown options, as `readOptions` does, but allocates nothing: it calls
 * that only to throw its error. It is for calls that read each option only once. The first three of
 * `known` should be the usual ones, since V8 folds those.
 */
export function nameCheck(known: readonly string[]): NameCheck {
  const [first, second = first, third = first] = known;
  const checkRare = (call: string, options: object, name?: string): void => {
    if (name === undefined || (!known.includes(name) && Object.hasOwn(options, name))) {
      readOptions(call, options, known as never[]);
    }
  };
  return (call, options) => {
    if (typeof options !== 'object' || options === null) checkRare(call, options);
    for (const name in options) {
      if (name !== first && name !== second && name !== third) checkRare(call, options, name);
    }
  };
}

export function checkTag(name: string, tag: unknown): number {
  if (isIndex(tag)) return tag | 0;
  throw invalidParameter(name, `an integer from 0 to ${MAX_TAG}`, tag);
}

/** Returns a copy of a list of integers, which may be a typed array. */
export function checkIntegers(
  name: string,
  list: unknown,
  length: number | undefined,
  min: number,
  max: number,
): number[] {
  const isArray = Array.isArray(list) || isTypedArray(list);
  const count = isArray ? list.length : undefined;
  if (count === undefined || count !== (length ?? count)) {
    const rule = `an array of ${length === undefined ? '' : `${length} `}integers`;
    throw invalidParameter(name, rule, list);
  }
  const entries = list as ArrayLike<unknown>;
  return Array.from({ length: count }, (_, i) =>
    checkInteger(`${name}[${i}]`, entries[i], min, max),
  );
}

/** Copies a list before any entry is used, since an entry's getter may change the list. */
export const entriesOf = (list: readonly unknown[], length: number): unknown[] =>
  Array.from({ length }, (_, index) => list[index]);
