/** Tag matching for one context: the posted-receive queue and the unexpected-message queue. */
import { DatError, type RemoteSegment } from '../../dat/index.js';
import { Pending } from '../../runtime/pending.js';
import { listOf } from './errors.js';
import type { Inbound } from './inbound.js';
import { type MatchEntry, MatchQueue } from './match-queue.js';
import { byteLengthOf, type Type, type TypedArray, typeOf } from './values.js';

/** The remote segments of an exposed body, in order. `offered` and `done` count bytes. */
export interface Pieces {
  readonly segments: RemoteSegment[];
  offered: number;
  /** How many of the segments have had a read started. */
  started: number;
  /** What has been read, or has been skipped because `into` has lost its memory. */
  done: number;
  error: DatError | undefined;
}

/** A message that cannot be delivered as it arrives: an unexpected one, or a rendezvous. */
export class Envelope implements MatchEntry<Envelope> {
  readonly from: number;
  /** The array that holds, or is receiving, the body. A rendezvous has none until its data starts. */
  body: TypedArray | undefined = undefined;
  /** Whether `body` was allocated for this message, because no `into` could take it when it came. */
  hasOwnBuffer = false;
  receive: Receive | undefined = undefined;
  /** Set if the sender has exposed the body. */
  pieces: Pieces | undefined = undefined;
  order = 0;
  next: Envelope | undefined = undefined;
  previous: Envelope | undefined = undefined;

  constructor(
    readonly source: Inbound,
    readonly tag: number,
    readonly type: Type,
    /** In bytes. */
    readonly length: number,
    /** -1 for an eager message. */
    readonly rendezvousId: number,
  ) {
    this.from = source.rank;
  }
}

/** What a kind of call does with the message that matches it. */
export interface ReceiveKind {
  /** The call's name, for errors and warnings. */
  readonly call: string;
  /**
   * Returns whether the call consumes the message. If not, as for a probe or a message that does not
   * fit, it has settled the call's promise.
   */
  takes(receive: Receive, from: number, tag: number, type: Type, length: number): boolean;
  /** Returns the call's result. `data` is the filled part of `into`, or else the value. */
  resultOf(data: unknown, from: number, tag: number): unknown;
  /** Whether `into` is the library's own array, which the application cannot reach yet. */
  isPrivate?(into: TypedArray): boolean;
  /** For a matched probe: takes the message's envelope, which the table keeps for `receiveHeld`. */
  hold?(receive: Receive, envelope: Envelope): void;
}

const NO_TYPE = -1;

/** A posted receive or probe. `from` is a rank in the world; it and `tag` may be `Match.any`. */
export class Receive implements MatchEntry<Receive> {
  readonly pending = new Pending<unknown>(false);
  order = 0;
  next: Receive | undefined = undefined;
  previous: Receive | undefined = undefined;
  /** Found when the receive is posted, so that it does not delay the message. */
  private readonly intoType: Type;

  constructor(
    readonly kind: ReceiveKind,
    readonly from: number,
    readonly tag: number,
    readonly into: TypedArray | undefined,
  ) {
    this.intoType = into === undefined ? NO_TYPE : typeOf(into);
  }

  /** Whether a body has exactly the type and the length of `into`. */
  isFilledBy(type: Type, length: number): boolean {
    return type === this.intoType && length === byteLengthOf(this.into as TypedArray, type);
  }
}

const rankText = (rank: number): string => (rank < 0 ? 'any rank' : `rank ${rank}`);

export class MatchTable {
  /** In a context of collectives, whose tags mean nothing to a user: names the call that sent a tag. */
  callOfTag: ((tag: number) => string) | undefined = undefined;
  private readonly posted = new MatchQueue<Receive>('receives');
  private readonly unexpected = new MatchQueue<Envelope>('messages');
  /** The messages that matched probes have taken out of matching. */
  private readonly held = new Set<Envelope>();

  constructor(readonly context: number) {}

  get isEmpty(): boolean {
    return this.posted.isEmpty && this.unexpected.isEmpty;
  }

