/** Checks on ranks, tags and option names. */
import { invalidParameter, readOptions } from '../../support/arguments.js';

const MAX_TAG = 2 ** 31 - 1;

const isIndex = (value: unknown): value is number =>
  typeof value === 'number' && (value | 0) === value && value >= 0;

/** Checks a rank. `undefined` is refused, since it usually comes from a bad index into a list. */
export function checkRank(name: string, rank: unknown, size: number): number {
  if (isIndex(rank) && rank < size) return rank | 0;
  throw invalidParameter(name, `a rank from 0 to ${size - 1}`, rank);
}

/** Whether `options` is an object with no other names than these. It is quicker than `checkNames`. */
export function hasOnlyNames(
  options: unknown,
  first: string,
  second: string,
  third = second,
): boolean {
  if (typeof options !== 'object' || options === null) return false;
  for (const name in options) if (name !== first && name !== second && name !== third) return false;
  return true;
}

/**
 * Refuses unknown options, as `readOptions` does, but allocates nothing: it calls that only to
 * throw its error. It is for the point-to-point calls, which read each option only once.
 */
export function checkNames<T extends object>(
  call: string,
  options: T,
  known: readonly (keyof T & string)[],
): void {
  if (typeof options !== 'object' || options === null) readOptions(call, options, known);
  // Names mostly come in the order of `known`, so each search starts after the last match.
  let next = 0;
  for (const name in options) {
    if (next < known.length && known[next++] === name) continue;
    for (next = 0; next < known.length && known[next] !== name;) next++;
    if (next++ === known.length && Object.hasOwn(options, name)) readOptions(call, options, known);
  }
}

export function checkTag(name: string, tag: unknown): number {
  if (isIndex(tag)) return tag | 0;
  throw invalidParameter(name, `an integer from 0 to ${MAX_TAG}`, tag);
}
