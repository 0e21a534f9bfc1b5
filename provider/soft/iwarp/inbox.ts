import type { WorkRequest } from '../../work.js';
import { Cursor, isAttached } from '../cursor.js';
import type { ReceiveQueue } from '../receive-queue.js';
import { Stash, stashCapacity } from './stash.js';
import { Cause, detachedMemory, type Stop, violation } from './terminate.js';
import { arrivalOf, isImmediate, isSolicited } from './wire.js';

/** Counts the peer's requests, and matches its messages with receives. */
export class Inbox {
  /** How many requests, and how many of those that need a receive, have arrived whole. */
  requests = 0;
  messages = 0;
  /** The length of the last of those messages. */
  lastLength = 0;
  /** Where the arriving message goes. */
  readonly sink = new Cursor();
  private readonly stashSink = new Cursor();
  private readonly stash: Stash;
  private receive: WorkRequest | undefined = undefined;
  private stashing = false;

  constructor(
    readonly receives: ReceiveQueue,
    extended: boolean,
  ) {
    this.stash = new Stash(extended ? stashCapacity(receives.shared) : 0);
  }

  /** The ticket of the request that is arriving. */
  get ticket(): number {
    return (this.requests + 1) | 0;
  }

  /** The ticket up to which every request has taken effect. */
  get placed(): number {
    return this.stash.count > 0 ? (this.stash.ticket - 1) | 0 : this.requests;
  }

  countRequest(): void {
    this.requests = this.ticket;
  }

  beginMessage(): void {
    this.deliverStashed();
    this.receive = this.stash.count === 0 ? this.receives.claim() : undefined;
    this.stashing = this.receive === undefined;
    if (this.receive !== undefined) this.sink.overWork(this.receive);
  }

  /** Makes `sink` ready for `payload` more bytes of a message that has at least `length`. */
  expect(payload: number, length: number): void {
    if (this.receive !== undefined) {
      if (length > this.receive.length) throw this.tooLong(this.receive, this.ticket);
    } else if (!this.stash.reserve(this.sink, payload)) {
      throw violation(Cause.noReceive, 'a message when no receive was posted');
    }
  }

  endMessage(opcode: number, length: number, value: number): void {
    this.countRequest();
    this.messages = (this.messages + 1) | 0;
    this.lastLength = length;
    if (this.stashing) {
      this.stashing = false;
      this.stash.commit(this.requests, opcode, length, value);
      this.deliverStashed();
    } else {
      this.receives.complete(length, isSolicited(opcode), arrivalOf(opcode), value);
    }
  }

  deliverStashed(): void {
    const { stash, receives } = this;
    while (stash.count > 0) {
      const receive = receives.claim();
      if (receive === undefined) return;
      const { opcode, length, value, ticket } = stash;
      if (length > receive.length && !isImmediate(opcode)) throw this.tooLong(receive, ticket);
      if (!isAttached(receive)) throw this.detached(ticket);
      this.stashSink.overWork(receive);
      stash.shift(this.stashSink);
      receives.complete(length, isSolicited(opcode), arrivalOf(opcode), value);
    }
  }

  /** Fails the claimed receive, whose memory has gone. */
  detached(ticket: number): Stop {
    this.receives.fail('local-protection');
    return detachedMemory(ticket);
  }

  private tooLong({ length }: WorkRequest, ticket: number): Stop {
    this.receives.fail('local-length');
    return violation(Cause.tooLong, `a message too long for a receive of ${length} bytes`, ticket);
  }
}
