import type { DatError } from '../../dat/index.js';
import { warnOfUnhandled } from '../../runtime/unhandled.js';

/** The totals of this thread since the module was loaded, like those of `rds-info -c`. */
export interface Counters {
  /** Messages sent for the first time. */
  readonly sent: number;
  /** Messages sent again on a new link. */
  readonly retransmitted: number;
  /** Messages delivered to a socket. */
  readonly received: number;
  /** Messages discarded as duplicates. */
  readonly duplicates: number;
  /** Messages discarded because no socket was bound to their port. */
  readonly unbound: number;
  /**
   * Messages dropped by `cancel`, `close` or `maxConnections`, and answers to unreachable pingers.
   */
  readonly cancelled: number;
  /** Sends that found the destination port congested. */
  readonly congestedSends: number;
  /** Sends that found the send buffer full. */
  readonly blockedSends: number;
  /** Notifications that were dropped because too many were unread. */
  readonly lostNotifications: number;
  /** Errors that a peer can cause, such as a timeout or a refused send, which nobody handled. */
  readonly unhandledErrors: number;
  /** Links that were established. */
  readonly connects: number;
  /** Established links that went down. */
  readonly disconnects: number;
  /** Attempts at a link that failed. */
  readonly failedConnects: number;
  /** Requests to connect that arrived while this side was dialling the same peer. */
  readonly races: number;
  /** Requests to connect that were refused for want of memory or of room under `maxConnections`. */
  readonly refusedConnects: number;
  readonly peerRestarts: number;
  readonly deviceRemovals: number;
  readonly deviceReturns: number;
  /** Each `bad…` counter counts one kind of malformed input, which drops or rejects a link. */
  readonly badChecksums: number;
  readonly badLengths: number;
  readonly badFragments: number;
  readonly badVersions: number;
  readonly badHandshakes: number;
  /** Links dropped because a peer sent past the `congestionAllowance`. */
  readonly overruns: number;
}

export const counters: Record<keyof Counters, number> = {
  sent: 0,
  retransmitted: 0,
  received: 0,
  duplicates: 0,
  unbound: 0,
  cancelled: 0,
  congestedSends: 0,
  blockedSends: 0,
  lostNotifications: 0,
  unhandledErrors: 0,
  connects: 0,
  disconnects: 0,
  failedConnects: 0,
  races: 0,
  refusedConnects: 0,
  peerRestarts: 0,
  deviceRemovals: 0,
  deviceReturns: 0,
  badChecksums: 0,
  badLengths: 0,
  badFragments: 0,
  badVersions: 0,
  badHandshakes: 0,
  overruns: 0,
};

/** A peer's breach of the protocol. It drops or rejects that peer's link, and raises `counter`. */
export class Violation extends Error {
  constructor(
    readonly counter: Extract<keyof Counters, `bad${string}` | 'overruns'>,
    message: string,
  ) {
    super(message);
  }
}

/**
 * Counts and warns of a peer error that the application did not handle. Unlike the other protocols,
 * RDS does not break the connection: other sockets share it, and it would only reconnect.
 */
export function reportUnhandled(error: DatError, destination?: string): void {
  counters.unhandledErrors++;
  warnOfUnhandled(error, destination);
}
