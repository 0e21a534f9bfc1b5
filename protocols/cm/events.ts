/** What an id reports. The names are rdma_cm's. */
import type { Observable } from 'rxjs';
import type { AddressHandle, DatError, ResolvedRoute } from '../../dat/index.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { QueueStream } from '../../runtime/queue-stream.js';

/** The way that was chosen. GIDs, the partition key and the path are InfiniBand's and RoCE's. */
export interface RouteInfo extends ResolvedRoute {
  readonly adapter: string;
  readonly devicePort: number;
}

export type FailureType =
  'address-error' | 'route-error' | 'rejected' | 'unreachable' | 'connect-error';

/** A wildcard listener has gained an address, lost one, or cannot have one for now. */
export type ListenEvent = { readonly adapter: string; readonly address: string } & (
  | { readonly type: 'listen-started' | 'listen-ended' }
  | { readonly type: 'listen-error'; readonly error: DatError }
);

export interface RequestEvent<Id> {
  readonly type: 'connect-request' | 'request-expired';
  readonly request: Id;
}

export type CmEvent<Id> =
  | { readonly type: 'address-resolved' | 'route-resolved'; readonly route: RouteInfo }
  | RequestEvent<Id>
  | { readonly type: 'established'; readonly privateData: Uint8Array }
  | { readonly type: FailureType | 'device-removed'; readonly error: DatError }
  | { readonly type: 'disconnected'; readonly error: DatError | undefined }
  | { readonly type: 'address-changed' }
  | { readonly type: 'multicast-join'; readonly group: string; readonly handle: AddressHandle }
  | { readonly type: 'multicast-error'; readonly group: string; readonly error: DatError }
  | ListenEvent;

/** How many events wait for a subscriber, besides the requests, which the backlog bounds. */
const MAX_QUEUED = 256;

export class EventQueue<Id> {
  readonly observable: Observable<CmEvent<Id>>;
  private readonly queued = new Set<CmEvent<Id>>();
  /** Those that make way for newer ones. */
  private readonly expendable = new Set<CmEvent<Id>>();
  private readonly stream = new QueueStream<CmEvent<Id>>(
    {
      next: () => {
        const [event] = this.queued;
        this.withdraw(event);
        return event;
      },
      isEmpty: () => this.queued.size === 0,
    },
    new LoopRef(),
  );

  constructor() {
    this.observable = this.stream.observable;
  }

  get subscribed(): boolean {
    return this.stream.hasReader;
  }

  push(event: CmEvent<Id>): void {
    this.queued.add(event);
    if (event.type !== 'connect-request') this.expendable.add(event);
    const [oldest] = this.expendable;
    if (this.expendable.size > MAX_QUEUED) this.withdraw(oldest);
    this.stream.signal();
  }

  /** Says whether the event was still queued. */
  withdraw(event: CmEvent<Id>): boolean {
    this.expendable.delete(event);
    return this.queued.delete(event);
  }

  end(): void {
    this.stream.end();
  }
}
