import type { AcceptOptions, ConnectionParameters, DisconnectOptions } from '../../dat/index.js';
import type { Endpoint, EndpointOptions, EndReason, ReadDepths } from '../../dat/index.js';
import { checkInteger, checkOptions, checkParameters, checkWait } from '../../dat/support.js';
import { checkObject, invalidState, PARAMETERS, rejection } from '../../dat/support.js';
import { WAIT_OPTIONS } from '../../dat/support.js';
import { CmId, DIAL_OPTIONS, type DialOptions, type Established } from './cm-id.js';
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

  /** The id's endpoint, which closes with it. Unless `createEndpoint` came first, this makes one. */
  get endpoint(): Endpoint {
    return this.own ?? this.createEndpoint();
  }

  /** For a request: the depths that match the peer's, which its endpoint has by default. */
  get readDepths(): ReadDepths | undefined {
    return this.request?.readDepths;
  }

  /** `rdma_create_qp`. An idle id can do it only if it was given an adapter. */
  createEndpoint(options: EndpointOptions = {}): Endpoint {
    const { core } = this;
    const resolved = ['address-resolved', 'resolving-route', 'route-resolved'] as const;
    core.expect('createEndpoint', 'idle', 'bound', ...resolved, 'connecting', 'requested');
    if (this.own !== undefined) throw invalidState('The id has an endpoint already');
    const settings = { ...this.readDepths, ...checkObject('an endpoint', options) };
    const endpoint = (this.own = core.zone('An endpoint').createEndpoint(settings));
    core.catchUp = () => this.follow(endpoint);
    core.ownEndpoint(endpoint, core.catchUp);
    return endpoint;
  }

  /** Connects the endpoint. The timeout, 30 seconds by default, covers all the steps that it takes. */
  connect(options: CmConnectOptions = {}): Promise<Established> {
    try {
      checkOptions('connect', options, [...DIAL_OPTIONS, ...PARAMETERS, ...DEPTHS]);
      const parameters = checkParameters(options);
      // The route takes that.
      Reflect.deleteProperty(parameters, 'typeOfService');
      const depths = checkDepths(options);
      return this.dial(options, async (route, privateData) => {
        const endpoint = this.prepare(depths);
        const event = await route.connect(endpoint, { ...parameters, privateData, ...UNLIMITED });
        return () => this.connected(event.privateData);
      });
    } catch (error) {
      return rejection(error);
    }
  }

  /** Accepts a request. Post the endpoint's receives first. */
  accept(options: CmAcceptOptions = {}): Promise<Established> {
    const { core } = this;
    return this.answering('accept', (request) => {
      checkOptions('accept', options, ['privateData', ...WAIT_OPTIONS, ...PARAMETERS, ...DEPTHS]);
      const parameters = checkParameters(options);
      const privateData = core.encode(options.privateData, 'accept');
      checkWait('The accept', options);
      const endpoint = this.prepare(checkDepths(options));
      core.state = 'accepting';
      return core.attempt(options, async () => {
        await request.accept(endpoint, { ...parameters, privateData, ...UNLIMITED });
        return () => this.connected();
      });
    });
  }

  /** As the endpoint's `disconnect`. Either side may call it, and neither needs to answer. */
  disconnect(options: DisconnectOptions = {}): Promise<EndReason> {
    try {
      const pending = ['connecting', 'accepting'] as const;
      const lost = this.own?.remote !== undefined && this.state === 'failed';
      if (!lost)
        this.core.expect('disconnect', ...pending, 'connected', 'disconnecting', 'disconnected');
      return this.endpoint.isOpen ? this.endpoint.disconnect(options) : this.endpoint.closed;
    } catch (error) {
      return rejection(error);
    }
  }

  /** @internal */
  protected sibling(): this {
    return new ConnectionId(this.core.settings) as this;
  }

  private prepare(depths: Partial<ReadDepths>): Endpoint {
    if (this.own === undefined) return this.createEndpoint(depths);
    if (Object.keys(depths).length > 0) this.own.modify(depths);
    return this.own;
  }

  private connected(privateData?: Uint8Array): Established {
    const established = this.establish(privateData);
    this.core.local = this.endpoint.local;
    this.follow(this.endpoint);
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
