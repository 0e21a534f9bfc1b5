/**
 * The three ways to reach a rank's part of a window. All the ranks of a window use the same one,
 * since the atomics of a device need not be atomic with respect to a processor's.
 *
 *                      put and get     atomics                  accumulate
 *     MappedAccess     copies          `Atomics`                by atomics, or under a mutex
 *     RdmaAccess       RDMA            the adapter's            by atomics, or under a mutex
 *     ServedAccess     RDMA            requests to the target   requests to the target
 */
import type { Coroutine } from '../../../runtime/coroutine.js';
import type { TypedArray } from '../values.js';
import type { Update } from './update.js';

/** The two areas of a rank's part. Their numbers are wire format. */
export const enum Area {
  data,
  /** The 64-bit words of the rank's locks: see lock.ts. */
  control,
}

export const WORD_SIZE = 8;

/** Runs a step while no other rank accumulates on the same part. */
export type Exclusively = (step: Coroutine<void>) => Coroutine<void>;

/**
 * Positions are in bytes, and the caller guarantees that the ranges are inside their area. An array
 * `isPrivate` if the application cannot reach it during the operation.
 */
export interface Access {
  /** The size of the data. */
  readonly size: number;
  /** Returns when the bytes are in place. */
  write(at: number, source: TypedArray, isPrivate: boolean): Coroutine<void>;
  read(area: Area, at: number, sink: TypedArray, isPrivate: boolean): Coroutine<void>;
  /**
   * Adds each of `operands` to a word or, with `compares`, swaps it in. The words are consecutive,
   * at most `MAX_ATOMICS`, and each is atomic by itself. Returns their old values, unsigned.
   */
  atomics(
    area: Area,
    at: number,
    operands: readonly bigint[],
    compares?: readonly bigint[],
  ): Coroutine<bigint[]>;
  update(update: Update, exclusively: Exclusively): Coroutine<void>;
}

export const MAX_ATOMICS = 128;
