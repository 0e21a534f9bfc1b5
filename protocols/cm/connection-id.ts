import type {
  AcceptOptions,
  ConnectionParameters,
  DisconnectOptions,
  Endpoint,
  EndpointOptions,
  EndReason,
  ReadDepths,
  Route,
  WaitOptions,
} from '../../dat/index.js';
import { withoutRef } from '../../runtime/loop-ref.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { checkWait, rejection, WAIT_OPTIONS } from '../../runtime/pending.js';
import {
  checkBoolean,
  checkInteger,
  checkObject,
  invalidState,
  readOptions,
} from '../../support/arguments.js';
import { checkParameters, PARAMETERS } from '../../support/connection-options.js';
import { CmId, type Commit, type Established, type IdState } from './cm-id.js';
import { DIAL_OPTIONS, type DialOptions } from './options.js';

/** The options of `connect`, which include the fields of `rdma_conn_param`. */
export type CmConnectOptions = DialOptions & ConnectionParameters & Partial<ReadDepths>;
/** The options of `accept`, which include the fields of `rdma_conn_param`. */
export type CmAcceptOptions = AcceptOptions & Partial<ReadDepths>;

const READ_DEPTHS = ['maxReadsIn', 'maxReadsOut'] as const;
/** `rdma_conn_param` has one byte for each depth. */
const MAX_READ_DEPTH = 255;

const CAN_CREATE_ENDPOINT: readonly IdState[] = [
  'idle',
  'bound',
  'address-resolved',
  'resolving-route',
  'route-resolved',
  'connecting',
  'requested',
];

const CAN_DISCONNECT: readonly IdState[] = [
  'connecting',
  'accepting',
  'connected',
  'disconnecting',
  'disconnected',
];

/** An `rdma_cm_id` of `RDMA_PS_TCP`: one end of a reliable connection, or a listener for them. */
export class ConnectionId extends CmId {
  declare readonly portSpace: 'tcp';
  private ownEndpoint: Endpoint | undefined = undefined;
  /**
   * Whether the application has been given the endpoint. Until then, each of the peer's addresses
   * is tried with a new endpoint.
   */
  private isEndpointExposed = false;

  /**
   * The `qp` of an `rdma_cm_id`, which closes with the id. Unless `createEndpoint` came first,
   * reading this makes one.
   */
  get endpoint(): Endpoint {
    return this.expose(this.ownEndpoint ?? this.makeEndpoint({}));
  }

  /**
   * For a request: the `responder_resources` and `initiator_depth` that match the peer's. The id's
   * endpoint has them by default.
   */
  get readDepths(): ReadDepths | undefined {
    return this.connectionRequest?.readDepths;
  }

  /** `rdma_create_qp`. An idle id can do it only if it was given an adapter. */
  createEndpoint(options: EndpointOptions = {}): Endpoint {
    return this.expose(this.makeEndpoint({ ...checkObject('an endpoint', options) }));
  }

  /**
   * `rdma_connect`, after whichever of `resolveAddress` and `resolveRoute` have not been called.
   * The timeout, 30 seconds by default, covers all of these steps.
   */
  connect(options: CmConnectOptions = {}): Promise<Established> {
    try {
      options = readOptions('connect', options, [...DIAL_OPTIONS, ...PARAMETERS, ...READ_DEPTHS]);
      const parameters = checkParameters(options);
      // The type of service is set when the route is resolved.
      Reflect.deleteProperty(parameters, 'typeOfService');
      const depths = checkReadDepths(options);
      return this.runConnect(options, {
        dial: (route, step) => this.connectEndpoint(route, depths, { ...parameters, ...step }),
        undo: () => this.discardEndpoint(),
      });
    } catch (error) {
      return rejection(error);
    }
  }

  /** `rdma_accept`. Post the endpoint's receives first. */
  accept(options: CmAcceptOptions = {}): Promise<Established> {
    const known = ['privateData', ...WAIT_OPTIONS, ...PARAMETERS, ...READ_DEPTHS] as const;
    return this.answerRequest('accept', options, known, (request, options) => {
      const parameters = checkParameters(options);
      const privateData = this.encodePrivateData(options.privateData, 'accept');
      checkWait('The accept', options);
      const endpoint = this.endpointWith(checkReadDepths(options));
      // `runAccept` applies the timeout.
      return this.runAccept(options, () =>
        request.accept(endpoint, { ...parameters, privateData, timeout: Infinity }),
      );
    });
  }

