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
import { AddressFailures } from './address-fallback.js';
import { checkPortSpace, privateDataLimits } from './port-space.js';

export interface ResolveAddressOptions extends WaitOptions {
  /** An IP address or a name. The default, like any loopback address, means this host. */
  readonly host?: string;
  /** The peer's port. It may be left out in the UDP port space, if no lookup is to follow. */
  readonly port?: number;
}

export type ResolveRouteOptions = WaitOptions & Pick<ConnectionParameters, 'typeOfService'>;

export interface LookupOptions extends PrivateDataOptions, WaitOptions {}

export type RouteConnectOptions = PrivateDataOptions &
  WaitOptions &
  Omit<ConnectionParameters, 'typeOfService'>;

const CONNECT_PARAMETERS = PARAMETERS.filter((name) => name !== 'typeOfService');

/** The steps of a route, in order. The last is `connect` or `lookup`, by the port space. */
type Call = 'resolveAddress' | 'resolveRoute' | 'connect' | 'lookup';

/**
 * An `rdma_cm_id` before it connects: it resolves one peer's address, and then the route there. DAT
 * has no counterpart. A route is used once: `connect`, `lookup` or any step that fails closes it.
 * The default timeout of each step is 30 seconds.
 */
export class Route extends AdapterResource {
  readonly portSpace: PortSpace;
  /** The local address of a route that was made with a `localPort`: `rdma_bind_addr`. */
  readonly local: SocketAddress | undefined;
  private readonly settings: RouteOptions;
  private resolver: Resolver | undefined;
  /** The only call that is allowed now; `undefined` while a step is under way. */
  private nextCall: Call | undefined = 'resolveAddress';
  /** The peer, with those of its addresses that have not failed. `resolver` works on the first. */
  private target = { host: '', port: 0, addresses: [] as string[] };
  private typeOfService: number | undefined = undefined;
  /** The peer's host and port, for error messages. */
  private peerName: string | undefined = undefined;
  private failCurrentStep: ((end: ConnectionEnd) => void) | undefined = undefined;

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
    this.finishOpening();
  }

  /**
   * Resolves the peer's address, and picks the local address that reaches it: `rdma_resolve_addr`.
   */
  resolveAddress(options: ResolveAddressOptions): Promise<ResolvedRoute> {
    try {
      options = readOptions('resolveAddress', options, ['host', 'port', ...WAIT_OPTIONS]);
      const { host, port } = checkTarget(options, this.portSpace === 'udp');
      this.beginCall('resolveAddress', options);
      this.peerName = describePeer(host, port);
      return this.runStep('address', 'resolveRoute', options, (outcome) => {
        const { localAddress = this.adapter.attributes.address } = this.settings;
        resolveAddresses(host, localAddress).then(
          (addresses) => {
            // A route with a bound port tries only the first address: each further one needs a new
            // resolver, and closing the old resolver would release the port.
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

  /** Tries the target's addresses in turn, each with a new resolver, until one resolves. */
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

  /**
   * Resolves the path: `rdma_resolve_route`. On InfiniBand this queries the subnet administrator.
   */
  resolveRoute(options: ResolveRouteOptions = {}): Promise<ResolvedRoute> {
    try {
      options = readOptions('resolveRoute', options, ['typeOfService', ...WAIT_OPTIONS]);
      const { typeOfService } = checkParameters(options);
      const resolver = this.beginCall('resolveRoute', options);
      this.typeOfService = typeOfService;
      const next = this.portSpace === 'tcp' ? 'connect' : 'lookup';
      return this.runStep('route', next, options, (outcome) => {
        resolver.resolveRoute(typeOfService, outcome);
      });
    } catch (error) {
      return rejection(error);
    }
  }

  /** In the TCP port space: connects an endpoint along the route, as `rdma_connect` does. */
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
      connection.expectState('connect', 'unconnected');
      const resolver = this.beginCall('connect', options);
      // The resolver applies the source address and type of service only to the first address. They
      // are passed again for attempts at the other addresses.
      const { localAddress } = this.settings;
      const dialParameters = { ...parameters, localAddress, typeOfService: this.typeOfService };
      const target = { ...this.target, resolver };
      const done = connection.connect(target, privateData, dialParameters, options);
      this.close();
      return done;
    } catch (error) {
      return rejection(error);
    }
  }

  /**
   * In the UDP port space: asks the peer's service for the queue pair number and qkey of its
   * datagram endpoint. It is `rdma_connect` in `RDMA_PS_UDP`, which sends a SIDR request.
   */
  lookup(options: LookupOptions = {}): Promise<ServiceInfo> {
    try {
      options = readOptions('lookup', options, ['privateData', ...WAIT_OPTIONS]);
      const limit = privateDataLimits(this.adapter, this.portSpace).connect;
      const privateData = checkPrivateData(options.privateData, 'a lookup', limit);
      if (this.nextCall === 'lookup' && this.target.port === 0) {
        throw invalidState('A lookup needs a route that has a port');
      }
      const resolver = this.beginCall('lookup', options);
      return this.runStep(undefined, undefined, options, (outcome) => {
        resolver.lookup?.(privateData, outcome);
      });
    } catch (error) {
      return rejection(error);
    }
  }

  /**
   * Checks that `call` is the next step, and marks it as under way. Call it after all other checks.
   */
  private beginCall(call: Call, options: WaitOptions): Resolver {
    this.checkOpen();
    checkWait(`The ${call}`, options);
    if (this.nextCall !== call) {
      const due =
        this.nextCall === undefined ? 'a step is under way' : `its next step is ${this.nextCall}`;
      throw invalidState(`The route is not ready for ${call}: ${due}`);
    }
    this.nextCall = undefined;
    return this.resolver as Resolver;
  }

  /**
   * Runs a step of the resolver with a time limit. On success `next` becomes the allowed call; with
   * no `next` the route closes. The outcome is handled in a deferred task, after the provider's
   * callback has returned.
   */
  private runStep<Value>(
    step: ResolutionStep | undefined,
    next: Call | undefined,
    { timeout = DEFAULT_CONNECT_TIMEOUT_MS, signal }: WaitOptions,
    start: (outcome: Outcome<Value>) => void,
  ): Promise<Value> {
    const pending = new Pending<Value>();
    const fail = (end: ConnectionEnd): void => {
      const error = connectionError(explainIfFull(end), this.peerName, step);
      if (end.reason === 'disconnected') pending.rejectHandled(error);
      else pending.reject(error);
    };
    const deferIfCurrent = (action: () => void): void => {
      engine.defer(() => this.failCurrentStep === fail && action());
    };
    this.failCurrentStep = fail;
    pending.limit(`The attempt to reach ${this.peerName ?? ''}`, { timeout, signal }, (error) => {
      if (error.code === 'DAT_ABORT') pending.reject(error);
      this.abandon({ reason: 'timed-out', detail: `no answer came within ${timeout} ms` });
    });
    start({
      failed: (end) => deferIfCurrent(() => this.abandon(end)),
      succeeded: (value) =>
        deferIfCurrent(() => {
          this.failCurrentStep = undefined;
          this.nextCall = next;
          if (next === undefined) this.close();
          pending.resolve(value);
        }),
    });
    return pending.promise;
  }

  /** @internal Fails the step that is under way, and closes the route. */
  abandon(end: ConnectionEnd): void {
    this.failCurrentStep?.(end);
    this.failCurrentStep = undefined;
    this.close();
  }

  /** @internal */
  override detach(): void {
    this.failCurrentStep?.({ reason: 'disconnected', detail: 'this side closed the route' });
    this.resolver?.close();
    this.resolver = this.failCurrentStep = undefined;
  }
}
