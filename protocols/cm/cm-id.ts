import { defer, EMPTY, filter, map, type Observable, takeWhile } from 'rxjs';
import {
  type ConnectionRequest,
  DatError,
  type InterfaceAdapter,
  type PortSpace,
  type PrivateDataOptions,
  type ProtectionZone,
  type ResolveAddressOptions,
  type ResolveRouteOptions,
  type SocketAddress,
} from '../../dat/index.js';
import { peerError } from '../../runtime/peer-errors.js';
import { checkWait, MAX_TIMEOUT, rejection, WAIT_OPTIONS } from '../../runtime/pending.js';
import { absorbingPeerErrors } from '../../runtime/streams.js';
import {
  checkInteger,
  checkPrivateData,
  invalidParameter,
  readOptions,
} from '../../support/arguments.js';
import { connectionError } from '../../support/connection-end.js';
import { checkParameters, checkTarget, MAX_BACKLOG } from '../../support/connection-options.js';
import { rejectionAsFull } from '../../support/server-full.js';
import { Backlog, DISPLACED } from './backlog.js';
import type { LocalSite } from './binding.js';
import type { CmEvent, RequestEvent, RouteInfo } from './events.js';
import { type Conclusion, IdCore, type IdState, settle } from './id-core.js';
import { BIND_OPTIONS, type BindOptions, checkPlace, isName, LocalEnd } from './local-end.js';
import { notFramed } from './private-data.js';
import { type Dialer, Resolution } from './resolution.js';
import type { Settings } from './settings.js';
import type { SharedAdapter } from './shared-adapter.js';

export interface ListenOptions extends BindOptions {
  /** How many requests may be unanswered before more are rejected; 1024 by default. */
  readonly backlog?: number;
  /** Milliseconds after which a request that nobody has answered is rejected; 10 s by default. */
  readonly answerTimeout?: number;
}

/** With a `port`, an id that has not resolved an address does that first; and then the route. */
export interface DialOptions
  extends ResolveAddressOptions, ResolveRouteOptions, PrivateDataOptions {}

export interface Established {
  /** What the peer accepted with. It is empty on the accepting side. */
  readonly privateData: Uint8Array;
}

export const DIAL_OPTIONS = ['host', 'port', 'privateData', ...WAIT_OPTIONS] as const;

const DEFAULT_BACKLOG = 1024;
const DEFAULT_ANSWER_TIMEOUT_MS = 10_000;

/** What the ids of both port spaces have: an `rdma_cm_id`. `createId` makes them. */
export abstract class CmId implements Disposable {
  readonly portSpace: PortSpace;
  /** Events queue until someone subscribes. The stream completes when the id is closed. */
  readonly events$: Observable<CmEvent<this>>;
  /**
   * The new id in each `'connect-request'` of `events$`. Accept or reject every one. It also
   * completes when the listener fails, and `error` then says why.
   */
  readonly requests$: Observable<this>;
  /** Yours to use. */
  context: unknown = undefined;

  /** @internal */
  protected readonly core: IdCore<this>;
  /** @internal */
  protected readonly localEnd: LocalEnd<this>;
  /** @internal For an id that a listener made. */
  protected request: ConnectionRequest | undefined = undefined;
  /** @internal */
  protected readonly resolution: Resolution<this>;
  private backlog: Backlog<this> | undefined = undefined;
  private isDisplaced = false;

  /** @internal */
  constructor(settings: Settings) {
    this.portSpace = settings.portSpace;
    this.core = new IdCore(settings);
    this.localEnd = new LocalEnd(this.core);
    this.resolution = new Resolution(this.core, this.localEnd);
    this.events$ = this.core.events.observable;
    const canListen = (): boolean => this.core.state !== 'failed';
    this.requests$ = defer(() => (canListen() ? this.events$ : EMPTY)).pipe(
      takeWhile(canListen),
      filter((event) => event.type === 'connect-request'),
      map((event) => (event as RequestEvent<this>).request),
      absorbingPeerErrors,
    );
  }

  get state(): IdState {
    this.core.catchUp?.();
    return this.core.state;
  }

  get isOpen(): boolean {
    return this.core.state !== 'closed';
  }

  /** Why the id failed, or its connection broke. */
  get error(): DatError | undefined {
    this.core.catchUp?.();
    return this.core.error;
  }

  get local(): SocketAddress | undefined {
    return this.core.local;
  }

  get remote(): SocketAddress | undefined {
    return this.core.remote;
  }

  /** Known for a request, and once an address has been resolved. */
  get route(): RouteInfo | undefined {
    return this.core.route;
  }

