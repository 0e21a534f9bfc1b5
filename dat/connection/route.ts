import { isIP } from 'node:net';
import type { SocketAddress } from '../../provider/attributes.js';
import type {
  Outcome,
  PortSpace,
  ResolvedRoute,
  Resolver,
  RouteOptions,
  ServiceInfo,
} from '../../provider/routes.js';
import { engine } from '../../runtime/engine.js';
import {
  checkWait,
  Pending,
  rejection,
  WAIT_OPTIONS,
  type WaitOptions,
} from '../../runtime/pending.js';
import { checkPrivateData, invalidState, readOptions } from '../../support/arguments.js';
import {
  type ConnectionEnd,
  connectionError,
  explainIfFull,
} from '../../support/connection-end.js';
import {
  checkParameters,
  checkSource,
  checkTarget,
  type ConnectionParameters,
  DEFAULT_CONNECT_TIMEOUT_MS,
  PARAMETERS,
  type PrivateDataOptions,
} from '../../support/connection-options.js';
import { DatError, type ResolutionStep } from '../../support/errors.js';
import { describePeer, resolveAddresses, unknownHost } from '../../support/host-names.js';
import type { InterfaceAdapter } from '../adapter/interface-adapter.js';
import { AdapterResource, checkResource } from '../adapter/resource.js';
import type { Endpoint } from '../endpoint/endpoint.js';
import type { EstablishedEvent } from '../events/events.js';
import { AddressFailures } from './dial.js';
import { checkPortSpace, privateDataLimits } from './port-space.js';

export interface ResolveAddressOptions extends WaitOptions {
  /** An IP address or a name. The default, like any loopback address, means this host. */
  readonly host?: string;
  /** It may be left out in the UDP port space, if no lookup is to follow. */
  readonly port?: number;
}

export type ResolveRouteOptions = WaitOptions & Pick<ConnectionParameters, 'typeOfService'>;

export interface LookupOptions extends PrivateDataOptions, WaitOptions {}

export type RouteConnectOptions = PrivateDataOptions &
  WaitOptions &
  Omit<ConnectionParameters, 'typeOfService'>;

const CONNECT_PARAMETERS = PARAMETERS.filter((name) => name !== 'typeOfService');

/** What the route is ready for, while no step is under way. */
type Call = 'resolveAddress' | 'resolveRoute' | 'connect' | 'lookup';

/**
 * The way to one peer, found step by step: the first half of an rdma_cm id. It is used once, by
 * `connect` or `lookup`. That closes it, and so does a step that fails. Each step has 30 seconds
 * unless it is given a timeout.
 */
export class Route extends AdapterResource {
  readonly portSpace: PortSpace;
  /** Where it is bound, if it was made with a `localPort`. */
  readonly local: SocketAddress | undefined;
  private readonly settings: RouteOptions;
  private resolver: Resolver | undefined;
  private next: Call | undefined = 'resolveAddress';
  /** The peer, with the addresses that have not failed. The route leads to the first. */
  private target = { host: '', port: 0, addresses: [] as string[] };
  private typeOfService: number | undefined = undefined;
  private peer: string | undefined = undefined;
  private underWay: ((end: ConnectionEnd) => void) | undefined = undefined;

  /** @internal */
  constructor(adapter: InterfaceAdapter, options: RouteOptions) {
    super('route', adapter);
    this.portSpace = checkPortSpace(adapter, options.portSpace);
    this.settings = { ...checkSource(options), portSpace: this.portSpace };
    this.resolver = adapter.device.createResolver?.(this.settings);
    if (this.resolver === undefined) {
      throw new DatError('DAT_MODEL_NOT_SUPPORTED', `${adapter.name} does not resolve routes`);
    }
    if (this.portSpace === 'udp' && this.resolver.lookup === undefined) {
      this.resolver.close();
      throw new DatError('DAT_MODEL_NOT_SUPPORTED', `${adapter.name} does not look up services`);
    }
    this.local = this.resolver.local;
    this.announce();
  }

  /** Finds the peer's address, and the local one that reaches it. */
  resolveAddress(options: ResolveAddressOptions): Promise<ResolvedRoute> {
    try {
      options = readOptions('resolveAddress', options, ['host', 'port', ...WAIT_OPTIONS]);
      const { host, port } = checkTarget(options, this.portSpace === 'udp');
      this.begin('resolveAddress', options);
      this.peer = describePeer(host, port);
      return this.step('address', 'resolveRoute', options, (outcome) => {
        const { localAddress = this.adapter.attributes.address } = this.settings;
        resolveAddresses(host, localAddress).then(
          (addresses) => {
            // A bound port cannot pass to another attempt without being let go.
            this.target = { host, port, addresses: this.local ? addresses.slice(0, 1) : addresses };
            this.resolveEach(outcome, new AddressFailures());
          },
          (cause: unknown) => outcome.failed(unknownHost(cause)),
        );
      });
    } catch (error) {
      return rejection(error);
    }
  }

