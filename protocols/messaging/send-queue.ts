/**
 * Sends messages in call order, each as soon as there is credit and room for it.
 *
 *     oldest                                                      newest
 *     | in the transport | copied to `buffer` | waiting in `queue` |
 *     |<-------- charged to the credit ------>|
 *
 * Only `trySend` uses the buffer. Only the engine empties it, and after an awaited `send` the caller
 * may block the engine by computing.
 */
import { DatError, type WaitOptions } from '../../dat/index.js';
import { engine } from '../../runtime/engine.js';
import {
  afterPeerErrorsHandled,
  markReported,
  markPeerError,
  wasReported,
} from '../../runtime/peer-errors.js';
import { Pending, rejection } from '../../runtime/pending.js';
import { bytesOf } from '../../support/arguments.js';
import { WaitQueue } from '../../support/wait-queue.js';
import { gather, lengthOf, type Payload, uninitialised } from './copy.js';
import { costOf, type Credit } from './credit.js';
import type { Memory } from './memory.js';
import type { Greeting } from './private-data.js';
import { Outgoing, RendezvousSender } from './rendezvous-sender.js';
import { SendBuffer } from './send-buffer.js';
import type { Settings } from './settings.js';
import type { Transport } from './transport.js';
import { FrameKind, LEAD_SIZE, MAX_EAGER, MESSAGE_OVERHEAD } from './wire.js';

/** How many sends may be queued. Each holds only a promise and the caller's own memory. */
const MAX_WAITING = 1 << 20;
/**
 * How many sends may fail with a peer error in one turn of the event loop. Any more mean that the
 * application is retrying in a loop that never yields, so the channel is broken to end that loop.
 */
const MAX_UNDECIDED = 1 << 16;
/** The kind of a flush mark. It is queued like a `FrameKind`, but no frame is sent for it. */
export const FLUSH = 0;

export interface SendQueueOwner {
  fail(cause: unknown): void;
  /** Breaks the channel with this error, where `fail` would wrap it in another. */
  readonly breakWith: (error: DatError) => void;
  /** Posts whatever has become possible. An error breaks the channel. */
  tryProgress(): void;
  /** Records traffic. */
  markActive(): void;
  /** Whether the application has seen `closed` resolve. */
  readonly isClosedObserved: boolean;
}

export class SendQueue {
  /** The error of all further sends, once the channel has been ended, closed or broken. */
  sendError: DatError | undefined = undefined;
  /**
   * Whether the application knows that no more can be sent, other than by receiving `sendError`.
   * Until it knows, `trySend` returns `false` and does not throw.
   */
  private isSendErrorReported = false;
  /** Whether a message that the application expects to arrive may not have arrived. */
  hasLostMessages = false;
  /** Whether a send has been attempted since `sendError` was set. */
  hasFailedSend = false;
  /**
   * How many sends have failed with a peer error that the application may yet handle. An unhandled
   * one breaks the channel, so no End, Close or Closed frame is sent until this is 0: the peer must
   * not see an orderly end first.
   */
  undecided = 0;
  /** The messages that have been charged to the credit. */
  readonly sent = { messages: 0, bytes: 0 };
  private readonly queue = new WaitQueue<Outgoing>();
  private readonly buffer = new SendBuffer();
  private readonly rendezvous: RendezvousSender;
  private queuedBytes = 0;
  private limit = 0;
  /** The longest message that is sent eagerly, and is within `limit`. */
  private eagerLimit = 0;
  /**
   * Whether `trySend` has found no room since the last flush. The next flush then also waits for
   * credit.
   */
  private trySendFailed = false;

  constructor(
    private readonly transport: Transport,
    private readonly credit: Credit,
    private readonly memory: Memory,
    private readonly settings: Settings,
    private readonly owner: SendQueueOwner,
  ) {
    this.rendezvous = new RendezvousSender(transport, memory, settings.maxCopiedSend);
  }

  open(peer: Greeting): void {
    this.limit = Math.min(this.settings.maxMessageSize, peer.maxMessageSize);
    this.eagerLimit = Math.min(this.limit, MAX_EAGER);
  }