  /** What the peer last sent: with its request, its accept or its reject. */
  get privateData(): Uint8Array {
    return this.core.privateData;
  }

  /** Every address at which the id is bound, or listens, now. */
  get sites(): readonly LocalSite[] {
    return this.localEnd.sites;
  }

  /** This and `zone` throw until the id has a device, or has been given an adapter. */
  get adapter(): InterfaceAdapter {
    const { adapter } = this.core.device('The adapter');
    this.core.fixDevice();
    return adapter;
  }

  /** Where the id makes its endpoint, and so where to allocate memory for that. */
  get zone(): ProtectionZone {
    const zone = this.core.zone('The zone');
    this.core.fixDevice();
    return zone;
  }

  /** Takes a local address and port. If this fails, the id is still idle. */
  bind(options: BindOptions = {}): Promise<SocketAddress> {
    const { core } = this;
    return settle(core, async () => {
      options = readOptions('bind', options, [...BIND_OPTIONS, ...WAIT_OPTIONS]);
      checkWait('The bind', options);
      const { host, port } = checkPlace(options);
      const address = isName(host) ? await this.localEnd.lookUp(host, options) : host;
      core.expect('bind', 'idle');
      const local = this.localEnd.bind({ host: address, port });
      core.state = 'bound';
      return local;
    });
  }

  /** Listens where the id is bound. An idle one takes the options of `bind` too. */
  listen(options: ListenOptions = {}): Promise<SocketAddress> {
    const { core } = this;
    return settle(core, async () => {
      options = readOptions('listen', options, [
        ...BIND_OPTIONS,
        ...WAIT_OPTIONS,
        'backlog',
        'answerTimeout',
      ]);
      checkWait('The listen', options);
      const limit = checkInteger('backlog', options.backlog ?? DEFAULT_BACKLOG, 1, MAX_BACKLOG);
      const backlog = new Backlog(limit, checkAnswerTimeout(options), core.events);
      const { host, port } = checkPlace(options);
      const address = isName(host) ? await this.localEnd.lookUp(host, options) : host;
      const placed = BIND_OPTIONS.some((name) => options[name] !== undefined);
      if (placed) core.expect('listen, with an address or a port,', 'idle');
      else core.expect('listen', 'idle', 'bound');

      const place = core.state === 'idle' ? { host: address, port } : undefined;
      try {
        const local = this.localEnd.listen(place, limit, (request, shared) => {
          if (backlog.hasRoomFor(request.remote.address)) {
            this.sibling().begin(request, shared, backlog);
          } else request.reject({ privateData: rejectionAsFull('backlog') });
        });
        core.own(() => backlog.close());
        core.state = 'listening';
        return local;
      } catch (error) {
        // The port that was bound has been let go.
        core.state = 'idle';
        core.local = undefined;
        throw error;
      }
    });
  }

  /** Finds the peer's address and the local one that reaches it, which selects the device. */
  resolveAddress(options: ResolveAddressOptions): Promise<RouteInfo> {
    try {
      options = readOptions('resolveAddress', options, ['host', 'port', ...WAIT_OPTIONS]);
      const { host, port } = checkTarget(options, this.portSpace === 'udp');
      checkWait('The resolution', options);
      this.core.expect('resolveAddress', 'idle', 'bound');
      return this.core.attempt(options, () => this.resolution.resolveAddress(host, port));
    } catch (error) {
      return rejection(error);
    }
  }

  resolveRoute(options: ResolveRouteOptions = {}): Promise<RouteInfo> {
    try {
      options = readOptions('resolveRoute', options, ['typeOfService', ...WAIT_OPTIONS]);
      const { typeOfService } = checkParameters(options);
      checkWait('The resolution', options);
      this.core.expect('resolveRoute', 'address-resolved');
      return this.core.attempt(options, () => this.resolution.resolveRoute(typeOfService));
    } catch (error) {
      return rejection(error);
    }
  }

  /** Refuses a request, and closes its id. */
  reject(options: PrivateDataOptions = {}): Promise<void> {
    return this.answering('reject', options, ['privateData'], (request, { privateData }) => {
      request.reject({ privateData: this.core.encode(privateData, 'reject') });
      return this.close();
    });
  }

  /**
   * Ends whatever the id is doing, at once, and closes its endpoint. It never fails. A listener's
   * connections live on, and so do the requests that it has handed out.
   */
  close(): Promise<void> {
    this.core.close();
    return Promise.resolve();
  }

  [Symbol.dispose](): void {
    this.core.close();
  }

  /** @internal */
  expire(detail: string): void {
    this.core.error = connectionError({ reason: 'timed-out', detail }, this.core.peer);
    this.core.close();
  }

