/**
 * A single-producer, single-consumer queue in shared memory: a ring of 64-byte descriptors, and a
 * ring of data for the payloads that do not fit a descriptor.
 *
 *                          taken                     sent
 *     descriptors  | free  | ticket 8 | 9     | 10   | free    |
 *                                |      inline   |
 *                                v               v
 *     data         | free  | payload 8  | payload 10 | free    |
 *                          dataFreed                 dataUsed
 *
 * There is no shared producer index: the consumer polls the next descriptor until it has the
 * expected ticket. The consumer publishes `taken` in its control block, which frees descriptors and
 * their data. Its sends in the other direction carry a copy. While those keep coming the producer
 * leaves the control block alone, so that its cache line stays with the consumer.
 *
 * A `Batch` of short sends writes one descriptor and skips some. The consumer may write those.
 */
import {
  type Block,
  copyBytes,
  copyLong,
  copyShort,
  SHORT_COPY,
} from '../../../ffi/memory/copy.js';
import { Fifo } from '../../../support/fifo.js';
import { type RingSlot, SlotState, type WorkRing } from '../../work-ring.js';
import { type Span, WorkFlag } from '../../work.js';
import type { SoftRegistration } from '../registration.js';
import { serialDiff } from '../serial.js';
import {
  Batch,
  ByReference,
  Flag,
  Opcode,
  PayloadLocation,
  type RingShape,
  Slot,
} from './format.js';
import type { Mapping } from './mapping.js';
import { acquire, publish } from './ordering.js';
import { violation } from './termination.js';

/** Where a batch's loop starts. It checks and looks up a span once, however many slots repeat it. */
const NO_SPAN = {} as Span;

const addressOf = ({ registration, offset }: Span): number => registration.memory.address + offset;

const LINE = 64;
const NONE = -1;
/** A local copy of an import, which V8 can fold into optimised code as a constant. */
const SOLICITED = WorkFlag.solicited;
/**
 * How many polls a producer waits for the next acknowledgement to come in a reply, before it reads
 * the control block. They take a little longer than a round trip.
 */
export const POLLS_FOR_REPLY = 32;

/** Where a ring's parts are in the mapping. */
export interface RingLayout extends RingShape {
  /** The word index of the first descriptor. */
  readonly firstSlot: number;
  /** The byte offset of the data area. */
  readonly data: number;
  /** The word index of the consumer index, in the consumer's control block. */
  readonly taken: number;
}

/** Whether a request is a send that is copied into the ring in one step. `putSend` repeats these tests. */
export const isShortSend = ({ contiguous, flags, firstSpan }: RingSlot): boolean =>
  contiguous > 0 &&
  contiguous < ByReference.arena &&
  (flags & ~SOLICITED) === 0 &&
  (firstSpan.registration as SoftRegistration).bytes.length > 0;

export class RingWriter {
  /** The producer index. It counts descriptors, and wraps at 32 bits. */
  sent = 0;
  /** The consumer index, as last seen. */
  taken = 0;
  /** How many more polls leave the control block unread, since a reply is likely to acknowledge. */
  pollsToSkip = 0;
  readonly maxPiece: number;
  readonly words: Int32Array;
  private readonly firstSlot: number;
  private readonly mask: number;
  /** The index up to which `prefetch` has written the data area. */
  private dataPrefetched = 0;
  /** The producer index of the data area, in bytes. */
  private dataUsed = 0;
  /** The consumer index of the data area, as of the last `freeData`. */
  private dataFreed = 0;
  /** For each payload in the data area, oldest first: the ticket that frees it, and then its end. */
  private readonly payloads = new Fifo<number>();

  constructor(
    readonly memory: Mapping,
    readonly layout: RingLayout,
  ) {
    this.words = memory.words;
    this.firstSlot = layout.firstSlot;
    this.mask = layout.slots - 1;
    // Several pieces fit at once, so that both sides copy at the same time.
    this.maxPiece = layout.dataSize / 4;
  }

  /** The word index of the next descriptor, or -1 if the ring is full. */
  nextSlot(): number {
    const { sent, mask } = this;
    return ((sent - this.taken) | 0) > mask ? -1 : (this.firstSlot + (sent & mask) * Slot.size) | 0;
  }

