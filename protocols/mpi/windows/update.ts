/** One accumulate, and the two ways to apply it: by a kernel, or by 64-bit atomics. */
import type { Coroutine } from '../../../runtime/coroutine.js';
import { bytesOf, checkChoice } from '../../../support/arguments.js';
import { checkOperatorSuits, kernelFor, OPERATOR_NAMES } from '../collectives/kernels.js';
import { allocate, holdsBigInts, Type, type TypedArray, viewOf } from '../values.js';
import { type Access, Area, MAX_ATOMICS, WORD_SIZE } from './access.js';
import type { AccumulateOperator } from './options.js';

export const ACCUMULATE_OPERATORS: readonly AccumulateOperator[] = ['replace', ...OPERATOR_NAMES];

/** Its arrays are the library's own, and have the window's type. */
export interface Update {
  readonly operator: AccumulateOperator | 'no-op';
  readonly type: Type;
  /** The position and the size of the elements, in bytes. */
  readonly at: number;
  readonly size: number;
  /** Absent for `'no-op'`. */
  readonly operand: TypedArray | undefined;
  /** Where to put the old elements, if they are wanted. */
  readonly old: TypedArray | undefined;
}

export function checkOperator(operator: unknown, type: Type): AccumulateOperator {
  const name = checkChoice('operator', operator, ACCUMULATE_OPERATORS);
  if (name !== 'replace') checkOperatorSuits(name, type);
  return name;
}

/** `size` bytes of an array from its byte `start`, as an array of this type. */
export const sliceOf = (type: Type, array: TypedArray, start: number, size: number): TypedArray =>
  viewOf(type, array.buffer, array.byteOffset + start, size);

/** Cuts an update into pieces of at most `limit` bytes. */
export function* piecesOf(update: Update, limit: number): Generator<Update> {
  const { operator, type, at, operand, old } = update;
  if (update.size <= limit) {
    yield update;
    return;
  }
  for (let done = 0; done < update.size; done += limit) {
    const size = Math.min(limit, update.size - done);
    yield {
      operator,
      type,
      at: at + done,
      size,
      operand: operand && sliceOf(type, operand, done, size),
      old: old && sliceOf(type, old, done, size),
    };
  }
}

/** Applies an update to its elements, which no one else may be changing. */
export function applyUpdate({ operator, type, operand, old }: Update, elements: TypedArray): void {
  if (old !== undefined) bytesOf(old).set(bytesOf(elements));
  if (operator === 'no-op' || operand === undefined) return;
  if (operator === 'replace') bytesOf(elements).set(bytesOf(operand));
  else kernelFor(operator, type)(elements, elements, operand);
}

/** Whether an update is at most one batch of fetch-and-adds, and so is posted all at once. */
export const isOneBatch = ({ operator, type, size }: Update): boolean =>
  holdsBigInts(type) &&
  (operator === 'sum' || operator === 'no-op') &&
  size <= MAX_ATOMICS * WORD_SIZE;

const wordsOf = (array: TypedArray): BigUint64Array =>
  sliceOf(Type.bigUint64, array, 0, array.byteLength) as BigUint64Array;

/**
 * Applies an update to 64-bit integers with one atomic or more for each. It takes no mutex, so that
 * `fetchAdd` and `compareSwap` need none either.
 */
export function* updateByAtomics(access: Access, update: Update): Coroutine<void> {
  for (const piece of piecesOf(update, MAX_ATOMICS * WORD_SIZE)) {
    const { at, size, operand, old } = piece;
    const words = isOneBatch(piece)
      ? yield* access.atomics(Area.data, at, [...wordsOf(operand ?? allocate(piece.type, size))])
      : yield* swapAll(access, piece);
    if (old !== undefined) wordsOf(old).set(words);
  }
}

/** Swaps in the results for a plain read of the elements, and retries each that has changed since. */
function* swapAll(access: Access, update: Update): Coroutine<bigint[]> {
  const guess = allocate(update.type, update.size);
  yield* access.read(Area.data, update.at, guess, true);
  const expected = [...wordsOf(guess)];
  const found = yield* swapResults(access, update, expected);
  if (found.every((word, i) => word === expected[i])) return found;
  for (const [i, element] of [...piecesOf(update, WORD_SIZE)].entries()) {
    while (found[i] !== expected[i]) {
      expected[i] = found[i];
      [found[i]] = yield* swapResults(access, element, [expected[i]]);
    }
  }
  return found;
}

function swapResults(access: Access, update: Update, expected: bigint[]): Coroutine<bigint[]> {
  const results = BigUint64Array.from(expected);
  applyUpdate({ ...update, old: undefined }, sliceOf(update.type, results, 0, update.size));
  return access.atomics(Area.data, update.at, [...results], expected);
}
