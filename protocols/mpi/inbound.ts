/** The receiving side for one peer. It validates every head, so that a faulty peer fails the job. */
import { DatError, RemoteSegment } from '../../dat/index.js';
import { whenSettled } from '../../runtime/coroutine.js';
import { bytesOf } from '../../support/arguments.js';
import type { BufferViews } from '../../support/buffer-views.js';
import { Fifo } from '../../support/fifo.js';
import { costOf, type Credit } from '../messaging/index.js';
import { lostMemory, protocolViolation } from './errors.js';
import { Head, Kind, kindOf, Limit, typeIn } from './format.js';
import { Envelope, type MatchTable, type Pieces, type Receive } from './match-table.js';
import { idAfter, type Outbound } from './outbound.js';
import {
  allocate,
  byteLengthOf,
  copy,
  hasLostMemory,
  isValidLength,
  readBody,
  readValue,
  startOf,
  type Type,
  type TypedArray,
  valueOf,
} from './values.js';
import type { Sink } from './wires.js';

/** What the receiving side needs of its job. */
export interface InboundOwner {
  readonly size: number;
  readonly matchTables: ReadonlyMap<number, MatchTable>;
  failureReported(rank: number, description: string): void;
}

/** The size of an encoded `RemoteSegment`. */
const PIECE_SIZE = 16;

const holds = (array: TypedArray | undefined, length: number): array is TypedArray =>
  array !== undefined && (length === 0 || !hasLostMemory(array, length));

export class Inbound implements Sink {
  hasSaidGoodbye = false;
  /** The connection's ledger. It is set before any message arrives. */
  credit!: Credit;
  /** RTS messages that have been neither matched nor declined. */
  private unanswered = 0;
  /** The unanswered ones that have pieces, by rendezvous id. */
  private readonly exposed = new Map<number, Envelope>();
  private nextRendezvousId = 0;
  /** The messages whose CTS has been sent and whose data has not started, in order. */
  private readonly accepted = new Fifo<Envelope>();
  /** The messages whose long bodies are being read, in order. */
  private readonly arriving = new Fifo<Envelope>();
  /** The matched messages whose exposed bodies have not all been read. */
  private readonly reading = new Set<Envelope>();
  /** The latest RTS's message, while more of its pieces are to come. */
  private announced: Envelope | undefined = undefined;

  constructor(
    readonly rank: number,
    private readonly outbound: Outbound,
    private readonly owner: InboundOwner,
  ) {}

  onMessage(block: BufferViews, at: number, length: number): void {
    const { words } = block;
    const head = at >> 2;
    const code = words[head + Head.code];
    if (kindOf(code) !== Kind.eager) {
      this.onControl(code, block, at, length);
      return;
    }
    const type = typeIn(code);
    const tag = words[head + Head.tag];
    this.checkMessage(tag, type, length);
    if (length > Limit.eager) throw protocolViolation('it sent a long message with no rendezvous');
    const cost = costOf(length);
    this.credit.charge(cost);
    const matchTable = this.owner.matchTables.get(words[head + Head.context]);
    const receive = matchTable?.match(this.rank, tag, type, length);
    if (receive !== undefined) this.deliverInPlace(receive, tag, type, block, at, length);
    else if (matchTable !== undefined) {
      matchTable.addUnexpected(this.copyOut(tag, type, block, at, length));
      return;
    }
    // A message for a closed context is dropped.
    this.credit.give(cost);
  }

  private copyOut(
    tag: number,
    type: Type,
    block: BufferViews,
    at: number,
    length: number,
  ): Envelope {
    const envelope = new Envelope(this, tag, type, length, -1);
    envelope.body = readBody(type, block, at + Head.size, length, allocate(type, length));
    envelope.hasOwnBuffer = true;
    return envelope;
  }

  private checkMessage(tag: number, type: Type, length: number): void {
    if (tag < 0 || this.hasSaidGoodbye || !isValidLength(type, length)) {
      throw this.badMessage(tag, type, length);
    }
  }

  private badMessage(tag: number, type: Type, length: number): DatError {
    if (this.hasSaidGoodbye) return protocolViolation('it sent a message after its goodbye');
    return protocolViolation(
      `it sent ${tag < 0 ? 'a negative tag' : `${length} bytes of type ${type}`}`,
    );
  }

  /** Completes a receive from the body that follows the head at `at`. */
  private deliverInPlace(
    { into, kind, pending }: Receive,
    tag: number,
    type: Type,
    block: BufferViews,
    at: number,
    length: number,
  ): void {
    let data;
    try {
      if (into === undefined) data = readValue(type, block, at + Head.size, length);
      else data = readBody(type, block, at + Head.size, length, filledPart(into, type, length));
    } catch (error) {
      pending.reject(error as DatError);
      return;
    }
    pending.resolve(kind.resultOf(data, this.rank, tag));
  }

