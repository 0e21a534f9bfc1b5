/** The receiving side for one peer. It validates every head, since a peer is not trusted. */
import { DatError } from '../../dat/index.js';
import { NO_BYTES } from '../../support/arguments.js';
import { Fifo } from '../../support/fifo.js';
import { lostMemory, protocolViolation } from './errors.js';
import { costOf, Head, Kind, Limit } from './format.js';
import { Envelope, type MatchTable, type Receiver } from './match-table.js';
import { idAfter, type Outbound } from './outbound.js';
import { allocate, copy, isValidLength, startOf, type TypedArray } from './values.js';

/** What the receiving side needs of its job. */
export interface InboundOwner {
  readonly size: number;
  readonly matchTables: ReadonlyMap<number, MatchTable>;
  failureReported(rank: number, description: string): void;
}

/** What to do when a body has arrived: deliver this envelope, call this function, or nothing. */
type Arrival = Envelope | (() => void) | undefined;

const holds = (array: TypedArray | undefined, length: number): array is TypedArray =>
  array !== undefined && array.byteLength >= length;

export class Inbound {
  hasSaidGoodbye = false;
  /** The credit used by eager messages that have not been received. */
  private creditInUse = 0;
  /** RTS messages that have had neither a CTS nor a decline. */
  private unanswered = 0;
  private nextRendezvousId = 0;
  /** The messages whose CTS has been sent and whose data has not started, in order. */
  private readonly accepted = new Fifo<Envelope>();
  /**
   * How many messages have been through `place` but not yet `arrived`. There is seldom more than
   * one, so the first is kept in `oldest` and only the rest in `arrivals`.
   */
  private placed = 0;
  private oldest: Arrival = undefined;
  private readonly arrivals = new Fifo<Arrival>();

  constructor(
    readonly rank: number,
    private readonly outbound: Outbound,
    private readonly owner: InboundOwner,
  ) {}

  /**
   * Handles the head at offset `at`, and returns the array for its body of `length` bytes. Throws
   * if the message breaks the protocol.
   */
  place(head: DataView, at: number, length: number): TypedArray {
    const kind = head.getUint8(at + Head.kind);
    const word = head.getUint32(at + Head.word, true);
    const credit = head.getUint16(at + Head.credit, true);
    if (credit > 0) this.outbound.credited(credit);
    if (kind === Kind.eager) return this.placeEager(head, at, length);
    if (kind === Kind.data) return this.placeBody(this.takeAccepted(word, length));
    if (kind === Kind.failed) return this.placeFailureReport(word, length);
    if (length > 0) throw protocolViolation(`it gave a body to a message of kind ${kind}`);
    if (kind === Kind.rts) this.takeRts(head, at, word);
    else if (kind === Kind.cts || kind === Kind.decline) {
      this.outbound.answered(word, kind === Kind.cts);
    } else if (kind === Kind.goodbye) this.takeGoodbye();
    else if (kind === Kind.withdrawn) this.takeWithdrawal(word);
    else if (kind !== Kind.credit) throw protocolViolation(`it sent a message of kind ${kind}`);
    this.expect(undefined);
    return NO_BYTES;
  }

  /** Called when the oldest outstanding array from `place` has been filled. */
  arrived(): void {
    const arrival = this.oldest;
    this.oldest = --this.placed > 0 ? this.arrivals.shift() : undefined;
    if (typeof arrival === 'function') arrival();
    else if (arrival !== undefined) {
      arrival.arrived = true;
      if (arrival.receive !== undefined) this.deliver(arrival, arrival.receive);
    }
  }

  /** Binds a message to the receive that matched it. For a rendezvous, this sends the CTS. */
  claim(envelope: Envelope, receive: Receiver): void {
    envelope.receive = receive;
    if (envelope.rendezvousId >= 0) {
      this.unanswered--;
      this.accepted.push(envelope);
      this.outbound.sendControl(Kind.cts, envelope.rendezvousId);
    } else if (envelope.arrived) this.deliver(envelope, receive);
  }

  /** Drops a message that will never be received. */
  discard(envelope: Envelope): void {
    if (envelope.rendezvousId < 0) this.release(envelope);
    else {
      this.unanswered--;
      this.outbound.sendControl(Kind.decline, envelope.rendezvousId);
    }
  }

  /** The receives that have been matched, and wait for their bodies. */
  unfinished(): Receiver[] {
    return [this.oldest, ...this.arrivals, ...this.accepted].flatMap((arrival) =>
      arrival instanceof Envelope ? (arrival.receive ?? []) : [],
    );
  }

  /** Whether an array that a body is arriving in has been detached, or has shrunk. */
  get hasLostMemory(): boolean {
    return [this.oldest, ...this.arrivals].some(
      (arrival) => arrival instanceof Envelope && !holds(arrival.body, arrival.length),
    );
  }

