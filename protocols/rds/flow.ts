/** The messages from one socket to one destination. */
import type { Pending } from '../../dat/support.js';
import { Chain } from './chain.js';
import type { Operation } from './operation.js';
import type { Outbox } from './outbox.js';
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
  /** A message has been acknowledged, or given up. */
  settled(message: Outgoing): void;
  /** What made the flow refuse a send has gone. */
  cleared(flow: Flow, obstacle: Obstacle): void;
}

export class Outgoing implements Envelope {
  next: Outgoing | undefined = undefined;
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
  /** Sends that are waiting for room, and those that have it but are yet to be transmitted. */
  readonly waiting = new Chain<Outgoing>();
  readonly ready = new Chain<Outgoing>();
  buffered = 0;
  /** Whether it is in line to transmit. */
  scheduled = false;
  /** What a non-waiting send met, while its owner is yet to be told that this has gone. */
  refusal: Obstacle | undefined = undefined;

  constructor(
    readonly outbox: Outbox,
    readonly owner: FlowOwner,
    readonly port: number,
  ) {}

  get isIdle(): boolean {
    return this.buffered === 0 && this.waiting.head === undefined && this.refusal === undefined;
  }
}
