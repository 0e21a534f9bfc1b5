import { MAX_TIMEOUT } from '../../runtime/pending.js';
import { checkInteger, invalidParameter, readOptions } from '../../support/arguments.js';

/**
 * Settings for all of this thread's sockets, like the `net.rds` sysctls. Those of a link apply to
 * later links.
 */
export interface Tunables {
  /** The sizes of a link's send and receive rings, in frames; 128 each. A frame locks 4160 bytes. */
  readonly sendRing: number;
  readonly receiveRing: number;
  /** How often an RDMA device repeats a lost packet before the link is dropped; 7. */
  readonly retryCount: number;
  /** Milliseconds that one attempt to connect may take; 10,000. */
  readonly connectTimeout: number;
  /**
   * The wait between attempts is random, under a ceiling that doubles from 1 ms to 1000 ms. A link
   * that lasts for the maximum resets the ceiling. They also pace the reopening of a lost device.
   */
  readonly reconnectMinDelay: number;
  readonly reconnectMaxDelay: number;
  /** Connections that peers can make a local address keep; 1024. */
  readonly maxConnections: number;
  /** Unacknowledged bytes that all sockets together can have for one connection; 64 MiB. */
  readonly connectionSendLimit: number;
  /** Bytes that a congested socket still takes in; 32 MiB. Past that, the sender loses its link. */
  readonly congestionAllowance: number;
  /** Regions that the sockets of a local address can have open to peers; 4096. */
  readonly maxRegions: number;
  /** Whether messages to port 0 are answered; `true`. */
  readonly answerPings: boolean;
}

const MIB = 1 << 20;

export const tunables: Tunables = {
  sendRing: 128,
  receiveRing: 128,
  retryCount: 7,
  connectTimeout: 10_000,
  reconnectMinDelay: 1,
  reconnectMaxDelay: 1000,
  maxConnections: 1024,
  connectionSendLimit: 64 * MIB,
  congestionAllowance: 32 * MIB,
  maxRegions: 4096,
  answerPings: true,
};

const RANGES: Record<Exclude<keyof Tunables, 'answerPings'>, [min: number, max: number]> = {
  sendRing: [8, 16384],
  receiveRing: [8, 16384],
  retryCount: [0, 7],
  connectTimeout: [1, MAX_TIMEOUT],
  reconnectMinDelay: [1, MAX_TIMEOUT],
  reconnectMaxDelay: [1, MAX_TIMEOUT],
  maxConnections: [1, MIB],
  connectionSendLimit: [1, Number.MAX_SAFE_INTEGER],
  congestionAllowance: [MIB, Number.MAX_SAFE_INTEGER],
  maxRegions: [0, MIB],
};

/** Changes tunables, all or none, and returns the current values of all of them. */
export function configure(changes: Partial<Tunables> = {}): Tunables {
  const given = readOptions('configure', changes, Object.keys(tunables) as (keyof Tunables)[]);
  const next = { ...tunables, ...given };
  for (const [name, [min, max]] of Object.entries(RANGES)) {
    checkInteger(name, next[name as keyof Tunables], min, max);
  }
  checkInteger('reconnectMinDelay', next.reconnectMinDelay, 1, next.reconnectMaxDelay);
  if (typeof next.answerPings !== 'boolean') {
    throw invalidParameter('answerPings', 'true or false', next.answerPings);
  }
  Object.assign(tunables, next);
  return next;
}
