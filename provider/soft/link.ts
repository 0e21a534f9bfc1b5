/** The interface between the software device and its links: shared memory and TCP. */
import type { ConnectionEnd } from '../../support/connection-end.js';
import type { ConnectionParameters, DialParameters } from '../../support/connection-options.js';
import type { SocketAddress } from '../attributes.js';
import type { DeviceOptions, IncomingConnection, Listener } from '../contract.js';
import type { DescriptorSet } from '../sockets/descriptor-set.js';
import type { ReplySource } from '../work-ring.js';
import type { PrivateAllocation } from '../work.js';
import type { Grant } from './keys.js';
import type { SoftQueuePair } from './queue-pair.js';

/** What the device provides to each of its links. */
export interface LinkHost {
  readonly options: DeviceOptions;
  /** The adapter's own address. */
  readonly address: string;
  readonly descriptors: DescriptorSet;
  /**
   * Asks the engine to call `progress()` and then `arm()`. A link must call it when it defers work,
   * or starts to poll a connection.
   */
  readonly wake: () => void;
}

/** One link of a device: the transport that makes connections and moves their bytes. */
export interface LinkDriver {
  /**
   * How many turns of `progress()` may pass between polls of the descriptor set, each of which
   * costs a system call. 0 means no preference: the link is polling no connection.
   */
  readonly pollInterval: number;

  /** Starts connecting, or returns `undefined` to leave this peer to the next link. */
  connect(
    queuePair: SoftQueuePair,
    remote: SocketAddress,
    privateData: Uint8Array,
    parameters: DialParameters,
  ): Connection | undefined;
  listen(
    local: SocketAddress,
    reusePort: boolean,
    onRequest: (request: LinkRequest) => void,
  ): Listener;

  /** Allocates memory that the link's peers can access directly. Returns `undefined` to decline. */
  allocate?(length: number, isForUser: boolean): PrivateAllocation | undefined;
  /** Called when an rkey has become valid. */
  granted?(grant: Grant): void;
  /**
   * Called before an rkey is revoked. Once this returns, the link must not access memory under that
   * key.
   */
  revoking(grant: Grant): void;

  /** Like `Device.progress`, but only for work that no descriptor's readiness reports. */
  progress(): boolean;
  /** Like `CompletionQueue.replySource`. */
  replySource?(): ReplySource | undefined;
  /** Like `Device.arm`: prepares for the engine to sleep, and returns `true` if work remains. */
  arm(): boolean;
  /** Sends what even `arm` holds back, before the process exits. */
  flush?(): void;
  /** Called after the link's connections and listeners have been closed. */
  close(): void;
}

/** An incoming connection request. Exactly one of its methods is called. */
export interface LinkRequest extends IncomingConnection {
  /** Returns `undefined` if accepting failed, in which case it has called `queuePair.ended`. */
  accept(
    queuePair: SoftQueuePair,
    privateData: Uint8Array,
    parameters: ConnectionParameters,
  ): Connection | undefined;
  /** Closes the socket with no reply, so the peer sees the same as if nobody were listening. */
  drop(): void;
}

/**
 * The link's side of a queue pair. It takes work requests from the queue pair's queues and
 * completes them there. Once it has ended, in whichever way, it touches no posted memory and
 * ignores further calls.
 */
export interface Connection {
  /** Whether a connection attempt is in progress, and the peer's host has not answered yet. */
  readonly isUnanswered?: boolean;
  /** The doorbell: requests or receives have been posted. */
  submit(): void;
  /** Disconnects gracefully, and calls `queuePair.ended`. */
  disconnect(): void;
  /** Ends at once; the peer sees a disconnect. */
  close(): void;
  /** Ends at once and reports `end`; the peer sees a broken connection. */
  abort(end: ConnectionEnd): void;
}
