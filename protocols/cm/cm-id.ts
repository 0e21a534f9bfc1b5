/**
 * The state machine of an id. Only this class changes the state. The two subclasses add their
 * port space's endpoint and calls, and use the protected transitions.
 *
 *     idle -> bound -> listening - - - - - - - -> requested (a new id for each request)
 *       |       |                                     |
 *       v       v                                     v
 *     resolving-address -> address-resolved       accepting
 *                                 |                   |
 *                                 v                   v
 *     route-resolved <---- resolving-route        connected -> disconnecting -> disconnected
 *           |                                         ^
 *           +------------> connecting ----------------+
 *
 * A failed step or a lost device leads to 'failed', and `close()` to 'closed', from any state.
 */
import { isIP, isIPv4 } from 'node:net';
import { inspect, type InspectOptions } from 'node:util';
import { defer, EMPTY, filter, map, type Observable, takeWhile } from 'rxjs';
import {
  type ConnectionRequest,
  type ConnectOptions,
  DatError,
  type Endpoint,
  type InterfaceAdapter,
  type PortSpace,
  type PrivateDataOptions,
  type ProtectionZone,
  type ResolveAddressOptions,
  type ResolvedRoute,
  type ResolveRouteOptions,
  type Route,
  type RouteOptions,
  type SocketAddress,
  type WaitOptions,
} from '../../dat/index.js';
import { engine } from '../../runtime/engine.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { checkWait, Pending, rejection, WAIT_OPTIONS } from '../../runtime/pending.js';
import { handlingPeerErrors } from '../../runtime/streams.js';
import { now } from '../../runtime/timers.js';
import {
  checkPrivateData,
  invalidParameter,
  invalidState,
  NO_BYTES,
  readOptions,
  show,
  unsupported,
} from '../../support/arguments.js';
import { connectionError } from '../../support/connection-end.js';
import {
  checkParameters,
  checkTarget,
  DEFAULT_CONNECT_TIMEOUT_MS,
  MAX_BACKLOG,
} from '../../support/connection-options.js';
import {
  describePeer,
  resolveAddresses,
  resolveHost,
  unknownHost,
} from '../../support/host-names.js';
import { canonical, isWildcard } from '../../support/ip.js';
import { printState } from '../../support/print-state.js';
import { rejectionAsFull } from '../../support/server-full.js';
import { sourceAddressFor } from '../../support/source-address.js';
import { isDeviceLoss, type ResourceEvent, type SharedAdapter } from '../common/adapter-pool.js';
import {
  acquireAdapterAt,
  isDeviceChosen,
  isSingleAdapter,
  meansDefaultAdapter,
  pool,
} from './adapters.js';
import { Backlog, type BacklogLimits, EVICTED } from './backlog.js';
import {
  type CmEvent,
  type FailureType,
  IdEventQueue,
  type RequestEvent,
  type RouteInfo,
} from './events.js';
import {
  BIND_OPTIONS,
  type BindAddress,
  type BindOptions,
  checkBacklogLimits,
  checkBindAddress,
  type DialOptions,
  type IdSettings,
  LISTEN_OPTIONS,
  type ListenOptions,
} from './options.js';
import { PeerAddresses } from './peer-addresses.js';
import { notFramed } from './private-data.js';
import { type Binder, type Binding, type LocalSite, WildcardBinding } from './wildcard-binding.js';

export type IdState =
  | 'idle'
  | 'bound'
  | 'listening'
  | 'resolving-address'
  | 'address-resolved'
  | 'resolving-route'
  | 'route-resolved'
  | 'connecting'
  | 'requested'
  | 'accepting'
  | 'connected'
  | 'disconnecting'
  | 'disconnected'
  | 'failed'
  | 'closed';

export interface Established {
  /** The private data of the peer's accept. It is empty on the accepting side. */
  readonly privateData: Uint8Array;
}

/**
 * A function that finishes an asynchronous step (address, route, connect or accept): it changes the
 * state and queues the event. The step returns it uncalled, so that it can run in the same
 * microtask that starts the next step or resolves the promise, with no event handler in between.
 */
export type Commit<Value> = () => Value;

/** The last step of `connect`, which differs between the port spaces. */
export interface Dialer<Value> {
  /**
   * Connects over `route`. `privateData` is already encoded, and `timeout` is this address's share
   * of the call's timeout.
   */
  dial(route: Route, options: { privateData: Uint8Array; timeout: number }): Promise<Commit<Value>>;
  /** Undoes a failed `dial`, so that another address can be tried. Returns whether it could. */
  undo?(): boolean;
}

/** The messages that carry private data. */
type CmMessage = 'connect' | 'accept' | 'reject';

const CALL_NAMES = { connect: 'a connect', accept: 'an accept', reject: 'a reject' };

/** By state, the `DatError.step` of an error that occurs in it. */
const STEPS: Partial<Record<IdState, 'address' | 'route'>> = {
  'resolving-address': 'address',
  'resolving-route': 'route',
};

/**
 * How much the service point's backlog exceeds the id's, so that the id's `Backlog` fills first and
 * chooses which request to evict.
 */
const BACKLOG_HEADROOM = 256;

const isHostName = (host: string | undefined): host is string =>
  host !== undefined && isIP(host) === 0;