  get maxMessageSize(): number {
    return this.limit;
  }

  /** The bytes of messages that are queued, buffered, offered for reading, or in an unsent packet. */
  get bufferedAmount(): number {
    return (
      this.queuedBytes + this.buffer.bytes + this.rendezvous.bytes + this.transport.unsentBytes
    );
  }

  /**
   * A value to compare, for detecting a stall. It changes when the peer takes data or grants
   * credit, both of which are bounded by what we have sent.
   */
  get stallSignature(): string {
    return [
      this.queuedBytes,
      this.buffer.count,
      this.rendezvous.bytes,
      this.transport.unconfirmed,
      this.credit.totalGranted,
    ].join();
  }

  /** Records that the application has seen the channel end. Does nothing while sends still work. */
  markSendErrorReported(): void {
    if (this.sendError !== undefined) this.isSendErrorReported = true;
  }

  /** Fails later sends, after the application's own `end()` or `close()`. Queued ones still go. */
  stopSending(error: DatError): void {
    this.sendError = markPeerError(error);
    this.isSendErrorReported = true;
  }

  private get hasCredit(): boolean {
    return this.credit.available > 0 || !this.settings.chargesEveryMessage;
  }

  private spendCredit(length: number): void {
    if (!this.settings.chargesEveryMessage) return;
    this.credit.available -= costOf(length);
    this.sent.messages++;
    this.sent.bytes += length;
  }

  /**
   * Returns the offset in the transport's block for an eager message, or -1 if it cannot go now.
   * The caller writes the message there, and then has the transport post it.
   */
  reserve(length: number): number {
    if (this.queue.length > 0 || this.buffer.count > 0 || this.sendError !== undefined) return -1;
    return length <= this.eagerLimit && this.hasCredit ? this.begin(length) : -1;
  }

  private begin(length: number): number {
    const at = this.transport.add(FrameKind.message, length);
    if (at === -1) return -1;
    this.spendCredit(length);
    this.owner.markActive();
    return at;
  }

  private sendEager(payload: Payload, length: number): boolean {
    const at = this.reserve(length);
    if (at === -1) return false;
    gather(this.transport.block.bytes, at, payload);
    this.transport.postSoon();
    return true;
  }

  send(payload: Payload, options?: WaitOptions): Promise<void> {
    const length = lengthOf(payload);
    if (this.sendEager(payload, length)) return engine.done();
    return this.submit(payload, length, options)?.promise ?? rejection(this.sendError);
  }

  /** Queues a message. Returns `undefined` instead if there is a `sendError`. */
  submit(payload: Payload, length: number, options?: WaitOptions): Pending<void> | undefined {
    this.checkLength(length);
    if (this.sendError === undefined) this.checkRoom(length);
    if (this.sendError !== undefined) {
      this.hasLostMessages = this.hasFailedSend = true;
      return undefined;
    }
    const views = ArrayBuffer.isView(payload) ? [payload] : payload;
    const parts = views.filter((view) => view.byteLength > 0).map(bytesOf);
    const pending: Pending<void> = Pending.watched();
    const item = new Outgoing(FrameKind.message, parts, length, pending);
    if (options !== undefined) {
      pending.limit('The send', options, (error) => {
        if (error.code === 'DAT_TIMEOUT_EXPIRED') this.asPeerError(error);
        // `asPeerError` may have broken the channel, which fails every send.
        if (pending.isSettled) return;
        this.expire(item, pending, error);
      });
    }
    this.enqueue(item);
    return pending;
  }

  trySend(payload: Payload): boolean {
    const length = lengthOf(payload);
    if (!this.sendEager(payload, length)) return this.trySendCopy(payload, length);
    engine.countImmediateCall();
    return true;
  }

