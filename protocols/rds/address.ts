/** The addresses of sockets and hosts, and the byte form that IP addresses have in the handshake. */
import { isIP, isIPv4 } from 'node:net';
import { DatError } from '../../dat/index.js';
import { show } from '../../support/arguments.js';
import { describePeer } from '../../support/host-names.js';
import { canonical, isMulticast, isWildcard } from '../../support/ip.js';

/**
 * A socket's address, like `sockaddr_in`. A received `Message` is also an `RdsAddress`, so pass it
 * to `send` to reply.
 */
export interface RdsAddress {
  /** A numeric IPv4 or IPv6 address. */
  readonly address: string;
  /** An RDS port. RDS ports are independent of TCP and UDP ports. */
  readonly port: number;
  /**
   * The rdma_cm port on which the host at `address` listens. By default, the same as this socket's.
   */
  readonly servicePort?: number;
}

/**
 * One end of a connection: an IP address, and the rdma_cm port (service port) on which it listens.
 */
export interface ServiceAddress {
  readonly address: string;
  readonly servicePort: number;
}

/** An `RdsAddress` with nothing left to a default. */
export interface FullAddress extends ServiceAddress {
  readonly port: number;
}

/** The remote end of a connection. Each type of service has its own connection. */
export interface Peer extends ServiceAddress {
  readonly typeOfService: number;
}

/** The rdma_cm port on which Linux listens: `RDS_PORT` for IPv4, and `RDS_CM_PORT` for IPv6. */
export const standardServicePort = (address: string): number => (isIPv4(address) ? 18634 : 16385);

export const describeService = ({ address, servicePort }: ServiceAddress): string =>
  describePeer(address, servicePort);

const BROADCAST = '255.255.255.255';

/** Throws unless the value is a numeric unicast address. Returns its canonical form. */
export function checkAddress(value: unknown): string {
  if (typeof value !== 'string' || isIP(value) === 0) {
    const message = `address must be a numeric IP address, not ${show(value)}; look a name up first`;
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }
  const address = canonical(value);
  if (!isWildcard(address) && !isMulticast(address) && address !== BROADCAST) return address;
  throw new DatError(
    'DAT_INVALID_PARAMETER',
    `RDS needs the address of one host, but ${address} is a wildcard, broadcast or multicast address`,
  );
}

/** Returns the 4 or 16 bytes of an IP address, which must be in canonical form. */
export function addressToBytes(address: string): Buffer {
  if (isIPv4(address)) return Buffer.from(address.split('.').map(Number));
  const [head, tail = Buffer.alloc(0)] = address.split('::').map((half) => {
    const parts = half.split(':').filter((part) => part !== '');
    return Buffer.concat(
      parts.map((part) =>
        isIPv4(part) ? addressToBytes(part) : Buffer.from(part.padStart(4, '0'), 'hex'),
      ),
    );
  });
  return Buffer.concat([head, Buffer.alloc(16 - head.length - tail.length), tail]);
}

export function addressFromBytes(bytes: Buffer): string {
  if (bytes.length === 4) return bytes.join('.');
  return canonical(bytes.toString('hex').replace(/.{4}(?!$)/g, '$&:'));
}
