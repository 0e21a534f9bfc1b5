/** What this thread's RDS has done since it was loaded. */
export class Counters {
  /** Messages sent for the first time, and sent again on a new link. */
  sent = 0;
  retransmitted = 0;
  /** Messages queued for a socket, discarded as repeats, and discarded for want of a socket. */
  received = 0;
  duplicates = 0;
  unbound = 0;
  /** Messages that `cancel` or `close` forgot before they were acknowledged. */
  cancelled = 0;
  /** Sends that found the port congested, and that found the send buffer full. */
  congestedSends = 0;
  blockedSends = 0;
  /** Notifications that were dropped because too many were unread. */
  lostNotifications = 0;
  /** Links that came up, links that went down, and attempts that failed. */
  connects = 0;
  disconnects = 0;
  failedConnects = 0;
  /** Requests to connect that met an attempt of our own. */
  races = 0;
  /** Requests to connect that were refused for want of memory or of room under `maxConnections`. */
  refusedConnects = 0;
  peerRestarts = 0;
  deviceRemovals = 0;
  deviceReturns = 0;
  /** Bad input, each of which dropped a link or refused one. */
  badChecksums = 0;
  badLengths = 0;
  badFragments = 0;
  badVersions = 0;
  badHandshakes = 0;
  /** Links dropped because a peer sent past the `congestionAllowance`. */
  overruns = 0;
}

export const counters = new Counters();

/** Something that a peer must not do. It costs that peer its link. */
export class Violation extends Error {
  constructor(
    readonly counter: Extract<keyof Counters, `bad${string}` | 'overruns'>,
    message: string,
  ) {
    super(message);
  }
}
