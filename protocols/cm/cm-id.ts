import { defer, EMPTY, filter, map, type Observable, takeWhile } from 'rxjs';
import type { ConnectionRequest, DatError, InterfaceAdapter } from '../../dat/index.js';
import type { PortSpace, ProtectionZone, PrivateDataOptions, Route } from '../../dat/index.js';
import type { ResolveAddressOptions, ResolveRouteOptions } from '../../dat/index.js';
import type { SocketAddress } from '../../dat/index.js';
import { checkInteger, checkOptions, checkParameters, checkTarget } from '../../dat/support.js';
import { checkWait, connectionError, handled, invalidParameter } from '../../dat/support.js';
import { MAX_BACKLOG, MAX_TIMEOUT, rejection, WAIT_OPTIONS } from '../../dat/support.js';
import { Backlog } from './backlog.js';
import type { LocalSite } from './binding.js';
import type { CmEvent, RequestEvent, RouteInfo } from './events.js';
import { type Conclusion, IdCore, type IdState, settle } from './id-core.js';
import { BIND_OPTIONS, type BindOptions, checkPlace } from './local-end.js';
import { isName, LocalEnd } from './local-end.js';
import { notFramed } from './private-data.js';
import { Resolution } from './resolution.js';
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
  private readonly resolution: Resolution<this>;
  private backlog: Backlog<this> | undefined = undefined;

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
    return this.core.device('The adapter').adapter;
  }

  /** Where the id makes its endpoint, and so where to allocate memory for that. */
  get zone(): ProtectionZone {
    return this.core.zone('The zone');
  }

  /** Takes a local address and port. If this fails, the id is still idle. */
  bind(options: BindOptions = {}): Promise<SocketAddress> {
    const { core } = this;
    return settle(core, async () => {
      checkOptions('bind', options, [...BIND_OPTIONS, ...WAIT_OPTIONS]);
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
      checkOptions('listen', options, [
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
          if (backlog.isFull) request.close();
          else this.sibling().begin(request, shared, backlog);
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
      checkOptions('resolveAddress', options, ['host', 'port', ...WAIT_OPTIONS]);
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
      checkOptions('resolveRoute', options, ['typeOfService', ...WAIT_OPTIONS]);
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
    return this.answering('reject', (request) => {
      checkOptions('reject', options, ['privateData']);
      request.reject({ privateData: this.core.encode(options.privateData, 'reject') });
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
  expire(after: number): void {
    const detail = `its request was not answered within ${after} ms`;
    this.core.error = connectionError({ reason: 'timed-out', detail }, this.core.peer);
    this.core.close();
  }

  /** @internal A new id with the same settings. */
  protected abstract sibling(): this;

  /** @internal Takes the steps that are left before a connect, then `finish`. */
  protected dial<Value>(
    options: DialOptions,
    finish: (route: Route, privateData: Uint8Array) => Promise<Conclusion<Value>>,
  ): Promise<Value> {
    const { core, resolution } = this;
    const { typeOfService } = checkParameters(options);
    const given = options.privateData;
    let privateData = core.encode(given, 'connect');
    checkWait('The connect', options);
    const target = (options.host ?? options.port) === undefined ? undefined : checkTarget(options);
    if (target !== undefined) core.expect('connect, with a host or a port,', 'idle', 'bound');
    else if (typeOfService !== undefined) core.expect('typeOfService', 'address-resolved');
    else core.expect('connect, with no port,', 'address-resolved', 'route-resolved');
    if (core.remote?.port === 0) throw invalidParameter('The port that was resolved', 'above 0', 0);

    // The limit is the device's, and the caller may change the original before there is one.
    const copy = given && new Uint8Array(given.buffer, given.byteOffset, given.byteLength).slice();
    const checkLength = (): void => void (privateData = core.encode(copy, 'connect'));
    return core.attempt(options, async () => {
      if (target) (await resolution.resolveAddress(target.host, target.port, checkLength))();
      if (core.state !== 'route-resolved') (await resolution.resolveRoute(typeOfService))();
      core.state = 'connecting';
      return finish(resolution.route as Route, privateData);
    });
  }

  /** @internal `answer` may throw while the request can still be answered another way. */
  protected answering<Value>(
    call: string,
    answer: (request: ConnectionRequest) => Promise<Value>,
  ): Promise<Value> {
    const { core, request } = this;
    // A deadline or a device can take a request away at any time, and must not end the process.
    if (request && core.isOver && core.error) return handled(Promise.reject(core.error));
    try {
      core.expect(call, 'requested');
      const answered = answer(request as ConnectionRequest);
      this.backlog?.remove(this);
      return answered;
    } catch (error) {
      return rejection(error);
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
    backlog.add(this);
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
