import type { Subscription } from 'rxjs';
import {
  type CompletionEvent,
  type EndedEvent,
  type EstablishedEvent,
  type EventDispatcher,
  type InterfaceAdapter,
  openAdapter,
} from '../../dat/index.js';
import type { Settings } from './settings.js';

export type EndpointEvent = CompletionEvent | EstablishedEvent | EndedEvent;

/** The `context` of an endpoint that reports to a hub. */
export interface EndpointOwner {
  handle(event: EndpointEvent): void;
}

const hubs = new Map<InterfaceAdapter | string, Hub>();

/** What the channels of one adapter share, so that an idle one adds nothing to each poll. */
export class Hub {
  readonly dispatcher: EventDispatcher<EndpointEvent>;
  private users = 0;
  private listeners = 0;
  private subscription: Subscription | undefined = undefined;

  private constructor(
    private readonly key: InterfaceAdapter | string,
    readonly adapter: InterfaceAdapter,
  ) {
    this.dispatcher = adapter.createEventDispatcher({ streams: ['dto', 'connection'] });
  }

  /** The hub for these settings, held until `release()`. */
  static acquire({ adapter }: Settings): Hub {
    const { UDAPL_ADAPTER, UDAPL_LINKS } = process.env;
    const isOpen = typeof adapter === 'object';
    const key = isOpen ? adapter : JSON.stringify([adapter ?? UDAPL_ADAPTER, UDAPL_LINKS]);
    hubs.get(key)?.retireIfLost();
    let hub = hubs.get(key);
    if (hub === undefined) {
      hub = new Hub(key, isOpen ? adapter : openAdapter(adapter));
      hubs.set(key, hub);
    }
    hub.retain();
    return hub;
  }

  retain(): void {
    this.users++;
  }

  release(): void {
    if (--this.users > 0) return;
    this.retire();
    this.dispatcher.close();
    if (this.key !== this.adapter) this.adapter.close();
  }

  /** Passes events to their endpoints' owners, and keeps the process alive, until `unlisten()`. */
  listen(): void {
    if (this.listeners++ > 0) return;
    this.subscription = this.dispatcher.events$.subscribe((event) => {
      (event.endpoint.context as EndpointOwner | undefined)?.handle(event);
    });
  }

  unlisten(): void {
    if (--this.listeners === 0) this.subscription?.unsubscribe();
  }

  /** Once the device has gone, later channels must open it anew. */
  private retireIfLost(): void {
    if (this.key === this.adapter) return;
    for (let event; (event = this.adapter.asyncDispatcher.dequeue());) {
      if (event.type === 'device-removed' || event.type === 'device-failed') this.retire();
    }
  }

  private retire(): void {
    if (hubs.get(this.key) === this) hubs.delete(this.key);
  }
}
