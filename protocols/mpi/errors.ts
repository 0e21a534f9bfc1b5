import { writeSync } from 'node:fs';
import { inspect } from 'node:util';
import { DatError } from '../../dat/index.js';

const MAX_DESCRIPTION_LENGTH = 500;

/**
 * One rank has failed, which ends the job, as under MPI_ERRORS_ARE_FATAL. Every call that was
 * waiting, and every later one, rejects with this error.
 */
export class RankFailedError extends DatError {
  /** The rank, in the world, that failed first. */
  readonly rank: number;
  readonly #description: string;

  /** @internal The description may come from a peer, so it is cut short and made printable. */
  constructor(rank: number, description: string, cause?: unknown) {
    const plain = description
      .slice(0, MAX_DESCRIPTION_LENGTH)
      .replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]+/gu, ' ');
    super('DAT_CONNECTION_EVENT_BROKEN', `The job has failed: rank ${rank} ${plain}`, { cause });
    this.rank = rank;
    this.#description = plain;
  }

  /** @internal What the rank did, as the rest of a sentence that starts with "rank 2". */
  get description(): string {
    return this.#description;
  }

  static {
    this.prototype.name = 'RankFailedError';
  }
}

/** The error for a message from another rank that the protocol does not allow. */
export function protocolViolation(detail: string): DatError {
  return new DatError('DAT_DTO_ERR_BAD_RESPONSE', detail);
}

/** The error for an array whose buffer was detached or resized while a call was using it. */
export function lostMemory(): DatError {
  const message = 'An array was transferred or resized before the call that uses it had resolved';
  return new DatError('DAT_INVALID_PARAMETER', message);
}

/** Returns a copy of an error, whose message starts with the call and the peer that it concerns. */
export const withContext = (context: string, { code, message }: DatError): DatError =>
  new DatError(code, `${context}: ${message}`);

const MAX_LISTED = 4;

/** Describes the first few items for a message, and counts the rest. */
export function listOf<T>(items: readonly T[], describeItem: (item: T) => string): string {
  const listed = items.slice(0, MAX_LISTED).map(describeItem).join(', ');
  return items.length > MAX_LISTED ? `${listed} and ${items.length - MAX_LISTED} more` : listed;
}

/** How the argument checks and the codec show a promise, also one that is inside a value. */
const SHOWN_PROMISE = /\bPromise \{|<Promise>|\[(object )?Promise]/;

/** If an argument was refused because it is or holds a promise, this adds the likely cause. */
export function withAwaitHint(error: unknown): unknown {
  if (!(error instanceof DatError) || error.code !== 'DAT_INVALID_PARAMETER') return error;
  const { code, message, cause } = error;
  if (!SHOWN_PROMISE.test(message)) return error;
  return new DatError(code, `${message.replace(/\.$/, '')}; is an await missing?`, { cause });
}

export function describe(error: unknown): string {
  return error instanceof Error ? `${error.name}: ${error.message}` : inspect(error);
}

export function printError(line: string): void {
  try {
    writeSync(process.stderr.fd, `${line}\n`);
  } catch {
    // The launcher has exited, which closed the other end of stderr.
  }
}
