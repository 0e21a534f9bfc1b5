/** The one rule by which a local address selects an adapter. */
import { type AdapterInfo, DatError, listAdapters } from '../../dat/index.js';
import { findAddress } from '../../support/ip.js';

export interface AddressOwner {
  readonly name: string;
  readonly devicePort: number;
}

/**
 * Returns the usable adapter that has the local address. If none has it, this throws rather than
 * fall back to TCP, unless no RDMA device is usable: then it returns `undefined`, for the default
 * adapter. `asker` names the caller's object in the error message.
 */
export function ownerOf(address: string, asker: 'id' | 'socket'): AddressOwner | undefined {
  const usable = listAdapters().filter(({ problem }) => problem === undefined);
  for (const { name, ports } of usable) {
    const port = ports.find(({ addresses }) => findAddress(addresses, address) !== undefined);
    if (port !== undefined) return { name, devicePort: port.number };
  }
  const hardware = usable.filter(({ transport }) => transport !== 'software');
  if (hardware.length === 0) return undefined;
  throw new DatError(
    'DAT_INVALID_ADDRESS',
    `No RDMA device has the local address ${address}: ${hardware.map(summary).join('; ')}. ` +
      `For TCP instead, give the ${asker} the adapter 'soft'`,
  );
}

const summary = ({ name, ports }: AdapterInfo): string =>
  `${name} has ${ports.flatMap(({ addresses }) => addresses).join(', ')}`;
