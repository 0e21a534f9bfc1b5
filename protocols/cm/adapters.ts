/** Which device an address selects. */
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { isIPv4 } from 'node:net';
import { networkInterfaces } from 'node:os';
import { DatError, type InterfaceAdapter, openAdapter } from '../../dat/index.js';
import { show } from '../../support/arguments.js';
import { canonical, isLinkLocal, isLoopback, isMulticast, isWildcard } from '../../support/ip.js';
import { ownerOf } from '../common/address-owner.js';
import { SharedAdapter } from './shared-adapter.js';

/** The adapter that the user asked for, if any. */
export type AdapterChoice = string | InterfaceAdapter | undefined;

export const SOFT = 'soft';
/** Any port will do for asking the routing table. */
const DISCARD_PORT = 9;

export function holdAdapter(choice: AdapterChoice, devicePort?: number): SharedAdapter {
  if (typeof choice === 'object') return SharedAdapter.borrow(choice);
  const key = `named ${choice ?? ''} ${devicePort ?? ''}`;
  return SharedAdapter.open(key, () => openAdapter(choice, { devicePort }));
}

/** Whether the address says nothing about a device, and so means the default one. */
export const namesNoDevice = (address: string): boolean =>
  isLoopback(address) || isWildcard(address) || isMulticast(address);

/** The device that has this local address. It is `soft` only where no RDMA device can be used. */
export function holdAdapterAt(choice: AdapterChoice, address: string | undefined): SharedAdapter {
  if (choice !== undefined || address === undefined || namesNoDevice(address)) {
    return holdAdapter(choice);
  }
  return SharedAdapter.open(`at ${canonical(address)}`, () => {
    const owner = ownerOf(address, 'id');
    return openAdapter(owner?.name, { devicePort: owner?.devicePort });
  });
}

/** The local address that the routing table gives for a peer. Nothing is sent. */
export async function sourceFor(peer: string): Promise<string> {
  const ipv4 = isIPv4(canonical(peer));
  const probe = createSocket(ipv4 ? 'udp4' : 'udp6');
  try {
    probe.connect(DISCARD_PORT, ipv4 ? canonical(peer) : peer);
    await once(probe, 'connect');
    return probe.address().address;
  } finally {
    probe.close();
  }
}

/** The addresses of this host, or of one network interface: IPv4 first, and link-local last. */
export function hostAddresses(only?: string): string[] {
  const rank = (address: string): number => (isIPv4(address) ? 0 : isLinkLocal(address) ? 2 : 1);
  return Object.entries(networkInterfaces())
    .filter(([name]) => name === (only ?? name))
    .flatMap(([name, entries = []]) =>
      entries.map(({ address }) => (isLinkLocal(address) ? `${address}%${name}` : address)),
    )
    .sort((a, b) => rank(a) - rank(b));
}

export function addressOfInterface(name: unknown): string {
  const [address] = typeof name === 'string' ? hostAddresses(name) : [];
  if (address !== undefined) return address;
  const known = Object.keys(networkInterfaces()).join(', ');
  const message = `No interface called ${show(name)} has an address; choose from ${known}`;
  throw new DatError('DAT_INVALID_ADDRESS', message);
}
