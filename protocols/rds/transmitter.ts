/**
 * A link's sending side, like Linux's `rds_ib_xmit`. It cuts messages into frames, as far as its
 * send ring and its credits allow. A frame takes one slot of the ring, and so does an RDMA
 * operation. Most sends suppress their event, and a completion frees every slot up to its own.
 *
 *     | free | posted | posted | posted | free | free |
 *              <------ inFlight ------>   ^ slot: the next to fill
 *
 * Credits stop a frame from arriving before its receive is posted. Each stands for one receive
 * buffer, and goes round this loop:
 *
 *         sender                                       receiver (ReceiveRing)
 *     sendCredits  ---- any frame spends one ------->  consumed
 *          ^                                              | refill
 *          +------- the credits field of a header <---  postCredits
 */
import type { CompletionEvent, Endpoint } from '../../dat/index.js';
import { NO_BYTES } from '../../support/arguments.js';
import type { RegistrationCache } from '../common/registration-cache.js';
import { type CongestionMap, MAP_SIZE } from './congestion-map.js';
import type { OutgoingMessage } from './flow.js';
import type { Fragment } from './fragment-pool.js';
import type { Operation } from './operation.js';
import type { ReceiveRing } from './receive-ring.js';
import type { SendQueue } from './send-queue.js';
import {
  ACK_REQUIRED,
  CONG_BITMAP,
  DISCARD_PORT,
  type MessageHeader,
  FRAGMENT_SIZE,
  Header,
  HEADER_SIZE,
  writeHeader,
} from './wire.js';

const ACK_HEADER: MessageHeader = new Header();
const MAP_HEADER: MessageHeader = Object.assign(new Header(), {
  length: MAP_SIZE,
  flags: CONG_BITMAP,
});

/**
 * Within a burst, one message in this many sets `ACK_REQUIRED`, as in Linux. A Linux peer
 * acknowledges only when that flag is set. Not used for a peer that acknowledges unasked.
 */
const MESSAGES_PER_ACK = 8;

export class Transmitter {
  /** How many more frames may be sent: the receives that the peer has posted and advertised. */
  sendCredits = 0;
  usesCredits = false;
  private readonly size: number;
  /** The sequence of the last message that the connection received. Every frame carries it. */
  private ack = 0;
  /** Whether the local congestion map must be sent. It is the first message on every link. */
  private isMapQueued = true;

  /**
   * Whether a completion has failed. The QP would flush any new work request, so none is posted.
   */
  private failed = false;
  /** Whether the peer acknowledges without `ACK_REQUIRED`, as udapl does and Linux does not. */
  private peerAcksUnasked = false;
  private messagesSinceAckRequest = 0;
  /** Whether `ack` has advanced since the last frame. */
  private ackPending = false;
  /** Whether the next `transmit` must post a frame, even an ack-only one. */
  private ackUrgent = false;
  /** Whether a message has gone out since the last one came in. */
  private hasReplied = false;

  /** The header of the message whose fragments are being posted, if there is one. */
  private header: MessageHeader | undefined = undefined;
  /** The payload of the message being posted. */
  private data: Uint8Array = NO_BYTES;
  /** How many bytes of `data` have been posted. */
  private offset = 0;
  private fencesNextSend = false;

  /** The next slot of the ring to fill. */
  private slot = 0;
  /** How many slots before `slot` are posted and not yet known to have completed. */
  private inFlight = 0;
  private suppressedSends = 0;
  /** The posted RDMA operations, by slot. */
  private readonly operations = new Map<number, Operation>();
  /**
   * The options of `postSend`, which keeps no reference to them, so one object serves every post.
   */
  private readonly options = { cookie: 0, suppress: false, solicited: false, fence: false };

  constructor(
    private readonly endpoint: Endpoint,
    private readonly ring: readonly Fragment[],
    private readonly receives: ReceiveRing,
    private readonly registrations: RegistrationCache,
    private readonly source: { readonly sendQueue: SendQueue; readonly congestion: CongestionMap },
  ) {
    this.size = ring.length;
  }

  /** `credits` is the peer's first grant. With 0, the link has no flow control. */
  start(credits: number, peerAcksUnasked: boolean): void {
    this.usesCredits = credits > 0;
    this.sendCredits = credits > 0 ? credits : 0;
    this.peerAcksUnasked = peerAcksUnasked;
  }

  /**
   * Records a message to acknowledge. Returns whether the next `transmit` will acknowledge it; if
   * not, the caller must call `expediteAck` soon. As long as the application replies to each
   * message, even a `required` acknowledgement is delayed, so that the reply can carry it.
   */
  messageReceived(sequence: number, required: boolean): boolean {
    this.ack = sequence;
    this.ackPending = true;
    if (required && !this.hasReplied) this.ackUrgent = true;
    this.hasReplied = false;
    return this.ackUrgent;
  }

  addCredits(credits: number): void {
    this.sendCredits += credits;
  }

  /** Starts a new link's acknowledgements from what earlier links received. */
  resumeAcksAt(sequence: number): void {
    this.ack = sequence;
  }

  /** Sends the local congestion map ahead of the next message. */
  queueMap(): void {
    this.isMapQueued = true;
  }

  get isAckPending(): boolean {
    return this.ackPending;
  }

  expediteAck(): void {
    this.ackUrgent ||= this.ackPending;
  }

  /**
   * Makes the next `transmit` post a frame, so that the device finds out if the peer has gone. Does
   * nothing if half the ring or more is in flight.
   */
  probe(): void {
    if (this.inFlight < this.size >> 1) this.ackUrgent = true;
  }