  private resolveEach(outcome: Outcome<ResolvedRoute>, failures: AddressFailures): void {
    const { host, port, addresses } = this.target;
    const tryNext = (): void => {
      if (this.resolver === undefined) return;
      try {
        this.resolver.close();
        this.resolver = undefined;
        this.resolver = this.adapter.device.createResolver?.(this.settings);
        this.resolveEach(outcome, failures);
      } catch {
        outcome.failed(failures.summary());
      }
    };
    this.resolver?.resolveAddress(
      { address: addresses[0], port },
      {
        succeeded: (route) => outcome.succeeded(route),
        failed: (end) => {
          failures.add(addresses.shift() as string, end);
          if (addresses.length > 0) engine.defer(tryNext);
          else outcome.failed(isIP(host) === 0 ? failures.summary() : end);
        },
      },
    );
  }

  /** Finds the path. On InfiniBand this is a question to the subnet administrator. */
  resolveRoute(options: ResolveRouteOptions = {}): Promise<ResolvedRoute> {
    try {
      options = readOptions('resolveRoute', options, ['typeOfService', ...WAIT_OPTIONS]);
      const { typeOfService } = checkParameters(options);
      const resolver = this.begin('resolveRoute', options);
      this.typeOfService = typeOfService;
      const next = this.portSpace === 'tcp' ? 'connect' : 'lookup';
      return this.step('route', next, options, (outcome) => {
        resolver.resolveRoute(typeOfService, outcome);
      });
    } catch (error) {
      return rejection(error);
    }
  }

  /** In the TCP port space: connects an endpoint along the route. */
  connect(endpoint: Endpoint, options: RouteConnectOptions = {}): Promise<EstablishedEvent> {
    try {
      options = readOptions('connect', options, [
        'privateData',
        ...WAIT_OPTIONS,
        ...CONNECT_PARAMETERS,
      ]);
      const parameters = checkParameters(options);
      const limit = this.adapter.attributes.maxPrivateData.connect;
      const privateData = checkPrivateData(options.privateData, 'a connect', limit);
      const { connection } = checkResource('endpoint', endpoint, 'endpoint', this.adapter);
      connection.expect('connect', 'unconnected');
      const resolver = this.begin('connect', options);
      // The resolver has these two for the first address, but not for the others.
      const terms = { localAddress: this.settings.localAddress, typeOfService: this.typeOfService };
      const target = { ...this.target, resolver };
      const done = connection.connect(target, privateData, { ...parameters, ...terms }, options);
      this.close();
      return done;
    } catch (error) {
      return rejection(error);
    }
  }

  /** In the UDP port space: asks the service at the other end where its datagrams go. */
  lookup(options: LookupOptions = {}): Promise<ServiceInfo> {
    try {
      options = readOptions('lookup', options, ['privateData', ...WAIT_OPTIONS]);
      const limit = privateDataLimits(this.adapter, this.portSpace).connect;
      const privateData = checkPrivateData(options.privateData, 'a lookup', limit);
      if (this.next === 'lookup' && this.target.port === 0)
        throw invalidState('A lookup needs a route that has a port');
      const resolver = this.begin('lookup', options);
      return this.step(undefined, undefined, options, (outcome) => {
        resolver.lookup?.(privateData, outcome);
      });
    } catch (error) {
      return rejection(error);
    }
  }

  /** The last of a call's checks. */
  private begin(call: Call, options: WaitOptions): Resolver {
    this.checkOpen();
    checkWait(`The ${call}`, options);
    if (this.next !== call) {
      const due = this.next === undefined ? 'a step is under way' : `its next step is ${this.next}`;
      throw invalidState(`The route is not ready for ${call}: ${due}`);
    }
    this.next = undefined;
    return this.resolver as Resolver;
  }

  private step<Value>(
    step: ResolutionStep | undefined,
    next: Call | undefined,
    { timeout = DEFAULT_CONNECT_TIMEOUT_MS, signal }: WaitOptions,
    start: (outcome: Outcome<Value>) => void,
  ): Promise<Value> {
    const pending = new Pending<Value>();
    const fail = (end: ConnectionEnd): void => {
      const error = connectionError(explainIfFull(end), this.peer, step);
      if (end.reason === 'disconnected') pending.rejectHandled(error);
      else pending.reject(error);
    };
    const unlessOver = (action: () => void): void => {
      engine.defer(() => this.underWay === fail && action());
    };
    this.underWay = fail;
    pending.limit(`The attempt to reach ${this.peer ?? ''}`, { timeout, signal }, (error) => {
      if (error.code === 'DAT_ABORT') pending.reject(error);
      this.abandon({ reason: 'timed-out', detail: `no answer came within ${timeout} ms` });
    });
    start({
      failed: (end) => unlessOver(() => this.abandon(end)),
      succeeded: (value) =>
        unlessOver(() => {
          this.underWay = undefined;
          this.next = next;
          if (next === undefined) this.close();
          pending.resolve(value);
        }),
    });
    return pending.promise;
  }

  /** @internal Fails the step that is under way, and closes. */
  abandon(end: ConnectionEnd): void {
    this.underWay?.(end);
    this.underWay = undefined;
    this.close();
  }

  /** @internal */
  override detach(): void {
    this.underWay?.({ reason: 'disconnected', detail: 'this side closed the route' });
    this.resolver?.close();
    this.resolver = this.underWay = undefined;
  }
}
