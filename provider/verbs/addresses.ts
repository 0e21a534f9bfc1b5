/** Which IP addresses belong to a port, and which of them suits a peer. */
import { SocketAddress } from 'node:net';
import { Scratch } from '../../ffi/memory/memory.js';
import { stringAt } from '../../ffi/native.js';
import { IF_NAMESIZE, verbsLibc } from '../../ffi/rdma/verbs-libc.js';
import {
  addressRank,
  canonical,
  findAddress,
  interfaceAddresses,
  isLinkLocal,
  isOnSubnetOf,
  isLoopback,
  isWildcard,
} from '../../support/ip.js';
import { listSystemFolder, readSystemFile } from '../../support/system-files.js';
import type { Link } from '../attributes.js';

export interface Gid {
  readonly hex: string;
  readonly port: number;
  readonly index: number;
  /** An `ibv_gid_type`. */
  readonly type: number;
  /** 0 if the kernel ties the GID to no network interface. */
  readonly interfaceIndex: number;
}

function interfaceName(index: number): string[] {
  const name = new Scratch(IF_NAMESIZE);
  return verbsLibc().if_indextoname(index, name.address) === 0 ? [] : [stringAt(name.address)];
}

/** Writes a GID, given as 32 hexadecimal digits, as `inet_ntop` does. */
export function formatGid(hex: string): string {
  return new SocketAddress({ address: hex.replace(/.{4}(?!$)/g, '$&:'), family: 'ipv6' }).address;
}

/** Returns the network interfaces and the IP addresses of the port with these GIDs. */
export function networkOf(
  gids: readonly Gid[],
  transport: Link,
): { interfaces: string[]; addresses: string[] } {
  const named = [...new Set(gids.map((gid) => gid.interfaceIndex))].flatMap(interfaceName);
  if (transport !== 'roce') {
    const interfaces = [...new Set([...named, ...interfacesByHardwareAddress(gids, transport)])];
    return { interfaces, addresses: interfaceAddresses(interfaces) };
  }
  // In a container, the table has interface numbers of other namespaces. Each address of a RoCE port
  // is one of its GIDs, so an interface of ours that only shares the number has no address among them.
  const known = new Set(gids.map(({ hex }) => canonical(formatGid(hex))));
  const isGid = (address: string): boolean => known.has(canonical(address));
  const interfaces = named.filter((name) => {
    const addresses = interfaceAddresses([name]);
    return addresses.length === 0 || addresses.some(isGid);
  });
  return { interfaces, addresses: interfaceAddresses(interfaces).filter(isGid) };
}

function interfacesByHardwareAddress(gids: readonly Gid[], transport: Link): string[] {
  // An iWARP GID starts with the MAC address, and an IPoIB address ends with the port's GUID.
  return listSystemFolder('/sys/class/net').filter((name) => {
    const hardware = readSystemFile(`/sys/class/net/${name}/address`).replaceAll(':', '');
    return transport === 'iwarp'
      ? hardware.length === 12 && /[^0]/.test(hardware) && gids[0]?.hex.startsWith(hardware)
      : hardware.length === 40 && gids.some((gid) => gid.hex.endsWith(hardware.slice(-16)));
  });
}

/** Returns the addresses that an adapter opened with, and then the host's others as they are now. */
export function withHostAddresses(addresses: readonly string[]): string[] {
  return [...new Set([...addresses, ...interfaceAddresses()])];
}

/**
 * Returns the port's addresses in the order to try for a peer. Unless the user chose an address, one
 * whose subnet holds the peer comes first, since the source's interface decides the VLAN and the partition.
 */
export function sourcesFor(
  { addresses, isAddressChosen }: { addresses: readonly string[]; isAddressChosen: boolean },
  peer: string,
): readonly string[] {
  const rivals = addresses.filter((own) => addressRank(own) === addressRank(canonical(peer)));
  if (isAddressChosen || rivals.length < 2) return addresses;
  const nearest = rivals.find(isOnSubnetOf(peer));
  return nearest === undefined ? addresses : [...new Set([nearest, ...addresses])];
}

/**
 * Chooses a connection's source address from `all`, the adapter's addresses in order of preference,
 * and normalizes its destination. The source must be of the peer's kind: IPv4, routable IPv6 or
 * link-local. `source` is `undefined` if there is no such address, or if `wanted` is not one.
 */
export function chooseRoute(
  all: readonly string[],
  peer: string,
  wanted?: string,
): { source: string | undefined; destination: string } {
  const chosen = wanted !== undefined && !isWildcard(wanted) && !isLoopback(wanted);
  const addresses = chosen ? all.filter((each) => canonical(each) === canonical(wanted)) : all;
  if (isLoopback(peer) || isWildcard(peer)) {
    return { source: addresses[0], destination: addresses[0] };
  }
  const host = canonical(peer);
  const sameKind = (address: string): boolean => addressRank(address) === addressRank(host);
  const source = findAddress(addresses, host) ?? addresses.find(sameKind);
  const scope = isLinkLocal(host) ? (peer.split('%')[1] ?? source?.split('%')[1]) : undefined;
  return { source, destination: scope === undefined ? host : `${host}%${scope}` };
}

/** Returns the error text for when `chooseRoute` found no source. */
export function whyNoSource(device: string, addresses: readonly string[], wanted?: string): string {
  const lack = wanted === undefined ? 'of that kind' : `${wanted} for that peer`;
  return `${device} has no address ${lack}, only ${addresses.join(', ')}`;
}
