import type { REMOTE_ERRORS } from './format.js';

/**
 * Why a connection ends. Ring handling throws it, and `ShmConnection` catches it. The message is a
 * clause for the user's error.
 */
export class Termination extends Error {
  constructor(
    message: string,
    /** The completion status for the peer's current request, if that request caused the error. */
    readonly remoteError?: (typeof REMOTE_ERRORS)[number],
  ) {
    super(message);
  }
}

export function violation(what: string): Termination {
  return new Termination(`the peer put ${what} in shared memory`);
}

export function detachedMemory(): Termination {
  return new Termination('the buffer of a posted region was detached');
}