/** An `rdma_cm_id`: the base class of `ConnectionId` and `DatagramId`, which `createId` returns. */
export abstract class CmId implements Disposable, AsyncDisposable {
  readonly portSpace: PortSpace;
  /**
   * `rdma_get_cm_event`. Events queue until someone subscribes. The stream completes when the id
   * is closed.
   */
  readonly events$: Observable<CmEvent<this>>;
  /**
   * `rdma_get_request`: the new id in each `'connect-request'` of `events$`. Accept or reject every
   * one. The stream also completes when the listener fails, and `error` then holds the cause.
   */
  readonly requests$: Observable<this>;
  /** Yours to use, like the `context` of an `rdma_cm_id`. */
  context: unknown = undefined;

  /** @internal */
  protected readonly settings: IdSettings;
  /** @internal */
  protected readonly events: IdEventQueue<this>;
  private readonly loopRef = new LoopRef();

  private currentState: IdState = 'idle';
  private failure: DatError | undefined = undefined;
  private localAddress: SocketAddress | undefined = undefined;
  private remoteAddress: SocketAddress | undefined = undefined;
  private routeInfo: RouteInfo | undefined = undefined;
  private peerData: Uint8Array = new Uint8Array(0);
  /** The peer's host and port, for error messages. */
  private peerName: string | undefined = undefined;
  /** Clean-up functions, which run in reverse order when the id fails or closes. */
  private readonly cleanUpHooks: (() => void)[] = [];

  private shared: SharedAdapter | undefined = undefined;
  private stopObservingAdapter: (() => void) | undefined = undefined;
  /** Whether the id must stay on its device when it tries another of the peer's addresses. */
  private isDevicePinned: boolean;

  private binding: Binding | undefined = undefined;
  /** Where the id was bound. It stays set after a route has taken over the port from `binding`. */
  private boundTo: BindAddress | undefined = undefined;

  // The active side. An attempt is the sequence of steps that one call runs, under one timeout.
  private attempt: Pick<Pending<unknown>, 'reject' | 'rejectHandled'> | undefined = undefined;
  private attemptEndsAt = Infinity;
  private peerAddresses: PeerAddresses | undefined = undefined;
  /** The route to the peer's current address. */
  private datRoute: Route | undefined = undefined;
  private typeOfService: number | undefined = undefined;

  // The passive side: an id that a listener made.
  private request: ConnectionRequest | undefined = undefined;
  private backlog: Backlog<this> | undefined = undefined;
  private isEvicted = false;

  /** @internal */
  constructor(settings: IdSettings) {
    this.portSpace = settings.portSpace;
    this.settings = settings;
    this.isDevicePinned = isDeviceChosen(settings);
    this.events = new IdEventQueue(this.loopRef);
    this.events$ = this.events.observable;
    const canListen = (): boolean => !this.hasFailed();
    this.requests$ = defer(() => (canListen() ? this.events$ : EMPTY)).pipe(
      takeWhile(canListen),
      filter((event) => event.type === 'connect-request'),
      map((event) => (event as RequestEvent<this>).request),
      handlingPeerErrors,
    );
  }

  get state(): IdState {
    this.syncWithEndpoint();
    return this.currentState;
  }

  get isOpen(): boolean {
    return this.currentState !== 'closed';
  }

  /** Why the id failed, or its connection broke. */
  get error(): DatError | undefined {
    this.syncWithEndpoint();
    return this.failure;
  }

  /** `rdma_get_local_addr`. */
  get local(): SocketAddress | undefined {
    return this.localAddress;
  }

  /** `rdma_get_peer_addr`. */
  get remote(): SocketAddress | undefined {
    return this.remoteAddress;
  }

  /** The `route` of an `rdma_cm_id`. It is known for a request, and once an address is resolved. */
  get route(): RouteInfo | undefined {
    return this.routeInfo;
  }

  /** The private data that the peer last sent: with its request, its accept or its reject. */
  get privateData(): Uint8Array {
    return this.peerData;
  }

  /** Every address at which the id is bound, or listens, now. */
  get sites(): readonly LocalSite[] {
    return this.binding?.addresses ?? [];
  }

  /**
   * The `verbs` of an `rdma_cm_id`. It throws until the id has a device, or was given an adapter.
   */
  get adapter(): InterfaceAdapter {
    const { adapter } = this.requireAdapter('The adapter');
    this.pinDevice();
    return adapter;
  }

  /**
   * The `pd` of an `rdma_cm_id`: the zone of the id's endpoint, in which to allocate its memory. It
   * throws when `adapter` does.
   */
  get zone(): ProtectionZone {
    const zone = this.requireZone('The zone');
    this.pinDevice();
    return zone;
  }

  /** `rdma_bind_addr`: takes a local address and port. If this fails, the id is still idle. */
  bind(options: BindOptions = {}): Promise<SocketAddress> {
    return this.runCall(async () => {
      options = readOptions('bind', options, [...BIND_OPTIONS, ...WAIT_OPTIONS]);
      checkWait('The bind', options);
      const { host, port } = checkBindAddress(options);
      const address = isHostName(host) ? await this.lookUpLocalName(host, options) : host;
      this.expect('bind', 'idle');
      return this.reservePort({ host: address, port });
    });
  }

