/** The events of an id, and their queue. */
import type { AddressHandle, DatError, ResolvedRoute } from '../../dat/index.js';
import { EventQueue } from '../../runtime/event-queue.js';
import type { LoopRef } from '../../runtime/loop-ref.js';

/**
 * An `rdma_route` and its device. Only InfiniBand and RoCE have GIDs, a partition key and a path.
 */
export interface RouteInfo extends ResolvedRoute {
  readonly adapter: string;
  readonly devicePort: number;
}

/** `RDMA_CM_EVENT_ADDR_ERROR`, `ROUTE_ERROR`, `REJECTED`, `UNREACHABLE` and `CONNECT_ERROR`. */
export type FailureType =
  'address-error' | 'route-error' | 'rejected' | 'unreachable' | 'connect-error';

/** A wildcard listener has gained an address, lost one, or failed to bind one and will retry. */
export type ListenEvent = { readonly adapter: string; readonly address: string } & (
  | { readonly type: 'listen-started' | 'listen-ended' }
  | { readonly type: 'listen-error'; readonly error: DatError }
);

/** `RDMA_CM_EVENT_CONNECT_REQUEST`, or the expiry of a request that was not answered in time. */
export interface RequestEvent<Id> {
  readonly type: 'connect-request' | 'request-expired';
  readonly request: Id;
}

/** An `rdma_cm_event`. It needs no `rdma_ack_cm_event`. */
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

/** The most events that wait for a reader, apart from requests, which the backlog bounds. */
const MAX_QUEUED = 256;

/**
 * An id's `rdma_event_channel`. When nobody reads it and more than `MAX_QUEUED` events wait, it
 * drops the oldest that is not a request.
 */
export class IdEventQueue<Id> extends EventQueue<CmEvent<Id>> {
  /** The queued events that are not requests, oldest first. */
  private readonly droppable: Set<CmEvent<Id>>;

  constructor(ref: LoopRef) {
    const droppable = new Set<CmEvent<Id>>();
    super(ref, "id's events", (event) => droppable.delete(event));
    this.droppable = droppable;
  }

  override push(event: CmEvent<Id>): boolean {
    const { droppable } = this;
    const isQueued = super.push(event);
    if (isQueued && event.type !== 'connect-request') droppable.add(event);
    while (droppable.size > MAX_QUEUED && !this.hasReader) {
      const [oldest] = droppable;
      droppable.delete(oldest);
      this.remove(oldest);
    }
    return isQueued;
  }
}