  private onControl(code: number, block: BufferViews, at: number, length: number): void {
    const kind = kindOf(code);
    const word = block.words[(at >> 2) + Head.word] >>> 0;
    if (kind === Kind.data) {
      const { receive, tag, type } = this.takeAccepted(word, length);
      this.deliverInPlace(receive as Receive, tag, type, block, at, length);
    } else if (kind === Kind.failed)
      this.takeFailureReport(word, block.range(at + Head.size, length));
    else if (length === PIECE_SIZE && (kind === Kind.rts || kind === Kind.piece)) {
      const piece = RemoteSegment.decode(block.range(at + Head.size, length));
      if (kind === Kind.piece) this.takePiece(this.announced, piece);
      else this.takeRts(block.words, at >> 2, typeIn(code), word, piece);
    } else if (length > 0) throw protocolViolation(`it gave a body to a message of kind ${kind}`);
    else if (kind === Kind.rts) this.takeRts(block.words, at >> 2, typeIn(code), word);
    else if (kind === Kind.cts || kind === Kind.fin || kind === Kind.decline) {
      this.outbound.answered(word, kind);
    } else if (kind === Kind.goodbye) this.takeGoodbye();
    else if (kind === Kind.recall) this.takeRecall(word);
    else if (kind === Kind.recalled) this.outbound.recalled(word);
    else if (kind === Kind.withdrawn) this.takeWithdrawal(word);
    else throw protocolViolation(`it sent a message of kind ${kind}`);
  }

  placeBody(kind: Kind, word: number, length: number): TypedArray {
    if (kind !== Kind.data) throw protocolViolation(`it sent a long message of kind ${kind}`);
    const envelope = this.takeAccepted(word, length);
    this.arriving.push(envelope);
    return chooseBody(envelope);
  }

  isNewestBodyPrivate(): boolean {
    return isBodyPrivate(this.arriving.at(this.arriving.length - 1));
  }

  bodyArrived(): void {
    const envelope = this.arriving.shift();
    this.deliver(envelope, envelope.receive as Receive);
  }

  /** Binds a message to the receive that matched it. For a rendezvous, this reads, or sends the CTS. */
  claim(envelope: Envelope, receive: Receive): void {
    envelope.receive = receive;
    if (envelope.rendezvousId < 0) {
      this.credit.give(costOf(envelope.length));
      this.deliver(envelope, receive);
      return;
    }
    this.markAnswered(envelope);
    if (envelope.pieces === undefined) {
      this.accepted.push(envelope);
      this.outbound.sendControl(Kind.cts, envelope.rendezvousId);
      return;
    }
    this.reading.add(envelope);
    const body = chooseBody(envelope);
    this.outbound.wire?.longBodies?.prepareSink(body, true);
    if (envelope.length === 0) this.finishReading(envelope);
    else this.readPieces(envelope, envelope.pieces);
  }

  private markAnswered({ rendezvousId }: Envelope): void {
    this.unanswered--;
    this.exposed.delete(rendezvousId);
  }

  private takeRecall(rendezvousId: number): void {
    const envelope = this.exposed.get(rendezvousId);
    if (envelope === undefined) return;
    this.exposed.delete(rendezvousId);
    envelope.pieces = undefined;
    this.outbound.sendControl(Kind.recalled, rendezvousId);
  }

  private takePiece(envelope: Envelope | undefined, piece: RemoteSegment): void {
    if (envelope?.pieces === undefined) throw protocolViolation('it sent a piece of no message');
    const { pieces, length } = envelope;
    pieces.offered += piece.length;
    const isEmpty = piece.length === 0 && length > 0;
    if (pieces.segments.push(piece) > Limit.pieces || isEmpty || pieces.offered > length) {
      throw protocolViolation('it sent a piece that does not fit its message');
    }
    this.announced = pieces.offered < length ? envelope : undefined;
    if (envelope.receive !== undefined) this.readPieces(envelope, pieces);
  }

  /** Starts to read the pieces that have been announced since the last call. */
  private readPieces(envelope: Envelope, pieces: Pieces): void {
    const body = envelope.body as TypedArray;
    const unread = pieces.segments.slice(pieces.started);
    let at = unread.reduce((start, { length }) => start - length, pieces.offered);
    pieces.started = pieces.segments.length;
    for (const piece of unread) {
      const onRead = (error?: DatError): void => {
        // Any other error has ended the connection, and the job's failure will name the cause.
        if (error !== undefined && error.code !== 'DAT_INVALID_PARAMETER') return;
        pieces.error ??= error;
        if ((pieces.done += piece.length) === envelope.length) this.finishReading(envelope);
      };
      if (holds(body, envelope.length)) {
        const sink = bytesOf(body).subarray(at, (at += piece.length));
        const read = this.outbound.wire?.longBodies?.read(piece, sink, isBodyPrivate(envelope));
        if (read !== undefined) whenSettled(read, onRead);
      } else onRead(lostMemory());
    }
  }

  private finishReading(envelope: Envelope): void {
    const receive = envelope.receive as Receive;
    this.reading.delete(envelope);
    this.outbound.sendControl(Kind.fin, envelope.rendezvousId);
    if (envelope.pieces?.error === undefined) this.deliver(envelope, receive);
    else receive.pending.reject(lostMemory());
  }