  private trySendCopy(payload: Payload, length: number): boolean {
    this.checkLength(length);
    const { sendError } = this;
    if (sendError !== undefined) {
      this.hasFailedSend = true;
      if (!this.isSendErrorReported && !wasReported(sendError) && !this.owner.isClosedObserved)
        return false;
      markReported(sendError);
      throw sendError;
    }
    if (!this.mayCopy(length)) {
      this.trySendFailed = true;
      return false;
    }
    if (length <= MAX_EAGER && this.queue.length === 0) this.addToBuffer(payload, length);
    else {
      const copy = new Uint8Array(uninitialised(length));
      gather(copy, 0, payload);
      // The unused promise keeps the process alive until the copy has left.
      const parts = length > 0 ? [copy] : [];
      this.enqueue(new Outgoing(FrameKind.message, parts, length, new Pending()));
    }
    return true;
  }

  /**
   * Whether to accept a copy of a message that the transport cannot take yet. That needs credit
   * beyond the queued sends. Our own window caps the copies, so that the peer cannot raise the cap.
   */
  private mayCopy(length: number): boolean {
    const queued = this.queuedBytes + this.queue.length * MESSAGE_OVERHEAD;
    if (this.credit.available <= queued || this.queue.length >= MAX_WAITING) return false;
    const held = queued + this.buffer.bytes + this.buffer.count * MESSAGE_OVERHEAD;
    const { window, maxBufferedAmount } = this.settings;
    return held === 0 || held + costOf(length) <= Math.min(window, maxBufferedAmount);
  }

  private addToBuffer(payload: Payload, length: number): void {
    const { buffer } = this;
    const startsChunk = buffer.isFullFor(length);
    const at = buffer.add(length);
    gather(buffer.block.bytes, at, payload);
    this.spendCredit(length);
    // A loop of `trySend` never lets the engine run, so it keeps the transport busy itself.
    if (startsChunk) this.pumpOrFail();
  }

  /**
   * Queues an End or Close frame, or a flush. `pending` resolves when the earlier messages have
   * been sent, and the peer has returned their pieces.
   */
  mark(kind: number, pending: Pending<void>): Outgoing {
    const mark = new Outgoing(kind, [], 0, pending);
    this.enqueue(mark);
    if (kind !== FLUSH && this.trySendFailed) {
      // No send follows an end or a close, so no flush need wait for room.
      this.trySendFailed = false;
      this.pumpOrFail();
    }
    return mark;
  }

  /** Removes a flush that has timed out, which would otherwise stay until the peer reads again. */
  withdrawFlush(mark: Outgoing): void {
    if (this.queue.remove(mark)) this.pumpOrFail();
    else this.rendezvous.withdraw(mark);
    mark.finish();
  }

  piecesReturned(count: number): void {
    this.rendezvous.returned(count);
  }

  pump(): void {
    if (this.queue.length > 0 || this.buffer.count > 0) this.advanceAll();
  }

  private advanceAll(): void {
    const { queue, buffer, transport } = this;
    buffer.moveTo(transport);
    while (buffer.count === 0 && queue.length > 0 && this.advance(queue.at(0))) this.dequeue();
    transport.post();
    this.owner.markActive();
  }

  trim(): void {
    this.rendezvous.trim();
  }

  /** Fails what is still queued, and all later sends. */
  failSends(error: DatError): void {
    this.isSendErrorReported ||= wasReported(this.sendError);
    this.sendError = markPeerError(error);
    while (this.queue.length > 0) this.dequeue().fail(error);
    this.queuedBytes = 0;
    this.buffer.clear();
  }

  /** Fails all unfinished sends. The caller guarantees that the endpoint is closed. */
  close(error: DatError): void {
    const isAnyQueued = this.buffer.count > 0 || [...this.queue].some((item) => item.isOwed);
    this.hasLostMessages ||=
      isAnyQueued || this.rendezvous.isAnyOwed || this.transport.unconfirmed > 0;
    this.failSends(error);
    this.rendezvous.close(error);
  }

  private checkLength(length: number): void {
    if (length <= this.limit) return;
    const message = `A message of ${length} bytes is over the channel's limit of ${this.limit}`;
    const error = new DatError(
      'DAT_LENGTH_ERROR',
      `${message}; raise maxMessageSize on both sides`,
    );
    throw length <= this.settings.maxMessageSize ? this.asPeerError(error) : error;
  }

