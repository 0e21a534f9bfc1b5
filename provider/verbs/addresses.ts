/** Which IP addresses belong to a port, and which of them suits a peer. */
import { isIPv4 } from 'node:net';
import { networkInterfaces } from 'node:os';
import { Scratch } from '../../ffi/memory/memory.js';
import { stringAt } from '../../ffi/native.js';
import { IF_NAMESIZE, verbsLibc } from '../../ffi/rdma/verbs-libc.js';
import { canonical, findAddress, isLinkLocal, isLoopback, isWildcard } from '../../support/ip.js';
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

/** The network interfaces that sit on a port with these GIDs. */
export function interfacesOf(gids: readonly Gid[], transport: Link): string[] {
  const named = [...new Set(gids.map((gid) => gid.interfaceIndex))].flatMap(interfaceName);
  if (transport === 'roce') return named;
  // An iWARP GID starts with the MAC address, and an IPoIB address ends with the port's GUID.
  const matching = listSystemFolder('/sys/class/net').filter((name) => {
    const hardware = readSystemFile(`/sys/class/net/${name}/address`).replaceAll(':', '');
    return transport === 'iwarp'
      ? hardware.length === 12 && /[^0]/.test(hardware) && gids[0]?.hex.startsWith(hardware)
      : hardware.length === 40 && gids.some((gid) => gid.hex.endsWith(hardware.slice(-16)));
  });
  return [...new Set([...named, ...matching])];
}

/** 0 for IPv4, 1 for routable IPv6 and 2 for link-local: only the same kinds can talk. */
function kindOf(address: string): number {
  return isIPv4(address) ? 0 : isLinkLocal(address) ? 2 : 1;
}

/** The interfaces' addresses, the best first. */
export function addressesOf(interfaces: readonly string[]): string[] {
  // An IPv4 alias is listed under a label such as "eth0:1".
  const labels = Object.entries(networkInterfaces());
  return interfaces
    .flatMap((name) =>
      labels
        .filter(([label]) => label.split(':')[0] === name)
        .flatMap(([, entries = []]) => entries)
        .map(({ address }) => (isLinkLocal(address) ? `${address}%${name}` : address)),
    )
    .sort((a, b) => kindOf(a) - kindOf(b));
}

/**
 * The two ends of a connection from an adapter with these addresses, the preferred one first.
 * There is no source if none is of the peer's kind, or if the `wanted` one is not among them.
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
  const source = findAddress(addresses, host) ?? addresses.find((a) => kindOf(a) === kindOf(host));
  const scope = isLinkLocal(host) ? (peer.split('%')[1] ?? source?.split('%')[1]) : undefined;
  return { source, destination: scope === undefined ? host : `${host}%${scope}` };
}

/** Why `chooseRoute` found no source. */
export function whyNoSource(device: string, addresses: readonly string[], wanted?: string): string {
  const lack = wanted === undefined ? 'of that kind' : `${wanted} for that peer`;
  return `${device} has no address ${lack}, only ${addresses.join(', ')}`;
}
