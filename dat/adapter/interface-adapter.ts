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
  /** Connection requests that came in, and those that were rejected. */
  readonly requests: number;
  readonly rejected: number;
  /** Connections that were made, and how they or the attempts at them ended. */
  readonly established: number;
  readonly disconnected: number;
  readonly broken: number;
  readonly failedAttempts: number;
  readonly asyncEvents: number;
}

const asyncEventPublished = channel('udapl:async-event');

/** An open device: DAT's IA. Closing it closes everything that was made from it. */
export class InterfaceAdapter extends Resource {
  readonly name: string;
  readonly attributes: AdapterAttributes;
  /** Holds the events that no call asked for. If nobody takes them, the oldest are dropped. */
  readonly asyncDispatcher: EventDispatcher<AsyncEvent>;
  /** The stream of `asyncDispatcher`. */
  readonly asyncEvents$: Observable<AsyncEvent>;

  /** @internal */
  readonly device: Device;
  /** @internal */
  readonly children = Object.fromEntries(CHILD_KINDS.map((kind) => [kind, new Set()])) as Record<
    ChildKind,
    Set<AdapterResource>
  >;
  /** @internal Stands in for the dispatchers that an endpoint was not given; it queues nothing. */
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
  /** @internal The parent of its objects' references. */
  readonly loopRef = new LoopRef();
  /** @internal Each of its objects as it closes, and last the adapter itself. */
  readonly closes$ = new Subject<Resource>();
  private readonly asyncListeners = new Set<EventDispatcher>();
  private attached = true;

  /** @internal */
  constructor(open: (events: DeviceEvents) => Device, mode: ProgressMode) {
    super('interface-adapter');
    this.device = open({
      wake: () => engine.wake(),
      changed: (change) => engine.defer(() => this.changed(change)),
    });
    const { attributes } = this.device;
    const maxPrivateData = Object.freeze({ ...attributes.maxPrivateData });
    this.attributes = Object.freeze({ ...attributes, maxPrivateData });
    this.name = this.attributes.name;
    this.promiseDispatcher = new EventDispatcher(this, { streams: ['dto'] }, false);
    this.asyncDispatcher = new EventDispatcher(this, { streams: ['async'] }, false);
    this.asyncEvents$ = this.asyncDispatcher.events$;
    this.asyncListeners.add(this.asyncDispatcher);
    engine.add(this.device, mode);
    this.announce();
  }

  createProtectionZone(): ProtectionZone {
    return new ProtectionZone(this);
  }

  /** One that carries the `'async'` stream gets a copy of each event of `asyncDispatcher`. */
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
    if (dispatcher.streams.includes('async')) this.asyncListeners.add(dispatcher);
    return dispatcher;
  }

  createNotificationObject(options: NotificationObjectOptions = {}): NotificationObject {
    return new NotificationObject(this, readOptions('a notification object', options, ['agent']));
  }

  /** For the steps that `endpoint.connect` takes by itself, and for looking up datagram services. */
  createRoute(options: RouteOptions = {}): Route {
    return new Route(this, readOptions('a route', options, ['portSpace', ...SOURCE]));
  }

  listen(options: ListenOptions = {}): ServicePoint {
    return new ServicePoint(this, readListenOptions(options));
  }

  /**
   * Turns this thread's progress engine once, for code that does not return to the event loop.
   * Subscribers may be called from here. It says whether there was anything to do.
   */
  progress(): boolean {
    return engine.step();
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    return this;
  }

  /** Lets the process end despite the adapter's subscribers and service points, but not its promises. */
  unref(): this {
    this.loopRef.unref();
    return this;
  }

  /** How many objects of each kind are open. */
  resources(): Record<Exclude<ResourceKind, 'interface-adapter'>, number> {
    const sizes = CHILD_KINDS.map((kind) => [kind, this.children[kind].size]);
    return Object.fromEntries(sizes) as Record<ChildKind, number>;
  }

  counters(): AdapterCounters {
    return { ...this.counts };
  }

  /** Closes every child, in order. With `graceful` it throws instead if any is still open. */
  override close(options: { readonly graceful?: boolean } = {}): void {
    options = readOptions('close', options, ['graceful']);
    const graceful = checkBoolean('graceful', options.graceful ?? false);
    const open = CHILD_KINDS.filter((kind) => this.children[kind].size > 0);
    if (graceful && open.length > 0) {
      throw invalidState(`The adapter still has objects open: ${open.join(', ')}`);
    }
    engine.runDeferredTasks();
    // A notification object can close only after its dispatchers, the adapter's own included.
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

  /** @internal */
  get isUsable(): boolean {
    return this.attached;
  }

  /** @internal */
  checkUsable(): void {
    this.checkOpen();
    if (this.attached) return;
    throw invalidState(`The device ${this.name} has gone; close the adapter, and open another`);
  }

  /** @internal Makes progress without running user code. */
  turnDevice(): void {
    if (this.attached) this.device.progress();
    engine.runDeferredTasks();
  }

  /** @internal */
  report(event: AsyncEvent): void {
    this.counts.asyncEvents++;
    for (const dispatcher of this.asyncListeners) {
      if (dispatcher.isOpen) dispatcher.push(event);
      else this.asyncListeners.delete(dispatcher);
    }
    if (!asyncEventPublished.hasSubscribers) return;
    nextMicrotask(() => asyncEventPublished.publish({ adapter: this, event }));
  }

  /** @internal A peer has invalidated this key. */
  invalidated(key: number): void {
    this.boundRegions.get(key)?.setBinding(undefined);
  }

  private changed(change: DeviceChange): void {
    if (!this.attached) return;
    this.report({ type: change, adapter: this });
    if (change === 'device-removed') this.abandonDevice(`the device ${this.name} was removed`);
    if (change === 'device-failed') this.abandonDevice(`the device ${this.name} failed`);
  }

  /**
   * The kernel waits for us to let go of a device, so that cannot wait for the user. The objects
   * stay open, with their memory and their queued events, until they are closed as usual.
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
    if (!this.attached) return;
    this.attached = false;
    this.promiseDispatcher.detach();
    this.asyncDispatcher.detach();
    engine.remove(this.device);
    this.device.close();
    deviceClosed(this.device);
  }

  /** @internal */
  protected release(): void {
    this.asyncListeners.clear();
    this.closes$.next(this);
  }
}