  /** Reposts receives, and posts all the frames that are due and allowed as one chain. */
  transmit(): void {
    const { endpoint, receives } = this;
    endpoint.cork();
    if (receives.needsRefill) receives.refill();
    while (this.hasWork && this.canSend()) {
      if (this.header === undefined) this.startMessage();
      else this.sendFragment(this.header);
    }
    if (this.messagesSinceAckRequest > 0 && !this.hasWork && this.canSend()) this.sendAckRequest();
    while ((this.ackUrgent || (this.usesCredits && receives.needsCreditUpdate)) && this.canSend()) {
      this.post(ACK_HEADER, 0, true);
    }
    endpoint.uncork();
  }

  completed({ cookie, status }: CompletionEvent): void {
    const slot = cookie as number;
    if (status === 'success') this.inFlight = (this.slot + this.size - slot - 1) % this.size;
    else this.failed = true;
    if (this.operations.size === 0) return;
    const placed = this.endpoint.attributes.placesOnCompletion;
    this.operations.get(slot)?.complete(status, this.ring[slot], placed);
    this.operations.delete(slot);
  }

  /** Fails the posted operations. The caller has closed the endpoint, so their memory is free. */
  abandon(): void {
    for (const operation of this.operations.values()) operation.failWithStatus('flushed');
    this.operations.clear();
  }

  private get hasWork(): boolean {
    return this.header !== undefined || this.isMapQueued || this.source.sendQueue.hasMore;
  }

  /**
   * Whether a frame may be posted now. The last credit is spent only on a frame that grants credits
   * to the peer, or both sides could run out; so with one credit left this reposts receives.
   */
  private canSend(): boolean {
    if (this.inFlight === this.size || this.failed) return false;
    if (!this.usesCredits || this.sendCredits > 1) return true;
    if (this.sendCredits === 0) return false;
    this.receives.refill();
    return this.receives.postCredits > 0;
  }

  private startMessage(): void {
    const { sendQueue, congestion } = this.source;
    this.offset = 0;
    if (this.isMapQueued) {
      this.isMapQueued = false;
      this.header = MAP_HEADER;
      this.data = congestion.bytes;
      return;
    }
    const message = sendQueue.take();
    if (message === undefined) return;
    const { operation } = message;
    if (operation?.state === 'queued' && !this.postOperation(message, operation)) return;
    this.requestAckIfDue(message);
    this.header = message;
    this.data = message.data;
    this.hasReplied = true;
  }

  private requestAckIfDue(message: OutgoingMessage): void {
    const { sendQueue } = this.source;
    const isDue = this.peerAcksUnasked
      ? sendQueue.unacknowledged === 1
      : !sendQueue.hasMore || ++this.messagesSinceAckRequest >= MESSAGES_PER_ACK;
    if (!isDue) return;
    message.flags |= ACK_REQUIRED;
    this.messagesSinceAckRequest = 0;
  }

  /**
   * Posts an empty message with `ACK_REQUIRED` to `DISCARD_PORT`, for when the message that would
   * have ended a burst with that flag was dropped or held back. It is never retransmitted.
   */
  private sendAckRequest(): void {
    const request = new Header();
    request.sequence = this.source.sendQueue.nextSendSequence++;
    // With source port 0, Linux would mistake this for the answer to its handshake probe.
    request.sourcePort = request.destinationPort = DISCARD_PORT;
    request.flags = ACK_REQUIRED;
    this.messagesSinceAckRequest = 0;
    this.post(request, 0, true);
  }

  /** Returns `false`, having dropped the message, if the operation could not be posted. */
  private postOperation(message: OutgoingMessage, operation: Operation): boolean {
    const { slot } = this;
    if (!operation.post(this.endpoint, this.registrations, this.ring[slot], slot)) {
      this.source.sendQueue.drop(message);
      return false;
    }
    this.operations.set(slot, operation);
    this.fencesNextSend = operation.fence && operation.waitsForResponse;
    this.advance(true);
    return true;
  }

  private sendFragment(header: MessageHeader): void {
    const { data, offset } = this;
    const length = Math.min(data.length - offset, FRAGMENT_SIZE);
    const part = length === data.length ? data : data.subarray(offset, offset + length);
    this.ring[this.slot].bytes.set(part, HEADER_SIZE);
    this.offset += length;
    const isLast = this.offset === data.length;
    if (isLast) {
      this.header = undefined;
      this.data = NO_BYTES;
    }
    this.post(header, length, isLast);
  }

  private post(header: MessageHeader, length: number, isLast: boolean): void {
    const { slot, options, usesCredits } = this;
    const fragment = this.ring[slot];
    writeHeader(fragment.view, header, this.ack, usesCredits ? this.receives.takeCredits() : 0);
    this.ackPending = this.ackUrgent = false;
    if (usesCredits) this.sendCredits--;
    const queuesEvent = this.suppressedSends >= this.size >> 2;
    options.cookie = slot;
    options.suppress = !queuesEvent;
    // Linux wakes only for solicited frames, and must wake to repost receives and return credits.
    options.solicited = isLast || queuesEvent || (usesCredits && this.sendCredits <= 1);
    options.fence = this.fencesNextSend;
    this.fencesNextSend = false;
    this.endpoint.postSend(fragment.segment(HEADER_SIZE + length), options);
    this.advance(queuesEvent);
  }

  private advance(queuesEvent: boolean): void {
    this.suppressedSends = queuesEvent ? 0 : this.suppressedSends + 1;
    if (++this.slot === this.size) this.slot = 0;
    this.inFlight++;
  }
}
