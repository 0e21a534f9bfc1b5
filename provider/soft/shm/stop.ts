import type { REFUSALS } from './format.js';

/** Thrown to end a connection from deep inside it. The message is a clause for a person. */
export class Stop extends Error {
  constructor(
    message: string,
    /** The status for the peer's request that is being served, if that is at fault. */
    readonly refusal?: (typeof REFUSALS)[number],
  ) {
    super(message);
  }
}

export function violation(what: string): Stop {
  return new Stop(`the peer put ${what} in shared memory`);
}

export function detachedMemory(): Stop {
  return new Stop('the buffer of a posted region was detached');
}