  /**
   * `rdma_listen`: listens where the id is bound. An idle id binds first, with the options of
   * `bind`.
   */
  listen(options: ListenOptions = {}): Promise<SocketAddress> {
    return this.runCall(async () => {
      options = readOptions('listen', options, LISTEN_OPTIONS);
      checkWait('The listen', options);
      const limits = checkBacklogLimits(options);
      const { host, port } = checkBindAddress(options);
      const address = isHostName(host) ? await this.lookUpLocalName(host, options) : host;
      const hasBindOptions = BIND_OPTIONS.some((name) => options[name] !== undefined);
      if (hasBindOptions) this.expect('listen, with an address or a port,', 'idle');
      else this.expect('listen', 'idle', 'bound');
      return this.startListening(this.boundTo ?? { host: address, port }, limits);
    });
  }

  /**
   * `rdma_resolve_addr`: finds the peer's address, and the local address and device that reach it.
   */
  resolveAddress(options: ResolveAddressOptions): Promise<RouteInfo> {
    try {
      options = readOptions('resolveAddress', options, ['host', 'port', ...WAIT_OPTIONS]);
      const { host, port } = checkTarget(options, this.portSpace === 'udp');
      checkWait('The resolution', options);
      this.expect('resolveAddress', 'idle', 'bound');
      return this.runAttempt(options, () => this.addressStep(host, port));
    } catch (error) {
      return rejection(error);
    }
  }

  /** `rdma_resolve_route`: finds the path to the address that was resolved. */
  resolveRoute(options: ResolveRouteOptions = {}): Promise<RouteInfo> {
    try {
      options = readOptions('resolveRoute', options, ['typeOfService', ...WAIT_OPTIONS]);
      const { typeOfService } = checkParameters(options);
      checkWait('The resolution', options);
      this.expect('resolveRoute', 'address-resolved');
      return this.runAttempt(options, () => this.routeStep(typeOfService));
    } catch (error) {
      return rejection(error);
    }
  }

  /** `rdma_reject`: refuses a request, and closes its id. */
  reject(options: PrivateDataOptions = {}): Promise<void> {
    return this.answerRequest('reject', options, ['privateData'], (request, { privateData }) => {
      request.reject({ privateData: this.encodePrivateData(privateData, 'reject') });
      return this.close();
    });
  }

  /**
   * The ids of `requests$`, one at a time, until the listener closes or fails. Leaving the loop
   * closes nothing. The loop takes from the queue of `events$` and discards the other events, so it
   * throws if either stream has a subscriber.
   */
  [Symbol.asyncIterator](): AsyncIterator<this, undefined> {
    const next = async (): Promise<IteratorResult<this, undefined>> => {
      while (!this.hasFailed()) {
        const { done, value: event } = await this.events.nextResult();
        if (done) break;
        if (event.type === 'connect-request') return { done: false, value: event.request };
        // Each event wakes one loop, and a failure must end them all.
        if (this.hasFailed()) this.events.resolvePull(event);
      }
      return { done: true, value: undefined };
    };
    return { next };
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    return this;
  }

  /**
   * Lets the process end although the id listens, or a subscriber or a loop waits for its events.
   * Pending promises still keep the process alive. The ids of requests are not affected.
   */
  unref(): this {
    this.loopRef.unref();
    return this;
  }

  /**
   * `rdma_destroy_qp` and `rdma_destroy_id`: ends whatever the id is doing, at once, and closes its
   * endpoint. It never fails. A listener's connections live on, and so do the requests that it has
   * delivered.
   */
  close(): Promise<void> {
    this.destroy();
    return Promise.resolve();
  }

  [Symbol.dispose](): void {
    this.destroy();
  }

  /** The same as `close()`. To let posted sends finish, await `disconnect()` first. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { portSpace, state, local, remote } = this;
    return printState(this, { portSpace, state, local, remote }, options);
  }

  // What the subclasses supply.

  /** @internal Returns a new id of the same class and settings, for a request. */
  protected abstract createRequestId(): this;

  /** @internal The reliable endpoint whose connection the id's state follows, once there is one. */
  protected get connectionEndpoint(): Endpoint | undefined {
    return undefined;
  }

  /**
   * @internal The local address of the id's datagram endpoint, if it has one. Every route must
   * start there.
   */
  protected get endpointAddress(): string | undefined {
    return undefined;
  }

  // Checks of the state, and the ways in which an id ends.

  private hasFailed(): boolean {
    return this.currentState === 'failed';
  }

  private get hasEnded(): boolean {
    return this.hasFailed() || !this.isOpen;
  }

  /** @internal Throws unless the id is in one of the states. */
  protected expect(call: string, ...states: IdState[]): void {
    const { state } = this;
    if (states.includes(state)) return;
    const isSpent = state === 'failed' || state === 'disconnected';
    const hint = isSpent ? '; an id is used once, so make a new one' : '';
    const expected = states.map(show).join(' or ');
    const error =
      state === 'closed'
        ? new DatError('DAT_INVALID_HANDLE', 'The id is closed; make a new one')
        : invalidState(`${call} needs an id that is ${expected}, not '${state}'${hint}`);
    // The peer of a request can end its id between any two of the application's calls.
    throw this.request !== undefined && this.failure !== undefined ? markPeerError(error) : error;
  }

  /**
   * @internal Throws if the id has failed or closed. Steps call it after each `await`, so that they
   * acquire no resource for such an id.
   */
  protected checkNotEnded(): void {
    if (this.hasEnded) throw invalidState(`The id is '${this.currentState}'`);
  }

  /** @internal Registers a hook to run when the id fails or closes. */
  protected onEnd(hook: () => void): void {
    this.cleanUpHooks.push(hook);
  }

