/**
 * Listeners' socket names, and the greeting: the one packet that each side sends to set up a
 * connection. Numbers are little-endian.
 *
 *     0         2      4               32             40     104   168
 *     | version | kind | seven `WORDS` | nonceAddress | from | to  | private data ...
 */
import { randomInt } from 'node:crypto';
import { isIP, isIPv4 } from 'node:net';
import { networkInterfaces } from 'node:os';
import { takeName } from '../../../ffi/libc/unix-socket.js';
import { canonical, isLoopback } from '../../../support/ip.js';
import type { SocketAddress } from '../../attributes.js';
import { MAX_PRIVATE_DATA, MAX_READS } from '../limits.js';
import { VERSION } from './format.js';

const FIRST_PORT = 1024;
const LAST_PORT = 32767;
const PORT_ATTEMPTS = 64;

/**
 * A `reject` comes from the application. A `decline` comes from the link, and makes the connecting
 * side try the next link.
 */
const KINDS = ['request', 'accept', 'reject', 'decline'] as const;

export interface Greeting {
  readonly kind: (typeof KINDS)[number];
  /** The sender's process id, in its own PID namespace. */
  readonly pid: number;
  /** The kernel's id of the sender's thread, in that namespace. */
  readonly thread: number;
  /** The number by which the sender's `Directory` names the queue pair's protection domain. */
  readonly domain: number;
  /** The number by which that directory names the sender's queue pair. */
  readonly queuePair: number;
  readonly maxReadsIn: number;
  readonly maxReadsOut: number;
  readonly port: number;
  /** The address of `Control.nonce` in the sender's process. */
  readonly nonceAddress: number;
  /** The sender's IP address. */
  readonly from: string;
  /** The IP address of the other side, as the sender names it. */
  readonly to: string;
  readonly privateData: Uint8Array;
}

const WORDS = [
  'pid',
  'thread',
  'domain',
  'queuePair',
  'maxReadsIn',
  'port',
  'maxReadsOut',
] as const;
const ADDRESS_SIZE = 64;
const At = { version: 0, kind: 2, words: 4, nonceAddress: 32, from: 40, to: 104, privateData: 168 };

/** One byte more than the longest valid greeting, so that an oversized one can be detected. */
export const GREETING_BUFFER_SIZE = At.privateData + MAX_PRIVATE_DATA + 1;

export function encodeGreeting(greeting: Greeting): Uint8Array {
  const bytes = Buffer.alloc(At.privateData + greeting.privateData.length);
  bytes.writeUInt16LE(VERSION, At.version);
  bytes.writeUInt16LE(KINDS.indexOf(greeting.kind), At.kind);
  WORDS.forEach((name, index) => bytes.writeInt32LE(greeting[name], At.words + 4 * index));
  bytes.writeDoubleLE(greeting.nonceAddress, At.nonceAddress);
  bytes.write(greeting.from, At.from, ADDRESS_SIZE, 'latin1');
  bytes.write(greeting.to, At.to, ADDRESS_SIZE, 'latin1');
  bytes.set(greeting.privateData, At.privateData);
  return bytes;
}

export function decodeGreeting(packet: Uint8Array): Greeting {
  const bytes = Buffer.from(packet);
  const malformed = (): Error => new Error('its greeting is malformed');
  if (bytes.length < At.privateData || bytes.length >= GREETING_BUFFER_SIZE) throw malformed();
  const kind = KINDS.at(bytes.readUInt16LE(At.kind));
  const [pid, thread, domain, queuePair, maxReadsIn, port, maxReadsOut] = WORDS.map((_, index) =>
    bytes.readInt32LE(At.words + 4 * index),
  );
  const nonceAddress = bytes.readDoubleLE(At.nonceAddress);
  const [from, to] = [At.from, At.to].map(
    (at) => bytes.toString('latin1', at, at + ADDRESS_SIZE).split('\0')[0],
  );
  if (bytes.readUInt16LE(At.version) !== VERSION || kind === undefined) throw malformed();
  const depths = [maxReadsIn, maxReadsOut];
  if (
    depths.some((depth) => depth < 0 || depth > MAX_READS) ||
    !Number.isSafeInteger(nonceAddress)
  ) {
    throw malformed();
  }
  if (port < 1 || port > 65535 || isIP(from) === 0 || isIP(to) === 0) throw malformed();
  const privateData = packet.slice(At.privateData);
  return {
    kind,
    pid,
    thread,
    domain,
    queuePair,
    maxReadsIn,
    maxReadsOut,
    port,
    nonceAddress,
    from,
    to,
    privateData,
  };
}

export function isOfThisHost(address: string): boolean {
  if (isLoopback(address)) return true;
  const entries = Object.values(networkInterfaces()).flat();
  return entries.some((entry) => entry !== undefined && canonical(entry.address) === address);
}

const prefix = (): string => `udapl/shm${VERSION}/${process.geteuid?.()}`;

/**
 * A listener's abstract Unix socket name. Like IP addresses, such names are private to a network
 * namespace.
 */
export function socketName({ address, port }: SocketAddress): string {
  return `${prefix()}/${port}/${canonical(address)}`;
}

/** The start of the names of a shared port's markers. Each ends with the number of its slot. */
export function markerPrefix(port: number): string {
  return `${prefix()}/${port}/slot/`;
}

/**
 * Picks a source port that is unique among this user's connections, by binding the socket to a name
 * that contains it. It is not a TCP port, and lies below Linux's ephemeral range.
 */
export function takePort(socket: number): number {
  for (let attempt = 0; attempt < PORT_ATTEMPTS; attempt++) {
    const port = randomInt(FIRST_PORT, LAST_PORT + 1);
    if (takeName(socket, `${prefix()}/from/${port}`)) return port;
  }
  throw new Error('no port is free');
}

/**
 * The socket names to try for this address, in the order in which TCP matches listeners: the exact
 * address, then the wildcards.
 */
export function namesFor({ address, port }: SocketAddress): string[] {
  const addresses = isIPv4(address) ? [address, '0.0.0.0', '::'] : [address, '::'];
  return addresses.map((each) => socketName({ address: each, port }));
}
