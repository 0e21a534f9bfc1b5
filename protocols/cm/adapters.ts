/**
 * Which adapter an id uses: the one that the application chose, or the one that has its address.
 */
import { isLoopback, isMulticast, isWildcard } from '../../support/ip.js';
import type { AdapterChoice } from '../common/adapter-choice.js';
import { AdapterPool, type SharedAdapter } from '../common/adapter-pool.js';

/**
 * The adapters of all ids. They are closed gracefully, because memory and dispatchers that the
 * application made may outlive the last id.
 */
export const pool = new AdapterPool('graceful');

/**
 * Whether the choice fixes one adapter instance (an open adapter, an address or a device port),
 * rather than allowing any port and address of a device.
 */
export function isSingleAdapter({ adapter, adapterOptions }: AdapterChoice): boolean {
  const { address, devicePort } = adapterOptions;
  return typeof adapter === 'object' || address !== undefined || devicePort !== undefined;
}

/** Whether the application has chosen the device, so that addresses do not select it. */
export const isDeviceChosen = (choice: AdapterChoice): boolean =>
  choice.adapter !== undefined || isSingleAdapter(choice);

/** Whether the address belongs to no device in particular, and so means the default adapter. */
export const meansDefaultAdapter = (address: string): boolean =>
  isLoopback(address) || isWildcard(address) || isMulticast(address);

/**
 * Acquires the adapter that the application chose, or else the one that has the local address. The
 * lookup by address falls back to the software device only if no RDMA device can be used.
 */
export function acquireAdapterAt(
  choice: AdapterChoice,
  address: string | undefined,
): SharedAdapter {
  if (isDeviceChosen(choice) || address === undefined || meansDefaultAdapter(address)) {
    return pool.acquire(choice);
  }
  return pool.acquireOwnerOf(address, choice.adapterOptions, 'id');
}