  /**
   * @internal Moves to `'failed'`, and queues an event. By default its type is derived from the
   * error and the state.
   */
  protected fail(cause: DatError, type?: FailureType | 'device-removed' | 'disconnected'): void {
    if (this.hasEnded) return;
    const { attempt, peerAddresses } = this;
    const summary = attempt && peerAddresses ? peerAddresses.summarize(cause) : cause;
    const error = this.withRejectData(summary);
    // Allow an unhandled rejection only on the active side, and only if the error is no close and
    // nobody reads the id's events.
    const isClose = error.reason === 'disconnected' || error.code === 'DAT_INVALID_HANDLE';
    const isHandled = isClose || this.request !== undefined || this.events.hasReader;
    if (isHandled) attempt?.rejectHandled(error);
    else attempt?.reject(error);
    type ??= failureType(this.currentState, error);
    this.failure = error;
    this.end('failed');
    this.events.push({ type, error });
  }

  private destroy(): void {
    if (!this.isOpen) return;
    this.syncWithEndpoint();
    this.attempt?.rejectHandled(new DatError('DAT_ABORT', 'The id was closed during the step'));
    this.end('closed');
    this.events.end();
    this.releaseAdapter();
  }

  /**
   * Enters a final state, and releases everything but the adapter, which a failed id keeps for
   * `id.adapter` and `id.zone`.
   */
  private end(state: 'failed' | 'closed'): void {
    this.currentState = state;
    this.attempt = undefined;
    for (const hook of this.cleanUpHooks.splice(0).reverse()) hook();
    this.datRoute?.close();
    this.closeBinding();
  }

  /**
   * @internal Runs a call whose failure does not fail the id. A rejection that a close caused is
   * marked as handled.
   */
  protected runCall<Value>(call: () => Promise<Value>): Promise<Value> {
    const pending = Pending.watched<Value>();
    call().then(
      (value) => pending.resolve(value),
      (error: unknown) => {
        const isClose =
          error instanceof DatError && (!this.isOpen || error.code === 'DAT_INVALID_HANDLE');
        if (isClose) pending.rejectHandled(error);
        else pending.reject(error as DatError);
      },
    );
    return pending.promise;
  }

  /**
   * Runs `steps` under one timeout, 30 seconds by default, and one signal. A failure fails the id.
   * If the id fails or closes meanwhile, the promise rejects, and the route or endpoint is closed.
   */
  private runAttempt<Value>(
    { timeout = DEFAULT_CONNECT_TIMEOUT_MS, signal }: WaitOptions,
    steps: () => Promise<Commit<Value>>,
  ): Promise<Value> {
    const attempt = Pending.watched<Value>();
    const fail = (error: DatError): void => {
      if (this.attempt === attempt) this.fail(error);
    };
    const timeOut = (): void => {
      const end = { reason: 'timed-out', detail: `no answer came within ${timeout} ms` } as const;
      fail(connectionError(end, this.peerName, STEPS[this.currentState]));
    };
    this.attempt = attempt;
    this.attemptEndsAt = now() + timeout;
    attempt.limit('The step', { timeout, signal }, (error) => {
      if (error.code === 'DAT_ABORT') fail(error);
      // Defer the timeout: if the route or the endpoint has just settled its promise, that wins.
      else engine.afterEventLoop(timeOut);
    });
    steps()
      .then((commit) => {
        attempt.resolve(commit());
        this.attempt = undefined;
      })
      .catch(fail);
    return attempt.promise;
  }

  // The adapter.

  /**
   * @internal Returns the id's adapter, or throws. An idle or bound id that has none yet opens the
   * adapter that the application chose, if any.
   */
  protected requireAdapter(call: string): SharedAdapter {
    if (!this.isOpen) this.expect(call);
    const isBeforeFirstStep = this.currentState === 'idle' || this.currentState === 'bound';
    if (this.shared === undefined && isBeforeFirstStep && isDeviceChosen(this.settings)) {
      this.setAdapter(pool.acquire(this.settings));
    }
    if (this.shared !== undefined) return this.shared;
    throw invalidState(`${call} needs a device; bind the id to one address, or resolve an address`);
  }

  /** @internal Returns the id's zone. Unlike `zone`, it leaves the id free to change device. */
  protected requireZone(call: string): ProtectionZone {
    return this.settings.zone ?? this.requireAdapter(call).zone;
  }

  /**
   * @internal Stops the id from changing device. Called once a port, or an object that the
   * application holds, belongs to that device.
   */
  protected pinDevice(): void {
    this.isDevicePinned = true;
  }

  /** Takes over the caller's reference to an adapter, and releases any that the id had before. */
  private setAdapter(shared: SharedAdapter): SharedAdapter {
    const { adapter } = shared;
    this.releaseAdapter();
    this.stopObservingAdapter = shared.observe(adapter, (event) =>
      this.onAdapterEvent(adapter, event),
    );
    return (this.shared = shared);
  }

  private releaseAdapter(): void {
    this.stopObservingAdapter?.();
    this.shared?.release();
  }

