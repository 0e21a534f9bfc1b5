/** What one other rank sends to this one. Nothing in it is trusted. */
import { DatError } from '../../dat/index.js';
import { NO_BYTES } from '../../support/arguments.js';
import { Fifo } from '../../support/fifo.js';
import { lostMemory, violation } from './errors.js';
import { costOf, Head, Kind, Limit } from './format.js';
import { Envelope, type Mailbox, type Receiver } from './mailbox.js';
import { nextNumber, type Outbound } from './outbound.js';
import { allocate, copy, isPossible, startOf, type TypedArray } from './values.js';

/** What messages are delivered to. */
export interface PostOffice {
  readonly size: number;
  readonly mailboxes: ReadonlyMap<number, Mailbox>;
  heardOfFailure(rank: number, account: string): void;
}

/** A message whose body is on its way: an envelope, or what to do when it is here. */
type Landing = Envelope | (() => void) | undefined;

const holds = (array: TypedArray | undefined, length: number): array is TypedArray =>
  array !== undefined && array.byteLength >= length;

export class Inbound {
  hasSaidGoodbye = false;
  /** The cost of the eager messages that have not been received. */
  private held = 0;
  private unanswered = 0;
  private nextOffer = 0;
  private readonly accepted = new Fifo<Envelope>();
  /** The bodies that have a place. There is seldom more than one, so the oldest is kept apart. */
  private placed = 0;
  private oldest: Landing = undefined;
  private readonly landings = new Fifo<Landing>();

  constructor(
    readonly rank: number,
    private readonly outbound: Outbound,
    private readonly office: PostOffice,
  ) {}

  /** Takes the head at `at`, and says where its `length` bytes go. It throws if either is wrong. */
  place(head: DataView, at: number, length: number): TypedArray {
    const kind = head.getUint8(at + Head.kind);
    const word = head.getUint32(at + Head.word, true);
    const credit = head.getUint16(at + Head.credit, true);
    if (credit > 0) this.outbound.credited(credit);
    if (kind === Kind.eager) return this.placeEager(head, at, length);
    if (kind === Kind.data) return this.land(this.takeAccepted(word, length));
    if (kind === Kind.failed) return this.placeAccount(word, length);
    if (length > 0) throw violation(`it gave a body to a message of kind ${kind}`);
    if (kind === Kind.offer) this.takeOffer(head, at, word);
    else if (kind === Kind.accept || kind === Kind.decline) {
      this.outbound.answered(word, kind === Kind.accept);
    } else if (kind === Kind.goodbye) this.takeGoodbye();
    else if (kind === Kind.withdrawn) this.takeWithdrawal(word);
    else if (kind !== Kind.credit) throw violation(`it sent a message of kind ${kind}`);
    this.expect(undefined);
    return NO_BYTES;
  }

  /** The oldest body that was placed has arrived. */
  landed(): void {
    const landing = this.oldest;
    this.oldest = --this.placed > 0 ? this.landings.shift() : undefined;
    if (typeof landing === 'function') landing();
    else if (landing !== undefined) {
      landing.landed = true;
      if (landing.receive !== undefined) this.deliver(landing, landing.receive);
    }
  }

  /** Gives a message that was waiting to a receive. */
  claim(envelope: Envelope, receive: Receiver): void {
    envelope.receive = receive;
    if (envelope.offer >= 0) {
      this.unanswered--;
      this.accepted.push(envelope);
      this.outbound.tell(Kind.accept, envelope.offer);
    } else if (envelope.landed) this.deliver(envelope, receive);
  }

  discard(envelope: Envelope): void {
    if (envelope.offer < 0) this.release(envelope);
    else {
      this.unanswered--;
      this.outbound.tell(Kind.decline, envelope.offer);
    }
  }

  /** The receives that have been matched, and wait for their bodies. */
  unfinished(): Receiver[] {
    return [this.oldest, ...this.landings, ...this.accepted].flatMap((landing) =>
      landing instanceof Envelope ? (landing.receive ?? []) : [],
    );
  }

  /** Whether an array that the wire is filling has lost its memory. */
  get hasLostMemory(): boolean {
    return [this.oldest, ...this.landings].some(
      (landing) => landing instanceof Envelope && !holds(landing.body, landing.length),
    );
  }

