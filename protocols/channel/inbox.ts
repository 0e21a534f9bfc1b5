import type { DatError } from '../../dat/index.js';
import { type Dispatchable, engine } from '../../runtime/engine.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { Timer } from '../../runtime/timers.js';
import { invalidState } from '../../support/arguments.js';
import { Fifo } from '../../support/fifo.js';
import { WaitQueue } from '../../support/wait-queue.js';
import { copyOut } from './copy.js';
import type { Credit } from './credit.js';
import { detachedMemoryError } from './errors.js';
import { type Fetcher, Transfer, unpin } from './fetcher.js';
import type { Loan } from './packet-reader.js';
import type { Message, Placement, Reader } from './reader.js';
import { Run, Slabs } from './run.js';
import { FRAME_HEADER, frameSpan, MESSAGE_OVERHEAD } from './wire.js';

/** How long a large message waits for a reader to choose its buffer, before it is prefetched. */
const PREFETCH_DELAY_MS = 20;
/** Deliveries between checks of the time budget: reading the clock costs as much as a delivery. */
const DELIVERIES_PER_CLOCK = 64;

/**
 * The queue of received messages. It delivers them in order, either to one subscriber, `stream`, or
 * to posted receives, `waiters`, which take one each.
 *
 *     queue:    Transfer   Transfer   Run       Transfer
 *               reading    reading    3 eager   unplaced: announced, but with no buffer yet
 *     waiters:  receive    receive    receive
 *
 * A `Run` is a batch of eager messages, and a `Transfer` is one rendezvous message. To place a
 * transfer is to choose its buffer and start its RDMA reads. That happens before it reaches the
 * front if its reader is known. Otherwise it is prefetched: read into a new buffer.
 */
export class Inbox implements Dispatchable {
  /** Whether readers may borrow from the receive slot of the packet that is being parsed. */
  mayLend = false;
  /** Whether the end of the messages has been delivered to a subscriber. */
  private hasEndedStream = false;
  private readonly queue = new Fifo<Run | Transfer>();
  /** The large messages in the queue that have no buffer yet. */
  private readonly unplaced = new Fifo<Transfer>();
  /** Large messages that were dropped, and whose buffers the device may still be writing. */
  private readonly abandoned: Transfer[] = [];
  private readonly waiters = new WaitQueue<Reader>();
  private stream: Reader | undefined = undefined;
  private onDetached: (() => void) | undefined = undefined;
  /** Set once no more messages will arrive. Readers see the end after the queued messages. */
  private ending: { readonly error: DatError | undefined } | undefined = undefined;
  /** The buffer that the last receive borrowed. */
  private loan: Loan | undefined = undefined;
  /**
   * Whether the last reader borrowed. If so, incoming packets stay in their receive slots instead
   * of being copied to a slab.
   */
  private borrowing = false;
  /**
   * Whether large messages are prefetched with no delay. Set when one has waited
   * `PREFETCH_DELAY_MS`, or was received with neither `into` nor `borrow`. Eager messages do not
   * count: a program may receive a header with no options, and then choose the buffer for its body.
   */
  private prefetches = false;

  private readonly slabs = new Slabs();
  /** Whether delivery has used up the engine's time budget, and is waiting for the event loop. */
  private isYielding = false;
  private deliveriesSinceClock = 0;
  private timer: Timer | undefined = undefined;
  private pumping = false;
  private stopped = false;

  constructor(
    readonly credit: Credit,
    private readonly fetcher: Fetcher,
    private readonly placement: Placement,
    private readonly window: number,
    private readonly onFailure: (error: unknown) => void,
  ) {}

  /** Whether every message has been delivered, and no more will arrive. */
  get isExhausted(): boolean {
    return this.ending !== undefined && this.queue.length === 0;
  }

  add(item: Run | Transfer): void {
    if (!this.stopped) {
      this.queue.push(item);
      if (item instanceof Transfer) this.unplaced.push(item);
    } else if (item instanceof Run) item.leaveSlot();
  }

