import type { WorkRequest } from '../../work.js';
import { Cursor, isAttached } from '../cursor.js';
import type { ReceiveQueue } from '../receive-queue.js';
import { Cause, detachedMemory, type Termination, violation } from './terminate.js';
import { UnexpectedBuffer, unexpectedCapacity } from './unexpected-buffer.js';
import { arrivalOf, isImmediate, isSolicited } from './wire.js';

/**
 * Matches the peer's messages with posted receives, and buffers those that find none. It also
 * counts the peer's requests, for acknowledgements.
 */
export class ReceiveMatcher {
  /** How many of the peer's requests have arrived in full. */
  requests = 0;
  /** How many of those requests were messages, which consume a receive. */
  messages = 0;
  /** The length of the last message. */
  lastLength = 0;
  /** Where the arriving message is placed: in its receive, or in the unexpected-message buffer. */
  readonly sink = new Cursor();
  private readonly unexpectedSink = new Cursor();
  private readonly unexpected: UnexpectedBuffer;
  private receive: WorkRequest | undefined = undefined;
  private isUnexpected = false;

  constructor(
    readonly receives: ReceiveQueue,
    extended: boolean,
  ) {
    this.unexpected = new UnexpectedBuffer(extended ? unexpectedCapacity(receives.shared) : 0);
  }

  /** The ticket (sequence number) of the request that is arriving. */
  get ticket(): number {
    return (this.requests + 1) | 0;
  }

  /** The ticket up to which every request has taken effect. */
  get placed(): number {
    return this.unexpected.count > 0 ? (this.unexpected.ticket - 1) | 0 : this.requests;
  }

  countRequest(): void {
    this.requests = this.ticket;
  }

  beginMessage(): void {
    this.deliverUnexpected();
    this.receive = this.unexpected.count === 0 ? this.receives.claim() : undefined;
    this.isUnexpected = this.receive === undefined;
    if (this.receive !== undefined) this.sink.pointAtWork(this.receive);
  }

  /** Prepares `sink` for `payload` more bytes of a message whose total is at least `length`. */
  expect(payload: number, length: number): void {
    if (this.receive !== undefined) {
      if (length > this.receive.length) throw this.tooLong(this.receive, this.ticket);
    } else if (!this.unexpected.reserve(this.sink, payload)) {
      throw violation(Cause.noReceive, 'a message when no receive was posted');
    }
  }

  endMessage(opcode: number, length: number, value: number): void {
    this.countRequest();
    this.messages = (this.messages + 1) | 0;
    this.lastLength = length;
    if (this.isUnexpected) {
      this.isUnexpected = false;
      this.unexpected.commit(this.requests, opcode, length, value);
      this.deliverUnexpected();
    } else {
      this.receives.complete(length, isSolicited(opcode), arrivalOf(opcode), value);
    }
  }

  deliverUnexpected(): void {
    const { unexpected, receives } = this;
    while (unexpected.count > 0) {
      const receive = receives.claim();
      if (receive === undefined) return;
      const { opcode, length, value, ticket } = unexpected;
      if (length > receive.length && !isImmediate(opcode)) throw this.tooLong(receive, ticket);
      if (!isAttached(receive)) throw this.detached(ticket);
      this.unexpectedSink.pointAtWork(receive);
      unexpected.shift(this.unexpectedSink);
      receives.complete(length, isSolicited(opcode), arrivalOf(opcode), value);
    }
  }

  /** Fails the claimed receive, whose buffer has been detached. */
  detached(ticket: number): Termination {
    this.receives.fail('local-protection');
    return detachedMemory(ticket);
  }

  private tooLong({ length }: WorkRequest, ticket: number): Termination {
    this.receives.fail('local-length');
    return violation(Cause.tooLong, `a message too long for a receive of ${length} bytes`, ticket);
  }
}
