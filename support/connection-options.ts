/** Checks on the options that say where a connection goes, and how it is carried. */
import { isIP } from 'node:net';
import { checkInteger, invalidParameter, show } from './arguments.js';
import { DatError } from './errors.js';
import { canonical, isMulticast } from './ip.js';

/**
 * The transport parameters of one connection. `retryCount`, `rnrRetryCount` and `ackTimeout` apply
 * to InfiniBand and RoCE: iWARP and `soft` leave retransmission to TCP, and ignore them.
 */
export interface ConnectionParameters {
  /**
   * How often an unacknowledged packet is sent again, from 0 to 7, the default. The connecting
   * side's count holds for both, unless the accepting side gives one for itself.
   */
  readonly retryCount?: number;
  /**
   * How often *the peer* repeats a send that found no receive here. The default, 7, means for ever.
   */
  readonly rnrRetryCount?: number;
  /** The IP type of service, or traffic class, from 0 to 255. */
  readonly typeOfService?: number;
  /**
   * Milliseconds that this side waits for an acknowledgement, rounded up to 4.096 µs times a power
   * of two. By default it follows from the path.
   */
  readonly ackTimeout?: number;
  /**
   * Milliseconds of silence after which the TCP link of `soft` considers the peer's host dead;
   * 30000 by default. RDMA devices ignore it.
   */
  readonly keepAlive?: number;
}

export interface DialParameters extends ConnectionParameters {
  /** The adapter's IP address to connect from. By default, the one that suits the peer. */
  readonly localAddress?: string;
  /** The port to connect from. By default, a free one. */
  readonly localPort?: number;
}

export interface PrivateDataOptions {
  /**
   * Bytes for the peer, which go with the connection request or its answer. The limits are in
   * `attributes.maxPrivateData`.
   */
  readonly privateData?: ArrayBufferView;
}

export const PARAMETERS = [
  'retryCount',
  'rnrRetryCount',
  'typeOfService',
  'ackTimeout',
  'keepAlive',
] as const;
export const SOURCE = ['localAddress', 'localPort'] as const;

export const DEFAULT_CONNECT_TIMEOUT_MS = 30_000;
export const MAX_BACKLOG = 65535;

/** The longest ACK timeout that InfiniBand can express: 4.096 µs times 2 ** 31. */
const MAX_ACK_TIMEOUT_MS = 8_796_093;

function optional(name: string, value: unknown, max: number): number | undefined {
  return value === undefined ? undefined : checkInteger(name, value, 0, max);
}

export function checkParameters(options: ConnectionParameters): ConnectionParameters {
  const { ackTimeout, keepAlive } = options;
  const inRange = typeof ackTimeout === 'number' && ackTimeout > 0;
  if (ackTimeout !== undefined && !(inRange && ackTimeout <= MAX_ACK_TIMEOUT_MS)) {
    throw invalidParameter('ackTimeout', `above 0 and up to ${MAX_ACK_TIMEOUT_MS} ms`, ackTimeout);
  }
  return {
    retryCount: optional('retryCount', options.retryCount, 7),
    rnrRetryCount: optional('rnrRetryCount', options.rnrRetryCount, 7),
    typeOfService: optional('typeOfService', options.typeOfService, 255),
    ackTimeout,
    keepAlive: keepAlive === undefined ? undefined : checkKeepAlive(keepAlive),
  };
}

/**
 * Checks a keep-alive time in milliseconds. The bounds keep it within what TCP's keep-alive options
 * take: whole seconds, up to 32767.
 */
export function checkKeepAlive(value: unknown): number {
  return checkInteger('keepAlive', value, 1000, 2 ** 24);
}

export function checkSource(options: DialParameters): DialParameters {
  return {
    localAddress: checkLocalAddress('localAddress', options.localAddress),
    localPort: optional('localPort', options.localPort, 65535),
  };
}

export function checkLocalAddress(name: string, host: unknown): string | undefined {
  if (host === 'localhost') return '127.0.0.1';
  if (host === undefined || (typeof host === 'string' && isIP(host) !== 0)) return host;
  const message = `${name} must be an IP address of this machine, not ${show(host)}`;
  throw new DatError('DAT_INVALID_ADDRESS', message);
}

/**
 * Checks a peer's host and port. The host defaults to loopback. With `portless` the port may be
 * left out, and is then 0.
 */
export function checkTarget(
  target: { readonly host?: string; readonly port?: number },
  portless = false,
): {
  host: string;
  port: number;
} {
  const { host = '127.0.0.1' } = target;
  if (typeof host !== 'string' || host === '') {
    throw invalidParameter('host', 'an IP address or a host name', host);
  }
  if (portless && target.port === undefined) return { host, port: 0 };
  return { host, port: checkInteger('port', target.port, 1, 65535) };
}

/** Checks a multicast address, and returns its canonical form. */
export function checkGroup(group: unknown): string {
  if (typeof group === 'string' && isIP(group) !== 0 && isMulticast(group)) return canonical(group);
  const message = `A group must be a multicast address, such as 239.1.2.3, not ${show(group)}`;
  throw new DatError('DAT_INVALID_ADDRESS', message);
}