  /**
   * Starts the first waiting request of `queue`, if it `isShortSend`. Returns `false`, having done
   * nothing, in any other case, or if there is no room.
   *
   * This and the other paths of short sends are written flat, since V8 inlines only so much into a caller.
   */
  putSend(queue: WorkRing, acknowledged: number): boolean {
    const { words, mask, sent } = this;
    const work = queue.waiting;
    const { contiguous: length, flags } = work;
    if (length === 0 || (flags & ~SOLICITED) !== 0 || ((sent - this.taken) | 0) > mask)
      return false;
    const { offset, registration } = work.firstSpan;
    const source = registration as SoftRegistration;
    if (source.bytes.length === 0) return false;
    const slot = (this.firstSlot + (sent & mask) * Slot.size) | 0;
    const code = flags === 0 ? Opcode.send : Opcode.send | Flag.solicited;
    if (length <= Slot.inlineSize) {
      copyShort(this.memory.view, (slot + Slot.body) << 2, source.view, offset, length);
      words[(slot + Slot.code) | 0] = code;
      words[(slot + Slot.piece) | 0] = length;
    } else if (
      length >= ByReference.arena ||
      !this.copyToData(slot, code, source, offset, length)
    ) {
      return false;
    }
    const ticket = (sent + 1) | 0;
    words[(slot + Slot.total) | 0] = length;
    words[(slot + Slot.acknowledged) | 0] = acknowledged | 0;
    publish(words, slot + Slot.ticket, ticket);
    this.sent = work.ticket = ticket;
    work.state = SlotState.started;
    queue.waiting = work.next;
    return true;
  }

  /**
   * Starts as many of the waiting requests of `queue` as one `Batch` can carry. Returns `false`, having
   * done nothing, if the first cannot go in one.
   */
  putBatch(queue: WorkRing, acknowledged: number): boolean {
    const { words, mask, memory, sent: first } = this;
    const { view } = memory;
    const room = (this.taken + mask + 1 - first) | 0;
    const isRefreshLap = (((first | ((mask << 1) | 1)) + 1) & (Batch.refreshInterval - 1)) === 0;
    const start = room < 2 || isRefreshLap ? NONE : this.findRoom(this.maxPiece);
    if (start === NONE) return false;
    if (queue.waiting.contiguous <= SHORT_COPY) this.prefetch();
    const firstAt = (this.layout.data + start) | 0;
    const endAt = (firstAt + this.maxPiece - Batch.header - ByReference.arena) | 0;
    const end = (first + room) | 0;
    let at = firstAt;
    let sent = first;
    let work = queue.waiting;
    let span = NO_SPAN;
    let sourceView = view;
    let offset = 0;
    for (; work.state === SlotState.posted && sent !== end && at <= endAt; work = work.next) {
      const { contiguous: length } = work;
      if (length === 0 || length >= ByReference.arena || work.flags !== 0) break;
      if (work.firstSpan !== span) {
        span = work.firstSpan;
        const source = span.registration as SoftRegistration;
        if (source.bytes.length === 0) break;
        sourceView = source.view;
        offset = span.offset;
      }
      work.state = SlotState.started;
      work.ticket = sent = (sent + 1) | 0;
      view.setInt32(at, length, true);
      if (length > SHORT_COPY)
        copyLong(memory.address + at + Batch.header, addressOf(span), length);
      else copyShort(view, (at + Batch.header) | 0, sourceView, offset, length);
      at = (at + Batch.header + length + 3) & -4;
    }
    if (sent === first) return false;
    this.useData(start, at - firstAt, sent);
    const slot = (this.firstSlot + (first & mask) * Slot.size) | 0;
    words[slot + Slot.code] = Opcode.batch | PayloadLocation.ring;
    words[slot + Slot.total] = (sent - first) | 0;
    words[slot + Slot.piece] = at - firstAt;
    words[slot + Slot.body] = start;
    words[slot + Slot.acknowledged] = acknowledged;
    publish(words, slot + Slot.ticket, (first + 1) | 0);
    this.sent = sent;
    queue.waiting = work;
    return true;
  }

