/** Listening for connection requests, and for service lookups. */
import { CmEventType } from '../../ffi/rdma/rdmacm.js';
import { attempt } from '../../support/errors.js';
import { findAddress, isLoopback } from '../../support/ip.js';
import type { SocketAddress } from '../attributes.js';
import type { IncomingConnection, Listener, ListenOptions, ReadDepths } from '../contract.js';
import type { DatagramQueuePair } from '../datagrams.js';
import type { FabricInfo } from '../routes.js';
import { boundId, ownAddress } from './binding.js';
import { type CmEvent, type CmId, lookupConnParam } from './cm.js';
import type { Context } from './context.js';
import { fabricInfoOf } from './path-record.js';

/** An `RDMA_CM_EVENT_CONNECT_REQUEST`, with the new id that it brought. */
export class VerbsIncomingConnection implements IncomingConnection {
  readonly id: CmId;
  readonly local: SocketAddress;
  readonly remote: SocketAddress;
  readonly privateData: Uint8Array;
  readonly readDepths: ReadDepths;
  readonly fabric: FabricInfo;

  constructor(event: CmEvent, iwarp: boolean) {
    this.id = event.id;
    this.local = event.id.local;
    this.remote = event.id.remote;
    this.privateData = event.privateData;
    this.readDepths = { maxReadsIn: event.readsIn, maxReadsOut: event.readsOut };
    this.fabric = iwarp ? {} : fabricInfoOf(event.id);
  }

  answer({ number }: DatagramQueuePair, privateData: Uint8Array): void {
    if (this.id.destroyed) return;
    attempt('answer a lookup', () => this.id.accept(lookupConnParam(privateData, number)));
    this.id.destroy();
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
  const { addresses, attributes, iwarp } = context.profile;
  const hostOnly = options.address !== undefined && isLoopback(options.address);
  const address = ownAddress(context.profile, options.address);
  const id = boundId(context, options.portSpace, { address, port: options.port }, options.backlog);
  id.onEvent = (event) => {
    if (event.type !== CmEventType.RDMA_CM_EVENT_CONNECT_REQUEST) return;
    const request = new VerbsIncomingConnection(event, iwarp);
    // A wildcard id gets requests from every device, but our queue pairs are only on this one.
    const isForUs =
      event.id.deviceName === attributes.name &&
      (!hostOnly || findAddress(addresses, request.remote.address) !== undefined);
    if (isForUs) onRequest(request);
    else request.reject(new Uint8Array(0));
  };
  return { local: { address, port: id.local.port }, close: () => id.destroy() };
}
