import type { DatError } from '../../dat/index.js';
import { warnOfUnhandled } from '../../runtime/unhandled.js';

/** The totals of this thread since the module was loaded, like those of `rds-info -c`. */
export interface Counters {
  /** Messages sent for the first time, and sent again on a new link. */
  readonly sent: number;
  readonly retransmitted: number;
  /**
   * Messages queued for a socket, discarded as duplicates, and discarded since no socket had the
   * port.
   */
  readonly received: number;
  readonly duplicates: number;
  readonly unbound: number;
  /**
   * Messages dropped by `cancel`, `close` or `maxConnections`, and answers to unreachable pingers.
   */
  readonly cancelled: number;
  /** Sends that found the port congested, and that found the send buffer full. */
  readonly congestedSends: number;
  readonly blockedSends: number;
  /** Notifications that were dropped because too many were unread. */
  readonly lostNotifications: number;
  /** Errors that a peer can cause, such as a timeout or a refused send, which nobody handled. */
  readonly unhandledErrors: number;
  /** Links that came up, links that went down, and attempts that failed. */
  readonly connects: number;
  readonly disconnects: number;
  readonly failedConnects: number;
  /** Requests to connect that arrived while this side was dialling the same peer. */
  readonly races: number;
  /** Requests to connect that were refused for want of memory or of room under `maxConnections`. */
  readonly refusedConnects: number;
  readonly peerRestarts: number;
  readonly deviceRemovals: number;
  readonly deviceReturns: number;
  /** Bad input, each of which dropped a link or refused one. */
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
 * Counts and warns of a peer error that the application did not handle. Other layers break the
 * connection, which would end nothing here: sockets share it, and it would reconnect.
 */
export function reportUnhandled(error: DatError, destination?: string): void {
  counters.unhandledErrors++;
  warnOfUnhandled(error, destination);
}
