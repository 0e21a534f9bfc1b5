/** Our extension of iWARP: acknowledgements and credits, carried by Status frames. */
import { Fifo } from '../../../support/fifo.js';
import { MAX_QUEUE_DEPTH } from '../limits.js';
import { lead } from '../serial.js';
import type { Batch } from './batch.js';
import type { Inbox } from './inbox.js';
import { STASH_OVERHEAD, stashCapacity } from './stash.js';
import { Cause, Stop, violation } from './terminate.js';
import { EXTENSION_VERSION, Opcode, Queue, Status, StatusFlag } from './wire.js';

/** A peer that has sent this much is streaming, and will not get a reply to carry its Status. */
const STREAMING_REQUESTS = 8;
const STREAMING_BYTES = 1 << 16;
/** Shorter messages get by on the stash, so their sender is told of credit only in passing. */
const NEEDS_CREDIT = 1024;

/** How soon the peer needs a Status, if no other frame goes its way. */
export const Debt = { none: 0, idle: 1, soon: 2 } as const;

export class Flow {
  // As a sender.
  /** The ticket up to which the peer has placed our requests. */
  acknowledged = 0;
  /** The ticket of the request that the peer's coming Terminate is about. */
  refused: number | undefined = undefined;
  private credit = 0;
  private messages = 0;
  private peerShares = false;
  /** The ticket, then the cost, of each unacknowledged message that went without credit. */
  private readonly uncredited = new Fifo<number>();
  private uncreditedBytes = 0;
  private waiting: 'no' | 'untold' | 'told' = 'no';
  private awaitedCredit = 0;

  // As a receiver.
  /** Payload that has arrived since the last Status. */
  untoldBytes = 0;
  private introduced = false;
  private toldPlaced = 0;
  private toldCredit = 0;
  private peerWaits = false;
  private peerAwaits = 0;

  constructor(private readonly inbox: Inbox) {}

  /** Whether a Status would tell the peer anything. */
  get hasNews(): boolean {
    const { inbox } = this;
    return (
      inbox.placed !== this.toldPlaced ||
      inbox.receives.credit !== this.toldCredit ||
      !this.introduced
    );
  }

  /** Whether a request has just been held back, which the peer must be told. */
  get mustAsk(): boolean {
    return this.waiting === 'untold';
  }

  /** Whether the peer is waiting for credit that there now is. It may claim a shared receive. */
  canRelievePeer(): boolean {
    if (!this.peerWaits) return false;
    const { receives } = this.inbox;
    if (lead(this.peerAwaits, receives.credit) > 0) receives.claim();
    return lead(this.peerAwaits, receives.credit) <= 0;
  }

  debt(): number {
    const { inbox } = this;
    if (!this.introduced || this.canRelievePeer()) return Debt.soon;
    const requests = lead(inbox.placed, this.toldPlaced);
    if (requests >= STREAMING_REQUESTS) return Debt.soon;
    if (requests > 0) return this.untoldBytes >= STREAMING_BYTES ? Debt.soon : Debt.idle;
    if (inbox.lastLength < NEEDS_CREDIT) return Debt.none;
    const untold = lead(inbox.receives.credit, this.toldCredit);
    return untold > 0 && untold >= lead(this.toldCredit, inbox.messages) ? Debt.idle : Debt.none;
  }

  /** Whether a one-sided request may go: it must not pass a message that waits in the stash. */
  admitOneSided(): boolean {
    if (!this.peerShares && lead(this.messages, this.credit) > 0) return this.hold(this.messages);
    this.waiting = 'no';
    return true;
  }

  /** Whether a request that needs a receive may go. If so, it is counted. */
  admitMessage(payload: number, ticket: number): boolean {
    const message = (this.messages + 1) | 0;
    if (lead(message, this.credit) > 0) {
      const room = stashCapacity(this.peerShares) - this.uncreditedBytes - STASH_OVERHEAD;
      if (payload > room) return this.hold(message);
      this.uncredited.push(ticket);
      this.uncredited.push(payload + STASH_OVERHEAD);
      this.uncreditedBytes += payload + STASH_OVERHEAD;
    }
    this.messages = message;
    this.waiting = 'no';
    return true;
  }

  writeStatus(batch: Batch, flags: number, subject: number): void {
    const { inbox } = this;
    const { view } = batch;
    this.introduced = true;
    this.untoldBytes = 0;
    this.toldPlaced = inbox.placed;
    this.toldCredit = inbox.receives.credit;
    if (lead(this.peerAwaits, this.toldCredit) <= 0) this.peerWaits = false;
    const at = batch.message(Opcode.status, Queue.extension, 0, Status.size);
    const allFlags = flags | (inbox.receives.shared ? StatusFlag.shared : 0);
    view.setInt32(at + Status.version, (EXTENSION_VERSION << 24) | (allFlags << 16));
    view.setInt32(at + Status.placed, this.toldPlaced);
    view.setInt32(at + Status.credit, this.toldCredit);
    view.setInt32(at + Status.subject, subject);
    batch.endFrame();
  }

  ask(batch: Batch): void {
    this.waiting = 'told';
    this.writeStatus(batch, StatusFlag.waiting, this.awaitedCredit);
  }

  /** Takes in the peer's Status. `framed` is the ticket of the last request that it can have had. */
  readStatus(view: DataView, at: number, framed: number): void {
    const version = view.getUint8(at + Status.version);
    if (version !== EXTENSION_VERSION) {
      const what = `version ${version} of the iWARP extension, and this is ${EXTENSION_VERSION}`;
      throw violation(Cause.badOperation, what);
    }
    const placed = view.getInt32(at + Status.placed);
    if (lead(placed, this.acknowledged) >>> 0 > lead(framed, this.acknowledged)) {
      throw violation(Cause.badOperation, 'an acknowledgement of a request that was not made');
    }
    const credit = view.getInt32(at + Status.credit);
    if (lead(credit, this.credit) < 0 || lead(credit, this.messages) > MAX_QUEUE_DEPTH) {
      throw violation(Cause.badOperation, 'an impossible credit');
    }
    this.acknowledged = placed;
    this.credit = credit;
    const { uncredited } = this;
    while (uncredited.length > 0 && lead(uncredited.at(0), placed) <= 0) {
      uncredited.shift();
      this.uncreditedBytes -= uncredited.shift();
    }
    const flags = view.getUint8(at + Status.flags);
    this.peerShares = (flags & StatusFlag.shared) !== 0;
    if (flags > StatusFlag.shared) this.readNotice(flags, view.getInt32(at + Status.subject));
  }

  private readNotice(flags: number, subject: number): void {
    if ((flags & StatusFlag.closing) !== 0) {
      throw new Stop({ reason: 'disconnected', detail: 'the peer disconnected' });
    } else if ((flags & StatusFlag.refused) !== 0) {
      this.refused = subject;
    } else if ((flags & StatusFlag.waiting) !== 0) {
      if (lead(subject, this.inbox.messages) >>> 0 > 1) {
        throw violation(Cause.badOperation, 'a request for credit that it cannot need');
      }
      this.peerAwaits = subject;
      this.peerWaits = lead(subject, this.toldCredit) > 0;
    }
  }

  private hold(credit: number): false {
    if (this.waiting === 'no' || credit !== this.awaitedCredit) this.waiting = 'untold';
    this.awaitedCredit = credit;
    return false;
  }
}
