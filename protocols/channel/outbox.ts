import { DatError, type WaitOptions } from '../../dat/index.js';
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
import { protocolError } from './errors.js';
import type { Memory } from './memory.js';
import { Offers, Outgoing } from './offers.js';
import type { PacketWriter } from './packet-writer.js';
import type { Greeting } from './private-data.js';
import type { Settings } from './settings.js';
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

const sent = Promise.resolve();

export interface OutboxOwner {
  fail(cause: unknown): void;
  /** Breaks the channel with this error, where `fail` would wrap it in another. */
  readonly breakWith: (error: DatError) => void;
  /** Posts whatever has become possible. An error breaks the channel. */
  tryProgress(): void;
  /** Whether the application has seen `closed` resolve. */
  readonly isClosedObserved: boolean;
}

/** The send queue. It sends messages in call order, each as soon as there is credit for it. */
export class Outbox {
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
  private creditReturned = 0;
  private readonly queue = new WaitQueue<Outgoing>();
  private readonly offers: Offers;
  private queuedBytes = 0;
  private window = 0;
  /** Send credit in bytes (see credit.ts). A message of any size may begin while it is positive. */
  private credit = 0;
  private limit = 0;
  /**
   * Whether `trySend` has found no room since the last flush. The next flush then also waits for
   * credit and a free packet.
   */
  private trySendFailed = false;

  constructor(
    private readonly packets: PacketWriter,
    private readonly memory: Memory,
    private readonly settings: Settings,
    private readonly owner: OutboxOwner,
  ) {
    this.offers = new Offers(packets, memory);
  }

  open(peer: Greeting): void {
    this.credit = this.window = peer.window;
    this.limit = Math.min(this.settings.maxMessageSize, peer.maxMessageSize);
  }

  get maxMessageSize(): number {
    return this.limit;
  }

  /** The bytes of messages that are queued, offered for reading, or in an unsent packet. */
  get bufferedAmount(): number {
    return this.queuedBytes + this.offers.bytes + this.packets.messageBytes;
  }

