import { inspect } from 'node:util';
import { DatError } from '../../dat/index.js';

const MAX_CAUSE = 500;

/** The job is over because of one rank. Every call that was waiting, or is made later, gets this. */
export class RankFailedError extends DatError {
  /** The rank, in the world, that failed first. */
  readonly rank: number;
  readonly #account: string;

  /** @internal The account may come from a peer. */
  constructor(rank: number, account: string, cause?: unknown) {
    const plain = account.slice(0, MAX_CAUSE).replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]+/gu, ' ');
    super('DAT_CONNECTION_EVENT_BROKEN', `The job has failed: rank ${rank} ${plain}`, { cause });
    this.rank = rank;
    this.#account = plain;
  }

  /** @internal It completes "rank 2 …". */
  get account(): string {
    return this.#account;
  }

  static {
    this.prototype.name = 'RankFailedError';
  }
}

/** What a peer sent breaks the protocol. */
export function violation(detail: string): DatError {
  return new DatError('DAT_DTO_ERR_BAD_RESPONSE', detail);
}

export function lostMemory(): DatError {
  const message = 'An array was transferred or resized before the call that uses it had resolved';
  return new DatError('DAT_INVALID_PARAMETER', message);
}

export function describe(error: unknown): string {
  return error instanceof Error ? `${error.name}: ${error.message}` : inspect(error);
}