  private onAdapterEvent({ name }: InterfaceAdapter, event: ResourceEvent): void {
    if (event.type === 'closed') this.destroy();
    if (event.type === 'address-changed') this.events.push({ type: event.type });
    if (!isDeviceLoss(event)) return;
    this.syncWithEndpoint();
    const message = `The device ${name} has gone; close the id, and make a new one`;
    const error = new DatError('DAT_CONNECTION_EVENT_BROKEN', message, { reason: 'broken' });
    if (this.hasFailed()) this.events.push({ type: 'device-removed', error });
    else this.fail(error, 'device-removed');
  }

  // Private data.

  /**
   * @internal Checks and encodes private data. The device's length limit applies only once the id
   * has a device.
   */
  protected encodePrivateData(data: unknown, message: CmMessage): Uint8Array {
    const limit = this.shared === undefined ? Infinity : this.maxPrivateData(message);
    return this.settings.format.encode(data, CALL_NAMES[message], limit);
  }

  private decodePrivateData(bytes: Uint8Array, message: CmMessage): Uint8Array | undefined {
    return this.settings.format.decode(bytes, this.maxPrivateData(message));
  }

  private maxPrivateData(message: CmMessage): number {
    const { name, maxPrivateData, datagrams } = (this.shared as SharedAdapter).adapter.attributes;
    if (this.settings.portSpace === 'tcp') return maxPrivateData[message];
    if (datagrams === undefined) throw unsupported(name, 'datagrams', 'datagrams');
    return datagrams.maxPrivateData[message];
  }

  /**
   * For a rejection by the peer, decodes and stores its private data, and returns a copy of the
   * error with the decoded data. Returns any other error unchanged.
   */
  private withRejectData(error: DatError): DatError {
    const { code, message, reason, cause, privateData = NO_BYTES } = error;
    if (reason !== 'peer-rejected') return error;
    this.peerData = this.decodePrivateData(privateData, 'reject') ?? new Uint8Array(0);
    return new DatError(code, message, { reason, cause, privateData: this.peerData });
  }

  // Bind and listen.

  /** Returns the first address of a local host name. A failure leaves the id idle. */
  private lookUpLocalName(host: string, options: WaitOptions): Promise<string> {
    this.expect('Looking up a local name', 'idle');
    const { timeout = DEFAULT_CONNECT_TIMEOUT_MS, signal } = options;
    const found = new Pending<string>();
    found.limit(`Looking up ${show(host)}`, { timeout, signal }, (error) => found.reject(error));
    this.onEnd(() => found.reject(new DatError('DAT_ABORT', 'The id ended during the step')));
    resolveHost(host, '0.0.0.0').then(
      (address) => found.resolve(address),
      (cause: unknown) => {
        const message = `The name ${show(host)} has no address`;
        found.reject(new DatError('DAT_INVALID_ADDRESS', message, { cause }));
      },
    );
    return found.promise;
  }

  /** @internal Binds an idle id to the address of its adapter, or else of the default adapter. */
  protected bindToAdapterAddress(): void {
    const { adapter } = this.shared ?? this.setAdapter(pool.acquire(this.settings));
    this.pinDevice();
    this.reservePort({ host: adapter.attributes.address, port: 0 });
  }

  /** Moves to `'bound'`. The port is reserved by a DAT route that is never resolved. */
  private reservePort(at: BindAddress): SocketAddress {
    const { portSpace } = this.settings;
    const { local } = this.openBinding(at, ({ adapter }, { host, port }) => {
      const route = adapter.createRoute({ portSpace, localAddress: host, localPort: port });
      return { local: route.local as SocketAddress, close: () => route.close() };
    });
    this.currentState = 'bound';
    return local;
  }

  /** Moves to `'listening'`. It frees a reserved port first, so a failure leaves the id idle. */
  private startListening(at: BindAddress, limits: BacklogLimits): SocketAddress {
    const backlog = new Backlog(limits, this.events);
    this.closeBinding();
    this.currentState = 'idle';
    this.localAddress = this.boundTo = undefined;
    const binding = this.openBinding(at, this.listenerBinder(backlog, limits.maxRequests));
    if (binding instanceof WildcardBinding) {
      binding.followDevices((event) => this.events.push(event));
    }
    this.onEnd(() => backlog.close());
    this.loopRef.hold();
    this.onEnd(() => this.loopRef.release());
    this.currentState = 'listening';
    return binding.local;
  }

  /**
   * Returns a `Binder` that listens on one adapter, and admits or rejects each request. Its service
   * points are unreferenced, since the id's own `loopRef` keeps the process alive.
   */
  private listenerBinder(backlog: Backlog<this>, maxRequests: number): Binder {
    const { portSpace } = this.settings;
    return (shared, at, onLoss) => {
      const { adapter } = shared;
      const limit = Math.min(adapter.attributes.maxDispatcherCapacity, MAX_BACKLOG);
      const length = Math.max(maxRequests, Math.min(maxRequests + BACKLOG_HEADROOM, limit));
      const point = adapter.listen({ ...at, portSpace, backlog: length }).unref();
      const admit = (request: ConnectionRequest): void => {
        if (backlog.hasRoomFor(request.remote.address)) {
          this.createRequestId().takeRequest(request, shared, backlog);
        } else request.reject({ privateData: rejectionAsFull('backlog') });
      };
      const requests = point.requests$.subscribe({ next: admit, complete: onLoss });
      const close = (): void => {
        requests.unsubscribe();
        point.close();
      };
      return { local: point.local, close };
    };
  }

