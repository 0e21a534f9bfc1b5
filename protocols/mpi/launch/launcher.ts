/** What a job needs of whatever started its ranks. */
import { DatError } from '../../../dat/index.js';

export interface LauncherEvents {
  /** `cause` is the rest of a sentence that starts with "rank 2". */
  rankFailed(rank: number, cause: string): void;
  lost(error: DatError): void;
}

/** Runs on rank 0 alone, with the text of each rank. */
export type Combine = (texts: string[]) => string | Promise<string>;

/** It keeps the process alive only while a call is pending. Make one call at a time. */
export interface Launcher {
  readonly rank: number;
  /** It may be wrong until `start` has resolved. */
  readonly size: number;
  /** Whether `abort` tells the other ranks, and gives them time to end. If not, it kills them. */
  readonly announcesFailures: boolean;
  /** Whether another process prints the cause that is given to `abort`. */
  readonly printsCause: boolean;
  /** On rank 0, an address at which a rank on another host has reached it, if one is known. */
  readonly reachedAt?: string | undefined;
  /** What `start` is waiting for, as a clause for an error message. */
  readonly obstacle?: string | undefined;

  start(): Promise<void>;
  /**
   * Gathers a text from each rank, and resolves on every rank with what rank 0 makes of them. No
   * rank but rank 0 reads an entry for each rank, so the round trips do not grow as N².
   */
  exchange(text: string, combine: Combine): Promise<string>;
  barrier(): Promise<void>;
  finalize(): Promise<void>;
  /** Ends the job because `rank` has failed. With `isExiting`, the event loop will not run again. */
  abort(status: number, rank: number, cause: string, isExiting: boolean): void;
  /**
   * Present if `abort` would replace the job's exit status with that of the ranks that it kills, as
   * Slurm's does. It lets this process exit, without `finalize`, and leave the others running.
   */
  readonly leave?: (() => void) | undefined;
  /** Rejects every pending and later call. `abort` still works. */
  stop(error: DatError): void;
}

export type Launch = (events: LauncherEvents) => Launcher;

export const launcherGone = (cause?: unknown): DatError =>
  new DatError('DAT_ABORT', 'The launcher has gone', { cause });

/** The cause of a failure by `world.abort`. It carries the code, so no route needs a field for that. */
export const abortCause = (code: number): string => `called abort(${code})`;

/** The inverse of `abortCause`. Returns `undefined` for any other cause. */
export function abortCodeOf(cause: string): number | undefined {
  const code = Number(/^called abort\((\d+)\)$/.exec(cause)?.[1]);
  return code <= 255 ? code : undefined;
}
