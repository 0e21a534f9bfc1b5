/** Tag matching for one context: the posted-receive queue and the unexpected-message queue. */
import { DatError } from '../../dat/index.js';
import { Pending } from '../../runtime/pending.js';
import { LinkedList } from '../../support/linked-list.js';
import type { Inbound } from './inbound.js';
import type { Type, TypedArray } from './values.js';

/** MPI_ANY_SOURCE and MPI_ANY_TAG. */
export const enum Match {
  any = -1,
}

/** A message, from when its head arrives until it has been received. */
export class Envelope {
  /**
   * The array that holds, or is receiving, the body. A rendezvous has none until its data starts.
   */
  body: TypedArray | undefined = undefined;
  /**
   * Whether `body` was allocated for this message, because no `into` could take it when it came.
   */
  hasOwnBuffer = false;
  /** Whether all of the body has arrived. */
  arrived = false;
  receive: Receiver | undefined = undefined;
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
  ) {}
}

/** A receive or a probe. `from` is a rank in the world; it and `tag` may be `Match.any`. */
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

  /**
   * Called with a matching message. Returns whether this receive consumes it. If not, as for a
   * probe or a message that does not fit, the receive has settled its own promise.
   */
  abstract takes(envelope: Envelope): boolean;

  abstract deliver(envelope: Envelope, body: TypedArray): void;
}

/** A `Receive` of any result type. */
export type Receiver = Omit<Receive<unknown>, 'resolve' | 'rejectInFlight'>;

function matches(from: number, tag: number, envelope: Envelope): boolean {
  return (from < 0 || from === envelope.source.rank) && (tag < 0 || tag === envelope.tag);
}

export class MatchTable {
  private readonly posted = new LinkedList<Receiver>();
  private readonly unexpected = new LinkedList<Envelope>();

  constructor(readonly context: number) {}

  /**
   * Returns the posted receive that takes a new message, or else queues the message as unexpected.
   */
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

  /**
   * Matches a receive with an unexpected message, or else queues it. Returns whether it was queued.
   */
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

  /** Removes a posted receive. Returns `false` if it has already been matched. */
  withdraw(receive: Receiver): boolean {
    if (!this.posted.has(receive)) return false;
    this.posted.remove(receive);
    return true;
  }

  get hasAnySourceReceive(): boolean {
    let receive = this.posted.first;
    while (receive !== undefined && receive.from >= 0) receive = receive.next;
    return receive !== undefined;
  }

  /**
   * Rejects the posted receives from a rank that has finalized. `Match.any` rejects the any-source
   * receives, and is for when all the other ranks have finalized.
   */
  failReceivesFrom(rank: number): void {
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