  close(error: DatError): void {
    for (const receive of this.unfinished()) receive.rejectHandled(error);
  }

  /** Queues what `arrived` must do for the body that is being placed. */
  private expect(arrival: Arrival): void {
    if (this.placed++ === 0) this.oldest = arrival;
    else this.arrivals.push(arrival);
  }

  private envelopeOf(head: DataView, at: number, length: number, rendezvousId: number): Envelope {
    const type = head.getUint8(at + Head.type);
    const tag = head.getInt32(at + Head.tag, true);
    if (!isValidLength(type, length))
      throw protocolViolation(`it sent ${length} bytes of type ${type}`);
    if (tag < 0) throw protocolViolation('it sent a negative tag');
    if (this.hasSaidGoodbye) throw protocolViolation('it sent a message after its goodbye');
    return new Envelope(this, tag, type, length, rendezvousId);
  }

  /**
   * Returns the posted receive that matches, or else queues the message as unexpected. A message
   * for a closed context is dropped.
   */
  private match(head: DataView, at: number, envelope: Envelope): Receiver | undefined {
    const matchTable = this.owner.matchTables.get(head.getInt32(at + Head.context, true));
    if (matchTable === undefined) this.discard(envelope);
    return matchTable?.arrive(envelope);
  }

  private placeEager(head: DataView, at: number, length: number): TypedArray {
    const envelope = this.envelopeOf(head, at, length, -1);
    if (length > Limit.eager || (this.creditInUse += costOf(length)) > Limit.credit) {
      throw protocolViolation('it sent more than it had credit for');
    }
    envelope.receive = this.match(head, at, envelope);
    return this.placeBody(envelope);
  }

  private takeRts(head: DataView, at: number, length: number): void {
    const envelope = this.envelopeOf(head, at, length, this.nextRendezvousId);
    this.nextRendezvousId = idAfter(this.nextRendezvousId);
    if (++this.unanswered > Limit.rendezvous + Limit.communicators) {
      throw protocolViolation('it made too many offers');
    }
    const receive = this.match(head, at, envelope);
    if (receive !== undefined) this.claim(envelope, receive);
  }

  /**
   * Removes and returns the oldest message that has had a CTS. Throws unless `word` is 0 or that
   * message's rendezvous id + 1, which detects a body that was dropped on the way.
   */
  private takeAccepted(word: number, length?: number): Envelope {
    const oldest = this.accepted.length > 0 ? this.accepted.at(0) : undefined;
    const isAskedFor = oldest !== undefined && (word === 0 || word === oldest.rendezvousId + 1);
    if (isAskedFor && (length ?? oldest.length) === oldest.length) return this.accepted.shift();
    throw protocolViolation('it sent a body that was not the one asked for');
  }

  private takeWithdrawal(word: number): void {
    const message = `Rank ${this.rank} transferred or resized the array of a message before it had been sent`;
    const error = new DatError('DAT_DTO_ERR_REMOTE_RESPONDER', message);
    this.takeAccepted(word).receive?.rejectHandled(error);
  }

  /** Returns the matched receive's `into` if that can take the body, and otherwise a new array. */
  private placeBody(envelope: Envelope): TypedArray {
    const { type, length, receive } = envelope;
    this.expect(envelope);
    const into = receive?.into;
    if (into?.byteLength === length) return (envelope.body = into);
    if (holds(into, length)) return (envelope.body = startOf(into, length));
    envelope.hasOwnBuffer = true;
    return (envelope.body = allocate(type, length));
  }

  private deliver(envelope: Envelope, receive: Receiver): void {
    const { into } = receive;
    const { length } = envelope;
    const body = envelope.body as TypedArray;
    if (envelope.rendezvousId < 0) this.release(envelope);
    const isWhole = into === undefined || (body === into && into.byteLength === length);
    if (isWhole) receive.deliver(envelope, body);
    else if (!holds(into, length)) receive.reject(lostMemory());
    else {
      const filled = startOf(into, length);
      receive.deliver(envelope, envelope.hasOwnBuffer && length > 0 ? copy(body, filled) : filled);
    }
  }

  private release({ length }: Envelope): void {
    this.creditInUse -= costOf(length);
    this.outbound.release(costOf(length));
  }

  private takeGoodbye(): void {
    this.hasSaidGoodbye = true;
    for (const matchTable of this.owner.matchTables.values())
      matchTable.failReceivesFrom(this.rank);
  }

  private placeFailureReport(rank: number, length: number): TypedArray {
    if (rank >= this.owner.size || length > Limit.description) {
      throw protocolViolation('it reported a failure that cannot be');
    }
    const description = Buffer.alloc(length);
    this.expect(() => this.owner.failureReported(rank, description.toString()));
    return description;
  }
}