  /** Drops a message that will never be received. */
  discard(envelope: Envelope): void {
    if (envelope.rendezvousId < 0) this.credit.give(costOf(envelope.length));
    else {
      this.markAnswered(envelope);
      this.outbound.sendControl(Kind.decline, envelope.rendezvousId);
    }
  }

  /** The receives that have been matched, and wait for their bodies. */
  unfinished(): Receive[] {
    return [...this.arriving, ...this.reading, ...this.accepted].map(
      ({ receive }) => receive as Receive,
    );
  }

  /** Whether an array that a body is arriving in has been detached, or has shrunk. */
  get hasLostMemory(): boolean {
    return [...this.arriving, ...this.reading].some(({ body, length }) => !holds(body, length));
  }

  close(error: DatError): void {
    for (const { pending } of this.unfinished()) pending.rejectHandled(error);
  }

  private takeRts(
    words: Int32Array,
    head: number,
    type: Type,
    length: number,
    piece?: RemoteSegment,
  ): void {
    const tag = words[head + Head.tag];
    this.checkMessage(tag, type, length);
    if (this.announced !== undefined) throw protocolViolation('it sent an RTS inside another');
    if (++this.unanswered > Limit.rendezvous + Limit.collectiveRendezvous * Limit.communicators) {
      throw protocolViolation('it sent too many RTS messages');
    }
    const envelope = new Envelope(this, tag, type, length, this.nextRendezvousId);
    this.nextRendezvousId = idAfter(this.nextRendezvousId);
    if (piece !== undefined) {
      envelope.pieces = { segments: [], offered: 0, started: 0, done: 0, error: undefined };
      this.exposed.set(envelope.rendezvousId, envelope);
      this.takePiece(envelope, piece);
    }
    const matchTable = this.owner.matchTables.get(words[head + Head.context]);
    const receive = matchTable?.match(this.rank, tag, type, length);
    if (receive !== undefined) this.claim(envelope, receive);
    else if (matchTable === undefined) this.discard(envelope);
    else matchTable.addUnexpected(envelope);
  }

  /**
   * Removes and returns the oldest message that has had a CTS. Throws unless `word` is that
   * message's rendezvous id, which detects a body that was dropped on the way.
   */
  private takeAccepted(word: number, length?: number): Envelope {
    const oldest = this.accepted.length > 0 ? this.accepted.at(0) : undefined;
    if (oldest?.rendezvousId === word && (length ?? oldest.length) === oldest.length) {
      return this.accepted.shift();
    }
    throw protocolViolation('it sent a body that was not the one asked for');
  }

  private takeWithdrawal(word: number): void {
    const { receive, tag } = this.takeAccepted(word);
    const message = `Rank ${this.rank} transferred or resized the array of a message before it had been sent (tag ${tag})`;
    const error = new DatError('DAT_DTO_ERR_REMOTE_RESPONDER', message);
    receive?.pending.rejectHandled(error);
  }

  /** Completes a receive from an envelope that has all of its body. */
  private deliver(envelope: Envelope, { into, kind, pending }: Receive): void {
    const { type, length, tag, hasOwnBuffer } = envelope;
    const body = envelope.body as TypedArray;
    try {
      const data = into === undefined ? valueOf(type, body) : filledPart(into, type, length);
      if (into !== undefined && hasOwnBuffer && length > 0) copy(body, data as TypedArray);
      pending.resolve(kind.resultOf(data, this.rank, tag));
    } catch (error) {
      pending.reject(error as DatError);
    }
  }

  private takeGoodbye(): void {
    this.hasSaidGoodbye = true;
    for (const matchTable of this.owner.matchTables.values())
      matchTable.failReceivesFrom(this.rank);
  }

  private takeFailureReport(rank: number, description: Uint8Array): void {
    if (rank >= this.owner.size || description.length > Limit.description) {
      throw protocolViolation('it reported a failure that cannot be');
    }
    this.owner.failureReported(rank, Buffer.from(description).toString());
  }
}

/** Returns the matched receive's `into` if that can take the body, and otherwise a new array. */
function chooseBody(envelope: Envelope): TypedArray {
  const { receive, type, length } = envelope;
  const into = receive?.into;
  if (holds(into, length)) return (envelope.body = startOf(into, length));
  envelope.hasOwnBuffer = true;
  return (envelope.body = allocate(type, length));
}

const isBodyPrivate = ({ hasOwnBuffer, receive, body }: Envelope): boolean =>
  hasOwnBuffer || receive?.kind.isPrivate?.(body as TypedArray) === true;

/** The first `length` bytes of `into`. Throws if it has been detached, or has shrunk. */
function filledPart(into: TypedArray, type: Type, length: number): TypedArray {
  if (byteLengthOf(into, type) === length) return into;
  const part = holds(into, length) ? startOf(into, length) : undefined;
  if (holds(part, length)) return part;
  throw lostMemory();
}
