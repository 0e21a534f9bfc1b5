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
import { peerError } from '../../runtime/peer-errors.js';
import { checkWait, rejection, WAIT_OPTIONS } from '../../runtime/pending.js';
import {
  checkBoolean,
  checkInteger,
  checkObject,
  invalidState,
  readOptions,
} from '../../support/arguments.js';
import { connectionError } from '../../support/connection-end.js';
import { checkParameters, PARAMETERS } from '../../support/connection-options.js';
import { CmId, DIAL_OPTIONS, type DialOptions, type Established } from './cm-id.js';
import type { Conclusion } from './id-core.js';
import { UNLIMITED } from './resolution.js';

export type CmConnectOptions = DialOptions & ConnectionParameters & Partial<ReadDepths>;
export type CmAcceptOptions = AcceptOptions & Partial<ReadDepths>;

const DEPTHS = ['maxReadsIn', 'maxReadsOut'] as const;
/** rdma_cm carries each depth in a byte. */
const MAX_DEPTH = 255;

/** An id of the TCP port space: one end of a reliable connection, or a listener for them. */
export class ConnectionId extends CmId {
  declare readonly portSpace: 'tcp';
  private own: Endpoint | undefined = undefined;
  /** Whether the user has the endpoint. Until then, each address can be tried with a new one. */
  private isEndpointSeen = false;

  /** The id's endpoint, which closes with it. Unless `createEndpoint` came first, this makes one. */
  get endpoint(): Endpoint {
    return this.reveal(this.own ?? this.makeEndpoint({}));
  }

  /** For a request: the depths that match the peer's, which its endpoint has by default. */
  get readDepths(): ReadDepths | undefined {
    return this.request?.readDepths;
  }

  /** `rdma_create_qp`. An idle id can do it only if it was given an adapter. */
  createEndpoint(options: EndpointOptions = {}): Endpoint {
    return this.reveal(this.makeEndpoint({ ...checkObject('an endpoint', options) }));
  }

  /** Connects the endpoint. The timeout, 30 seconds by default, covers all the steps that it takes. */
  connect(options: CmConnectOptions = {}): Promise<Established> {
    try {
      options = readOptions('connect', options, [...DIAL_OPTIONS, ...PARAMETERS, ...DEPTHS]);
      const parameters = checkParameters(options);
      // The route takes that.
      Reflect.deleteProperty(parameters, 'typeOfService');
      const depths = checkDepths(options);
      return this.dial(options, (privateData) => ({
        dial: (route, wait) =>
          this.connectAlong(route, depths, { ...parameters, ...wait, privateData: privateData() }),
        undo: () => this.discardEndpoint(),
      }));
    } catch (error) {
      return rejection(error);
    }
  }

  /** Accepts a request. Post the endpoint's receives first. */
  accept(options: CmAcceptOptions = {}): Promise<Established> {
    const { core } = this;
    const known = ['privateData', ...WAIT_OPTIONS, ...PARAMETERS, ...DEPTHS] as const;
    return this.answering('accept', options, known, (request, options) => {
      const parameters = checkParameters(options);
      const privateData = core.encode(options.privateData, 'accept');
      checkWait('The accept', options);
      const endpoint = this.prepare(checkDepths(options));
      core.state = 'accepting';
      return core.attempt(options, async () => {
        await request.accept(endpoint, { ...parameters, privateData, ...UNLIMITED });
        return () => this.connected(endpoint);
      });
    });
  }

  /** As the endpoint's `disconnect`. Either side may call it, and neither needs to answer. */
  disconnect(options: DisconnectOptions = {}): Promise<EndReason> {
    try {
      options = readOptions('disconnect', options, ['abrupt', ...WAIT_OPTIONS]);
      this.expectConnection();
      const { core, own } = this;
      const isUnused = own === undefined || ['unconnected', 'disconnected'].includes(own.state);
      if (own !== undefined && !(isUnused && core.state === 'connecting')) {
        return own.isOpen ? own.disconnect(options) : own.closed;
      }
      // The id is between two addresses.
      checkBoolean('abrupt', options.abrupt ?? false);
      checkWait('The disconnect', options);
      const end = { reason: 'disconnected', detail: 'this side disconnected' } as const;
      core.fail(connectionError(end, core.peer));
      return Promise.resolve(end.reason);
    } catch (error) {
      return rejection(error);
    }
  }