  /**
   * Takes the cache lines of the free data area from the consumer, by a store to each. In this tight
   * loop the misses overlap; between the copies of a batch they would not.
   */
  private prefetch(): void {
    const { words, dataUsed } = this;
    const { data, dataSize } = this.layout;
    const end = (this.dataFreed + dataSize) | 0;
    const isAhead = (this.dataPrefetched - dataUsed) >>> 0 <= dataSize;
    let index = isAhead ? this.dataPrefetched : dataUsed;
    for (; ((end - index) | 0) > 0; index = (index + LINE) | 0) {
      words[(data + (index & (dataSize - 1))) >> 2] = 0;
    }
    this.dataPrefetched = end;
  }

  private copyToData(slot: number, code: number, from: Block, at: number, length: number): boolean {
    const toAt = this.placeInData(slot, code, length);
    if (toAt !== NONE) copyBytes(this.memory, toAt, from, at, length);
    return toAt !== NONE;
  }

  /**
   * Makes room for a piece in the descriptor or the data area, and describes it. Returns the byte
   * offset to copy it to, or -1 if there is no room yet.
   */
  place(slot: number, code: number, piece: number): number {
    if (piece > Slot.inlineSize) return this.placeInData(slot, code, piece);
    const { words } = this;
    words[slot + Slot.code] = code | PayloadLocation.inline;
    words[slot + Slot.piece] = piece;
    return (slot + Slot.body) << 2;
  }

  private placeInData(slot: number, code: number, piece: number): number {
    const { words } = this;
    const offset = this.findRoom(piece);
    if (offset === NONE) return NONE;
    this.useData(offset, piece, (this.sent + 1) | 0);
    words[slot + Slot.code] = code | PayloadLocation.ring;
    words[slot + Slot.piece] = piece;
    words[slot + Slot.body] = offset;
    return this.layout.data + offset;
  }

  /** Returns the offset in the data area of `length` free, contiguous bytes, or -1 if there are none. */
  private findRoom(length: number): number {
    const { dataSize } = this.layout;
    const offset = this.dataUsed & (dataSize - 1);
    const skipped = offset + length > dataSize ? dataSize - offset : 0;
    this.freeData();
    if (serialDiff(this.dataUsed, this.dataFreed) + skipped + length > dataSize) return NONE;
    return skipped > 0 ? 0 : offset;
  }

  /** Takes whole cache lines where `findRoom` found room, until `ticket` has been consumed. */
  private useData(offset: number, length: number, ticket: number): void {
    const skipped = (offset - this.dataUsed) & (this.layout.dataSize - 1);
    this.dataUsed = (this.dataUsed + skipped + length + LINE - 1) & -LINE;
    this.payloads.push(ticket);
    this.payloads.push(this.dataUsed);
  }

  private freeData(): void {
    const { payloads, sent } = this;
    const inFlight = (sent - this.taken) >>> 0;
    while (payloads.length > 0 && (sent - payloads.at(0)) >>> 0 >= inFlight) {
      payloads.shift();
      this.dataFreed = payloads.shift();
    }
  }

  commit(slot: number): void {
    publish(this.words, slot + Slot.ticket, (this.sent = (this.sent + 1) | 0));
  }

  /** Reads the consumer index from the control block. */
  refresh(): void {
    if (this.taken === this.sent) return;
    const taken = acquire(this.words, this.layout.taken);
    if ((taken - this.taken) >>> 0 > (this.sent - this.taken) >>> 0) {
      throw violation('an impossible acknowledgement');
    }
    this.taken = taken;
  }

  /** Takes the consumer index that a reply carried. It may be older than the one last read. */
  acknowledgedInReply(taken: number): void {
    if ((taken - this.taken) >>> 0 <= (this.sent - this.taken) >>> 0) this.taken = taken;
    this.pollsToSkip = POLLS_FOR_REPLY;
  }
}

export class RingReader {
  taken = 0;
  /** The consumer index, as last published. */
  acknowledged = 0;
  /** The `Slot.acknowledged` of the last short send or batch that was received. */
  peerTaken = 0;
  /** What `prefetch` has loaded. Keeping it stops V8 from dropping the loads. */
  loaded = 0;
  private readonly words: Int32Array;
  private readonly firstSlot: number;
  private readonly mask: number;

  constructor(
    readonly memory: Mapping,
    readonly layout: RingLayout,
  ) {
    this.words = memory.words;
    this.firstSlot = layout.firstSlot;
    this.mask = layout.slots - 1;
  }

