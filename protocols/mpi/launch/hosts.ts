/** Which host a rank is on, and at which of its addresses the other hosts can reach it. */
import { createHash } from 'node:crypto';
import { readlinkSync } from 'node:fs';
import { BlockList, isIP, isIPv4 } from 'node:net';
import { hostname } from 'node:os';
import { DatError } from '../../../dat/index.js';
import { show } from '../../../support/arguments.js';
import {
  findAddress,
  interfaceAddresses,
  isLinkLocal,
  isLoopback,
  isOnSubnetOf,
} from '../../../support/ip.js';
import { sourceAddressFor } from '../../../support/source-address.js';
import { readSystemFile } from '../../../support/system-files.js';

export const ADDRESS_VARIABLE = 'UDAPL_MPI_ADDRESS';
export const ADDRESS_ADVICE = `set ${ADDRESS_VARIABLE} to an interface or a subnet that the hosts share`;

const MAX_ADDRESSES = 32;
/** How many other hosts are compared with rank 0's subnets. */
const SAMPLED_HOSTS = 16;

const familyOf = (address: string): 'ipv4' | 'ipv6' => (isIPv4(address) ? 'ipv4' : 'ipv6');

/**
 * Equal for processes that share a loopback interface: those of one running kernel and one network
 * namespace. Host names repeat, so one is used only where /proc is missing.
 */
export function hostIdentity(): string {
  const kernel = readSystemFile('/proc/sys/kernel/random/boot_id') || hostname();
  let namespace;
  try {
    namespace = readlinkSync('/proc/self/ns/net');
  } catch {
    namespace = hostname();
  }
  return createHash('sha256').update(`${kernel} ${namespace}`).digest('base64url').slice(0, 16);
}

/** The addresses of this host that another might reach. */
export function outwardAddresses(): string[] {
  try {
    const isOutward = (address: string): boolean => !isLoopback(address) && !isLinkLocal(address);
    return interfaceAddresses().filter(isOutward).slice(0, MAX_ADDRESSES);
  } catch {
    // A sandbox may forbid the listing, which a job on one host does not need.
    return [];
  }
}

/** Returns this host's address on the interface, in the subnet, or equal to the address in `text`. */
export function namedAddress(text: string): string {
  const own = interfaceAddresses();
  const [, base = '', bits] = /^(.+)\/(\d{1,3})$/.exec(text) ?? [];
  let found;
  if (isIP(text) !== 0) found = findAddress(own, text);
  else if (isIP(base) !== 0 && Number(bits) <= (isIPv4(base) ? 32 : 128)) {
    const subnet = new BlockList();
    subnet.addSubnet(base, Number(bits), familyOf(base));
    found = own.find((address) => subnet.check(address, familyOf(address)));
  } else found = interfaceAddresses([text]).at(0);
  if (found !== undefined) return found;
  throw new DatError(
    'DAT_INVALID_ADDRESS',
    `${ADDRESS_VARIABLE} is ${show(text)}, which is no interface, address or subnet of ` +
      `${hostname()}; its addresses are ${own.join(', ')}`,
  );
}

/** Returns the source address of the route to `peer`, if there is one. Nothing is sent. */
export function addressTowards(peer: string): Promise<string | undefined> {
  return sourceAddressFor(peer).catch(() => undefined);
}

/**
 * Chooses the address of this host that the others should route to, given the addresses of each.
 * One that another host has too, such as a container bridge's, cannot lead here.
 */
export async function chooseHubAddress(others: readonly string[][]): Promise<string | undefined> {
  const own = outwardAddresses();
  const theirs = new Set(others.flat());
  const candidates = own.filter((address) => !theirs.has(address));
  const sample = others
    .slice(0, SAMPLED_HOSTS)
    .map((addresses) => addresses.filter((address) => !own.includes(address)));
  const subnetTests = sample.map((addresses) => addresses.map(isOnSubnetOf));
  const shared = candidates.find((address) =>
    subnetTests.every((tests) => tests.some((isOnSubnet) => isOnSubnet(address))),
  );
  if (shared !== undefined) return shared;
  for (const peer of sample.flat()) {
    const source = await addressTowards(peer);
    if (source !== undefined && candidates.includes(source)) return source;
  }
  return undefined;
}