  close(error: DatError): void {
    for (const receive of this.unfinished()) receive.rejectHandled(error);
  }

  private expect(landing: Landing): void {
    if (this.placed++ === 0) this.oldest = landing;
    else this.landings.push(landing);
  }

  private envelopeOf(head: DataView, at: number, length: number, offer: number): Envelope {
    const type = head.getUint8(at + Head.type);
    const tag = head.getInt32(at + Head.tag, true);
    if (!isPossible(type, length)) throw violation(`it sent ${length} bytes of type ${type}`);
    if (tag < 0) throw violation('it sent a negative tag');
    if (this.hasSaidGoodbye) throw violation('it sent a message after its goodbye');
    return new Envelope(this, tag, type, length, offer);
  }

  /** A message for a mailbox that has been closed is dropped. */
  private match(head: DataView, at: number, envelope: Envelope): Receiver | undefined {
    const mailbox = this.office.mailboxes.get(head.getInt32(at + Head.context, true));
    if (mailbox === undefined) this.discard(envelope);
    return mailbox?.arrive(envelope);
  }

  private placeEager(head: DataView, at: number, length: number): TypedArray {
    const envelope = this.envelopeOf(head, at, length, -1);
    if (length > Limit.eager || (this.held += costOf(length)) > Limit.credit) {
      throw violation('it sent more than it had credit for');
    }
    envelope.receive = this.match(head, at, envelope);
    return this.land(envelope);
  }

  private takeOffer(head: DataView, at: number, length: number): void {
    const envelope = this.envelopeOf(head, at, length, this.nextOffer);
    this.nextOffer = nextNumber(this.nextOffer);
    if (++this.unanswered > Limit.offers + Limit.communicators) {
      throw violation('it made too many offers');
    }
    const receive = this.match(head, at, envelope);
    if (receive !== undefined) this.claim(envelope, receive);
  }

  /** The number shows that no earlier body was dropped on the way. 0 stands for any. */
  private takeAccepted(word: number, length?: number): Envelope {
    const oldest = this.accepted.length > 0 ? this.accepted.at(0) : undefined;
    const isAskedFor = oldest !== undefined && (word === 0 || word === oldest.offer + 1);
    if (isAskedFor && (length ?? oldest.length) === oldest.length) return this.accepted.shift();
    throw violation('it sent a body that was not the one asked for');
  }

  private takeWithdrawal(word: number): void {
    const message = `Rank ${this.rank} transferred or resized the array of a message before it had been sent`;
    const error = new DatError('DAT_DTO_ERR_REMOTE_RESPONDER', message);
    this.takeAccepted(word).receive?.rejectHandled(error);
  }

  private land(envelope: Envelope): TypedArray {
    const { type, length, receive } = envelope;
    this.expect(envelope);
    const into = receive?.into;
    if (into?.byteLength === length) return (envelope.body = into);
    if (holds(into, length)) return (envelope.body = startOf(into, length));
    envelope.early = true;
    return (envelope.body = allocate(type, length));
  }

  private deliver(envelope: Envelope, receive: Receiver): void {
    const { into } = receive;
    const { length } = envelope;
    const body = envelope.body as TypedArray;
    if (envelope.offer < 0) this.release(envelope);
    const isWhole = into === undefined || (body === into && into.byteLength === length);
    if (isWhole) receive.deliver(envelope, body);
    else if (!holds(into, length)) receive.reject(lostMemory());
    else {
      const filled = startOf(into, length);
      receive.deliver(envelope, envelope.early && length > 0 ? copy(body, filled) : filled);
    }
  }

  private release({ length }: Envelope): void {
    this.held -= costOf(length);
    this.outbound.release(costOf(length));
  }

  private takeGoodbye(): void {
    this.hasSaidGoodbye = true;
    for (const mailbox of this.office.mailboxes.values()) mailbox.giveUpOn(this.rank);
  }

  private placeAccount(rank: number, length: number): TypedArray {
    if (rank >= this.office.size || length > Limit.account) {
      throw violation('it reported a failure that cannot be');
    }
    const account = Buffer.alloc(length);
    this.expect(() => this.office.heardOfFailure(rank, account.toString()));
    return account;
  }
}
