import type {
  AddressHandle,
  DatagramEndpoint,
  DatagramEndpointOptions,
  DatError,
  JoinOptions,
  PrivateDataOptions,
} from '../../dat/index.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { checkWait, rejection, WAIT_OPTIONS } from '../../runtime/pending.js';
import { checkBoolean, checkObject, invalidState, readOptions } from '../../support/arguments.js';
import { checkGroup } from '../../support/connection-options.js';
import type { ResourceEvent } from '../common/adapter-pool.js';
import { CmId, type Established, type IdState } from './cm-id.js';
import { DIAL_OPTIONS, type DialOptions } from './options.js';

export interface AnswerOptions extends PrivateDataOptions {
  /**
   * The endpoint to answer with, which many requests can share. Unless it is the id's own, the
   * request's id is then closed.
   */
  readonly endpoint?: DatagramEndpoint;
}

/** The answer to a lookup: `rdma_ud_param`. */
export interface Service extends Established {
  /** The destination for sends to the service's endpoint. It closes with the id. */
  readonly handle: AddressHandle;
}

const HAS_LOCAL_ADDRESS: readonly IdState[] = [
  'bound',
  'listening',
  'address-resolved',
  'resolving-route',
  'route-resolved',
  'connecting',
  'requested',
  'connected',
];

/**
 * An `rdma_cm_id` of `RDMA_PS_UDP`: a datagram endpoint that looks up services and joins groups.
 */
export class DatagramId extends CmId {
  declare readonly portSpace: 'udp';
  private ownEndpoint: DatagramEndpoint | undefined = undefined;
  private ownEndpointAddress: string | undefined = undefined;

  /**
   * The `qp` of an `rdma_cm_id`, which closes with the id. Unless `createEndpoint` came first,
   * reading this makes one.
   */
  get endpoint(): DatagramEndpoint {
    return this.ownEndpoint ?? this.createEndpoint();
  }

  /** `rdma_create_qp`. The endpoint is at the id's local address. */
  createEndpoint(options: Omit<DatagramEndpointOptions, 'localAddress'> = {}): DatagramEndpoint {
    const given = { ...checkObject('an endpoint', options) };
    this.expect('createEndpoint', ...HAS_LOCAL_ADDRESS);
    if (this.ownEndpoint !== undefined) throw invalidState('The id has an endpoint already');
    const shared = this.requireAdapter('An endpoint');
    const localAddress = this.local?.address;
    const zone = this.requireZone('An endpoint');
    const endpoint = (this.ownEndpoint = zone.createDatagramEndpoint({ ...given, localAddress }));
    this.ownEndpointAddress = localAddress;
    this.pinDevice();
    const stopObserving = shared.observe(endpoint, (event) => this.onEndpointEvent(event));
    this.onEnd(() => {
      stopObserving();
      endpoint.close();
    });
    return endpoint;
  }

  /**
   * `rdma_connect`, which in this port space is a lookup (SIDR): it asks a listener for the queue
   * pair number and qkey of its service. Nothing stays connected.
   */
  connect(options: DialOptions = {}): Promise<Service> {
    try {
      options = readOptions('connect', options, [...DIAL_OPTIONS, 'typeOfService']);
      return this.runConnect(options, {
        dial: async (route, step) => {
          const service = await route.lookup(step);
          this.checkNotEnded();
          const handle = this.zone.createAddressHandle(service.peer);
          this.onEnd(() => handle.close());
          return () => ({ ...this.establish(service.privateData), handle });
        },
      });
    } catch (error) {
      return rejection(error);
    }
  }

  /**
   * `rdma_accept`: answers a lookup, by default with the id's own endpoint. Post its receives
   * first.
   */
  accept(options: AnswerOptions = {}): Promise<void> {
    const known = ['privateData', 'endpoint'] as const;
    return this.answerRequest('accept', options, known, (request, options) => {
      const privateData = this.encodePrivateData(options.privateData, 'accept');
      const { endpoint = this.endpoint } = options;
      request.answer(endpoint, { privateData });
      if (endpoint !== this.ownEndpoint) return this.close();
      this.establish();
      return Promise.resolve();
    });
  }

  /**
   * `rdma_join_multicast_ex`: joins a group on the interface of the id's address, and returns the
   * handle for sends to it. An idle id first binds to its adapter's address: on `soft`, loopback.
   */
  join(group: string, options: JoinOptions = {}): Promise<AddressHandle> {
    return this.runCall(async () => {
      options = readOptions('join', options, ['sendOnly', ...WAIT_OPTIONS]);
      checkGroup(group);
      checkBoolean('sendOnly', options.sendOnly ?? false);
      checkWait('The join', options);
      if (this.state === 'idle') this.bindToAdapterAddress();
      this.expect('join', ...HAS_LOCAL_ADDRESS);
      try {
        const handle = await this.endpoint.join(group, options);
        this.events.push({ type: 'multicast-join', group, handle });
        return handle;
      } catch (cause) {
        const error = cause as DatError;
        const isFromNetwork = error.reason !== undefined || error.code === 'DAT_TIMEOUT_EXPIRED';
        if (!isFromNetwork) throw error;
        const hasReader = this.events.hasReader;
        this.events.push({ type: 'multicast-error', group, error });
        throw hasReader ? markPeerError(error) : error;
      }
    });
  }

  /** `rdma_leave_multicast`: leaves a group, and closes its handle. */
  leave(group: string): Promise<void> {
    try {
      checkGroup(group);
      this.expect('leave', 'idle', ...HAS_LOCAL_ADDRESS);
      if (!this.ownEndpoint?.leave(group)) throw invalidState(`The id has not joined ${group}`);
      return Promise.resolve();
    } catch (error) {
      return rejection(error);
    }
  }

  /** @internal */
  protected createRequestId(): this {
    return new DatagramId(this.settings) as this;
  }

  /** @internal */
  protected override get endpointAddress(): string | undefined {
    return this.ownEndpointAddress;
  }

  private onEndpointEvent(event: ResourceEvent): void {
    if (event.type === 'datagram-endpoint-broken') this.fail(event.error, 'disconnected');
    if (event.type === 'group-lost') {
      this.events.push({ type: 'multicast-error', group: event.group, error: event.error });
    }
  }
}
