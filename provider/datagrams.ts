/** The optional part of the provider contract that sends unreliable datagrams. */
import type { ConnectionEnd } from '../support/connection-end.js';
import type { CompletionStatus } from '../support/errors.js';
import type { CompletionQueue } from './contract.js';
import type { Outcome } from './routes.js';
import type { Destination, WorkRequest } from './work.js';

/** The qkey of rdma_cm's UDP port space, which lookups and multicast groups all use. */
export const DEFAULT_QKEY = 0x0123_4567;
/** The queue pair number that stands for every member of a group. */
export const MULTICAST_QUEUE_PAIR = 0xff_ffff;

/** The address of a datagram endpoint or of a multicast group. */
export interface DatagramPeer {
  /** An IP address. A sender on InfiniBand has its GID here or, failing that, `lid:` and its LID. */
  readonly address: string;
  /** Its queue pair number, which on `soft` is a UDP port. */
  readonly queuePair: number;
  /** A datagram is dropped unless this is the qkey of the endpoint that it reaches. */
  readonly qkey: number;
  /** Opaque routing data from the adapter, such as an `ibv_ah_attr`. InfiniBand requires it. */
  readonly path?: Uint8Array;
}

export interface DatagramDomain {
  createQueuePair(options: DatagramOptions, events: DatagramEvents): DatagramQueuePair;
  /** `ibv_create_ah`. `path` is unchecked user input. Without it the address is numeric. */
  createDestination(peer: DatagramPeer): Destination;
}

export interface DatagramOptions {
  readonly requestQueue: CompletionQueue;
  readonly receiveQueue: CompletionQueue;
  readonly maxRequests: number;
  readonly maxReceives: number;
  readonly maxSegments: number;
  readonly qkey: number;
  readonly localAddress: string | undefined;
}

/**
 * A UD `ibv_qp`, ready to use once created. Posting and closing are as for a `QueuePair`, but its
 * only request is a send.
 */
export interface DatagramQueuePair {
  readonly address: string;
  readonly number: number;
  /** The request has a `destination`, and is no longer than the adapter's datagrams may be. */
  postRequest(request: WorkRequest): void;
  postReceive(receive: WorkRequest): void;
  submit(): void;
  /**
   * Starts joining a group, as `rdma_join_multicast` does. The address is a multicast one that has
   * not been joined. A failure may also follow a success. Closing the result leaves the group,
   * which the DAT layer does before `close()`.
   */
  join(group: string, sendOnly: boolean, outcome: Outcome<DatagramPeer>): { close(): void };
  /** Returns how many incoming datagrams have been dropped, if the device counts them. */
  drops(): number | undefined;
  close(): void;
}

/** One operation's failure does not stop the others. */
export interface DatagramEvents {
  requestCompleted(id: number, status: CompletionStatus): void;
  /** `length` is the payload's. If that is more than the receive holds, the rest has been lost. */
  received(id: number, length: number, sender: DatagramPeer, immediate: number | undefined): void;
  /** The queue pair has failed for good. */
  ended(end: ConnectionEnd): void;
}
