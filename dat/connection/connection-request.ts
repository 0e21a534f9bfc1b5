import type { SocketAddress } from '../../provider/attributes.js';
import type { IncomingConnection, ReadDepths } from '../../provider/contract.js';
import { DEFAULT_QKEY } from '../../provider/datagrams.js';
import type { FabricInfo, PortSpace } from '../../provider/routes.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { checkWait, rejection, type WaitOptions } from '../../runtime/pending.js';
import { warnOfUnhandled } from '../../runtime/unhandled.js';
import {
  checkPrivateData,
  invalidParameter,
  NO_BYTES,
  readOptions,
} from '../../support/arguments.js';
import {
  checkParameters,
  type ConnectionParameters,
  PARAMETERS,
  type PrivateDataOptions,
} from '../../support/connection-options.js';
import { DatError } from '../../support/errors.js';
import { AdapterResource, checkResource } from '../adapter/resource.js';
import type { DatagramEndpoint } from '../datagram/datagram-endpoint.js';
import type { Endpoint } from '../endpoint/endpoint.js';
import type { EstablishedEvent } from '../events/events.js';
import { privateDataLimits } from './port-space.js';
import type { ServicePoint } from './service-point.js';

export interface AcceptOptions extends PrivateDataOptions, WaitOptions, ConnectionParameters {}

/**
 * A peer's request to connect or, in the UDP port space, to look up a service: DAT's CR,
 * `RDMA_CM_EVENT_CONNECT_REQUEST`. Its properties are those of `dat_cr_query`. Accepting, answering
 * or rejecting closes it, and closing it rejects.
 */
export class ConnectionRequest extends AdapterResource {
  readonly servicePoint: ServicePoint;
  readonly local: SocketAddress;
  readonly remote: SocketAddress;
  /** What the peer sent. Zeros may follow it: see `attributes.padsPrivateData`. */
  readonly privateData: Uint8Array;
  /**
   * The RDMA read depths (IRD and ORD) that the peer asks for, as options for the endpoint that
   * accepts it, reduced to this adapter's limits. An iWARP peer may send none.
   */
  readonly readDepths: ReadDepths | undefined;
  /** On InfiniBand and RoCE: the GIDs and the path by which the request came. */
  readonly fabric: FabricInfo;
  /** The endpoint that the service point reserved or created for this request, if any. */
  readonly endpoint: Endpoint | undefined;
  /** @internal Whether accepting gives the endpoint a message ring. */
  readonly hasMessageRing: boolean;
  /** The provider's request, until it has been answered or handed off. */
  private incoming: IncomingConnection | undefined;

  /** @internal */
  constructor(point: ServicePoint, incoming: IncomingConnection, endpoint: Endpoint | undefined) {
    super('connection-request', point.adapter);
    this.servicePoint = point;
    this.local = incoming.local;
    this.remote = incoming.remote;
    this.privateData = Uint8Array.from(incoming.privateData);
    const { maxReadsIn, maxReadsOut } = point.adapter.attributes;
    this.readDepths = incoming.readDepths && {
      maxReadsIn: Math.min(incoming.readDepths.maxReadsIn, maxReadsIn),
      maxReadsOut: Math.min(incoming.readDepths.maxReadsOut, maxReadsOut),
    };
    this.fabric = incoming.fabric ?? {};
    this.endpoint = endpoint;
    this.hasMessageRing = incoming.hasMessageRing === true;
    this.incoming = incoming;
    point.pendingRequests++;
    this.finishOpening();
  }

  /**
   * Connects an endpoint, by default the request's own, to the peer: `dat_cr_accept`,
   * `rdma_accept`. Post its receives first. If the arguments are invalid, the request can still be
   * answered.
   */
  accept(endpoint?: Endpoint, options?: AcceptOptions): Promise<EstablishedEvent>;
  accept(options: AcceptOptions): Promise<EstablishedEvent>;
  accept(first?: Endpoint | AcceptOptions, options?: AcceptOptions): Promise<EstablishedEvent> {
    const optionsOnly = options === undefined && first?.constructor === Object;
    if (optionsOnly) return this.acceptWith(this.endpoint, first as AcceptOptions);
    return this.acceptWith((first as Endpoint | undefined) ?? this.endpoint, options);
  }

