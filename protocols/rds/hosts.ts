/** This thread's local addresses. Each is made by the first bind, and closed with its last socket. */
import { DatError, openAdapter } from '../../dat/index.js';
import { checkAddress, standardServicePort } from './address.js';
import { adapterFor } from './device.js';
import { Host } from './host.js';
import type { SocketOptions } from './socket.js';

type HostOptions = Pick<SocketOptions, 'adapter' | 'adapterOptions' | 'servicePort'>;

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
