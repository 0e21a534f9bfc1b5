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
  /**
   * An IP address. For a sender on InfiniBand it is the GID or, if the datagram had no GRH, `lid:`
   * and the LID.
   */
  readonly address: string;
  /** The queue pair number, which on `soft` is a UDP port. */
  readonly queuePair: number;
  /** A datagram is dropped unless this is the qkey of the endpoint that it reaches. */
  readonly qkey: number;
  /** Opaque routing data from the adapter, such as an `ibv_ah_attr`. InfiniBand requires it. */
  readonly path?: Uint8Array;
}

export interface DatagramDomain {
  createQueuePair(options: DatagramOptions, events: DatagramEvents): DatagramQueuePair;
  /**
   * `ibv_create_ah`. `peer.path` is unchecked user input. If it is absent, `peer.address` is a
   * numeric IP address.
   */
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
  /**
   * Adds a send. The request has a `destination`, and is within the adapter's datagram `maxSize`.
   */
  postRequest(request: WorkRequest): void;
  postReceive(receive: WorkRequest): void;
  submit(): void;
  /**
   * Starts joining a multicast group that has not been joined, as `rdma_join_multicast` does.
   * `outcome` may get a failure even after a success. Closing the returned object leaves the group,
   * which the DAT layer does before `close()`.
   */
  join(group: string, sendOnly: boolean, outcome: Outcome<DatagramPeer>): { close(): void };
  /** Returns how many incoming datagrams have been dropped, if the device counts them. */
  drops(): number | undefined;
  close(): void;
}

/**
 * What a provider reports about a UD queue pair. One operation's failure does not stop the others.
 */
export interface DatagramEvents {
  requestCompleted(id: number, status: CompletionStatus): void;
  /**
   * Reports a datagram with `length` bytes of payload. Bytes that did not fit the receive are lost.
   */
  received(id: number, length: number, sender: DatagramPeer, immediate: number | undefined): void;
  /** The queue pair has failed for good. */
  ended(end: ConnectionEnd): void;
}
