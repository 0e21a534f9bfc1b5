/** The two transports: a messaging session to another rank, and a direct copy to this rank itself. */
import { noop } from 'rxjs';
import { NoRecord, type DatError } from '../../dat/index.js';
import { whenSettled } from '../../runtime/coroutine.js';
import { Deadline } from '../../runtime/deadline.js';
import { engine } from '../../runtime/engine.js';
import { nextMicrotask } from '../../runtime/timers.js';
import { bytesOf } from '../../support/arguments.js';
import { BufferViews } from '../../support/buffer-views.js';
import {
  costOf,
  Credit,
  type MessageHandler,
  type Session,
  type Transfer,
} from '../messaging/index.js';
import { protocolViolation } from './errors.js';
import { codeOf, Head, Kind, kindOf, Limit, typeIn, writeHead } from './format.js';
import { LongBodies } from './long-bodies.js';
import { maySpend, Reply, spend, type Wire } from './outbound.js';
import {
  BodyWriter,
  byteLengthOf,
  copy,
  readBody,
  type Type,
  type TypedArray,
  typeOf,
} from './values.js';

/** The consumer of a wire's incoming messages: `Inbound`, or the handshake before it. */
export interface Sink {
  /** Handles the head at offset `at`, and the body of `length` bytes that follows it. */
  onMessage(block: BufferViews, at: number, length: number): void;
  /** Handles the head of a long message, and returns the array for its body. */
  placeBody(kind: Kind, word: number, length: number): TypedArray;
  /** Whether the application cannot reach the array that `placeBody` has just returned. */
  isNewestBodyPrivate(): boolean;
  /** Called when the oldest outstanding array from `placeBody` has been filled. */
  bodyArrived(): void;
}

/** Sends and receives MPI messages over the session with one other rank. */
export class SessionWire implements Wire, MessageHandler {
  readonly credit: Credit;
  readonly longBodies: LongBodies;
  private readonly writer: BodyWriter;
  private isEnded = false;

  constructor(
    readonly session: Session,
    public sink: Sink,
    /** Called once, when the messages end: with no error if the peer closed the session. */
    private readonly onEnd: (error?: unknown) => void,
  ) {
    this.credit = session.credit;
    this.longBodies = new LongBodies(session);
    this.writer = new BodyWriter(session.transport.block);
    session.handler = this;
  }

  sendEager(context: number, tag: number, type: Type, body: TypedArray, length: number): boolean {
    const { credit } = this;
    const code = codeOf(Kind.eager, type);
    if (!maySpend(credit, length) || !this.trySend(code, context, tag, 0, type, body, length))
      return false;
    credit.available -= costOf(length);
    return true;
  }

  private trySend(
    code: number,
    context: number,
    tag: number,
    word: number,
    type: Type,
    body: TypedArray,
    length: number,
  ): boolean {
    const { sendQueue, transport } = this.session;
    const at = sendQueue.reserve(Head.size + length);
    if (at === -1) return false;
    // The head comes last, since the peer is polling its cache line.
    if (length > 0) this.writer.write(type, body, length, at + Head.size);
    const returned = this.credit.takeConsumed() << 16;
    writeHead(this.writer.block.words, at, code | returned, context, tag, word);
    transport.post();
    return true;
  }

  send(
    code: number,
    context: number,
    tag: number,
    word: number,
    body: TypedArray,
    sent: () => void = noop,
  ): void {
    const type = typeOf(body);
    if (this.trySend(code, context, tag, word, type, body, byteLengthOf(body, type))) {
      sent();
      return;
    }
    // The session drops a queued message whose buffer is detached. The peer could not detect a
    // missing eager message, so a short body is copied.
    const isShort = body.byteLength <= Limit.eager;
    const prefix = new Uint8Array(Head.size + (isShort ? body.byteLength : 0));
    writeHead(new Int32Array(prefix.buffer, 0, Head.size / 4), 0, code, context, tag, word);
    if (isShort) prefix.set(bytesOf(body), Head.size);
    else this.longBodies.prepareSource(body);
    const payload = isShort ? prefix : [prefix, body];
    const queued = this.session.sendQueue.submit(payload, Head.size + body.byteLength);
    if (queued === undefined) return;
    whenSettled(queued, (error) => {
      if (error === undefined) sent();
      // The session dropped the send because its body was detached. Any other rejection means that
      // the session has ended, which it reports itself.
      else if (error.code === 'DAT_INVALID_PARAMETER') nextMicrotask(() => this.end(error));
    });
  }

  pollForReply(): void {
    if (this.session.pollForReply()) engine.takeInput(this.session);
  }

