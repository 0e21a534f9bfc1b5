/** What a device and its queue pairs need from a connection manager: rdma_cm, or the socket one. */
import type { ConnectionEnd } from '../../support/connection-end.js';
import type { ConnectionParameters, DialParameters } from '../../support/connection-options.js';
import type { SocketAddress } from '../attributes.js';
import type {
  ConnectionInfo,
  IncomingConnection,
  Listener,
  ListenOptions,
  QueuePairOptions,
} from '../contract.js';
import type { Resolver, RouteOptions } from '../routes.js';
import type { NativeQueuePair } from './native-queue-pair.js';
import type { Profile } from './profile.js';
import type { Sentinel } from './sentinel.js';

export interface ConnectionManager {
  /** The device reads the events of its channel. The manager closes it. */
  readonly sentinel: Sentinel | undefined;
  /** Handles the events of the manager's own descriptors, and returns whether there were any. */
  poll?(): boolean;
  listen(options: ListenOptions, onRequest: (request: IncomingConnection) => void): Listener;
  createResolver(options: RouteOptions): Resolver;
  createConnection(
    queuePair: NativeQueuePair,
    options: QueuePairOptions,
    owner: ConnectionOwner,
  ): ManagedConnection;
  close(): void;
}

export interface ConnectionOwner {
  /** Drains the CQs and reads the asynchronous events, which may end the connection. */
  pollDevice(): void;
  /** Whether a request may be waiting for its completion. */
  hasRequests(): boolean;
  /** Posts a read of no bytes, ahead of any request. */
  postEmptyRead(): void;
  established(connection: ConnectionInfo): void;
  ended(end: ConnectionEnd): void;
}

/** The connection state of one RC queue pair. */
export interface Connection {
  /** Whether `release` will have to put off destroying the queue pair: see `Reaper`. */
  readonly lingers?: boolean;
  disconnect(): void;
  /** `IBV_EVENT_COMM_EST`: a message has arrived before the handshake's RTU. */
  onFirstMessage?(): void;
  /** The queue pair has failed with no cause reported. */
  failWithoutCause(end: ConnectionEnd): void;
  end(end: ConnectionEnd): void;
  /** Disconnects and moves the queue pair to the error state, without notifying the owner. */
  abort(): void;
  /** Calls `destroyQueuePair` as soon as that would not block. The caller has called `abort`. */
  release(destroyQueuePair: () => void): void;
}

/** A connection that a manager sets up. Its calls are those of the contract's `QueuePair`. */
export interface ManagedConnection extends Connection {
  readonly isUnanswered: boolean;
  connect(
    remote: SocketAddress,
    privateData: Uint8Array,
    parameters: DialParameters,
    resolver: Resolver | undefined,
  ): void;
  accept(
    request: IncomingConnection,
    privateData: Uint8Array,
    parameters: ConnectionParameters,
  ): void;
}

/** How long to wait for the peer's answer to a disconnect: its process may be busy or gone. */
export const DISCONNECT_TIMEOUT_MS = 2000;
export const MAX_RETRY_COUNT = 7;
export const INFINITE_RNR_RETRY = 7;

export const WE_DISCONNECTED: ConnectionEnd = {
  reason: 'disconnected',
  detail: 'this side disconnected',
};
export const PEER_DISCONNECTED: ConnectionEnd = {
  reason: 'disconnected',
  detail: 'the peer disconnected',
};
export const SILENT_FAILURE =
  'the device failed it, after a bad request from the peer or a link fault';

/** Completes a connection's own details with those that every connection of the device has. */
export function connectionInfoOf(
  { transport, attributes }: Profile,
  own: Pick<ConnectionInfo, 'local' | 'remote' | 'privateData' | 'maxReadsOut'>,
): ConnectionInfo {
  const { placesOnCompletion, sendWaitsForReceive, immediateData, atomics } = attributes;
  return {
    ...own,
    link: transport,
    placesOnCompletion,
    sendWaitsForReceive,
    immediateData,
    atomics,
  };
}