  private acceptWith(
    endpoint: Endpoint | undefined,
    options: AcceptOptions = {},
  ): Promise<EstablishedEvent> {
    let privateData, parameters;
    try {
      options = readOptions('accept', options, ['privateData', 'timeout', 'signal', ...PARAMETERS]);
      this.checkOpen();
      this.expectPortSpace(
        'tcp',
        'A lookup cannot be accepted; answer it with a datagram endpoint',
      );
      parameters = checkParameters(options);
      const limit = this.adapter.attributes.maxPrivateData.accept;
      privateData = checkPrivateData(options.privateData, 'an accept', limit);
      checkWait('The accept', options);
      endpoint = checkResource('endpoint', endpoint as Endpoint, 'endpoint', this.adapter);
      if (this.endpoint === undefined) endpoint.connection.expectState('accept', 'unconnected');
      else if (endpoint !== this.endpoint) {
        throw new DatError(
          'DAT_INVALID_PARAMETER',
          'The request has an endpoint; accept with that',
        );
      }
    } catch (error) {
      // A second peer's request can find the endpoint already in use, so that is a peer error. If
      // the application does not handle the error, the request is rejected.
      const isInUse = error instanceof DatError && error.code === 'DAT_INVALID_STATE';
      return rejection(isInUse ? markPeerError(error, () => this.close()) : error);
    }
    const incoming = this.takeIncoming();
    const established = endpoint.connection.accept(incoming, privateData, parameters, options);
    this.close();
    return established;
  }

  /**
   * Answers a lookup with the address, queue pair number and qkey of a datagram endpoint:
   * `rdma_accept` in `RDMA_PS_UDP`. If this throws, the lookup can still be answered.
   */
  answer(endpoint: DatagramEndpoint, options: PrivateDataOptions = {}): void {
    options = readOptions('answer', options, ['privateData']);
    this.checkOpen();
    this.expectPortSpace(
      'udp',
      'Only a lookup can be answered; accept this request with an endpoint',
    );
    const limit = privateDataLimits(this.adapter, 'udp').accept;
    const privateData = checkPrivateData(options.privateData, 'an answer', limit);
    const { qkey } = checkResource('endpoint', endpoint, 'datagram-endpoint', this.adapter).local;
    if (qkey !== DEFAULT_QKEY) {
      throw invalidParameter('The qkey of an endpoint that answers lookups', 'the default', qkey);
    }
    try {
      this.incoming?.answer?.(endpoint.usableQueuePair(), privateData);
    } catch (error) {
      // The peer chose which local address to look up, so a mismatch is a peer error.
      if (!(error instanceof DatError) || error.code !== 'DAT_INVALID_ADDRESS') throw error;
      throw markPeerError(error, () => {
        warnOfUnhandled(error);
        this.close();
      });
    }
    this.takeIncoming();
    this.close();
  }

  /** `dat_cr_reject`, `rdma_reject`. It does nothing if the request has been answered. */
  reject(options: PrivateDataOptions = {}): void {
    options = readOptions('reject', options, ['privateData']);
    const limit = privateDataLimits(this.adapter, this.servicePoint.portSpace).reject;
    this.rejectIncoming(checkPrivateData(options.privateData, 'a reject', limit));
    this.close();
  }

  /**
   * Passes the request to another service point of this adapter, where it arrives as a new request:
   * `dat_cr_handoff`.
   */
  handOff(servicePoint: ServicePoint): void {
    this.checkOpen();
    checkResource('servicePoint', servicePoint, 'service-point', this.adapter);
    this.expectPortSpace(servicePoint.portSpace, 'That service point is in the other port space');
    const incoming = this.takeIncoming();
    this.close();
    servicePoint.deliver(incoming);
  }

  private expectPortSpace(space: PortSpace, message: string): void {
    if (this.servicePoint.portSpace === space) return;
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }

  private takeIncoming(): IncomingConnection {
    const incoming = this.incoming as IncomingConnection;
    this.incoming = undefined;
    return incoming;
  }

  private rejectIncoming(privateData: Uint8Array): void {
    if (this.incoming === undefined) return;
    this.adapter.counts.rejected++;
    this.takeIncoming().reject(privateData);
  }

  /** @internal */
  protected override release(): void {
    this.rejectIncoming(NO_BYTES);
    const { endpoint } = this;
    const wasCreated = endpoint?.state === 'tentative-connection-pending';
    if (wasCreated || endpoint?.state === 'passive-connection-pending') {
      endpoint.connection.setState('unconnected');
      if (wasCreated) endpoint.close();
    }
    this.servicePoint.pendingRequests--;
    super.release();
  }
}
