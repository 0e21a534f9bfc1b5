/** A link's sending side: it cuts messages into frames, as far as its ring and its credits allow. */
import type { CompletionEvent, Endpoint } from '../../dat/index.js';
import { NO_BYTES } from '../../support/arguments.js';
import { type CongestionMap, MAP_SIZE } from './congestion-map.js';
import type { Outgoing } from './flow.js';
import type { Fragment } from './fragment-pool.js';
import type { Operation } from './operation.js';
import type { Outbox } from './outbox.js';
import type { ReceiveRing } from './receive-ring.js';
import type { RegistrationCache } from './registration-cache.js';
import {
  ACK_REQUIRED,
  CONGESTION_MAP,
  DISCARD_PORT,
  type Envelope,
  FRAGMENT_SIZE,
  Header,
  HEADER_SIZE,
  writeHeader,
} from './wire.js';

const ACK_ONLY: Envelope = new Header();
const MAP: Envelope = Object.assign(new Header(), { length: MAP_SIZE, flags: CONGESTION_MAP });

/** A peer that acknowledges only when asked is asked this often during a burst, as Linux does. */
const MESSAGES_PER_ACK = 8;

export class Transmitter {
  /** Frames that the peer has room for. */
  credits = 0;
  /** The last message that the connection has received; every frame carries it. */
  ack = 0;
  /** Whether the peer is yet to be sent the latest congestion map. */
  mapDue = true;
  flowControl = false;
  readonly size: number;

  /** After a failure the link is about to end, and would only flush a new operation. */
  private failed = false;
  private acksUnasked = false;
  private unasked = 0;
  private ackOwed = false;
  private ackUrgent = false;
  /** Whether a message has gone out since the last one came in. */
  private replied = false;

  /** The message that is part way out. */
  private envelope: Envelope | undefined = undefined;
  private data: Uint8Array = NO_BYTES;
  private offset = 0;
  private fenced = false;

  /** The next slot, and how many before it may still be in the adapter's hands. */
  private slot = 0;
  private busy = 0;
  private unsignalled = 0;
  private readonly operations = new Map<number, Operation>();
  /** Used again for each post, which copies what it needs. */
  private readonly options = { cookie: 0, suppress: false, solicited: false, fence: false };

  constructor(
    private readonly endpoint: Endpoint,
    private readonly ring: readonly Fragment[],
    private readonly receives: ReceiveRing,
    private readonly registrations: RegistrationCache,
    private readonly source: { readonly outbox: Outbox; readonly congestion: CongestionMap },
  ) {
    this.size = ring.length;
  }

  start(credits: number, acksUnasked: boolean): void {
    this.flowControl = credits > 0;
    this.credits = credits > 0 ? credits : 0;
    this.acksUnasked = acksUnasked;
  }

  /**
   * A message has come in. Says whether the next `transmit` will acknowledge it; if not, the caller must
   * `hurry` soon. While messages are being answered, it is cheaper to let the answer carry it.
   */
  owe(sequence: number, required: boolean): boolean {
    this.ack = sequence;
    this.ackOwed = true;
    if (required && !this.replied) this.ackUrgent = true;
    this.replied = false;
    return this.ackUrgent;
  }

  get owesAck(): boolean {
    return this.ackOwed;
  }

  hurry(): void {
    this.ackUrgent ||= this.ackOwed;
  }

  /** Sends something, so that the device finds out if the peer has gone. */
  probe(): void {
    if (this.busy < this.size >> 1) this.ackUrgent = true;
  }

  transmit(): void {
    const { endpoint, receives } = this;
    endpoint.cork();
    if (receives.needsRefill) receives.refill();
    while (this.hasWork && this.canSend()) {
      if (this.envelope === undefined) this.begin();
      else this.sendFragment(this.envelope);
    }
    if (this.unasked > 0 && !this.hasWork && this.canSend()) this.askLate();
    while ((this.ackUrgent || (this.flowControl && receives.needsGrant)) && this.canSend()) {
      this.post(ACK_ONLY, 0, true);
    }
    endpoint.uncork();
  }

