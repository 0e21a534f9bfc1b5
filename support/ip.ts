/** What can be told from the text of an IP address. The caller guarantees that it is one. */
import { isIPv4, SocketAddress } from 'node:net';

/** One spelling for each address, with no scope; an IPv4 address mapped into IPv6 becomes IPv4. */
export function canonical(address: string): string {
  const [host] = address.split('%');
  if (isIPv4(host)) return host;
  const short = new SocketAddress({ address: host, family: 'ipv6' }).address;
  return short.replace(/^::ffff:(?=\d+\.)/, '');
}

const matches = (pattern: RegExp) => (address: string) => pattern.test(canonical(address));

export const isLoopback = matches(/^(127\.|::1$)/);
export const isWildcard = matches(/^(0\.0\.0\.0|::)$/);
export const isLinkLocal = matches(/^fe[89ab].:/);
export const isMulticast = matches(/^(22[4-9]\.|23\d\.|ff[\da-f]{2}:)/);

/** The entry of `addresses` that is the same as `wanted`. */
export function findAddress(addresses: readonly string[], wanted: string): string | undefined {
  return addresses.find((address) => canonical(address) === canonical(wanted));
}