  /** @internal */
  displace(): void {
    this.isDisplaced = true;
    this.request?.reject({ privateData: rejectionAsFull('backlog') });
  }

  /** @internal A new id with the same settings. */
  protected abstract sibling(): this;

  /** @internal Takes the steps that are left before a connect, then the dialer's. */
  protected dial<Value>(
    options: DialOptions,
    dialerFor: (privateData: () => Uint8Array) => Dialer<Conclusion<Value>>,
  ): Promise<Value> {
    const { core, resolution } = this;
    const { typeOfService } = checkParameters(options);
    // The limit is the device's, and the caller may change the original before there is one.
    const copy = checkPrivateData(options.privateData, 'a connect', Infinity);
    const encode = (): Uint8Array => core.encode(copy, 'connect');
    encode();
    checkWait('The connect', options);
    const target = (options.host ?? options.port) === undefined ? undefined : checkTarget(options);
    if (target !== undefined) core.expect('connect, with a host or a port,', 'idle', 'bound');
    else if (typeOfService !== undefined) core.expect('typeOfService', 'address-resolved');
    else core.expect('connect, with no port,', 'address-resolved', 'route-resolved');
    if (core.remote?.port === 0) throw invalidParameter('The port that was resolved', 'above 0', 0);

    return core.attempt(options, async () => {
      if (target) (await resolution.resolveAddress(target.host, target.port, encode))();
      if (core.state !== 'route-resolved') (await resolution.resolveRoute(typeOfService))();
      core.state = 'connecting';
      return resolution.dial(dialerFor(encode));
    });
  }

  /** @internal `answer` may throw while the request can still be answered another way. */
  protected answering<Options extends object, Value>(
    call: string,
    given: Options,
    known: readonly (keyof Options & string)[],
    answer: (request: ConnectionRequest, options: Options) => Promise<Value>,
  ): Promise<Value> {
    const { core, request } = this;
    try {
      const options = readOptions(call, given, known);
      if (this.isDisplaced && !core.isOver) this.expire(DISPLACED);
      // A deadline, a device or another peer can take a request away at any time.
      if (request && core.isOver && core.error) throw peerError(core.error);
      core.expect(call, 'requested');
      const answered = answer(request as ConnectionRequest, options);
      this.backlog?.remove(this);
      return answered;
    } catch (error) {
      // Peers can use up the descriptors or the memory that an endpoint needs.
      const isShortage = error instanceof DatError && error.code === 'DAT_INSUFFICIENT_RESOURCES';
      return rejection(isShortage ? peerError(error, () => this.refuseAsFull(error)) : error);
    }
  }

  /** @internal With no bytes, this is the accepting side. */
  protected establish(bytes?: Uint8Array): Established {
    const { core } = this;
    core.checkAlive();
    const privateData = bytes === undefined ? new Uint8Array(0) : core.decode(bytes, 'accept');
    if (privateData === undefined) throw notFramed();
    if (bytes !== undefined) core.privateData = privateData;
    core.state = 'connected';
    core.events.push({ type: 'established', privateData });
    return { privateData };
  }

  private refuseAsFull(error: DatError): void {
    if (this.core.state !== 'requested') return;
    this.request?.reject({ privateData: rejectionAsFull('resources') });
    this.core.fail(error);
    this.core.close();
  }

  private begin(request: ConnectionRequest, shared: SharedAdapter, backlog: Backlog<this>): void {
    const { core } = this;
    const { local, remote, fabric } = request;
    const { name: adapter, devicePort } = shared.adapter.attributes;
    core.attach(shared.hold());
    core.own(() => request.close());
    core.own(() => backlog.remove(this));
    const privateData = core.decode(request.privateData, 'connect');
    if (privateData === undefined) {
      core.close();
      return;
    }
    this.request = request;
    this.backlog = backlog;
    core.privateData = privateData;
    core.local = local;
    core.setRemote(remote);
    core.route = { adapter, devicePort, local, remote, ...fabric };
    core.state = 'requested';
    core.isPassive = true;
    backlog.add(remote.address, this);
  }
}

function checkAnswerTimeout({ answerTimeout = DEFAULT_ANSWER_TIMEOUT_MS }: ListenOptions): number {
  const finite =
    typeof answerTimeout === 'number' && answerTimeout > 0 && answerTimeout <= MAX_TIMEOUT;
  if (finite || answerTimeout === Infinity) return answerTimeout;
  throw invalidParameter(
    'answerTimeout',
    `above 0 and up to ${MAX_TIMEOUT} ms, or Infinity`,
    answerTimeout,
  );
}
