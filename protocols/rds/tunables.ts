import { MAX_TIMEOUT } from '../../runtime/pending.js';
import { checkBoolean, checkInteger, readOptions } from '../../support/arguments.js';

/**
 * Settings for all of this thread's sockets, like the `net.rds` sysctls. Link settings affect only
 * links that are made afterwards. The value after each semicolon is the default.
 */
export interface Tunables {
  /** The size of a link's send ring, in frames of 4160 registered bytes; 128. */
  readonly sendRing: number;
  /** The size of a link's receive ring, in frames of 4160 registered bytes; 128. */
  readonly receiveRing: number;
  /** The QP's `retry_cnt`: how many times a lost packet is resent before the link is dropped; 7. */
  readonly retryCount: number;
  /** Milliseconds that one attempt to connect may take; 10,000. */
  readonly connectTimeout: number;
  /** The shortest wait, in milliseconds, before connecting again or reopening a lost device; 1. */
  readonly reconnectMinDelay: number;
  /**
   * The longest such wait, in milliseconds; 1000. The wait to connect is random, under a ceiling
   * that doubles from the minimum to this. A link that stays up this long resets the ceiling.
   */
  readonly reconnectMaxDelay: number;
  /** The most connections that one local address keeps; 1024. */
  readonly maxConnections: number;
  /** Unacknowledged bytes that all sockets together can have for one connection; 64 MiB. */
  readonly connectionSendLimit: number;
  /**
   * Bytes beyond `receiveBufferSize` that a congested socket still accepts; 32 MiB. A peer that
   * sends more loses its link.
   */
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
  checkBoolean('answerPings', next.answerPings);
  Object.assign(tunables, next);
  return next;
}
