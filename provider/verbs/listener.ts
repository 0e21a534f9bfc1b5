/** Listening for connection requests. */
import { CmEventType, PortSpace } from '../../ffi/rdmacm.js';
import { SystemError } from '../../ffi/system-error.js';
import type { SocketAddress } from '../attributes.js';
import type { IncomingConnection, Listener, ListenOptions, ReadDepths } from '../contract.js';
import { DatError, toDatError } from '../errors.js';
import { findAddress, isLoopback, isWildcard } from './addresses.js';
import type { CmEvent, CmId } from './cm.js';
import type { Context } from './context.js';

/** On iWARP, a port that rdma_cm picks as free may be taken by a TCP socket. */
export const FREE_PORT_TRIES = 8;

export const isPortClash = (error: unknown): boolean =>
  error instanceof SystemError && (error.code === 'EADDRINUSE' || error.code === 'EADDRNOTAVAIL');

export class VerbsRequest implements IncomingConnection {
  readonly id: CmId;
  readonly local: SocketAddress;
  readonly remote: SocketAddress;
  readonly privateData: Uint8Array;
  readonly readDepths: ReadDepths;

  constructor(event: CmEvent) {
    this.id = event.id;
    this.local = event.id.local;
    this.remote = event.id.remote;
    this.privateData = event.privateData;
    this.readDepths = { maxReadsIn: event.readsIn, maxReadsOut: event.readsOut };
  }

  reject(privateData: Uint8Array): void {
    if (this.id.destroyed) return;
    this.id.reject(privateData);
    this.id.destroy();
  }
}

export function listen(
  context: Context,
  options: ListenOptions,
  onRequest: (request: IncomingConnection) => void,
): Listener {
  const { addresses, attributes } = context.profile;
  const wanted = options.address ?? attributes.address;
  // Devices have no loopback address. The nearest thing is their own, for callers on this host.
  const hostOnly = isLoopback(wanted);
  const address = hostOnly ? attributes.address : (findAddress(addresses, wanted) ?? wanted);
  const id = startListening(context, { address, port: options.port }, options.backlog);
  id.onEvent = (event) => {
    if (event.type !== CmEventType.RDMA_CM_EVENT_CONNECT_REQUEST) return;
    const request = new VerbsRequest(event);
    // A wildcard listener hears every device, but our queue pairs are on this one.
    const welcome =
      event.id.deviceName === attributes.name &&
      (!hostOnly || findAddress(addresses, request.remote.address) !== undefined);
    if (welcome) onRequest(request);
    else request.reject(new Uint8Array(0));
  };
  return { local: { address, port: id.local.port }, close: () => id.destroy() };
}

function startListening({ cm, profile }: Context, local: SocketAddress, backlog: number): CmId {
  const { name } = profile.attributes;
  const action = `listen on ${local.address} port ${local.port} of ${name}`;
  const known = isWildcard(local.address) || profile.addresses.includes(local.address);
  const foreign = (cause?: unknown): DatError =>
    new DatError(
      'DAT_INVALID_ADDRESS',
      `Could not ${action}: its addresses are ${profile.addresses.join(', ')}`,
      { cause },
    );
  for (let tries = 1; ; tries++) {
    let id: CmId | undefined;
    try {
      id = cm.createId(PortSpace.RDMA_PS_TCP);
      id.bind(local);
      if (!known && id.deviceName !== name) throw foreign();
      id.listen(backlog);
      return id;
    } catch (cause) {
      id?.destroy();
      if (!known && cause instanceof SystemError) throw foreign(cause);
      if (!isPortClash(cause)) throw toDatError(action, cause);
      if (local.port !== 0 || tries === FREE_PORT_TRIES) {
        const message = `Could not ${action}: the port is in use; choose another, or 0 for any`;
        throw new DatError('DAT_CONN_QUAL_IN_USE', message, { cause });
      }
    }
  }
}
