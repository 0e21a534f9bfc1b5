/** The addresses that a wildcard stands for. */
import { isIPv4 } from 'node:net';
import type { AdapterInfo, PortSpace } from '../../dat/index.js';
import { findAddress } from '../../support/ip.js';
import { hostAddresses, SOFT } from './devices.js';

/** One local address of one device port. */
export interface Site {
  readonly adapter: string;
  readonly devicePort: number;
  readonly address: string;
}

export interface Wildcard {
  /** `0.0.0.0` or `::`. With neither, `soft` keeps to loopback. */
  readonly host: string | undefined;
  readonly portSpace: PortSpace;
  /** The one adapter that it is limited to, if any. */
  readonly adapter: string | undefined;
}

export function sitesOf(adapters: readonly AdapterInfo[], wildcard: Wildcard): Site[] {
  const { host, portSpace } = wildcard;
  const chosen = adapters
    .filter(({ name, problem }) => problem === undefined && name === (wildcard.adapter ?? name))
    .filter(({ transport }) => portSpace === 'tcp' || transport !== 'iwarp');
  const covered = (address: string): boolean => host !== '0.0.0.0' || isIPv4(address);
  const iwarp = chosen.filter(({ transport }) => transport === 'iwarp').flatMap(ownSites);
  return chosen
    .flatMap((info) =>
      info.name === SOFT && host !== undefined ? softSites(host, iwarp) : ownSites(info),
    )
    .filter(({ address }) => covered(address));
}

function ownSites({ name, ports }: AdapterInfo): Site[] {
  return ports
    .filter(({ state }) => state === 'active')
    .flatMap(({ number, addresses }) =>
      addresses.map((address) => ({ adapter: name, devicePort: number, address })),
    );
}

/** iWARP listens on TCP ports too, so beside it `soft` can have only the other addresses. */
function softSites(host: string, iwarp: readonly Site[]): Site[] {
  const taken = iwarp.map(({ address }) => address);
  const isFree = (address: string): boolean => findAddress(taken, address) === undefined;
  const addresses = taken.length === 0 ? [host] : hostAddresses().filter(isFree);
  return addresses.map((address) => ({ adapter: SOFT, devicePort: 1, address }));
}
