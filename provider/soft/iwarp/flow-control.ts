/**
 * Our extension of iWARP: acknowledgements and credit, carried by Status frames. They stand in for
 * InfiniBand's ACKs and end-to-end credits.
 *
 * The sender keeps two ledgers, of counters that wrap at 32 bits. The first counts requests of
 * every kind, by ticket (a request's sequence number):
 *
 *                 acknowledged            Transmitter.framed
 *     ---- placed -----|------ in flight ------|---- not yet sent ---->
 *
 * The second counts messages, which are the requests that consume a receive:
 *
 *                    credit                 messages
 *     - has a receive -|-- sent without credit --|---- blocked -------->
 *
 * A message sent without credit may have to wait in the peer's `UnexpectedBuffer`, so those that
 * are unacknowledged must fit its capacity. Beyond that the sender blocks, and asks for credit in a
 * Status with the `waiting` flag.
 */
import { Fifo } from '../../../support/fifo.js';
import { MAX_QUEUE_DEPTH } from '../limits.js';
import { serialDiff } from '../serial.js';
import type { Batch } from './batch.js';
import type { ReceiveMatcher } from './receive-matcher.js';
import { Cause, Termination, violation } from './terminate.js';
import { UNEXPECTED_OVERHEAD, unexpectedCapacity } from './unexpected-buffer.js';
import { EXTENSION_VERSION, Opcode, Queue, Status, StatusFlag } from './wire.js';

/**
 * With this many of its requests or bytes unacknowledged, the peer is taken to be streaming. No
 * reply is likely to carry the Status, so the Status is sent at once.
 */
const STREAMING_REQUESTS = 8;
const STREAMING_BYTES = 1 << 16;
/**
 * New credit alone triggers a Status only if the last message was at least this long. Shorter
 * messages need no credit, since they fit the unexpected-message buffer.
 */
const MIN_LENGTH_FOR_CREDIT_UPDATE = 1024;

/** How soon a Status must be sent by itself, if there is no other frame to piggyback on. */
export const AckUrgency = { none: 0, delayed: 1, immediate: 2 } as const;

export class FlowControl {
  // As a sender.
  /** The ticket up to which the peer has placed our requests. */
  acknowledged = 0;
  /** The ticket of our request that failed, from the Status that precedes the peer's Terminate. */
  refusedTicket: number | undefined = undefined;
  private credit = 0;
  private messages = 0;
  private peerHasSharedQueue = false;
  /**
   * Two entries for each unacknowledged message that was sent without credit: its ticket, and its
   * size in the peer's buffer.
   */
  private readonly uncredited = new Fifo<number>();
  private uncreditedBytes = 0;
  /** While a request is blocked: whether the peer has been asked for `neededCredit` yet. */
  private creditRequest: 'none' | 'due' | 'sent' = 'none';
  private neededCredit = 0;

  // As a receiver.
  /** Payload bytes that have arrived since our last Status. */
  unacknowledgedBytes = 0;
  private hasSentStatus = false;
  private advertisedPlaced = 0;
  private advertisedCredit = 0;
  private isPeerBlocked = false;
  private peerNeededCredit = 0;

  constructor(private readonly matcher: ReceiveMatcher) {}

  /** Whether a Status would differ from the last one sent. */
  get hasUpdate(): boolean {
    const { matcher } = this;
    return (
      matcher.placed !== this.advertisedPlaced ||
      matcher.receives.credit !== this.advertisedCredit ||
      !this.hasSentStatus
    );
  }

  /** Whether a request is blocked for credit, and the peer has not been told. */
  get mustRequestCredit(): boolean {
    return this.creditRequest === 'due';
  }

  /**
   * Whether the peer is blocked for credit that we can now give. As a side effect, this may claim a
   * receive from the SRQ to provide that credit.
   */
  canUnblockPeer(): boolean {
    if (!this.isPeerBlocked) return false;
    const { receives } = this.matcher;
    if (serialDiff(this.peerNeededCredit, receives.credit) > 0) receives.claim();
    return serialDiff(this.peerNeededCredit, receives.credit) <= 0;
  }

  ackUrgency(): number {
    const { matcher } = this;
    if (!this.hasSentStatus || this.canUnblockPeer()) return AckUrgency.immediate;
    const requests = serialDiff(matcher.placed, this.advertisedPlaced);
    if (requests >= STREAMING_REQUESTS) return AckUrgency.immediate;
    if (requests > 0)
      return this.unacknowledgedBytes >= STREAMING_BYTES
        ? AckUrgency.immediate
        : AckUrgency.delayed;
    if (matcher.lastLength < MIN_LENGTH_FOR_CREDIT_UPDATE) return AckUrgency.none;
    // Advertise new credit once it is at least as much as the peer has left.
    const unadvertised = serialDiff(matcher.receives.credit, this.advertisedCredit);
    return unadvertised > 0 && unadvertised >= serialDiff(this.advertisedCredit, matcher.messages)
      ? AckUrgency.delayed
      : AckUrgency.none;
  }

