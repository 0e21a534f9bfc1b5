import type {
  AddressHandle,
  DatagramEndpoint,
  DatagramEndpointOptions,
  DatError,
  JoinOptions,
  PrivateDataOptions,
} from '../../dat/index.js';
import { peerError } from '../../runtime/peer-errors.js';
import { checkWait, rejection, WAIT_OPTIONS } from '../../runtime/pending.js';
import { checkBoolean, checkObject, invalidState, readOptions } from '../../support/arguments.js';
import { checkGroup } from '../../support/connection-options.js';
import { CmId, DIAL_OPTIONS, type DialOptions, type Established } from './cm-id.js';
import { settle } from './id-core.js';

export interface AnswerOptions extends PrivateDataOptions {
  /** Names this endpoint, which many requests can share, and closes the request's id. */
  readonly endpoint?: DatagramEndpoint;
}

export interface Service extends Established {
  /** Sends to the endpoint that the service named. It closes with the id. */
  readonly handle: AddressHandle;
}

const WITH_ADDRESS = [
  ...(['bound', 'listening', 'address-resolved', 'resolving-route', 'route-resolved'] as const),
  ...(['connecting', 'requested', 'connected'] as const),
];

/** An id of the UDP port space: a datagram endpoint, which finds services and joins groups. */
export class DatagramId extends CmId {
  declare readonly portSpace: 'udp';
  private own: DatagramEndpoint | undefined = undefined;

  /** The id's endpoint, which closes with it. Unless `createEndpoint` came first, this makes one. */
  get endpoint(): DatagramEndpoint {
    return this.own ?? this.createEndpoint();
  }

  /** `rdma_create_qp`. The endpoint is at the id's local address. */
  createEndpoint(options: Omit<DatagramEndpointOptions, 'localAddress'> = {}): DatagramEndpoint {
    const { core } = this;
    const given = { ...checkObject('an endpoint', options) };
    core.expect('createEndpoint', ...WITH_ADDRESS);
    if (this.own !== undefined) throw invalidState('The id has an endpoint already');
    const settings = { ...given, localAddress: core.local?.address };
    const endpoint = (this.own = core.zone('An endpoint').createDatagramEndpoint(settings));
    core.fixDevice();
    core.fixedSource = settings.localAddress;
    core.ownEndpoint(endpoint, (news) => {
      if (news.type === 'datagram-endpoint-broken') core.fail(news.error, 'disconnected');
      if (news.type !== 'group-lost') return;
      core.events.push({ type: 'multicast-error', group: news.group, error: news.error });
    });
    return endpoint;
  }

  /** Looks up a service: asks the listener where its datagrams go. Nothing stays connected. */
  connect(options: DialOptions = {}): Promise<Service> {
    try {
      options = readOptions('connect', options, [...DIAL_OPTIONS, 'typeOfService']);
      return this.dial(options, (privateData) => ({
        dial: async (route, wait) => {
          const service = await route.lookup({ privateData: privateData(), ...wait });
          this.core.checkAlive();
          const handle = this.zone.createAddressHandle(service.peer);
          this.core.own(() => handle.close());
          return () => ({ ...this.establish(service.privateData), handle });
        },
      }));
    } catch (error) {
      return rejection(error);
    }
  }

  /** Answers a lookup, by default with the id's own endpoint. Post its receives first. */
  accept(options: AnswerOptions = {}): Promise<void> {
    return this.answering('accept', options, ['privateData', 'endpoint'], (request, options) => {
      const privateData = this.core.encode(options.privateData, 'accept');
      const { endpoint = this.endpoint } = options;
      request.answer(endpoint, { privateData });
      if (endpoint !== this.own) return this.close();
      this.establish();
      return Promise.resolve();
    });
  }

  /**
   * Joins a multicast group on the interface of the id's address, and gives the handle that sends
   * to it. An idle id first binds to its adapter's own address, which on `soft` is loopback.
   */
  join(group: string, options: JoinOptions = {}): Promise<AddressHandle> {
    const { core } = this;
    return settle(core, async () => {
      options = readOptions('join', options, ['sendOnly', ...WAIT_OPTIONS]);
      checkGroup(group);
      checkBoolean('sendOnly', options.sendOnly ?? false);
      checkWait('The join', options);
      if (core.state === 'idle') {
        this.localEnd.bindToOwnAddress();
        core.state = 'bound';
      }
      core.expect('join', ...WITH_ADDRESS);
      try {
        const handle = await this.endpoint.join(group, options);
        core.events.push({ type: 'multicast-join', group, handle });
        return handle;
      } catch (cause) {
        const error = cause as DatError;
        const refused = error.reason !== undefined || error.code === 'DAT_TIMEOUT_EXPIRED';
        if (!refused) throw error;
        core.events.push({ type: 'multicast-error', group, error });
        throw core.events.subscribed ? peerError(error) : error;
      }
    });
  }

  /** Leaves a group, and closes its handle. */
  leave(group: string): Promise<void> {
    try {
      checkGroup(group);
      this.core.expect('leave', 'idle', ...WITH_ADDRESS);
      if (!this.own?.leave(group)) throw invalidState(`The id has not joined ${group}`);
      return Promise.resolve();
    } catch (error) {
      return rejection(error);
    }
  }

  /** @internal */
  protected sibling(): this {
    return new DatagramId(this.core.settings) as this;
  }
}
