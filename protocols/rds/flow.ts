/** The messages from one socket to one destination. */
import type { DatError } from '../../dat/index.js';
import type { Pending } from '../../runtime/pending.js';
import { WaitQueue } from '../../support/wait-queue.js';
import { describeService } from './address.js';
import { LinkedList } from '../../support/linked-list.js';
import type { Operation } from './operation.js';
import type { Outbox } from './outbox.js';
import { reportUnhandled } from './counters.js';
import type { Envelope } from './wire.js';

/** Why a send cannot be taken now. */
export type Obstacle = 'congested' | 'full';

/** A socket's side of its flows. */
export interface FlowOwner {
  readonly port: number;
  readonly bufferSize: number;
  /** Bytes admitted and not yet acknowledged, over all its flows. */
  buffered: number;
  /** The flow that it used last, which is kept even while it is empty. */
  readonly recent: Flow | undefined;
  /** Whether it has set a bound, and so would rather lose one peer's messages than refuse others. */
  readonly isBounded: boolean;
  /** A waiting send has been given room. */
  admitted(message: Outgoing): void;
  /** A message is about to be given up, although its socket did not ask for that. */
  lost(message: Outgoing, error: DatError): void;
  /** A message has been acknowledged, or given up. */
  settled(message: Outgoing): void;
  /** What made the flow refuse a send has gone. */
  cleared(flow: Flow, obstacle: Obstacle): void;
}

export class Outgoing implements Envelope {
  next: Outgoing | undefined = undefined;
  previous: Outgoing | undefined = undefined;
  /** 0 until it is first transmitted. */
  sequence = 0;
  flags = 0;
  readonly length: number;
  readonly sourcePort: number;
  destinationPort: number;
  cookie: bigint | undefined = undefined;
  usedKey: number | undefined = undefined;
  operation: Operation | undefined = undefined;
  /** What it counts for in the send buffer; 0 until it is admitted. */
  cost = 0;
  admission: Pending<void> | undefined = undefined;

  constructor(
    readonly flow: Flow,
    /** The caller's memory until the message is admitted, and a copy from then on. */
    public data: Uint8Array,
    /** Its place among all that its socket has sent. */
    readonly index: number,
  ) {
    this.length = data.length;
    this.sourcePort = flow.owner.port;
    this.destinationPort = flow.port;
  }
}

/** Each flow has a send buffer of its own, so that one which is stuck holds up no other. */
export class Flow {
  next: Flow | undefined = undefined;
  previous: Flow | undefined = undefined;
  /** Sends that are waiting for room, and those that have it but are yet to be transmitted. */
  readonly waiting = new WaitQueue<Outgoing>();
  readonly ready = new LinkedList<Outgoing>();
  buffered = 0;
  /** What `waiting` counts for under `maxBufferedAmount`, if that is set. */
  waitingBytes = 0;
  /** What a non-waiting send met, while its owner is yet to be told that this has gone. */
  refusal: Obstacle | undefined = undefined;

  constructor(
    readonly outbox: Outbox,
    readonly owner: FlowOwner,
    readonly port: number,
  ) {}

  get isIdle(): boolean {
    return this.buffered === 0 && this.waiting.length === 0 && this.refusal === undefined;
  }

  /** Takes an error of one of its sends or operations that nobody handled. */
  report(error: DatError): void {
    reportUnhandled(error, `RDS port ${this.port} of ${describeService(this.outbox.peer)}`);
  }
}
