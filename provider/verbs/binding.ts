/** Binds rdma_cm ids to a local address and port on our device. */
import { PortSpace } from '../../ffi/rdma/rdmacm.js';
import { DatError, toDatError } from '../../support/errors.js';
import { findAddress, isLoopback, isWildcard } from '../../support/ip.js';
import { SystemError } from '../../support/system-error.js';
import type { SocketAddress } from '../attributes.js';
import type { PortSpace as SpaceName } from '../routes.js';
import type { CmId } from './cm.js';
import type { Context } from './context.js';
import type { Profile } from './profile.js';

/**
 * How many ephemeral ports to try: on iWARP, one that rdma_cm picks may be held by a TCP socket.
 */
export const FREE_PORT_TRIES = 8;

export const isPortInUse = (error: unknown): boolean =>
  error instanceof SystemError && (error.code === 'EADDRINUSE' || error.code === 'EADDRNOTAVAIL');

export function createId({ cm }: Context, space: SpaceName | undefined): CmId {
  return cm.createId(space === 'udp' ? PortSpace.RDMA_PS_UDP : PortSpace.RDMA_PS_TCP);
}

/**
 * Returns the address to bind to. An RDMA device has no loopback address, so loopback maps to the
 * device's own address.
 */
export function ownAddress({ addresses, attributes }: Profile, wanted: string | undefined): string {
  if (wanted === undefined || isLoopback(wanted)) return attributes.address;
  return findAddress(addresses, wanted) ?? wanted;
}

/** Creates an id and binds it to `local`. With a `backlog` it also calls `rdma_listen`. */
export function boundId(
  context: Context,
  space: SpaceName | undefined,
  local: SocketAddress,
  backlog?: number,
): CmId {
  const { addresses, attributes } = context.profile;
  const verb = backlog === undefined ? 'bind to' : 'listen on';
  const action = `${verb} ${local.address} port ${local.port} of ${attributes.name}`;
  const known = isWildcard(local.address) || addresses.includes(local.address);
  const foreign = (cause?: unknown): DatError => {
    const message = `Could not ${action}: its addresses are ${addresses.join(', ')}`;
    return new DatError('DAT_INVALID_ADDRESS', message, { cause });
  };
  for (let tries = 1; ; tries++) {
    let id: CmId | undefined;
    try {
      id = createId(context, space);
      id.bind(local);
      if (!known && id.deviceName !== attributes.name) throw foreign();
      if (backlog !== undefined) id.listen(backlog);
      return id;
    } catch (cause) {
      id?.destroy();
      if (!known && cause instanceof SystemError && cause.code !== 'EADDRINUSE')
        throw foreign(cause);
      if (!isPortInUse(cause)) throw toDatError(action, cause);
      if (local.port !== 0 || tries === FREE_PORT_TRIES) {
        const message = `Could not ${action}: the port is in use; choose another, or 0 for any`;
        throw new DatError('DAT_CONN_QUAL_IN_USE', message, { cause });
      }
    }
  }
}
