/** This thread's local addresses. Each is made by the first bind, and closed with its last socket. */
import { type AdapterOptions, DatError, openAdapter } from '../../dat/index.js';
import { checkAddress, standardServicePort } from './address.js';
import { adapterFor } from './device.js';
import { Host } from './host.js';

export interface HostOptions {
  /** An adapter's name. By default, the RDMA device that owns the address, or else `soft`. */
  readonly adapter?: string;
  /** For `openAdapter`. The first socket of an address decides. */
  readonly adapterOptions?: Omit<AdapterOptions, 'address'>;
  /**
   * The port on which the address takes connections, and on which peers are expected to. By
   * default it is Linux's: 18634, or 16385 for IPv6. With 0 a free one is picked, and peers are
   * expected on the default.
   */
  readonly servicePort?: number;
}

export const hosts = new Set<Host>();
const closing = new Map<Host, Promise<void>>();

export function defaultAddress({ adapter, adapterOptions }: HostOptions): string {
  const opened = openAdapter(adapter, adapterOptions);
  opened.close();
  return opened.attributes.address;
}

/** Calls `use` with the host of this address, which is released again if that throws. */
export async function withHost(
  given: string,
  { adapter, adapterOptions = {}, servicePort: wanted }: HostOptions,
  use: (host: Host) => void,
): Promise<void> {
  const address = checkAddress(given);
  const servicePort = wanted ?? standardServicePort(address);
  const matches = (host: Host): boolean =>
    host.address === address && host.servicePort === servicePort;
  // A device keeps a port for as long as the links that came through it.
  for (const [host, closed] of closing) if (matches(host)) await closed;

  let host = [...hosts].find(matches);
  if (host === undefined) {
    const scoped = address + (/%.*/.exec(given)?.[0] ?? '');
    const name = adapter ?? adapterFor(address);
    host = new Host({ adapter: name, adapterOptions, address: scoped, servicePort });
    hosts.add(host);
  } else if (![undefined, host.settings.adapter, host.adapterName].includes(adapter)) {
    const message = `The sockets of ${address} share one adapter, which is ${host.adapterName}`;
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }
  try {
    use(host);
  } finally {
    release(host);
  }
}

/** Closes the host if it has no sockets. */
export function release(host: Host): void {
  if (host.recipients.size > 0) return;
  hosts.delete(host);
  closing.set(
    host,
    host.close().finally(() => closing.delete(host)),
  );
}
