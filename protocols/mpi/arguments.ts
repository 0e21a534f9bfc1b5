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
