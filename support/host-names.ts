/** Resolves host names, and formats peers for error messages. */
import { lookup } from 'node:dns/promises';
import { isIP, isIPv6 } from 'node:net';
import { show } from './arguments.js';
import type { ConnectionEnd } from './connection-end.js';

export function describePeer(host: string, port: number): string {
  if (isIP(host) === 0) return `${show(host)} port ${port}`;
  return isIPv6(host) ? `[${host}]:${port}` : `${host}:${port}`;
}

/**
 * Returns every address of a host, alternating between IPv4 and IPv6, and starting with the family
 * of `localAddress`.
 */
export async function resolveAddresses(host: string, localAddress: string): Promise<string[]> {
  if (isIP(host) !== 0) return [host];
  const found = new Set((await lookup(host, { all: true })).map(({ address }) => address));
  const ofFamily = (isSame: boolean): string[] =>
    [...found].filter((address) => (isIPv6(address) === isIPv6(localAddress)) === isSame);
  const [same, other] = [ofFamily(true), ofFamily(false)];
  return [...same.flatMap((address) => [address, ...other.splice(0, 1)]), ...other];
}

/**
 * Returns one address of a host. It prefers the family of `localAddress`, which is the family that
 * listeners use by default.
 */
export async function resolveHost(host: string, localAddress: string): Promise<string> {
  return (await resolveAddresses(host, localAddress))[0];
}

/** How a connection attempt ends when its host name cannot be resolved. */
export function unknownHost(cause: unknown): ConnectionEnd {
  return { reason: 'unreachable', detail: 'the name has no address', cause };
}