  /** The word index of a descriptor, counted from the next. */
  slotAt(ahead: number): number {
    return (this.firstSlot + ((this.taken + ahead) & this.mask) * Slot.size) | 0;
  }

  /** Whether the producer has published the next descriptor. */
  get isReady(): boolean {
    return this.isReadyAt(0);
  }

  /**
   * Calls `copySend` for up to `limit` descriptors, which are ready, and the contiguous receives that
   * wait in `queue`. Returns how many it received.
   */
  receiveSends(queue: WorkRing, limit: number, flags: number): number {
    const { words, mask, firstSlot } = this;
    const end = (this.taken + limit) | 0;
    let { taken } = this;
    let receive = queue.waiting;
    for (; taken !== end && receive.state === SlotState.posted; receive = receive.next) {
      const room = receive.contiguous;
      if (room === 0) break;
      const { offset, registration } = receive.firstSpan;
      const sink = registration as SoftRegistration;
      if (sink.bytes.length === 0) break;
      const slot = (firstSlot + (taken & mask) * Slot.size) | 0;
      const length = this.copySend(slot, flags, sink, offset, room);
      if (length === 0) break;
      receive.transferred = length;
      receive.state = SlotState.started;
      taken = (taken + 1) | 0;
    }
    const count = (taken - this.taken) | 0;
    if (count === 0) return 0;
    const last = firstSlot + ((taken - 1) & mask) * Slot.size;
    this.peerTaken = words[(last + Slot.acknowledged) | 0];
    this.taken = this.acknowledged = taken;
    publish(words, this.layout.taken, taken);
    queue.waiting = receive;
    return count;
  }

  /** Whether the next descriptor, which is ready, starts a `Batch`. */
  get isBatchNext(): boolean {
    return this.words[this.slotAt(0) + Slot.code] === (Opcode.batch | PayloadLocation.ring);
  }

  /**
   * Copies the sends of the next descriptor's `Batch` into the contiguous receives that wait in
   * `queue`, while they fit. The others become descriptors of their own. Returns how many it received.
   */
  receiveBatch(queue: WorkRing): number {
    const { words, memory } = this;
    const { view } = memory;
    const slot = this.slotAt(0);
    const total = words[slot + Slot.total];
    const piece = words[slot + Slot.piece];
    let at = this.find(slot, PayloadLocation.ring, piece);
    const endAt = (at + piece) | 0;
    const lastAt = (endAt - Batch.header) | 0;
    if (total <= 0 || total > this.layout.slots || piece < 0)
      throw violation('an impossible batch');
    let receive = queue.waiting;
    let count = 0;
    let span = NO_SPAN;
    let sinkView = view;
    let offset = 0;
    for (; count < total && receive.state === SlotState.posted; receive = receive.next) {
      const length = view.getInt32(at, true);
      if (length <= 0 || length > receive.contiguous || length > ((lastAt - at) | 0)) break;
      if (receive.firstSpan !== span) {
        span = receive.firstSpan;
        const sink = span.registration as SoftRegistration;
        if (sink.bytes.length === 0) break;
        sinkView = sink.view;
        offset = span.offset;
      }
      if (length > SHORT_COPY)
        copyLong(addressOf(span), memory.address + at + Batch.header, length);
      else copyShort(sinkView, offset, view, (at + Batch.header) | 0, length);
      at = (at + Batch.header + length + 3) & -4;
      receive.transferred = length;
      receive.state = SlotState.started;
      count = (count + 1) | 0;
    }
    queue.waiting = receive;
    this.peerTaken = words[slot + Slot.acknowledged];
    this.taken = (this.taken + count) | 0;
    if (count < total) this.unpack(total - count, at, endAt);
    this.acknowledge();
    return count;
  }

  /** Writes the next `count` descriptors, which the producer skipped, for the rest of its batch. */
  private unpack(count: number, at: number, endAt: number): void {
    const { words } = this;
    for (let ahead = 0; ahead < count; ahead++) {
      const slot = this.slotAt(ahead);
      const length = words[at >> 2];
      at += Batch.header;
      if (!(length > 0 && length <= endAt - at)) throw violation('a send outside its batch');
      words[slot + Slot.ticket] = (this.taken + ahead + 1) | 0;
      words[slot + Slot.code] = Opcode.send | PayloadLocation.ring;
      words[slot + Slot.total] = words[slot + Slot.piece] = length;
      words[slot + Slot.body] = at - this.layout.data;
      words[slot + Slot.acknowledged] = this.peerTaken;
      at = (at + length + 3) & -4;
    }
  }

