/** Everything that an event dispatcher can carry. Tell events apart by their `type`. */
import type { DeviceChange } from '../../provider/contract.js';
import type { DatagramPeer } from '../../provider/datagrams.js';
import type { Operation } from '../../provider/work.js';
import type { CompletionStatus, DatError, EndReason } from '../../support/errors.js';
import type { InterfaceAdapter } from '../adapter/interface-adapter.js';
import type { ConnectionRequest } from '../connection/connection-request.js';
import type { DatagramEndpoint } from '../datagram/datagram-endpoint.js';
import type { Endpoint } from '../endpoint/endpoint.js';
import type { SharedReceiveQueue } from '../endpoint/shared-receive-queue.js';
import type { Segment } from '../memory/segment.js';
import type { EventDispatcher } from './event-dispatcher.js';

/**
 * A send, receive, write, read, atomic or bind has completed: `DAT_DTO_COMPLETION_EVENT`, `ibv_wc`.
 */
export interface CompletionEvent {
  readonly type: 'completion';
  readonly operation: Operation;
  readonly status: CompletionStatus;
  /** The bytes moved; 0 unless it succeeded. */
  readonly length: number;
  readonly cookie: unknown;
  readonly endpoint: Endpoint;
  /** The segment that was posted, or the first of several. An empty one if there was none. */
  readonly segment: Segment;
  /** For a receive: the peer's immediate data, if it sent any. */
  readonly immediate: number | undefined;
  /**
   * Whether this receive was consumed by a write with immediate data (`IBV_WC_RECV_RDMA_WITH_IMM`).
   * `length` is then the write's, and `segment` is untouched.
   */
  readonly written: boolean;
  /** For a receive: the key of the remote region that the sender invalidated. */
  readonly invalidatedKey: number | undefined;
}

/** A datagram endpoint's send or receive has completed: the `ibv_wc` of a UD queue pair. */
export interface DatagramEvent extends Pick<
  CompletionEvent,
  'status' | 'length' | 'cookie' | 'segment' | 'immediate'
> {
  readonly type: 'datagram';
  readonly operation: 'send' | 'receive';
  readonly endpoint: DatagramEndpoint;
  /**
   * For a receive: the sender, to which a reply can be sent. The object stays valid after the event
   * has been handled.
   */
  readonly sender: DatagramPeer | undefined;
}

/** `DAT_CONNECTION_EVENT_ESTABLISHED`, `RDMA_CM_EVENT_ESTABLISHED`. */
export interface EstablishedEvent {
  readonly type: 'established';
  readonly endpoint: Endpoint;
  /** The private data of the peer's accept. It is empty on the accepting side. */
  readonly privateData: Uint8Array;
}

/** A connection, or an attempt at one, has ended. The endpoint's work has been flushed. */
export interface EndedEvent {
  readonly type: EndReason;
  readonly endpoint: Endpoint;
  /** The private data of the peer's reject; otherwise empty. */
  readonly privateData: Uint8Array;
  /** What went wrong. An orderly disconnect has none. */
  readonly error: DatError | undefined;
}

/** `DAT_CONNECTION_REQUEST_EVENT`, `RDMA_CM_EVENT_CONNECT_REQUEST`. */
export interface ConnectionRequestEvent {
  readonly type: 'connection-request';
  readonly request: ConnectionRequest;
}

/** What `evd.post()` queued: `DAT_SOFTWARE_EVENT`. */
export interface SoftwareEvent {
  readonly type: 'software';
  readonly data: unknown;
}

/**
 * An event that is not the outcome of a call: `ibv_async_event`. Each names the object concerned.
 */
export type AsyncEvent =
  | { readonly type: DeviceChange; readonly adapter: InterfaceAdapter }
  | { readonly type: 'dispatcher-overflow'; readonly dispatcher: EventDispatcher }
  | { readonly type: 'endpoint-broken'; readonly endpoint: Endpoint; readonly error: DatError }
  | {
      readonly type: 'datagram-endpoint-broken';
      readonly endpoint: DatagramEndpoint;
      readonly error: DatError;
    }
  | {
      readonly type: 'group-lost';
      readonly endpoint: DatagramEndpoint;
      readonly group: string;
      readonly error: DatError;
    }
  | { readonly type: 'high-watermark'; readonly endpoint: Endpoint }
  | { readonly type: 'low-watermark' | 'shared-queue-failed'; readonly queue: SharedReceiveQueue };

export type DatEvent =
  | CompletionEvent
  | DatagramEvent
  | EstablishedEvent
  | EndedEvent
  | ConnectionRequestEvent
  | SoftwareEvent
  | AsyncEvent;

/** The events of each stream that a dispatcher can be made for. */
export interface EventsOfStream {
  dto: CompletionEvent;
  'rmr-bind': CompletionEvent;
  datagram: DatagramEvent;
  connection: EstablishedEvent | EndedEvent;
  'connection-request': ConnectionRequestEvent;
  software: SoftwareEvent;
  async: AsyncEvent;
}

export type EventStream = keyof EventsOfStream;