  /**
   * Removes and returns the oldest posted receive that takes a new message. If there is none, or a
   * matched probe comes first, pass the message to `addUnexpected`.
   */
  match(from: number, tag: number, type: Type, length: number): Receive | undefined {
    const { posted } = this;
    for (let receive; (receive = posted.find(from, tag)) !== undefined;) {
      if (receive.kind.hold !== undefined) break;
      posted.remove(receive);
      if (receive.kind.takes(receive, from, tag, type, length)) return receive;
    }
    return undefined;
  }

  addUnexpected(envelope: Envelope): void {
    this.unexpected.push(envelope);
    const probe = this.posted.find(envelope.from, envelope.tag);
    if (probe === undefined) return;
    this.posted.remove(probe);
    this.claim(envelope, probe);
  }

  /**
   * Matches a receive with an unexpected message, or else queues it. Returns whether it was queued.
   */
  post(receive: Receive): boolean {
    const envelope = this.unexpected.find(receive.from, receive.tag);
    if (envelope === undefined) this.posted.push(receive);
    else this.claim(envelope, receive);
    return envelope === undefined;
  }

  private claim(envelope: Envelope, receive: Receive): void {
    const { from, tag, type, length } = envelope;
    if (!receive.kind.takes(receive, from, tag, type, length)) return;
    if (receive.kind.hold === undefined) {
      if (!this.held.delete(envelope)) this.unexpected.remove(envelope);
      envelope.source.claim(envelope, receive);
    } else receive.kind.hold(receive, this.hold(envelope));
  }

  /** Takes an unexpected message out of matching. */
  hold(envelope: Envelope): Envelope {
    this.unexpected.remove(envelope);
    this.held.add(envelope);
    return envelope;
  }

  /** Gives a receive a message from `hold`. Returns `false` if that has been received already. */
  receiveHeld(envelope: Envelope, receive: Receive): boolean {
    const isHeld = this.held.has(envelope);
    if (isHeld) this.claim(envelope, receive);
    return isHeld;
  }

  find(from: number, tag: number): Envelope | undefined {
    return this.unexpected.find(from, tag);
  }

  /** Removes a posted receive. Returns `false` if it has already been matched. */
  withdraw(receive: Receive): boolean {
    if (!this.posted.has(receive)) return false;
    this.posted.remove(receive);
    return true;
  }

  isOnlyReceive(receive: Receive): boolean {
    return this.posted.hasOnly(receive);
  }

  get receives(): Receive[] {
    return [...this.posted];
  }

  get unreceived(): Envelope[] {
    return [...this.unexpected];
  }

  describeReceive({ kind, from, tag }: Receive): string {
    const source = `${kind.call} from ${rankText(from)}`;
    if (this.callOfTag !== undefined) return source;
    return `${source} with ${tag < 0 ? 'any tag' : `tag ${tag}`}`;
  }

  describeMessage({ from, tag }: Envelope): string {
    return `${this.callOfTag?.(tag) ?? `tag ${tag}`} from rank ${from}`;
  }

  get hasAnySourceReceive(): boolean {
    return this.posted.some(({ from }) => from < 0);
  }

  /**
   * Rejects the posted receives from a rank that has finalized. `Match.any` rejects the any-source
   * receives, and is for when all the other ranks have finalized.
   */
  failReceivesFrom(rank: number): void {
    const receives = this.posted.extract(({ from }) => from === rank);
    if (receives.length === 0) return;
    const who = rank < 0 ? 'Every other rank' : `Rank ${rank}`;
    const sent = this.unreceived.filter(({ from }) => rank < 0 || from === rank);
    const unreceived = listOf(sent, (envelope) => this.describeMessage(envelope));
    for (const receive of receives) {
      const message =
        `${who} has called finalize() without sending what this rank waits for: ` +
        this.describeReceive(receive) +
        (unreceived && `. Unreceived: ${unreceived}`);
      receive.pending.rejectHandled(new DatError('DAT_CONNECTION_EVENT_DISCONNECTED', message));
    }
  }

  close(error: DatError): void {
    for (const { pending } of this.posted.extract(() => true)) pending.rejectHandled(error);
    const envelopes = [...this.held, ...this.unexpected.extract(() => true)];
    this.held.clear();
    for (const envelope of envelopes) envelope.source.discard(envelope);
  }
}