  /**
   * A value to compare, for detecting a stall. It changes whenever the peer accepts more data, and
   * a peer cannot keep changing it for ever.
   */
  get progress(): string {
    return [
      this.queuedBytes,
      this.offers.bytes,
      this.packets.unconfirmed,
      this.creditReturned,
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

  private get mayBegin(): boolean {
    return this.queue.length === 0 && this.credit > 0 && this.sendError === undefined;
  }

  send(payload: Payload, options: WaitOptions | undefined): Promise<void> {
    const length = this.measure(payload);
    if (this.sendEager(payload, length)) return sent;
    if (this.sendError === undefined) this.checkRoom(length);
    if (this.sendError !== undefined) {
      this.hasLostMessages = this.hasFailedSend = true;
      return rejection(this.sendError);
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
    return pending.promise;
  }

  trySend(payload: Payload): boolean {
    const length = this.measure(payload);
    if (this.sendEager(payload, length)) return true;
    const { sendError } = this;
    if (sendError !== undefined) {
      this.hasFailedSend = true;
      if (!this.isSendErrorReported && !wasReported(sendError) && !this.owner.isClosedObserved)
        return false;
      markReported(sendError);
      throw sendError;
    }
    if (length <= MAX_EAGER || !this.mayBegin) {
      this.trySendFailed = true;
      return false;
    }
    const copy = new Uint8Array(uninitialised(length));
    gather(copy, 0, payload);
    this.enqueue(new Outgoing(FrameKind.message, [copy], length, undefined));
    return true;
  }

  /** Returns the offset in the open packet for an eager message, or -1 if it cannot go now. */
  reserve(length: number): number {
    return length <= MAX_EAGER && length <= this.limit && this.mayBegin ? this.begin(length) : -1;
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
    else this.offers.withdraw(mark);
    mark.finish();
  }

  credited(bytes: number): void {
    this.credit += bytes;
    this.creditReturned += bytes;
    if (this.credit > this.window) throw protocolError('more credit than was used');
  }

  taken(pieces: number): void {
    this.offers.taken(pieces);
  }

  pump(): void {
    const { queue } = this;
    if (queue.length === 0) return;
    while (queue.length > 0 && this.advance(queue.at(0))) this.dequeue();
    this.packets.post();
  }

  /** Fails what is still queued, and all later sends. */
  failSends(error: DatError): void {
    this.isSendErrorReported ||= wasReported(this.sendError);
    this.sendError = markPeerError(error);
    while (this.queue.length > 0) this.dequeue().fail(error);
    this.queuedBytes = 0;
  }

  /** Fails all unfinished sends. The caller guarantees that the endpoint is closed. */
  close(error: DatError): void {
    const isAnyQueued = [...this.queue].some((item) => item.isOwed);
    this.hasLostMessages ||= isAnyQueued || this.offers.isAnyOwed || this.packets.unconfirmed > 0;
    this.failSends(error);
    this.offers.close(error);
    this.packets.messageBytes = 0;
  }

  /** Checks a payload against `maxMessageSize`, and returns its length. */
  private measure(payload: Payload): number {
    const length = lengthOf(payload);
    if (length <= this.limit) return length;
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
    const { maxBufferedAmount } = this.settings;
    const cost = this.queuedBytes + length + (waiting + 1) * MESSAGE_OVERHEAD;
    if (cost > maxBufferedAmount && waiting > 0) {
      const message = `The channel broke: its waiting sends would pass maxBufferedAmount, ${maxBufferedAmount}`;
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

  private sendEager(payload: Payload, length: number): boolean {
    const at = this.reserve(length);
    if (at === -1) return false;
    gather(this.packets.block.bytes, at, payload);
    this.packets.postSoon();
    return true;
  }

  private begin(length: number): number {
    const at = this.packets.add(FrameKind.message, length);
    if (at === -1) return -1;
    this.credit -= length + MESSAGE_OVERHEAD;
    this.packets.countMessage(length);
    return at;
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
      // A watched promise records whether anyone awaits it. A break that rejects only an ignored
      // `error.completion` thus does not count as reported.
      item.pending = pending.rejectInFlight(error, undefined, Pending.watched(false));
    }
  }

  private dequeue(): Outgoing {
    const item = this.queue.shift();
    item.leaveQueue();
    return item;
  }

  /**
   * Sends as much of an item as credit and slots allow. Returns whether the next item may start.
   */
  private advance(item: Outgoing): boolean {
    if (item.kind !== FrameKind.message) return this.advanceMark(item);
    if (item.rest === item.length) {
      if (this.credit <= 0) return false;
      if (item.isDetached) return this.dropDetached(item);
      if (item.length <= MAX_EAGER) return this.advanceEager(item);
      if (!this.offers.announce(item)) return false;
      this.credit -= item.length + MESSAGE_OVERHEAD;
      this.queuedBytes -= LEAD_SIZE;
    }
    const before = item.rest;
    this.offers.offer(item);
    this.queuedBytes -= before - item.rest;
    return item.rest === 0;
  }

  private advanceEager(item: Outgoing): boolean {
    const at = this.begin(item.length);
    if (at === -1) return false;
    gather(this.packets.block.bytes, at, item.parts);
    this.queuedBytes -= item.length;
    item.pending?.resolve();
    if (this.queue.length === 1) this.packets.resumeStreak();
    return true;
  }

  private advanceMark(item: Outgoing): boolean {
    if (item.kind !== FLUSH) {
      if (this.undecided > 0 || this.packets.add(item.kind, 0) === -1) return false;
    } else if (this.trySendFailed) {
      this.packets.post();
      if (this.credit <= 0 || !this.packets.hasRoom) return false;
      this.trySendFailed = false;
    }
    this.offers.finishAfterAll(item);
    return true;
  }

  private dropDetached(item: Outgoing): boolean {
    const message = 'The memory of a message was transferred or shrunk before its send resolved';
    item.pending?.reject(new DatError('DAT_INVALID_PARAMETER', message));
    this.queuedBytes -= item.length;
    return true;
  }
}