  private openBinding(at: BindAddress, binder: Binder): Binding {
    const { host } = at;
    const isAnyAddress = host === undefined || isWildcard(host);
    const hasOneAdapter = this.shared !== undefined || isSingleAdapter(this.settings);
    const binding =
      isAnyAddress && !hasOneAdapter
        ? this.bindOnEachAdapter(at, binder)
        : this.bindOnOneAdapter(at, binder);
    this.localAddress = binding.local;
    this.boundTo = { host, port: binding.local.port };
    return (this.binding = binding);
  }

  private bindOnOneAdapter(at: BindAddress, binder: Binder): Binding {
    const shared = this.shared?.retain() ?? acquireAdapterAt(this.settings, at.host);
    try {
      // The loss of the device needs no callback here, since `onAdapterEvent` fails the id.
      const port = binder(shared, at, () => undefined);
      if (this.shared === undefined) this.setAdapter(shared.retain());
      this.pinDevice();
      const addresses = [{ adapter: shared.adapter.name, address: port.local.address }];
      return { ...port, addresses };
    } finally {
      shared.release();
    }
  }

  private bindOnEachAdapter({ host, port }: BindAddress, binder: Binder): Binding {
    const { settings } = this;
    const { portSpace, adapterOptions } = settings;
    // The choice may be an address or a dat.conf name, so open the adapter to learn its real name.
    const chosen = settings.adapter === undefined ? undefined : pool.acquire(settings);
    try {
      const adapter = chosen?.adapter.name;
      const wildcard = { host: host && canonical(host), portSpace, adapter, adapterOptions };
      return new WildcardBinding(wildcard, port, binder);
    } finally {
      chosen?.release();
    }
  }

  private closeBinding(): void {
    this.binding?.close();
    this.binding = undefined;
  }

  // The passive side.

  /**
   * Moves a new id to `'requested'`. With `framePrivateData`, rejects a request whose private data
   * is not framed.
   */
  private takeRequest(
    request: ConnectionRequest,
    shared: SharedAdapter,
    backlog: Backlog<this>,
  ): void {
    const { local, remote, fabric } = request;
    const { name: adapter, devicePort } = shared.adapter.attributes;
    this.setAdapter(shared.retain());
    this.pinDevice();
    this.onEnd(() => request.close());
    this.onEnd(() => backlog.remove(this));
    const privateData = this.decodePrivateData(request.privateData, 'connect');
    if (privateData === undefined) {
      this.destroy();
      return;
    }
    this.request = request;
    this.backlog = backlog;
    this.peerData = privateData;
    this.setRoute({ adapter, devicePort, local, remote, ...fabric });
    this.currentState = 'requested';
    backlog.add(remote.address, this);
  }

  /** @internal The request for which a listener made this id. */
  protected get connectionRequest(): ConnectionRequest | undefined {
    return this.request;
  }

  /**
   * @internal Checks the options and the state, and calls `answer` to accept or reject the request.
   * If `answer` throws, the request can still be answered.
   */
  protected answerRequest<Options extends object, Value>(
    call: string,
    given: Options,
    known: readonly (keyof Options & string)[],
    answer: (request: ConnectionRequest, options: Options) => Promise<Value>,
  ): Promise<Value> {
    try {
      const options = readOptions(call, given, known);
      if (this.isEvicted && !this.hasEnded) this.expire(EVICTED);
      // Expiry, eviction or the loss of the device can end a request at any time.
      if (this.request && this.hasEnded && this.failure) throw markPeerError(this.failure);
      this.expect(call, 'requested');
      const answered = answer(this.request as ConnectionRequest, options);
      this.backlog?.remove(this);
      return answered;
    } catch (error) {
      // Peers can use up the descriptors or the memory that an endpoint needs.
      const isShortage = error instanceof DatError && error.code === 'DAT_INSUFFICIENT_RESOURCES';
      return rejection(isShortage ? markPeerError(error, () => this.rejectAsFull(error)) : error);
    }
  }

  /** @internal Moves to `'accepting'`, and to `'connected'` once `accept` has resolved. */
  protected runAccept(options: WaitOptions, accept: () => Promise<unknown>): Promise<Established> {
    this.currentState = 'accepting';
    return this.runAttempt(options, async () => {
      await accept();
      return () => this.establish();
    });
  }

  /** @internal For the backlog: see `PendingRequest`. */
  expire(detail: string): void {
    this.failure = connectionError({ reason: 'timed-out', detail }, this.peerName);
    this.destroy();
  }

  /** @internal For the backlog: see `PendingRequest`. */
  evict(): void {
    this.isEvicted = true;
    this.request?.reject({ privateData: rejectionAsFull('backlog') });
  }

  private rejectAsFull(error: DatError): void {
    if (this.currentState !== 'requested') return;
    this.request?.reject({ privateData: rejectionAsFull('resources') });
    this.fail(error);
    this.destroy();
  }

  // The active side. If a step fails for one address of a host name, the steps so far are repeated
  // for the next address. A repeat changes no state and queues no event: a handler that got
  // `'address-resolved'` twice would call `resolveRoute` twice.