  /** `rdma_disconnect`, as the endpoint's `disconnect`. One side's call is enough. */
  disconnect(options: DisconnectOptions = {}): Promise<EndReason> {
    try {
      options = readOptions('disconnect', options, ['abrupt', ...WAIT_OPTIONS]);
      this.checkCanDisconnect();
      const endpoint = this.ownEndpoint;
      const isIdle = endpoint?.state === 'unconnected' || endpoint?.state === 'disconnected';
      if (endpoint !== undefined && !(isIdle && this.state === 'connecting')) {
        return endpoint.isOpen ? endpoint.disconnect(options) : endpoint.closed;
      }
      // The attempt is between two of the peer's addresses, so the endpoint has nothing to end.
      checkBoolean('abrupt', options.abrupt ?? false);
      checkWait('The disconnect', options);
      this.abandonAttempt();
      return Promise.resolve('disconnected');
    } catch (error) {
      return rejection(error);
    }
  }

  /** @internal */
  protected createRequestId(): this {
    return new ConnectionId(this.settings) as this;
  }

  /** @internal */
  protected override get connectionEndpoint(): Endpoint | undefined {
    return this.ownEndpoint;
  }

  private checkCanDisconnect(): void {
    const hasFailed = this.state === 'failed';
    if (hasFailed && this.ownEndpoint?.remote !== undefined) return;
    try {
      this.expect('disconnect', ...CAN_DISCONNECT);
    } catch (error) {
      // Whether the attempt has failed by the time of the call depends on the peer.
      throw hasFailed ? markPeerError(error as Error) : error;
    }
  }

  private makeEndpoint(options: EndpointOptions): Endpoint {
    this.expect('createEndpoint', ...CAN_CREATE_ENDPOINT);
    if (this.ownEndpoint !== undefined) throw invalidState('The id has an endpoint already');
    const zone = this.requireZone('An endpoint');
    const endpoint = (this.ownEndpoint = zone.createEndpoint({ ...this.readDepths, ...options }));
    const states = endpoint.state$.pipe(withoutRef).subscribe(() => this.syncWithEndpoint());
    this.onEnd(() => {
      states.unsubscribe();
      endpoint.close();
    });
    return endpoint;
  }

  /** Returns the id's endpoint, made or modified to have the read depths that were given. */
  private endpointWith(depths: Partial<ReadDepths>): Endpoint {
    if (this.ownEndpoint === undefined) return this.makeEndpoint(depths);
    if (Object.keys(depths).length > 0) this.ownEndpoint.modify(depths);
    return this.ownEndpoint;
  }

  private expose(endpoint: Endpoint): Endpoint {
    this.isEndpointExposed = true;
    this.pinDevice();
    return endpoint;
  }

  /**
   * Discards the endpoint after a failed connect, and returns whether another address can be tried.
   * An endpoint that the application holds is kept, and is reusable only while `'unconnected'`.
   */
  private discardEndpoint(): boolean {
    if (this.isEndpointExposed) return this.ownEndpoint?.state === 'unconnected';
    this.ownEndpoint?.close();
    this.ownEndpoint = undefined;
    return true;
  }

  private async connectEndpoint(
    route: Route,
    depths: Partial<ReadDepths>,
    options: ConnectionParameters & WaitOptions & { readonly privateData: Uint8Array },
  ): Promise<Commit<Established>> {
    const endpoint = this.endpointWith(depths);
    const { hasOtherAddresses } = this;
    if (hasOtherAddresses) {
      // Yield to the caller of `connect`, which may read `id.endpoint` to post receives. That
      // decides which way to connect below.
      await Promise.resolve();
      this.checkNotEnded();
    }
    // A failed `route.connect` flushes the posted receives, whereas `endpoint.connect` keeps them
    // while it tries the next address.
    const { privateData } = await (hasOtherAddresses && this.isEndpointExposed
      ? endpoint.connect({ ...options, ...this.handOverToEndpoint() })
      : route.connect(endpoint, options));
    return () => {
      if (hasOtherAddresses) this.adoptEndpointRoute(endpoint);
      return this.establish(privateData);
    };
  }
}

function checkReadDepths(options: Partial<ReadDepths>): Partial<ReadDepths> {
  const given = READ_DEPTHS.filter((name) => options[name] !== undefined);
  return Object.fromEntries(
    given.map((name) => [name, checkInteger(name, options[name], 0, MAX_READ_DEPTH)]),
  );
}