  /**
   * Passes the frames from `at` to `end` straight to a subscriber's `onEager`, if no message is
   * queued ahead of them. Returns the offset of the first frame that was not delivered.
   */
  bypass(view: DataView, at: number, end: number): number {
    const { stream } = this;
    if (stream?.onEager === undefined || this.queue.length > 0) return at;
    while (at < end && this.stream === stream && !this.stopped) {
      const length = view.getUint16(at, true);
      stream.onEager(view, at + FRAME_HEADER, length);
      this.credit.give(length + MESSAGE_OVERHEAD);
      at += frameSpan(length);
    }
    return at;
  }

  /**
   * Copies a run's undelivered messages out of its receive slot, unless the next reader is likely
   * to borrow them.
   */
  settle(run: Run): void {
    if (run.slot !== undefined && !(this.borrowing && this.mayLend)) this.slabs.adopt(run);
  }

  checkNoSubscriber(): void {
    if (this.stream === undefined) return;
    throw invalidState('The messages go to a subscriber; unsubscribe before receiving');
  }

  /** Posts a receive. It may complete during the call. */
  wait(reader: Reader): void {
    this.checkNoSubscriber();
    this.keep(undefined);
    this.waiters.push(reader);
    this.pump();
  }

  /** Releases the buffer that the previous receive borrowed, and holds `loan` in its place. */
  keep(loan: Loan | undefined): void {
    this.loan?.release();
    this.loan = loan;
  }

  /**
   * Cancels a receive, or returns `false`. A receive that has been matched with a large message
   * cannot be cancelled if the reads target its own memory, or if later receives are posted, which
   * would then get the messages out of order.
   */
  cancel(reader: Reader): boolean {
    const { queue, waiters } = this;
    for (let i = 0; i < Math.min(queue.length, waiters.length); i++) {
      const item = queue.at(i);
      if (!(item instanceof Transfer) || item.reader !== reader) continue;
      if (item.inPlace || i < waiters.length - 1) return false;
    }
    // After a close, the reads that were posted for the receive still write into its memory.
    if (this.abandoned.some((item) => item.reader === reader && item.inPlace)) return false;
    waiters.remove(reader);
    reader.isCancelled = true;
    return true;
  }

  attach(stream: Reader): void {
    if (this.stream !== undefined || this.waiters.length > 0) {
      const taker = this.stream === undefined ? 'a pending receive' : 'another subscriber';
      throw invalidState(`The messages go to ${taker}; a channel has one consumer at a time`);
    }
    this.keep(undefined);
    this.stream = stream;
    // Deliver from an engine turn, not from this call. The engine yields to the event loop, which
    // `retry()` on an ended channel would otherwise starve.
    engine.schedule(this);
  }

  dispatch(): void {
    this.pump();
  }

  detach(stream: Reader): void {
    if (this.stream !== stream) return;
    this.stream = undefined;
    stream.isCancelled = true;
    this.onDetached?.();
  }

  whenDetached(callback: () => void): void {
    if (this.stream === undefined) callback();
    else this.onDetached = callback;
  }

  /**
   * Records that the peer sends no more messages. `final` means that the connection has ended too:
   * the first message that has not wholly arrived is then dropped, with all that follow it.
   */
  end(error: DatError | undefined, final: boolean): void {
    if (final && this.truncate((item) => item instanceof Transfer && item.missing > 0)) {
      this.ending = undefined;
    }
    this.ending ??= { error };
  }

  /** Drops the queued messages, and all that arrive later. */
  stop(error: DatError | undefined): void {
    if (this.stopped) return;
    this.stopped = this.fetcher.discarding = true;
    this.ending = { error };
    this.truncate(() => true);
  }

  /** Delivers what it can, and places large messages. A call from inside a handler does nothing. */
  pump(): void {
    if (this.pumping || (this.queue.length === 0 && this.ending === undefined)) return;
    this.pumping = true;
    try {
      // A handler may replace its subscriber with another, which has a different async context.
      for (let stream; ;) {
        ({ stream } = this);
        if (stream?.context === undefined) this.serve();
        else stream.context.runInAsyncScope(this.serve);
        if (this.stream === stream || this.hasEndedStream) break;
      }
    } catch (error) {
      this.pumping = false;
      this.onFailure(error);
    }
    this.pumping = false;
  }

