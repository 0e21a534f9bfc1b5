import type { Cursor } from './cursor.js';

/**
 * Adds `operand`, or with `compare` swaps it in, atomically also for other threads and processes.
 * Returns the old value, or nothing if the target is not aligned.
 */
export function applyAtomic(
  { block: { bytes }, offset }: Cursor,
  operand: bigint,
  compare: bigint | undefined,
): bigint | undefined {
  const at = bytes.byteOffset + offset;
  if (at % BigUint64Array.BYTES_PER_ELEMENT !== 0) return undefined;
  const word = new BigUint64Array(bytes.buffer, at, 1);
  return compare === undefined
    ? Atomics.add(word, 0, operand)
    : Atomics.compareExchange(word, 0, compare, operand);
}