  completed({ cookie, status }: CompletionEvent): void {
    const slot = cookie as number;
    if (status === 'success') this.busy = (this.slot + this.size - slot - 1) % this.size;
    else this.failed = true;
    if (this.operations.size === 0) return;
    const placed = this.endpoint.attributes.placesOnCompletion;
    this.operations.get(slot)?.complete(status, this.ring[slot], placed);
    this.operations.delete(slot);
  }

  /** The endpoint has closed, so the memory of its operations is free. */
  abandon(): void {
    for (const operation of this.operations.values()) operation.lose('flushed');
    this.operations.clear();
  }

  private get hasWork(): boolean {
    return this.envelope !== undefined || this.mapDue || this.source.outbox.hasMore;
  }

  /** The last credit goes only on a frame that grants some, or both sides could be left with none. */
  private canSend(): boolean {
    if (this.busy === this.size || this.failed) return false;
    if (!this.flowControl || this.credits > 1) return true;
    if (this.credits === 0) return false;
    this.receives.refill();
    return this.receives.ungranted > 0;
  }

  private begin(): void {
    const { outbox, congestion } = this.source;
    this.offset = 0;
    if (this.mapDue) {
      this.mapDue = false;
      this.envelope = MAP;
      this.data = congestion.bytes;
      return;
    }
    const message = outbox.take();
    if (message === undefined) return;
    if (message.operation?.state === 'queued' && !this.operate(message, message.operation)) return;
    this.askForAck(message);
    this.envelope = message;
    this.data = message.data;
    this.replied = true;
  }

  private askForAck(message: Outgoing): void {
    const { outbox } = this.source;
    const ask = this.acksUnasked
      ? outbox.unacknowledged === 1
      : !outbox.hasMore || ++this.unasked >= MESSAGES_PER_ACK;
    if (!ask) return;
    message.flags |= ACK_REQUIRED;
    this.unasked = 0;
  }

  /** What was to end the burst never went out, so an empty message asks instead. It is not resent. */
  private askLate(): void {
    const request = new Header();
    request.sequence = this.source.outbox.nextSequence++;
    // From port 0, Linux would take it for the answer to a handshake.
    request.sourcePort = request.destinationPort = DISCARD_PORT;
    request.flags = ACK_REQUIRED;
    this.unasked = 0;
    this.post(request, 0, true);
  }

  private operate(message: Outgoing, operation: Operation): boolean {
    const { slot } = this;
    if (!operation.post(this.endpoint, this.registrations, this.ring[slot], slot)) {
      this.source.outbox.drop(message);
      return false;
    }
    this.operations.set(slot, operation);
    this.fenced = operation.fence && operation.waitsForResponse;
    this.advance(true);
    return true;
  }

  private sendFragment(envelope: Envelope): void {
    const { data, offset } = this;
    const length = Math.min(data.length - offset, FRAGMENT_SIZE);
    const part = length === data.length ? data : data.subarray(offset, offset + length);
    this.ring[this.slot].bytes.set(part, HEADER_SIZE);
    this.offset += length;
    const isLast = this.offset === data.length;
    if (isLast) {
      this.envelope = undefined;
      this.data = NO_BYTES;
    }
    this.post(envelope, length, isLast);
  }

  private post(envelope: Envelope, length: number, isLast: boolean): void {
    const { slot, options, flowControl } = this;
    const fragment = this.ring[slot];
    writeHeader(fragment.view, envelope, this.ack, flowControl ? this.receives.grant() : 0);
    this.ackOwed = this.ackUrgent = false;
    if (flowControl) this.credits--;
    // Linux sleeps through all but solicited frames, and has then to refill its ring.
    const signalled = this.unsignalled >= this.size >> 2;
    options.cookie = slot;
    options.suppress = !signalled;
    options.solicited = isLast || signalled || (flowControl && this.credits <= 1);
    options.fence = this.fenced;
    this.fenced = false;
    this.endpoint.postSend(fragment.segment(HEADER_SIZE + length), options);
    this.advance(signalled);
  }

  private advance(signalled: boolean): void {
    this.unsignalled = signalled ? 0 : this.unsignalled + 1;
    if (++this.slot === this.size) this.slot = 0;
    this.busy++;
  }
}