  /** One pass of `pump`, for one subscriber. Returns early if the subscriber changes. */
  private readonly serve = (): void => {
    const { stream } = this;
    this.deliver();
    if (this.unplaced.length > 0 && this.stream === stream && !this.isYielding) this.placeAhead();
  };

  private deliver(): void {
    const { queue, stream } = this;
    while (queue.length > 0 && !this.isYielding) {
      const reader = this.readerAt(0);
      if (reader === undefined || reader.capacity === 0) break;
      const item = queue.at(0);
      if (item instanceof Run) this.deliverEager(item, reader);
      else if (item.body === undefined) this.place(item, reader);
      else if (item.missing === 0) this.deliverRendezvous(item, reader);
      else break;
      // No yield for `onEager`: it runs no user code, and an MPI rank that only polls never returns
      // to the event loop, so delivery would not resume.
      if (reader.onEager === undefined && ++this.deliveriesSinceClock === DELIVERIES_PER_CLOCK)
        this.yieldIfBudgetSpent();
      if (this.stream !== stream) break;
    }
    // Flush even if the subscriber has just left: the messages of its batch have left the queue.
    stream?.flushBatch();
    if (this.stream !== stream) return;
    // Report the end only when no read is in flight: the device may be writing a reader's memory.
    if (this.ending === undefined || queue.length > 0 || this.fetcher.busy) return;
    this.hasEndedStream ||= this.stream !== undefined;
    this.stream?.end(this.ending.error);
    // End the receives last: the subscriber's `complete` or `error` handler may have posted one.
    while (this.waiters.length > 0) this.waiters.shift().end(this.ending.error);
  }

  private yieldIfBudgetSpent(): void {
    this.deliveriesSinceClock = 0;
    if (!engine.isBudgetSpent()) return;
    this.isYielding = true;
    engine.afterEventLoop(() => {
      this.isYielding = false;
      this.pump();
    });
  }

  private readerAt(position: number): Reader | undefined {
    return position < this.waiters.length ? this.waiters.at(position) : this.stream;
  }

  private deliverEager(run: Run, reader: Reader): void {
    const length = run.block.view.getUint16(run.at, true);
    const cost = length + MESSAGE_OVERHEAD;
    const { headSize, onEager } = reader;
    let data;
    if (onEager === undefined) {
      if (reader.into !== undefined) {
        data = this.bufferFor(reader, run.block.bytes, run.at + FRAME_HEADER, length);
        if (data === null) return;
      }
      const lends = reader.borrow && this.mayLend;
      if (run.slot !== undefined && data === undefined && !lends) this.slabs.adopt(run);
    }
    const { block, slot } = run;
    const at = run.at + FRAME_HEADER;
    if (slot !== undefined) slot.holders++;
    run.at += frameSpan(length);
    if (run.at >= run.end) {
      this.queue.shift();
      run.leaveSlot();
    }
    if (onEager !== undefined) {
      onEager(block.view, at, length);
      slot?.release();
      this.credit.give(cost);
    } else if (data === undefined) {
      data = new Uint8Array(block.buffer, at + headSize, length - headSize);
      this.hand(reader, { data }, cost, slot);
    } else {
      copyOut(data, 0, block, at + headSize, length - headSize);
      slot?.release();
      this.hand(reader, { data }, cost, undefined);
    }
  }

  private deliverRendezvous(transfer: Transfer, reader: Reader): void {
    if (!transfer.isIntact) {
      const error = markPeerError(detachedMemoryError());
      this.stop(error);
      this.onFailure(error);
      return;
    }
    let data = transfer.body as Uint8Array;
    let { loan } = transfer;
    if (transfer.reader !== reader) {
      // The message was prefetched, or fetched for a reader that has since gone.
      if (transfer.headSize > 0 || transfer.inPlace || loan !== undefined) {
        const whole = new Uint8Array(transfer.length);
        whole.set(transfer.lead);
        whole.set(data, transfer.headSize);
        loan?.release();
        Object.assign(transfer, { body: whole, headSize: 0, inPlace: false, loan: undefined });
        [data, loan] = [whole, undefined];
      }
      const target = reader.into && this.bufferFor(reader, transfer.lead, 0, transfer.length);
      if (target === null) return;
      data = data.subarray(reader.headSize);
      target?.set(data);
      data = target ?? data;
    }
    this.queue.shift();
    this.prefetches = reader.into === undefined && !reader.borrow;
    this.hand(reader, { data }, transfer.length + MESSAGE_OVERHEAD, loan);
  }

