/** IPv4 and IPv6 socket addresses, between their text and their C form. */
import { isIPv4 } from 'node:net';
import { canonical } from '../../support/ip.js';
import { array, struct, u16, u32, u64, u8 } from '../layout.js';
import { Scratch } from '../memory/memory.js';
import { lazyLibrary } from '../native.js';
import { AF_INET, AF_INET6 } from './libc.js';

const sockaddrIn = struct('struct sockaddr_in', {
  sin_family: u16,
  sin_port: u16,
  sin_addr: u32,
  sin_zero: array(u8, 8),
});

const sockaddrIn6 = struct('struct sockaddr_in6', {
  sin6_family: u16,
  sin6_port: u16,
  sin6_flowinfo: u32,
  sin6_addr: array(u32, 4),
  sin6_scope_id: u32,
});

export const sockaddrStorage = struct('struct sockaddr_storage', {
  ss_family: u16,
  _rest: array(u64, 15),
});

const resolver = lazyLibrary(null, {
  inet_pton: 'int inet_pton(int, const char *, uintptr_t)',
  if_nametoindex: 'uint32_t if_nametoindex(const char *)',
});

export interface IpAddress {
  /** Numeric, with `%scope` after a link-local IPv6 address. */
  readonly address: string;
  readonly port: number;
}

export function familyOf(address: string): number {
  return isIPv4(address) ? AF_INET : AF_INET6;
}

/** Returns a network interface's index, or 0 if there is no such interface. */
export function interfaceIndex(name: string): number {
  return resolver().if_nametoindex(name);
}

/**
 * Returns a `sockaddr_in` or a `sockaddr_in6`. The caller guarantees that the address is numeric.
 */
export function encodeSocketAddress({ address, port }: IpAddress): Scratch {
  const family = familyOf(address);
  const encoded = new Scratch(family === AF_INET ? sockaddrIn.size : sockaddrIn6.size);
  encoded.view.setUint16(sockaddrIn.at.sin_family, family, true);
  encoded.view.setUint16(sockaddrIn.at.sin_port, port);
  const [host, scope = ''] = address.split('%');
  const offset = family === AF_INET ? sockaddrIn.at.sin_addr : sockaddrIn6.at.sin6_addr;
  resolver().inet_pton(family, host, encoded.address + offset);
  if (scope !== '') {
    const index = /^\d+$/.test(scope) ? Number(scope) : interfaceIndex(scope);
    encoded.view.setUint32(sockaddrIn6.at.sin6_scope_id, index, true);
  }
  return encoded;
}

/** An IP address as the 16 bytes of a GID, into which IPv4 is mapped. */
export function encodeGid(address: string): Buffer {
  const host = isIPv4(address) ? `::ffff:${address}` : address;
  const { bytes } = encodeSocketAddress({ address: host, port: 0 });
  return Buffer.from(bytes.subarray(sockaddrIn6.at.sin6_addr, sockaddrIn6.at.sin6_scope_id));
}

/** Reads a `struct sockaddr`. An IPv4 address mapped into IPv6 comes back as IPv4. */
export function decodeSocketAddress(view: DataView, offset = 0): IpAddress {
  const port = view.getUint16(offset + sockaddrIn.at.sin_port);
  if (view.getUint16(offset + sockaddrIn.at.sin_family, true) === AF_INET) {
    const start = view.byteOffset + offset + sockaddrIn.at.sin_addr;
    return { address: new Uint8Array(view.buffer, start, 4).join('.'), port };
  }
  const address = formatIpv6(view, offset + sockaddrIn6.at.sin6_addr);
  const scope = view.getUint32(offset + sockaddrIn6.at.sin6_scope_id, true);
  return { address: scope === 0 ? address : `${address}%${scope}`, port };
}

/** Formats 16 address bytes as IPv6 text, or as dotted IPv4 if they hold a mapped IPv4 address. */
export function formatIpv6(view: DataView, offset: number): string {
  const groups = Array.from({ length: 8 }, (_, i) => view.getUint16(offset + 2 * i).toString(16));
  return canonical(groups.join(':'));
}