  /** @internal Resolves the address and the route, if not done yet, and then runs the dialer. */
  protected runConnect<Value>(options: DialOptions, dialer: Dialer<Value>): Promise<Value> {
    const { typeOfService } = checkParameters(options);
    // Copied now, since the caller may change the original before the device's limit is known.
    const copy = checkPrivateData(options.privateData, 'a connect', Infinity);
    const encode = (): Uint8Array => this.encodePrivateData(copy, 'connect');
    encode();
    checkWait('The connect', options);
    const target = (options.host ?? options.port) === undefined ? undefined : checkTarget(options);
    if (target !== undefined) this.expect('connect, with a host or a port,', 'idle', 'bound');
    else if (typeOfService !== undefined) this.expect('typeOfService', 'address-resolved');
    else this.expect('connect, with no port,', 'address-resolved', 'route-resolved');
    if (this.remote?.port === 0) throw invalidParameter('The port that was resolved', 'above 0', 0);

    return this.runAttempt(options, async () => {
      if (target !== undefined) {
        const commit = await this.addressStep(target.host, target.port, encode);
        commit();
      }
      if (this.currentState !== 'route-resolved') {
        const commit = await this.routeStep(typeOfService);
        commit();
      }
      return this.connectStep(dialer, encode);
    });
  }

  /**
   * Resolves the peer's address. Calls `onDevice` once the id has a device, before anything is sent
   * to the peer.
   */
  private async addressStep(
    host: string,
    port: number,
    onDevice?: () => void,
  ): Promise<Commit<RouteInfo>> {
    this.currentState = 'resolving-address';
    this.peerName = describePeer(host, port);
    const addresses = await resolveAddresses(host, this.local?.address ?? '0.0.0.0').catch(
      (cause: unknown) => this.throwUnreachable(unknownHost(cause).detail, cause),
    );
    this.peerAddresses = new PeerAddresses(host, port, addresses);
    const resolved = await this.tryEachAddress(() => this.resolveCurrentAddress(onDevice));
    return () => this.commitResolution('address-resolved', resolved);
  }

  private async routeStep(typeOfService: number | undefined): Promise<Commit<RouteInfo>> {
    this.currentState = 'resolving-route';
    this.typeOfService = typeOfService;
    const resolved = await this.tryEachAddress(async (isNewAddress) => {
      if (isNewAddress) await this.resolveCurrentAddress();
      return this.resolveCurrentRoute();
    });
    return () => this.commitResolution('route-resolved', resolved);
  }

  private connectStep<Value>(
    dialer: Dialer<Value>,
    encode: () => Uint8Array,
  ): Promise<Commit<Value>> {
    this.currentState = 'connecting';
    const step = async (isNewAddress: boolean): Promise<Commit<Value>> => {
      if (isNewAddress) {
        await this.resolveCurrentAddress();
        this.adoptRoute(await this.resolveCurrentRoute());
        this.checkSourceAddress();
      }
      return dialer.dial(this.currentRoute, { privateData: encode(), timeout: this.stepTimeout });
    };
    return this.tryEachAddress(step, () => dialer.undo?.() ?? true);
  }

  /** Runs `step` for the current address and then the next ones, until one is reached. */
  private async tryEachAddress<Value>(
    step: (isNewAddress: boolean) => Promise<Value>,
    undo = (): boolean => true,
  ): Promise<Value> {
    for (let isNewAddress = false; ; isNewAddress = true) {
      try {
        return await step(isNewAddress);
      } catch (error) {
        if (this.hasEnded || !this.peer.canAdvance(error) || !undo()) throw error;
        this.datRoute?.close();
        this.peer.advance(error);
      }
    }
  }

  /** The peer's addresses. The caller guarantees that its host name has been looked up. */
  private get peer(): PeerAddresses {
    return this.peerAddresses as PeerAddresses;
  }

  /** The route to the peer's current address. The caller guarantees that it has been created. */
  private get currentRoute(): Route {
    return this.datRoute as Route;
  }

  private get stepTimeout(): number {
    return this.peer.timeoutWithin(this.attemptEndsAt - now());
  }

  private async resolveCurrentAddress(onDevice?: () => void): Promise<ResolvedRoute> {
    const { host, current: address, port } = this.peer;
    this.peerName = describePeer(host, port) + (host === address ? '' : ` at ${address}`);
    const needsRoutingTable = !this.isDevicePinned && !meansDefaultAdapter(address);
    const source = needsRoutingTable
      ? await sourceAddressFor(address).catch((cause: unknown) =>
          this.throwUnreachable('this host has no route to it', cause),
        )
      : undefined;
    this.checkNotEnded();
    const route = this.createRoute(address, source);
    onDevice?.();
    const timeout = this.stepTimeout;
    return route.resolveAddress({ host: address, port: port === 0 ? undefined : port, timeout });
  }

  private resolveCurrentRoute(): Promise<ResolvedRoute> {
    const { typeOfService } = this;
    return this.currentRoute.resolveRoute({ typeOfService, timeout: this.stepTimeout });
  }

  /**
   * Creates an unresolved route. Unless the id must stay on its device, it first moves to the
   * device that has the source address.
   */
  private createRoute(destination: string, source: string | undefined): Route {
    const { settings } = this;
    try {
      const pinned = this.isDevicePinned ? this.shared : undefined;
      const { adapter } = pinned ?? this.setAdapter(acquireAdapterAt(settings, source));
      // The route takes over the port that was reserved.
      this.closeBinding();
      const start = routeStart(this.boundTo, destination, source);
      return (this.datRoute = adapter.createRoute({ portSpace: settings.portSpace, ...start }));
    } catch (cause) {
      const { code, message } = cause as { code?: string; message: string };
      if (code === 'DAT_INVALID_ADDRESS') this.throwUnreachable(message, cause);
      throw cause;
    }
  }

