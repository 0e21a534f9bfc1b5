import { channel } from 'node:diagnostics_channel';
import { type Observable, Subject } from 'rxjs';
import type { AdapterAttributes } from '../../provider/attributes.js';
import type { Device, DeviceChange, DeviceEvents } from '../../provider/contract.js';
import { deviceClosed } from '../../provider/registry.js';
import type { RouteOptions } from '../../provider/routes.js';
import { engine, type ProgressMode } from '../../runtime/engine.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { nextMicrotask } from '../../runtime/timers.js';
import { checkBoolean, invalidState, readOptions } from '../../support/arguments.js';
import { SOURCE } from '../../support/connection-options.js';
import { Route } from '../connection/route.js';
import {
  type ListenOptions,
  readListenOptions,
  ServicePoint,
} from '../connection/service-point.js';
import { DatagramEndpoint } from '../datagram/datagram-endpoint.js';
import { Endpoint } from '../endpoint/endpoint.js';
import { EventDispatcher, type EventDispatcherOptions } from '../events/event-dispatcher.js';
import type { AsyncEvent, EventsOfStream, EventStream } from '../events/events.js';
import {
  NotificationObject,
  type NotificationObjectOptions,
} from '../events/notification-object.js';
import { PrivateMemory } from '../memory/private-memory.js';
import { ProtectionZone } from '../memory/protection-zone.js';
import type { RemoteMemoryRegion } from '../memory/remote-memory-region.js';
import {
  type AdapterResource,
  CHILD_KINDS,
  type ChildKind,
  Resource,
  type ResourceKind,
} from './resource.js';

export interface AdapterCounters {
  /** Connection requests that arrived. */
  readonly requests: number;
  /** Connection requests that were rejected. */
  readonly rejected: number;
  /** Connections that were established. */
  readonly established: number;
  /** Connections or attempts that ended in a disconnect. */
  readonly disconnected: number;
  /** Connections that broke. */
  readonly broken: number;
  /** Connects and accepts that failed. */
  readonly failedAttempts: number;
  readonly asyncEvents: number;
}

const asyncEventPublished = channel('udapl:async-event');

/**
 * An open device: DAT's IA, a verbs device context (`ibv_context`) with one port. Closing it closes
 * every object that was made from it.
 */
export class InterfaceAdapter extends Resource {
  readonly name: string;
  /** The adapter's limits and capabilities: `dat_ia_query`, `ibv_query_device`. */
  readonly attributes: AdapterAttributes;
  /**
   * Queues the asynchronous events: DAT's async EVD, `ibv_get_async_event`. When it is full, the
   * oldest are dropped.
   */
  readonly asyncDispatcher: EventDispatcher<AsyncEvent>;
  /** The stream of `asyncDispatcher`. */
  readonly asyncEvents$: Observable<AsyncEvent>;

  /** @internal */
  readonly device: Device;
  /** @internal The open objects of each kind. */
  readonly children = Object.fromEntries(CHILD_KINDS.map((kind) => [kind, new Set()])) as Record<
    ChildKind,
    Set<AdapterResource>
  >;
  /**
   * @internal Supplies the completion queue of an endpoint that was given no dispatcher. Such an
   * endpoint allows only calls that return a promise, so no event is ever queued here.
   */
  readonly promiseDispatcher: EventDispatcher;
  /** @internal Bound remote regions, by key. */
  readonly boundRegions = new Map<number, RemoteMemoryRegion>();
  /** @internal */
  readonly counts = {
    requests: 0,
    rejected: 0,
    established: 0,
    disconnected: 0,
    broken: 0,
    failedAttempts: 0,
    asyncEvents: 0,
  };
  /** @internal The parent of each child's `LoopRef`, so that `unref()` covers them all. */
  readonly loopRef = new LoopRef();
  /** @internal Emits each child as it closes, and last the adapter itself. */
  readonly closes$ = new Subject<Resource>();
  /**
   * @internal Emits each asynchronous event synchronously, perhaps from inside a provider's
   * callback.
   */
  readonly reports$ = new Subject<AsyncEvent>();
  /** Every dispatcher that carries the `'async'` stream. */
  private readonly asyncDispatchers = new Set<EventDispatcher>();
  /** False once the device has been closed, by `close()` or because it was lost. */
  private isAttached = true;