  /**
   * Copies a send that is whole in its descriptor, and fits `room`, and returns its length. It returns 0
   * in any other case: for a `Flag` that is not among `flags`, or a bad descriptor too.
   */
  copySend(slot: number, flags: number, sink: Block, offset: number, room: number): number {
    const { words } = this;
    const code = words[(slot + Slot.code) | 0] & ~flags;
    const length = words[(slot + Slot.total) | 0];
    if (length <= 0 || length > room || length !== words[(slot + Slot.piece) | 0]) return 0;
    if (code === Opcode.send && length <= Slot.inlineSize) {
      copyShort(sink.view, offset, this.memory.view, (slot + Slot.body) << 2, length);
    } else if (!this.copyFromData(slot, code, sink, offset, length)) return 0;
    return length;
  }

  private copyFromData(
    slot: number,
    code: number,
    to: Block,
    toAt: number,
    length: number,
  ): boolean {
    const at = code === (Opcode.send | PayloadLocation.ring) ? this.findInData(slot, length) : NONE;
    if (at !== NONE) copyBytes(to, toAt, this.memory, at, length);
    return at !== NONE;
  }

  isReadyAt(ahead: number): boolean {
    return acquire(this.words, this.slotAt(ahead) + Slot.ticket) === ((this.taken + ahead + 1) | 0);
  }

  /** Returns how many descriptors to consume before acknowledging, given that two are ready. */
  countRun(): number {
    const location = this.words[this.slotAt(0) + Slot.code] & PayloadLocation.mask;
    const ready = this.countReady();
    return location === PayloadLocation.ring ? this.prefetch(ready) : ready;
  }

  /**
   * Returns how many descriptors are published, given that the next one is. The loop is tight, so
   * that their cache misses overlap.
   */
  private countReady(): number {
    const { words, taken } = this;
    const { firstSlot, slots } = this.layout;
    const end = (taken + slots) | 0;
    let index = (taken + 1) | 0;
    while (index !== end) {
      const next = (index + 1) | 0;
      if (acquire(words, (firstSlot + (index & (slots - 1)) * Slot.size) | 0) !== next) break;
      index = next;
    }
    return (index - taken) | 0;
  }

  /**
   * Returns how many of the `ready` descriptors to consume before acknowledging, if the next one's
   * piece is in the data area: about a quarter of that area, so that both sides copy at once. It
   * loads the cache lines of short pieces, so that their misses overlap.
   */
  private prefetch(ready: number): number {
    const { words } = this;
    const { data, dataSize } = this.layout;
    const first = this.slotAt(0);
    const piece = words[first + Slot.piece];
    const count = Math.max(1, Math.min(ready, (dataSize / 4 / piece) | 0));
    const last = this.slotAt(count - 1);
    const start = words[first + Slot.body];
    const length = (words[last + Slot.body] + words[last + Slot.piece] - start) & (dataSize - 1);
    if (length > count * SHORT_COPY) return count;
    let loaded = 0;
    for (let done = 0; done < length; done += LINE) {
      loaded |= words[(data + ((start + done) & (dataSize - 1))) >> 2];
    }
    this.loaded = loaded;
    return count;
  }

  /** Returns the validated byte offset of a piece that is in the descriptor or the data area. */
  find(slot: number, location: number, piece: number): number {
    if (location === PayloadLocation.inline && piece <= Slot.inlineSize) {
      return (slot + Slot.body) << 2;
    }
    const at = location === PayloadLocation.ring ? this.findInData(slot, piece) : -1;
    if (at === -1) throw violation('a piece outside its ring');
    return at;
  }

  private findInData(slot: number, piece: number): number {
    const { data, dataSize } = this.layout;
    const offset = this.words[slot + Slot.body];
    return offset >= 0 && offset + piece <= dataSize ? data + offset : -1;
  }

  advance(): void {
    this.taken = (this.taken + 1) | 0;
  }

  /** Publishes the consumer index, which frees the consumed descriptors. */
  acknowledge(): void {
    if (this.acknowledged === this.taken) return;
    publish(this.words, this.layout.taken, (this.acknowledged = this.taken));
  }
}
