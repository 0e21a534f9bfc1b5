/** The arguments of a window's calls. */
import type { WaitOptions } from '../../../dat/index.js';
import { WAIT_OPTIONS } from '../../../runtime/pending.js';
import type { BuiltInOperator } from '../collectives/kernels.js';
import type { TypedArray } from '../values.js';

export interface WindowOptions extends WaitOptions {
  /**
   * The ranks to connect to now, so that no first operation on them needs their event loop: those
   * on this host, which is the default, or all. If any rank asks for all, all connect.
   */
  readonly connect?: 'host' | 'all';
  /**
   * Has every rank map every part, which `dataOf` returns: MPI_Win_allocate_shared. All the ranks
   * must ask for it, and be on one host.
   */
  readonly shared?: boolean;
}

export interface PutOptions extends WaitOptions {
  /** The target. With `null`, which is MPI_PROC_NULL, the call does nothing. */
  readonly to: number | null;
  /** The first element in that rank's part of the window; 0 by default. */
  readonly offset?: number;
}

export interface GetOptions<T = TypedArray> extends WaitOptions {
  /** The target. With `null`, which is MPI_PROC_NULL, the result is empty. */
  readonly from: number | null;
  readonly offset?: number;
  /** How many elements. By default, enough to fill `into`, or else all from `offset` on. */
  readonly length?: number;
  readonly into?: T;
  /**
   * Reads each element atomically with respect to accumulates, and in order with this rank's own:
   * MPI_Get_accumulate with MPI_NO_OP.
   */
  readonly atomic?: boolean;
}

export interface FetchAccumulateOptions<T = TypedArray> extends PutOptions {
  /** Where to put the old elements. It may be `data`. */
  readonly into?: T;
}

export interface AtomicOptions extends WaitOptions {
  /** The rank that has the element. */
  readonly at: number;
  readonly offset?: number;
}

export interface LockOptions extends WaitOptions {
  /** Lets other ranks hold shared locks at the same time: MPI_LOCK_SHARED. */
  readonly shared?: boolean;
}

/** A built-in operator, or `'replace'`, which is MPI_REPLACE. */
export type AccumulateOperator = BuiltInOperator | 'replace';

/** A typed array with the same element type as `T`, over any kind of buffer. */
export type Alike<T extends TypedArray> = Extract<TypedArray, Pick<T, typeof Symbol.toStringTag>>;

export const WINDOW_OPTIONS = ['connect', 'shared', ...WAIT_OPTIONS] as const;
export const PUT = ['to', 'offset', ...WAIT_OPTIONS] as const;
export const GET = ['from', 'offset', 'length', 'into', 'atomic', ...WAIT_OPTIONS] as const;
export const FETCH = ['into', ...PUT] as const;
export const ATOMIC = ['at', 'offset', ...WAIT_OPTIONS] as const;
export const LOCK = ['shared', ...WAIT_OPTIONS] as const;
