/** Matches the messages of one context with its receives, each in the order in which they came. */
import { DatError } from '../../dat/index.js';
import { Pending } from '../../runtime/pending.js';
import { LinkedList } from '../../support/linked-list.js';
import type { Inbound } from './inbound.js';
import type { Type, TypedArray } from './values.js';

export const enum Match {
  any = -1,
}

/** A message, from when its head arrives until it has been received. */
export class Envelope {
  /** Where the body is, or is going. An offer has none until it is accepted. */
  body: TypedArray | undefined = undefined;
  /** Whether the body was given memory of its own, since there was no `into` to take it. */
  early = false;
  landed = false;
  receive: Receiver | undefined = undefined;
  next: Envelope | undefined = undefined;
  previous: Envelope | undefined = undefined;

  constructor(
    readonly source: Inbound,
    readonly tag: number,
    readonly type: Type,
    /** In bytes. */
    readonly length: number,
    /** The number of its offer, or -1 if it came with its body. */
    readonly offer: number,
  ) {}
}

/** A call that waits for a message. `from` is a rank in the world. */
export abstract class Receive<T> extends Pending<T> {
  next: Receiver | undefined = undefined;
  previous: Receiver | undefined = undefined;

  constructor(
    readonly from: number,
    readonly tag: number,
    readonly into: TypedArray | undefined,
  ) {
    super();
  }

  /** Says whether it takes a message that matches. If not, it has settled its promise. */
  abstract takes(envelope: Envelope): boolean;

  abstract deliver(envelope: Envelope, body: TypedArray): void;
}

/** A receive, whatever it resolves with. */
export type Receiver = Omit<Receive<unknown>, 'resolve' | 'rejectInFlight'>;

function matches(from: number, tag: number, envelope: Envelope): boolean {
  return (from < 0 || from === envelope.source.rank) && (tag < 0 || tag === envelope.tag);
}

export class Mailbox {
  private readonly posted = new LinkedList<Receiver>();
  private readonly unexpected = new LinkedList<Envelope>();

  constructor(readonly context: number) {}

  /** Gives the receive that takes a new message. If there is none, the message is kept. */
  arrive(envelope: Envelope): Receiver | undefined {
    for (let receive = this.posted.first, next; receive !== undefined; receive = next) {
      next = receive.next;
      if (matches(receive.from, receive.tag, envelope)) {
        this.posted.remove(receive);
        if (receive.takes(envelope)) return receive;
      }
    }
    this.unexpected.push(envelope);
    return undefined;
  }

  /** Says whether the receive has to wait for its message. */
  post(receive: Receiver): boolean {
    for (let envelope = this.unexpected.first; envelope !== undefined; envelope = envelope.next) {
      if (matches(receive.from, receive.tag, envelope)) {
        if (!receive.takes(envelope)) return false;
        this.unexpected.remove(envelope);
        envelope.source.claim(envelope, receive);
        return false;
      }
    }
    this.posted.push(receive);
    return true;
  }

  find(from: number, tag: number): Envelope | undefined {
    let envelope = this.unexpected.first;
    while (envelope !== undefined && !matches(from, tag, envelope)) envelope = envelope.next;
    return envelope;
  }

  /** Says whether the receive was still unmatched. */
  withdraw(receive: Receiver): boolean {
    if (!this.posted.has(receive)) return false;
    this.posted.remove(receive);
    return true;
  }

  get awaitsAnyone(): boolean {
    let receive = this.posted.first;
    while (receive !== undefined && receive.from >= 0) receive = receive.next;
    return receive !== undefined;
  }

  /** Rejects the receives from a rank that has said goodbye or, with `any`, when all have. */
  giveUpOn(rank: number): void {
    for (const receive of this.posted.extract(({ from }) => from === rank)) {
      const who = rank < 0 ? 'Every other rank' : `Rank ${rank}`;
      const message = `${who} has called finalize() without sending what this rank waits for`;
      receive.rejectHandled(new DatError('DAT_CONNECTION_EVENT_DISCONNECTED', message));
    }
  }

  close(error: DatError): void {
    for (const receive of this.posted.extract(() => true)) receive.rejectHandled(error);
    for (const envelope of this.unexpected.extract(() => true)) envelope.source.discard(envelope);
  }
}