  receiveReply(context: number, tag: number, into: TypedArray): Reply {
    const { session, credit } = this;
    const { block } = this.writer;
    const { words } = block;
    const type = typeOf(into);
    const length = byteLengthOf(into, type);
    // All that can be is worked out before the poll, where it does not delay the reply.
    const expected = codeOf(Kind.eager, type);
    const cost = costOf(length);
    if (this.isEnded || length > Limit.eager) return Reply.other;
    const at = session.awaitMessage(Head.size + length);
    if (at < 0) return at === NoRecord.other ? Reply.other : Reply.none;
    try {
      const head = at >> 2;
      const code = words[head + Head.code];
      const isExpected =
        (code & 0xffff) === expected &&
        words[head + Head.context] === context &&
        words[head + Head.tag] === tag;
      if (!isExpected) return Reply.other;
      readBody(type, block, at + Head.size, length, into);
      session.transport.skipMessage();
      credit.passThrough(code >>> 16, cost);
      return Reply.received;
    } catch (error) {
      this.end(error);
      return Reply.none;
    }
  }

  onMessage(block: BufferViews, at: number, size: number): void {
    if (this.isEnded) return;
    try {
      if (size < (Head.size as number))
        throw protocolViolation('it sent a message with half a head');
      this.credit.granted(block.words[(at >> 2) + Head.code] >>> 16);
      this.sink.onMessage(block, at, size - Head.size);
    } catch (error) {
      this.end(error);
    }
  }

  onRendezvous(transfer: Transfer): void {
    if (this.isEnded) return;
    const { session } = this;
    const head = new BufferViews(transfer.lead).words;
    const length = transfer.length - Head.size;
    let body;
    try {
      body = this.sink.placeBody(kindOf(head[Head.code]), head[Head.word], length);
    } catch (error) {
      this.end(error);
      return;
    }
    this.longBodies.prepareSink(body, false);
    transfer.isPrivate = this.sink.isNewestBodyPrivate();
    session.receiver.start(transfer, Head.size, bytesOf(body));
  }

  onFetched(): void {
    if (!this.isEnded) this.sink.bodyArrived();
  }

  deliver(): void {
    // Each message has been delivered as it arrived, since that runs none of the application's code.
  }

  trim(): void {
    // Snapshots have a timer of their own.
  }

  onPeerEnd(): void {
    this.end(undefined);
  }

  onFinish(error: DatError | undefined): void {
    this.longBodies.close();
    nextMicrotask(() => this.end(error));
  }

  /** Drops further messages, and resolves once the peer has all of ours, or after `timeout` ms. */
  async close(timeout: number): Promise<void> {
    const { session } = this;
    this.isEnded = true;
    session.close();
    const deadline = Deadline.after(timeout, () => session.fail('its close timed out'));
    await session.finished.promise;
    deadline.cancel();
  }

  private end(error: unknown): void {
    if (this.isEnded) return;
    this.isEnded = true;
    this.onEnd(error);
    if (error !== undefined) this.session.fail(error);
  }
}

/** Sends to this rank itself. The message is delivered before the call returns. */
export class LoopbackWire implements Wire {
  readonly credit = new Credit(this, Limit.credit);
  creditOwed = 0;
  /** Buffers for short messages. The sink may send a reply while it still reads one. */
  private readonly spareWriters: BodyWriter[] = [];

  constructor(private readonly sink: Sink) {
    this.credit.open(Limit.credit);
  }

  report(): void {
    this.credit.granted(this.creditOwed);
    this.creditOwed = 0;
  }

  sendEager(context: number, tag: number, type: Type, body: TypedArray, length: number): boolean {
    // The message is delivered inside the call, so the ledger must be updated first.
    return (
      spend(this.credit, length) && this.trySend(codeOf(Kind.eager, type), context, tag, 0, body)
    );
  }

  receiveReply(): Reply {
    return Reply.other;
  }

  private trySend(
    code: number,
    context: number,
    tag: number,
    word: number,
    body: TypedArray,
  ): boolean {
    const { sink, spareWriters, credit } = this;
    credit.granted(credit.takeConsumed());
    const length = body.byteLength;
    if (length > Limit.eager) {
      copy(body, sink.placeBody(kindOf(code), word, length));
      sink.bodyArrived();
      return true;
    }
    const writer =
      spareWriters.pop() ??
      new BodyWriter(new BufferViews(new Uint8Array(Head.size + Limit.eager)));
    writeHead(writer.block.words, 0, code, context, tag, word);
    if (length > 0) writer.write(typeIn(code), body, length, Head.size);
    sink.onMessage(writer.block, 0, length);
    spareWriters.push(writer);
    return true;
  }

  send(
    code: number,
    context: number,
    tag: number,
    word: number,
    body: TypedArray,
    sent?: () => void,
  ): void {
    this.trySend(code, context, tag, word, body);
    sent?.();
  }
}