  /** Fails the current address if the id's endpoint could not send along its route. */
  private checkSourceAddress(): void {
    const { endpointAddress, local } = this;
    if (endpointAddress === undefined || local === undefined) return;
    const fixed = canonical(endpointAddress);
    const source = canonical(local.address);
    if (fixed === source || (isWildcard(fixed) && isIPv4(fixed) === isIPv4(source))) return;
    this.throwUnreachable(`the id's endpoint is at ${fixed}, and the route starts at ${source}`);
  }

  private throwUnreachable(detail: string, cause?: unknown): never {
    throw connectionError({ reason: 'unreachable', detail, cause }, this.peerName, 'address');
  }

  private commitResolution(
    state: 'address-resolved' | 'route-resolved',
    resolved: ResolvedRoute,
  ): RouteInfo {
    const route = this.adoptRoute(resolved);
    this.currentState = state;
    this.events.push({ type: state, route });
    return route;
  }

  private adoptRoute(resolved: ResolvedRoute): RouteInfo {
    this.checkNotEnded();
    const { name: adapter, devicePort } = this.currentRoute.adapter.attributes;
    return this.setRoute({ adapter, devicePort, ...resolved });
  }

  private setRoute(route: RouteInfo): RouteInfo {
    const { local, remote } = route;
    this.localAddress = local;
    this.remoteAddress = remote;
    this.peerName ??= describePeer(remote.address, remote.port);
    return (this.routeInfo = route);
  }

  /** @internal Whether the peer has untried addresses, and the id is not bound to a local one. */
  protected get hasOtherAddresses(): boolean {
    return this.peer.hasMore && this.boundTo === undefined;
  }

  /**
   * @internal Closes the route, and returns options for `endpoint.connect`, which then tries each
   * of the peer's addresses itself.
   */
  protected handOverToEndpoint(): ConnectOptions {
    const { host, port } = this.peer;
    this.datRoute?.close();
    // The endpoint must time out before the attempt does, since its error names the addresses.
    const timeout = Math.max(Math.floor(this.attemptEndsAt - now()) - 1, 0);
    return { host, port, typeOfService: this.typeOfService, timeout };
  }

  /** @internal Corrects the route, if the endpoint reached another address than was resolved. */
  protected adoptEndpointRoute({ local, remote }: Endpoint): void {
    const { route } = this;
    if (!local || !remote || !route || remote.address === route.remote.address) return;
    this.setRoute({ adapter: route.adapter, devicePort: route.devicePort, local, remote });
  }

  /** @internal Fails an attempt that the application's `disconnect` has ended. */
  protected abandonAttempt(): void {
    const end = { reason: 'disconnected', detail: 'this side disconnected' } as const;
    this.fail(connectionError(end, this.peerName));
  }

  // The connection.

  /** @internal Moves to `'connected'`. The active side passes the private data of the accept. */
  protected establish(acceptData?: Uint8Array): Established {
    this.checkNotEnded();
    const privateData =
      acceptData === undefined ? new Uint8Array(0) : this.decodePrivateData(acceptData, 'accept');
    if (privateData === undefined) throw notFramed();
    if (acceptData !== undefined) this.peerData = privateData;
    const endpoint = this.connectionEndpoint;
    if (endpoint !== undefined) this.localAddress = endpoint.local;
    this.currentState = 'connected';
    this.events.push({ type: 'established', privateData });
    this.syncWithEndpoint();
    return { privateData };
  }

  /**
   * @internal Follows the endpoint to `'disconnecting'` and `'disconnected'`. The endpoint's
   * `state$` reports a change a microtask late, so reading the id's state calls this too.
   */
  protected syncWithEndpoint(): void {
    if (this.currentState !== 'connected' && this.currentState !== 'disconnecting') return;
    const endpoint = this.connectionEndpoint;
    if (endpoint === undefined || endpoint.state === 'connected') return;
    if (endpoint.state === 'disconnect-pending') this.currentState = 'disconnecting';
    else {
      const { error } = endpoint;
      this.currentState = 'disconnected';
      this.failure = error;
      this.events.push({ type: 'disconnected', error });
    }
  }
}

/**
 * The local end of a route. A bound id keeps its port, and its address unless that is a wildcard.
 */
function routeStart(
  boundTo: BindAddress | undefined,
  destination: string,
  source: string | undefined,
): RouteOptions {
  if (boundTo === undefined) return { localAddress: source };
  const { host, port: localPort } = boundTo;
  if (host !== undefined && !isWildcard(host)) return { localAddress: host, localPort };
  return { localAddress: source ?? (isIPv4(destination) ? '0.0.0.0' : '::'), localPort };
}

/** The event by which rdma_cm would report this error in this state. */
function failureType(state: IdState, { code, reason, cause }: DatError): FailureType {
  const step = STEPS[state];
  if (step !== undefined && code !== 'DAT_INVALID_PARAMETER') return `${step}-error`;
  if (state !== 'connecting') return 'connect-error';
  if (reason === 'unreachable' || reason === 'timed-out') return 'unreachable';
  const { code: errno = 'ECONNREFUSED' } = (cause ?? {}) as { code?: string };
  const isRefused = reason === 'non-peer-rejected' && errno === 'ECONNREFUSED';
  return isRefused || reason === 'peer-rejected' ? 'rejected' : 'connect-error';
}