  /** @internal */
  constructor(open: (events: DeviceEvents) => Device, mode: ProgressMode) {
    super('interface-adapter');
    this.device = open({
      wake: () => engine.wake(),
      changed: (change) => engine.defer(() => this.onDeviceChange(change)),
    });
    const { attributes } = this.device;
    const maxPrivateData = Object.freeze({ ...attributes.maxPrivateData });
    this.attributes = Object.freeze({ ...attributes, maxPrivateData });
    this.name = this.attributes.name;
    this.promiseDispatcher = new EventDispatcher(this, { streams: ['dto'] }, false);
    this.asyncDispatcher = new EventDispatcher(this, { streams: ['async'] }, false);
    this.asyncEvents$ = this.asyncDispatcher.events$;
    this.asyncDispatchers.add(this.asyncDispatcher);
    engine.add(this.device, mode);
    this.finishOpening();
  }

  /** `dat_pz_create`, `ibv_alloc_pd`. */
  createProtectionZone(): ProtectionZone {
    return new ProtectionZone(this);
  }

  /**
   * `dat_evd_create`, `ibv_create_cq`. A dispatcher that carries the `'async'` stream gets a copy
   * of each event of `asyncDispatcher`.
   */
  createEventDispatcher<Stream extends EventStream = Exclude<EventStream, 'async'>>(
    options: EventDispatcherOptions<Stream> = {},
  ): EventDispatcher<EventsOfStream[Stream]> {
    options = readOptions('a dispatcher', options, [
      'streams',
      'capacity',
      'notify',
      'notificationObject',
    ]);
    const dispatcher = new EventDispatcher<EventsOfStream[Stream]>(this, options);
    if (dispatcher.streams.includes('async')) this.asyncDispatchers.add(dispatcher);
    return dispatcher;
  }

  /** `dat_cno_create`, `ibv_create_comp_channel`. */
  createNotificationObject(options: NotificationObjectOptions = {}): NotificationObject {
    return new NotificationObject(this, readOptions('a notification object', options, ['agent']));
  }

  /**
   * `rdma_create_id`. Use a route to take the steps of `endpoint.connect` one at a time, or to look
   * up a datagram service.
   */
  createRoute(options: RouteOptions = {}): Route {
    return new Route(this, readOptions('a route', options, ['portSpace', ...SOURCE]));
  }

  /**
   * Listens for connection requests: `dat_psp_create`, or with `endpoint` `dat_rsp_create`;
   * `rdma_bind_addr` and `rdma_listen`.
   */
  listen(options: ListenOptions = {}): ServicePoint {
    return new ServicePoint(this, readListenOptions(options));
  }

  /** @internal Like `listen`, on a port that this user's other such service points may share. */
  listenShared(options: Pick<ListenOptions, 'host' | 'port' | 'backlog'>): ServicePoint {
    return new ServicePoint(this, options, true);
  }

  /**
   * Runs one turn of this thread's progress engine, for code that does not return to the event
   * loop. Subscribers may be called from here. Returns whether there was any work.
   */
  progress(): boolean {
    return engine.step();
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    return this;
  }

  /**
   * Lets the process end despite the subscribers, agents and service points of all the adapter's
   * objects, later ones included. Pending promises still keep the process alive.
   */
  unref(): this {
    this.loopRef.unref();
    return this;
  }

  /** Returns how many objects of each kind are open. */
  resources(): Record<Exclude<ResourceKind, 'interface-adapter'>, number> {
    const sizes = CHILD_KINDS.map((kind) => [kind, this.children[kind].size]);
    return Object.fromEntries(sizes) as Record<ChildKind, number>;
  }

  /** `dat_ib_query_counters`. */
  counters(): AdapterCounters {
    return { ...this.counts };
  }