  /** @internal */
  protected sibling(): this {
    return new ConnectionId(this.core.settings) as this;
  }

  private expectConnection(): void {
    const { core } = this;
    const hasFailed = this.state === 'failed';
    if (hasFailed && this.own?.remote !== undefined) return;
    try {
      const pending = ['connecting', 'accepting'] as const;
      core.expect('disconnect', ...pending, 'connected', 'disconnecting', 'disconnected');
    } catch (error) {
      // The peer decides whether an attempt has failed by the time of the call.
      throw hasFailed ? peerError(error as Error) : error;
    }
  }

  private makeEndpoint(options: EndpointOptions): Endpoint {
    const { core } = this;
    const resolved = ['address-resolved', 'resolving-route', 'route-resolved'] as const;
    core.expect('createEndpoint', 'idle', 'bound', ...resolved, 'connecting', 'requested');
    if (this.own !== undefined) throw invalidState('The id has an endpoint already');
    const settings = { ...this.readDepths, ...options };
    const endpoint = (this.own = core.zone('An endpoint').createEndpoint(settings));
    core.catchUp = () => this.own && this.follow(this.own);
    core.ownEndpoint(endpoint, core.catchUp);
    return endpoint;
  }

  private reveal(endpoint: Endpoint): Endpoint {
    this.isEndpointSeen = true;
    this.core.fixDevice();
    return endpoint;
  }

  private discardEndpoint(): boolean {
    if (this.isEndpointSeen) return this.own?.state === 'unconnected';
    this.own?.close();
    this.own = undefined;
    return true;
  }

  private async connectAlong(
    route: Route,
    depths: Partial<ReadDepths>,
    options: ConnectionParameters & WaitOptions & { readonly privateData: Uint8Array },
  ): Promise<Conclusion<Established>> {
    const { core, resolution } = this;
    const endpoint = this.prepare(depths);
    const { hasAlternatives } = resolution;
    if (hasAlternatives) {
      // The caller may take the endpoint right after its call, to post receives.
      await Promise.resolve();
      core.checkAlive();
    }
    // A failure along a route flushes the receives. The endpoint's own connect keeps them.
    const { privateData } = await (hasAlternatives && this.isEndpointSeen
      ? endpoint.connect({ ...options, ...resolution.handOver() })
      : route.connect(endpoint, options));
    return () => {
      if (hasAlternatives) this.followAddress(endpoint);
      return this.connected(endpoint, privateData);
    };
  }

  /** The endpoint may have reached another address than the one that was resolved. */
  private followAddress({ local, remote }: Endpoint): void {
    const { core } = this;
    if (!local || !remote || !core.route || remote.address === core.route.remote.address) return;
    core.route = { adapter: core.route.adapter, devicePort: core.route.devicePort, local, remote };
    core.setRemote(remote);
  }

  private prepare(depths: Partial<ReadDepths>): Endpoint {
    if (this.own === undefined) return this.makeEndpoint(depths);
    if (Object.keys(depths).length > 0) this.own.modify(depths);
    return this.own;
  }

  private connected(endpoint: Endpoint, privateData?: Uint8Array): Established {
    const established = this.establish(privateData);
    this.core.local = endpoint.local;
    this.follow(endpoint);
    return established;
  }

  private follow({ state, error }: Endpoint): void {
    const { core } = this;
    if (core.state !== 'connected' && core.state !== 'disconnecting') return;
    if (state === 'disconnect-pending') core.state = 'disconnecting';
    else if (state !== 'connected') {
      core.state = 'disconnected';
      core.error = error;
      core.events.push({ type: 'disconnected', error });
    }
  }
}

function checkDepths(options: Partial<ReadDepths>): Partial<ReadDepths> {
  const given = DEPTHS.filter((name) => options[name] !== undefined);
  return Object.fromEntries(
    given.map((name) => [name, checkInteger(name, options[name], 0, MAX_DEPTH)]),
  );
}