  private hand(reader: Reader, message: Message, cost: number, loan: Loan | undefined): void {
    if (reader !== this.stream) this.waiters.shift();
    this.borrowing = reader.borrow;
    reader.take(message, cost, loan);
  }

  /**
   * Returns the buffer that the reader's `into` chooses, `undefined` if it chooses none, or `null`
   * if the reader cannot have the message after all.
   */
  private bufferFor(
    reader: Reader,
    source: Uint8Array,
    at: number,
    length: number,
  ): Uint8Array | undefined | null {
    const head = this.queue.at(0);
    try {
      const target = this.placement.bufferFor(reader, source, at, length);
      // The `into` function may have closed the channel, aborted its receive, or unsubscribed.
      const unchanged = this.queue.length > 0 && this.queue.at(0) === head;
      return unchanged && !reader.isCancelled ? target : null;
    } catch (error) {
      this.waiters.remove(reader);
      this.detach(reader);
      reader.fail(error);
      return null;
    }
  }

  private place(transfer: Transfer, reader: Reader | undefined): void {
    const target = reader?.into && this.bufferFor(reader, transfer.lead, 0, transfer.length);
    if (target === null) return;
    this.unplaced.shift();
    this.stopTimer();
    this.fetcher.start(transfer, reader, target);
  }

  /** Keeps the link busy, by starting the reads of large messages before their turn. */
  private placeAhead(): void {
    const { queue, unplaced, stream } = this;
    // `into` must be called in message order, so stop at the first message whose buffer was not
    // chosen for the reader that will get it.
    for (let position = 0; position < queue.length && unplaced.length > 0; position++) {
      const item = queue.at(position);
      const reader = this.readerAt(position);
      if (item instanceof Run || reader === undefined) break;
      if (item.body === undefined) {
        const hasTurn = reader !== this.stream || position < reader.capacity;
        if (!hasTurn && (reader.into !== undefined || item.length > this.window)) break;
        this.place(item, reader);
      }
      if (item.reader !== reader || this.stream !== stream) break;
    }
    if (this.prefetches) this.prefetch();
    else if (unplaced.length > 0 && !this.fetcher.busy && unplaced.at(0).length <= this.window) {
      this.timer ??= Timer.after(PREFETCH_DELAY_MS, this.startPrefetching);
    }
  }

  /**
   * Reads unplaced messages into new buffers, so that the peer's sends complete, up to the window,
   * even if nobody is receiving.
   */
  private prefetch(): void {
    const { unplaced } = this;
    while (unplaced.length > 0 && unplaced.at(0).length <= this.window) {
      this.place(unplaced.at(0), undefined);
    }
  }

  private readonly startPrefetching = (): void => {
    this.timer = undefined;
    if (this.unplaced.length === 0 || this.fetcher.busy) return;
    this.prefetches = true;
    this.pump();
  };

  /** Drops the first item that passes the test, and all after it. Returns whether there was one. */
  private truncate(test: (item: Run | Transfer) => boolean): boolean {
    let found = false;
    for (let count = this.queue.length; count > 0; count--) {
      const item = this.queue.shift();
      found ||= test(item);
      if (!found) this.queue.push(item);
      else if (item instanceof Run) item.leaveSlot();
      else this.abandoned.push(item);
    }
    while (this.unplaced.length > 0) this.unplaced.shift();
    this.stopTimer();
    return found;
  }

  private stopTimer(): void {
    this.timer?.cancel();
    this.timer = undefined;
  }

  /**
   * Releases the buffers of dropped messages. The caller guarantees that the endpoint is closed.
   */
  releaseAbandoned(): void {
    for (const transfer of this.abandoned.splice(0)) unpin(transfer);
  }
}
