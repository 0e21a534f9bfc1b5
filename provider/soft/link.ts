/** What the device needs from a way of carrying connections, and what it offers in return. */
import type { ConnectionEnd } from '../../support/connection-end.js';
import type { ConnectionParameters, DialParameters } from '../../support/connection-options.js';
import type { SocketAddress } from '../attributes.js';
import type { DeviceOptions, IncomingConnection, Listener } from '../contract.js';
import type { Allocation } from '../work.js';
import type { DescriptorSet } from './descriptor-set.js';
import type { Grant } from './keys.js';
import type { SoftQueuePair } from './queue-pair.js';

export interface LinkHost {
  readonly options: DeviceOptions;
  /** The adapter's own address. */
  readonly address: string;
  readonly descriptors: DescriptorSet;
  /** Asks for `progress()` and then `arm()`. A link that puts work off must call it. */
  readonly wake: () => void;
}

export interface LinkDriver {
  /**
   * How many turns of `progress()` may pass between looks at the descriptor set, each of which
   * costs a system call; 0 while the link has no connection, and so no opinion.
   */
  readonly patience: number;

  /** Starts connecting, or returns nothing to leave this peer to the next link. */
  connect(
    queuePair: SoftQueuePair,
    remote: SocketAddress,
    privateData: Uint8Array,
    parameters: DialParameters,
  ): Connection | undefined;
  listen(local: SocketAddress, onRequest: (request: LinkRequest) => void): Listener;

  /** For a link that reaches memory best if it has made that memory itself. It may decline. */
  allocate?(length: number): Allocation | undefined;
  /** A key has come into force. */
  granted?(grant: Grant): void;
  /** A key is about to die. Once this returns, the link must not touch memory on its authority. */
  revoking(grant: Grant): void;

  /** As for a `Device`, but only for work that no descriptor announces. */
  progress(): boolean;
  arm(): boolean;
  /** Its connections and listeners have been closed already. */
  close(): void;
}

/** A request to connect. Exactly one of its methods is called. */
export interface LinkRequest extends IncomingConnection {
  /** Returns nothing if it has already had to report `ended`. */
  accept(
    queuePair: SoftQueuePair,
    privateData: Uint8Array,
    parameters: ConnectionParameters,
  ): Connection | undefined;
  /** Refuses it as if nobody were listening. */
  drop(): void;
}

/**
 * The link's side of a queue pair. It takes work from the queue pair's queues and reports there.
 * After any way of ending it touches no posted memory, and every further call does nothing.
 */
export interface Connection {
  /** Whether it is connecting, and the peer's host has not answered yet. */
  readonly isUnanswered?: boolean;
  /** Requests or receives have been posted. */
  submit(): void;
  /** Ends in good order, and reports `ended`. */
  disconnect(): void;
  /** Ends at once; the peer sees a disconnect. */
  close(): void;
  /** Ends at once and reports `end`; the peer sees a broken connection. */
  sever(end: ConnectionEnd): void;
}
