import { Scratch } from '../../ffi/memory/memory.js';
import type { Cursor } from './cursor.js';

export const ATOMIC_SIZE = 8;

let atomicResult: Scratch | undefined;

/** Returns an atomic's old value as a block to copy from. The next call overwrites the block. */
export function atomicResultBlock(value: bigint): Scratch {
  atomicResult ??= new Scratch(ATOMIC_SIZE);
  atomicResult.view.setBigUint64(0, value, true);
  return atomicResult;
}

/**
 * Fetch-and-add, or compare-and-swap if `compare` is given; atomic across threads and processes.
 * Returns the old value, or `undefined` if the target is not aligned.
 */
export function applyAtomic(
  { block: { bytes }, offset }: Cursor,
  operand: bigint,
  compare: bigint | undefined,
): bigint | undefined {
  const at = bytes.byteOffset + offset;
  if (at % ATOMIC_SIZE !== 0) return undefined;
  const word = new BigUint64Array(bytes.buffer, at, 1);
  return compare === undefined
    ? Atomics.add(word, 0, operand)
    : Atomics.compareExchange(word, 0, compare, operand);
}

/** Describes a misaligned atomic for an error message, given the address that the peer sent. */
export function describeMisaligned(addressLow: number): string {
  return addressLow % ATOMIC_SIZE === 0
    ? 'an atomic operation on a zero-based region whose memory here is not aligned to 8 bytes'
    : 'a misaligned atomic operation';
}
