/** The messages from one socket to one destination. */
import type { DatError } from '../../dat/index.js';
import type { Pending } from '../../runtime/pending.js';
import { LinkedList } from '../../support/linked-list.js';
import { WaitQueue } from '../../support/wait-queue.js';
import { describeService } from './address.js';
import { reportUnhandled } from './counters.js';
import type { Operation } from './operation.js';
import type { SendQueue } from './send-queue.js';
import type { MessageHeader } from './wire.js';

/** Why a send must wait: the destination port is congested, or the send buffer is full. */
export type BlockReason = 'congested' | 'full';

/** What a flow needs of its socket. */
export interface FlowOwner {
  readonly port: number;
  readonly bufferSize: number;
  /**
   * Bytes admitted (copied into a send buffer) and not yet acknowledged, over all the socket's
   * flows.
   */
  buffered: number;
  /** The flow of the socket's latest send, which `SendQueue.prune` keeps even while it is idle. */
  readonly lastFlow: Flow | undefined;
  /** Whether the socket set `maxBufferedAmount`, which lets `maxConnections` drop its messages. */
  readonly isBounded: boolean;
  /** A waiting send has been admitted to the send buffer. */
  admitted(message: OutgoingMessage): void;
  /** A message is about to be dropped by an eviction, which its socket did not ask for. */
  lost(message: OutgoingMessage, error: DatError): void;
  /** A message has been acknowledged or dropped. */
  settled(message: OutgoingMessage): void;
  /** The flow accepts messages again, after a `trySend` on it returned `false`. */
  unblocked(flow: Flow, blockReason: BlockReason): void;
}

/**
 * A message being sent: Linux's `rds_message`. It is in its flow's `waiting` or `ready` queue, or
 * in its send queue's `sent` list.
 */
export class OutgoingMessage implements MessageHeader {
  next: OutgoingMessage | undefined = undefined;
  previous: OutgoingMessage | undefined = undefined;
  /** The sequence number; 0 until the message is first transmitted. */
  sequence = 0;
  flags = 0;
  readonly length: number;
  readonly sourcePort: number;
  destinationPort: number;
  cookie: bigint | undefined = undefined;
  rdmaKey: number | undefined = undefined;
  operation: Operation | undefined = undefined;
  /**
   * The bytes that the message counts against the send buffer (`costOf`); 0 until it is admitted.
   */
  cost = 0;
  /** The promise of a `send` that is waiting to be admitted. */
  admission: Pending<void> | undefined = undefined;

  constructor(
    readonly flow: Flow,
    /** The caller's memory until the message is admitted, and a copy from then on. */
    public data: Uint8Array,
    /** The message's position among all that its socket has sent, for `PendingFlushes`. */
    readonly index: number,
  ) {
    this.length = data.length;
    this.sourcePort = flow.owner.port;
    this.destinationPort = flow.port;
  }
}

/**
 * The queues and byte counts from one socket to one destination port. Each flow has its own send
 * buffer, so that a blocked destination holds up no other.
 */
export class Flow {
  next: Flow | undefined = undefined;
  previous: Flow | undefined = undefined;
  /** Sends that are waiting for room in the send buffer, or for the port's congestion to clear. */
  readonly waiting = new WaitQueue<OutgoingMessage>();
  /** Messages that have been admitted, and not yet transmitted. */
  readonly ready = new LinkedList<OutgoingMessage>();
  /** Bytes admitted and not yet acknowledged. */
  buffered = 0;
  /** The bytes that `waiting` counts against `maxBufferedAmount`, if that is set. */
  waitingBytes = 0;
  /** Why a `trySend` returned `false`, until the socket has been notified that it can try again. */
  trySendBlockedBy: BlockReason | undefined = undefined;

  constructor(
    readonly sendQueue: SendQueue,
    readonly owner: FlowOwner,
    readonly port: number,
  ) {}

  get isIdle(): boolean {
    return this.buffered === 0 && this.waiting.length === 0 && this.trySendBlockedBy === undefined;
  }

  /** Reports an unhandled error of one of this flow's sends or RDMA operations. */
  report(error: DatError): void {
    reportUnhandled(error, `RDS port ${this.port} of ${describeService(this.sendQueue.peer)}`);
  }
}