  /**
   * Bounds the queue when the peer does not read: breaks the channel past `maxBufferedAmount`, and
   * throws past `MAX_WAITING`.
   */
  private checkRoom(length: number): void {
    const waiting = this.queue.length;
    const { maxBufferedAmount, subject } = this.settings;
    const cost = this.queuedBytes + waiting * MESSAGE_OVERHEAD + costOf(length);
    if (cost > maxBufferedAmount && waiting > 0) {
      const message = `${subject} broke: its waiting sends would pass maxBufferedAmount, ${maxBufferedAmount}`;
      this.owner.breakWith(
        new DatError('DAT_INSUFFICIENT_RESOURCES', message, { reason: 'broken' }),
      );
    } else if (waiting >= MAX_WAITING) {
      const message = `${MAX_WAITING} sends are waiting for the peer already; await some of them`;
      throw this.asPeerError(new DatError('DAT_INSUFFICIENT_RESOURCES', message));
    }
  }

  /** Marks a send's error as caused by the peer. If nobody handles it, it breaks the channel. */
  private asPeerError(error: DatError): DatError {
    const decided = (): void => {
      if (--this.undecided === 0) this.owner.tryProgress();
    };
    this.undecided++;
    afterPeerErrorsHandled(decided);
    const breakChannel = (): void => {
      this.hasLostMessages = true;
      this.owner.breakWith(error);
    };
    if (this.undecided > MAX_UNDECIDED) breakChannel();
    return markPeerError(error, breakChannel);
  }

  private enqueue(item: Outgoing): void {
    item.held = this.memory.holdAllocations(item.parts);
    this.queue.push(item);
    this.queuedBytes += item.length;
    if (this.queue.length === 1) this.pumpOrFail();
  }

  private pumpOrFail(): void {
    try {
      this.pump();
    } catch (error) {
      this.owner.fail(error);
    }
  }

  /**
   * Fails a send for its timeout or signal. Its message is withdrawn, unless it has been announced.
   */
  private expire(item: Outgoing, pending: Pending<void>, error: DatError): void {
    if (item.rest === item.length && this.queue.remove(item)) {
      pending.rejectExpired(error);
      item.leaveQueue();
      this.queuedBytes -= item.length;
      this.pumpOrFail();
    } else {
      item.isAbandoned = true;
      // `error.completion` is watched, so that a break counts as reported only if it is awaited.
      item.pending = pending.rejectInFlight(error, undefined, Pending.watched(false));
    }
  }

  private dequeue(): Outgoing {
    const item = this.queue.shift();
    item.leaveQueue();
    return item;
  }

  /**
   * Sends as much of an item as credit and room allow. Returns whether the next item may start.
   */
  private advance(item: Outgoing): boolean {
    if (item.kind !== FrameKind.message) return this.advanceMark(item);
    if (item.rest === item.length) {
      if (!this.hasCredit) return false;
      if (item.isDetached) return this.dropDetached(item);
      if (item.length <= MAX_EAGER) return this.advanceEager(item);
      if (!this.rendezvous.announce(item)) return false;
      this.spendCredit(item.length);
      this.queuedBytes -= LEAD_SIZE;
    }
    const before = item.rest;
    this.rendezvous.offer(item);
    this.queuedBytes -= before - item.rest;
    return item.rest === 0;
  }

  private advanceEager(item: Outgoing): boolean {
    const at = this.begin(item.length);
    if (at === -1) return false;
    gather(this.transport.block.bytes, at, item.parts);
    this.queuedBytes -= item.length;
    item.pending.resolve();
    if (this.queue.length === 1) this.transport.resumeStreak();
    return true;
  }

  private advanceMark(item: Outgoing): boolean {
    if (item.kind !== FLUSH) {
      if (this.undecided > 0 || this.transport.add(item.kind, 0) === -1) return false;
    } else if (this.trySendFailed) {
      if (!this.hasCredit) return false;
      this.trySendFailed = false;
    }
    this.rendezvous.finishAfterAll(item);
    return true;
  }

  private dropDetached(item: Outgoing): boolean {
    const message = 'The memory of a message was transferred or shrunk before its send resolved';
    item.pending.reject(new DatError('DAT_INVALID_PARAMETER', message));
    this.queuedBytes -= item.length;
    return true;
  }
}