  /**
   * Whether a write, read or atomic may be sent. It must not overtake a message in the peer's
   * unexpected-message buffer, so it waits until every earlier message has credit, unless the peer
   * uses an SRQ.
   */
  admitOneSided(): boolean {
    if (!this.peerHasSharedQueue && serialDiff(this.messages, this.credit) > 0) {
      return this.blockUntil(this.messages);
    }
    this.creditRequest = 'none';
    return true;
  }

  /** Whether a request that consumes a receive may be sent. If so, it is entered in the ledger. */
  admitMessage(payload: number, ticket: number): boolean {
    const message = (this.messages + 1) | 0;
    if (serialDiff(message, this.credit) > 0) {
      const room =
        unexpectedCapacity(this.peerHasSharedQueue) - this.uncreditedBytes - UNEXPECTED_OVERHEAD;
      if (payload > room) return this.blockUntil(message);
      this.uncredited.push(ticket);
      this.uncredited.push(payload + UNEXPECTED_OVERHEAD);
      this.uncreditedBytes += payload + UNEXPECTED_OVERHEAD;
    }
    this.messages = message;
    this.creditRequest = 'none';
    return true;
  }

  writeStatus(batch: Batch, flags: number, subject: number): void {
    const { matcher } = this;
    const { view } = batch;
    this.hasSentStatus = true;
    this.unacknowledgedBytes = 0;
    this.advertisedPlaced = matcher.placed;
    this.advertisedCredit = matcher.receives.credit;
    if (serialDiff(this.peerNeededCredit, this.advertisedCredit) <= 0) this.isPeerBlocked = false;
    const at = batch.message(Opcode.status, Queue.extension, 0, Status.size);
    const allFlags = flags | (matcher.receives.shared ? StatusFlag.shared : 0);
    view.setInt32(at + Status.version, (EXTENSION_VERSION << 24) | (allFlags << 16));
    view.setInt32(at + Status.placed, this.advertisedPlaced);
    view.setInt32(at + Status.credit, this.advertisedCredit);
    view.setInt32(at + Status.subject, subject);
    batch.endFrame();
  }

  writeCreditRequest(batch: Batch): void {
    this.creditRequest = 'sent';
    this.writeStatus(batch, StatusFlag.waiting, this.neededCredit);
  }

  /**
   * Validates and applies the peer's Status. `framed` is the ticket of the last request that we
   * have framed in full: the peer may acknowledge no later one.
   */
  readStatus(view: DataView, at: number, framed: number): void {
    const version = view.getUint8(at + Status.version);
    if (version !== EXTENSION_VERSION) {
      const what = `version ${version} of the iWARP extension, and this is ${EXTENSION_VERSION}`;
      throw violation(Cause.badOperation, what);
    }
    const placed = view.getInt32(at + Status.placed);
    if (serialDiff(placed, this.acknowledged) >>> 0 > serialDiff(framed, this.acknowledged)) {
      throw violation(Cause.badOperation, 'an acknowledgement of a request that was not made');
    }
    const credit = view.getInt32(at + Status.credit);
    if (
      serialDiff(credit, this.credit) < 0 ||
      serialDiff(credit, this.messages) > MAX_QUEUE_DEPTH
    ) {
      throw violation(Cause.badOperation, 'an impossible credit');
    }
    this.acknowledged = placed;
    this.credit = credit;
    const { uncredited } = this;
    while (uncredited.length > 0 && serialDiff(uncredited.at(0), placed) <= 0) {
      uncredited.shift();
      this.uncreditedBytes -= uncredited.shift();
    }
    const flags = view.getUint8(at + Status.flags);
    this.peerHasSharedQueue = (flags & StatusFlag.shared) !== 0;
    if (flags > StatusFlag.shared) this.readFlags(flags, view.getInt32(at + Status.subject));
  }

  private readFlags(flags: number, subject: number): void {
    if ((flags & StatusFlag.closing) !== 0) {
      throw new Termination({ reason: 'disconnected', detail: 'the peer disconnected' });
    } else if ((flags & StatusFlag.refused) !== 0) {
      this.refusedTicket = subject;
    } else if ((flags & StatusFlag.waiting) !== 0) {
      if (serialDiff(subject, this.matcher.messages) >>> 0 > 1) {
        throw violation(Cause.badOperation, 'a request for credit that it cannot need');
      }
      this.peerNeededCredit = subject;
      this.isPeerBlocked = serialDiff(subject, this.advertisedCredit) > 0;
    }
  }

  /** Records that the next request must wait until the peer's credit reaches `credit`. */
  private blockUntil(credit: number): false {
    if (this.creditRequest === 'none' || credit !== this.neededCredit) this.creditRequest = 'due';
    this.neededCredit = credit;
    return false;
  }
}
