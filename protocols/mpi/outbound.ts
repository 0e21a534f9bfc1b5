/** What this rank sends to one other, within the room that the other has given it. */
import { DatError } from '../../dat/index.js';
import { Pending } from '../../runtime/pending.js';
import { NO_BYTES } from '../../support/arguments.js';
import { Fifo } from '../../support/fifo.js';
import { WaitQueue } from '../../support/wait-queue.js';
import { lostMemory, violation } from './errors.js';
import { costOf, Kind, Limit, newHead, writeHead } from './format.js';
import { duplicate, hasLost, startOf, type Type, type TypedArray } from './values.js';

/** An ordered, reliable way to a rank. A head may be reused as soon as either call returns. */
export interface Wire {
  /** Says whether it has copied the message. If not, it has done nothing. */
  trySend(head: DataView, body: TypedArray): boolean;
  /** Calls `sent` when the body can be reused, which is never if the connection is lost. */
  send(head: DataView, body: TypedArray, sent?: () => void): void;
}

export class Send extends Pending<void> {
  /** In bytes, at the call: the caller can detach or resize `body` afterwards. */
  readonly length: number;

  constructor(
    readonly context: number,
    readonly tag: number,
    readonly type: Type,
    public body: TypedArray,
  ) {
    super();
    this.length = body.byteLength;
  }

  get hasLostMemory(): boolean {
    return hasLost(this.body, this.length);
  }
}

/** A collective's context is odd. It never waits behind a program's own sends. */
const isCollective = (context: number): boolean => (context & 1) === 1;

export class Outbound {
  private wire: Wire | undefined = undefined;
  private readonly head = newHead();
  private credit: number = Limit.credit;
  /** Credit for the peer, which rides on the next message. */
  private owed = 0;
  private readonly waiting = new WaitQueue<Send>();
  private readonly waitingCollectives = new Fifo<Send>();
  private readonly offered = new Map<number, Send>();
  private nextOffer = 0;
  private readonly moving = new Set<Send>();
  private isStarting = false;
  private goodbyeDue = false;

  constructor(private readonly rank: number) {}

  connect(wire: Wire): void {
    this.wire = wire;
    while (this.waitingCollectives.length > 0) this.start(this.waitingCollectives.shift());
    this.startWaiting();
  }

  /** Sends a short message at once, if nothing is in its way. */
  trySend(context: number, tag: number, type: Type, body: TypedArray): boolean {
    const length = body.byteLength;
    if (this.wire === undefined || this.waiting.length > 0 || !this.canAfford(length)) return false;
    const { owed } = this;
    const cost = costOf(length);
    // The wire to this very rank delivers from inside the call, so the books come first.
    this.credit -= cost;
    this.owed = 0;
    const head = writeHead(this.head, Kind.eager, 0, owed, type, context, tag);
    if (this.wire.trySend(head, body)) return true;
    this.credit += cost;
    this.owed = owed;
    return false;
  }

  enqueue(send: Send): void {
    if (!isCollective(send.context)) {
      this.waiting.push(send);
      this.startWaiting();
    } else if (this.wire === undefined) this.waitingCollectives.push(send);
    else this.start(send);
  }

  /** Says whether the peer had not yet heard of the send. */
  withdraw(send: Send): boolean {
    return this.waiting.remove(send);
  }

  /** Lets the caller have its array back, by copying it. That is too late for a send that is moving. */
  takeCopy(send: Send): boolean {
    if (this.moving.has(send)) return false;
    if (send.hasLostMemory) send.reject(lostMemory());
    else if (!send.isSettled) send.body = duplicate(startOf(send.body, send.length));
    return true;
  }

  credited(units: number): void {
    if ((this.credit += units) > Limit.credit) throw violation('it gave credit that it never had');
  }

  /** The peer's messages no longer take this much room here. */
  release(units: number): void {
    if ((this.owed += units) >= Limit.credit / 4) this.tell(Kind.credit, 0);
  }

  answered(offer: number, accepted: boolean): void {
    const send = this.offered.get(offer);
    if (send === undefined) throw violation('it answered an offer that was not made');
    this.offered.delete(offer);
    if (!accepted) {
      const message = `Rank ${this.rank} finalized, or closed the communicator, without receiving a message`;
      send.rejectHandled(new DatError('DAT_CONNECTION_EVENT_DISCONNECTED', message));
    } else if (send.isSettled || send.hasLostMemory) {
      send.reject(lostMemory());
      // A collective that fails takes the job with it, which tells the peer why.
      if (!isCollective(send.context)) this.tell(Kind.withdrawn, offer + 1);
    } else this.move(Kind.data, send, offer + 1);
    this.startWaiting();
  }

  tell(kind: Kind, word: number, body: TypedArray = NO_BYTES): void {
    this.wire?.send(writeHead(this.head, kind, word, this.takeOwed()), body);
  }

  /** It follows the sends that are waiting. */
  sayGoodbye(): void {
    this.goodbyeDue = true;
    this.startWaiting();
  }

  unfinished(): Send[] {
    return [...this.moving, ...this.offered.values(), ...this.waiting, ...this.waitingCollectives];
  }

  /** Whether a body that the wire has been given has lost its memory. */
  get hasLostMemory(): boolean {
    return [...this.moving].some((send) => send.hasLostMemory);
  }

  close(error: DatError): void {
    for (const send of this.unfinished()) send.rejectHandled(error);
    for (const sends of [this.waiting, this.waitingCollectives, this.offered, this.moving]) {
      sends.clear();
    }
    this.wire = undefined;
  }

  private canAfford(length: number): boolean {
    return length <= Limit.eager && costOf(length) <= this.credit;
  }

  private takeOwed(): number {
    const { owed } = this;
    this.owed = 0;
    return owed;
  }

  private startWaiting(): void {
    // The wire to this very rank answers from inside `start`, which must not nest for each send.
    if (this.wire === undefined || this.isStarting) return;
    this.isStarting = true;
    try {
      while (this.waiting.length > 0 && this.offered.size < Limit.offers) {
        this.start(this.waiting.shift());
      }
    } finally {
      this.isStarting = false;
    }
    if (this.goodbyeDue && this.waiting.length === 0) {
      this.goodbyeDue = false;
      this.tell(Kind.goodbye, 0);
    }
  }

  /** Without credit even a short message is offered, so a receive can pick it out of a backlog. */
  private start(send: Send): void {
    const { context, tag, type, length } = send;
    // It is offered all the same, so that the receive which matches it fails too.
    if (send.hasLostMemory) send.reject(lostMemory());
    else if (this.canAfford(length)) {
      this.credit -= costOf(length);
      this.move(Kind.eager, send, 0);
      return;
    }
    this.offered.set(this.nextOffer, send);
    this.nextOffer = nextNumber(this.nextOffer);
    const owed = this.takeOwed();
    const head = writeHead(this.head, Kind.offer, length, owed, type, context, tag);
    this.wire?.send(head, NO_BYTES);
  }

  private move(kind: Kind, send: Send, word: number): void {
    const { context, tag, type, body, length } = send;
    this.moving.add(send);
    this.wire?.send(
      writeHead(this.head, kind, word, this.takeOwed(), type, context, tag),
      startOf(body, length),
      () => {
        this.moving.delete(send);
        send.resolve();
      },
    );
  }
}

/** Offers are numbered within the integers that V8 does not box. */
export const nextNumber = (offer: number): number => (offer + 1) & 0x3fff_ffff;