  /**
   * Closes every child, and then the device: `dat_ia_close`, `ibv_close_device`. With `graceful` it
   * throws instead if any child is still open.
   */
  override close(options: { readonly graceful?: boolean } = {}): void {
    options = readOptions('close', options, ['graceful']);
    const graceful = checkBoolean('graceful', options.graceful ?? false);
    const open = CHILD_KINDS.filter((kind) => this.children[kind].size > 0);
    if (graceful && open.length > 0) {
      throw invalidState(`The adapter still has objects open: ${open.join(', ')}`);
    }
    engine.runDeferredTasks();
    // A notification object cannot close before its dispatchers, the adapter's own included.
    for (const kind of CHILD_KINDS) {
      if (kind === 'notification-object') this.closeOwnDispatchers();
      for (const child of this.children[kind]) child.close();
    }
    super.close();
  }

  private closeOwnDispatchers(): void {
    this.promiseDispatcher.close();
    this.asyncDispatcher.close();
  }

  /** @internal Whether the adapter is open, and its device has not been lost. */
  get isUsable(): boolean {
    return this.isAttached;
  }

  /** @internal */
  checkUsable(): void {
    this.checkOpen();
    if (this.isAttached) return;
    throw invalidState(`The device ${this.name} has gone; close the adapter, and open another`);
  }

  /** @internal Polls the device and runs the deferred tasks, but calls no subscriber. */
  pollDevice(): void {
    if (this.isAttached) this.device.progress();
    engine.runDeferredTasks();
  }

  /** @internal Allocates a buffer for a protocol. The caller must release it. */
  allocatePrivate(size: number): PrivateMemory {
    this.checkOpen();
    return new PrivateMemory(this.device, size);
  }

  /** @internal Queues the event on every async dispatcher, and publishes it for diagnostics. */
  reportAsyncEvent(event: AsyncEvent): void {
    this.counts.asyncEvents++;
    for (const dispatcher of this.asyncDispatchers) {
      if (dispatcher.isOpen) dispatcher.push(event);
      else this.asyncDispatchers.delete(dispatcher);
    }
    this.reports$.next(event);
    if (!asyncEventPublished.hasSubscribers) return;
    nextMicrotask(() => asyncEventPublished.publish({ adapter: this, event }));
  }

  /** @internal Unbinds the remote region whose key a peer's send has invalidated. */
  keyInvalidated(key: number): void {
    this.boundRegions.get(key)?.setBinding(undefined);
  }

  private onDeviceChange(change: DeviceChange): void {
    if (!this.isAttached) return;
    this.reportAsyncEvent({ type: change, adapter: this });
    if (change === 'device-removed') this.abandonDevice(`the device ${this.name} was removed`);
    if (change === 'device-failed') this.abandonDevice(`the device ${this.name} failed`);
  }

  /**
   * Ends all work, and frees every native resource at once. The kernel blocks a device's removal
   * until that is done, so it cannot be left to the application's `close()`. Service points,
   * connection requests and routes close. The other objects stay open, with their memory and their
   * queued events, until the application closes them.
   */
  private abandonDevice(detail: string): void {
    for (const kind of CHILD_KINDS) {
      for (const child of this.children[kind]) {
        if (kind === 'service-point' || kind === 'connection-request') child.close();
        if (child instanceof Endpoint) child.connection.endNow({ reason: 'broken', detail });
        if (child instanceof DatagramEndpoint) child.break({ detail });
        if (child instanceof Route) child.abandon({ reason: 'unreachable', detail });
        child.detach();
      }
    }
    this.detach();
  }

  /** @internal */
  override detach(): void {
    if (!this.isAttached) return;
    this.isAttached = false;
    this.promiseDispatcher.detach();
    this.asyncDispatcher.detach();
    engine.remove(this.device);
    this.device.close();
    deviceClosed(this.device);
  }

  /** @internal */
  protected release(): void {
    this.asyncDispatchers.clear();
    this.closes$.next(this);
  }
}
