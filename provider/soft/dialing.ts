/** The second address that both links try for a loopback target. */
import type { DialParameters } from '../../support/connection-options.js';
import type { SocketAddress } from '../attributes.js';

const THIS_HOST = ['127.0.0.1', '::1'];

/**
 * The address to try next if nobody listens at `remote`. A loopback target means "this host", and a
 * listener with no address of its own is bound to the adapter's address, so that is tried too.
 * There is no fallback when the caller gave a `localAddress`: such a caller uses addresses to tell
 * hosts apart, and would reach itself.
 */
export function fallbackAddress(
  remote: SocketAddress,
  adapterAddress: string,
  { localAddress }: DialParameters,
): SocketAddress | undefined {
  const meansThisHost = THIS_HOST.includes(remote.address) && localAddress === undefined;
  if (!meansThisHost || remote.address === adapterAddress) return undefined;
  return { address: adapterAddress, port: remote.port };
}
