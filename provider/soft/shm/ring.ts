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
 */
import { type Block, copyBytes, copyShort, SHORT_COPY } from '../../../ffi/memory/copy.js';
import { SlotState, type WorkRing } from '../../work-ring.js';
import { WorkFlag } from '../../work.js';
import type { SoftRegistration } from '../registration.js';
import { serialDiff } from '../serial.js';
import { ByReference, Flag, Opcode, PayloadLocation, type RingShape, Slot } from './format.js';
import type { Mapping } from './mapping.js';
import { acquire, publish } from './ordering.js';
import { violation } from './termination.js';

const LINE = 64;
const NONE = -1;
/** A local copy, which V8 folds. */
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

/** Why a batch of sends ended. */
export const enum Stop {
  /** No request is waiting, or there is no room. */
  cannotSend,
  /** It is long enough for both sides to copy at once. */
  batchIsFull,
  otherRequest,
}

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
  /** The indexes up to which `prefetch` has written the descriptors and the data area. */
  private prefetched = 0;
  private dataPrefetched = 0;
  /** The producer index of the data area, in bytes. */
  private dataUsed = 0;
  /** For the descriptors of two laps, the value of `dataUsed` when each was sent. */
  private readonly dataEnds: Int32Array;

  constructor(
    readonly memory: Mapping,
    readonly layout: RingLayout,
  ) {
    this.words = memory.words;
    this.firstSlot = layout.firstSlot;
    this.mask = layout.slots - 1;
    this.dataEnds = new Int32Array(2 * layout.slots);
    // Several pieces fit at once, so that both sides copy at the same time.
    this.maxPiece = layout.dataSize / 4;
  }

  /** The consumer index of the data area, in bytes. */
  private get dataFreed(): number {
    return this.dataEnds[(this.taken - 1) & ((this.mask << 1) | 1)];
  }

  /** The word index of the next descriptor, or -1 if the ring is full. */
  nextSlot(): number {
    const { sent, mask } = this;
    return ((sent - this.taken) | 0) > mask ? -1 : (this.firstSlot + (sent & mask) * Slot.size) | 0;
  }

  /**
   * Takes the cache lines of the free descriptors from the consumer, but for the one that it polls,
   * by a store to each. In this tight loop the misses overlap; in a batch of sends they would not.
   * It does the same for the data area, if pieces of this length are copied there by a loop.
   */
  private prefetch(piece: number): void {
    const { words, sent } = this;
    const { slots, firstSlot, data, dataSize } = this.layout;
    const end = (this.taken + slots) | 0;
    let index = serialDiff(this.prefetched, sent) > 0 ? this.prefetched : (sent + 1) | 0;
    for (; ((end - index) | 0) > 0; index = (index + 1) | 0) {
      words[(firstSlot + (index & (slots - 1)) * Slot.size + Slot.code) | 0] = 0;
    }
    this.prefetched = end;
    if (piece <= Slot.inlineSize || piece > SHORT_COPY) return;
    const dataEnd = (this.dataFreed + dataSize) | 0;
    index =
      serialDiff(this.dataPrefetched, this.dataUsed) > 0 ? this.dataPrefetched : this.dataUsed;
    for (; ((dataEnd - index) | 0) > 0; index = (index + LINE) | 0) {
      words[(data + (index & (dataSize - 1))) >> 2] = 0;
    }
    this.dataPrefetched = dataEnd;
  }

  /**
   * Starts a batch of the waiting requests of `queue`, while they are short, contiguous sends, each in
   * one descriptor. The consumer would poll each cache line while we are writing it, so the first is
   * published last.
   *
   * This and `RingReader.receiveSends` are written flat, since V8 inlines only so much into a caller.
   */
  putSends(queue: WorkRing, acknowledged: number): Stop {
    const { words, mask, firstSlot, sent: first } = this;
    const { view } = this.memory;
    const end = (this.taken + mask + 1) | 0;
    const dataStart = this.dataUsed;
    let sent = first;
    let work = queue.waiting;
    let stop = Stop.cannotSend;
    if (work.next.state === SlotState.posted && work.next !== work) this.prefetch(work.contiguous);
    for (; work.state === SlotState.posted && sent !== end; work = work.next) {
      const { contiguous: length, flags } = work;
      if (length === 0 || (flags & ~SOLICITED) !== 0) {
        stop = Stop.otherRequest;
        break;
      }
      const { offset, registration } = work.firstSpan;
      const source = registration as SoftRegistration;
      if (length >= ByReference.arena || source.bytes.length === 0) {
        stop = Stop.otherRequest;
        break;
      }
      const slot = (firstSlot + (sent & mask) * Slot.size) | 0;
      const code = flags === 0 ? Opcode.send : Opcode.send | Flag.solicited;
      if (length <= Slot.inlineSize) {
        words[(slot + Slot.code) | 0] = code;
        words[(slot + Slot.piece) | 0] = length;
        copyShort(view, (slot + Slot.body) << 2, source.view, offset, length);
      } else if (serialDiff(this.dataUsed, dataStart) >= this.maxPiece) {
        stop = Stop.batchIsFull;
        break;
      } else if (!this.copyToData(slot, code, source, offset, length)) break;
      words[(slot + Slot.total) | 0] = length;
      words[(slot + Slot.acknowledged) | 0] = acknowledged | 0;
      this.noteDataEnd(sent);
      const ticket = (sent + 1) | 0;
      if (sent !== first) publish(words, slot + Slot.ticket, ticket);
      work.state = SlotState.started;
      work.ticket = sent = ticket;
    }
    if (sent === first) return stop;
    publish(words, (firstSlot + (first & mask) * Slot.size + Slot.ticket) | 0, (first + 1) | 0);
    this.sent = sent;
    queue.waiting = work;
    return stop;
  }

  /**
   * `putSends` without the set-up of a batch, for a lone send that fits in its descriptor. Returns
   * `false`, having done nothing, in any other case.
   */
  putLoneSend(queue: WorkRing, acknowledged: number): boolean {
    const { words, mask, sent } = this;
    const work = queue.waiting;
    const { contiguous: length, next } = work;
    if (length === 0 || length > Slot.inlineSize || work.flags !== 0) return false;
    if ((next.state === SlotState.posted && next !== work) || ((sent - this.taken) | 0) > mask) {
      return false;
    }
    const { offset, registration } = work.firstSpan;
    const source = registration as SoftRegistration;
    if (source.bytes.length === 0) return false;
    const slot = (this.firstSlot + (sent & mask) * Slot.size) | 0;
    const ticket = (sent + 1) | 0;
    copyShort(this.memory.view, (slot + Slot.body) << 2, source.view, offset, length);
    words[(slot + Slot.code) | 0] = Opcode.send;
    words[(slot + Slot.total) | 0] = words[(slot + Slot.piece) | 0] = length;
    words[(slot + Slot.acknowledged) | 0] = acknowledged | 0;
    publish(words, slot + Slot.ticket, ticket);
    this.noteDataEnd(sent);
    this.sent = work.ticket = ticket;
    work.state = SlotState.started;
    queue.waiting = next;
    return true;
  }

  private copyToData(slot: number, code: number, from: Block, at: number, length: number): boolean {
    const toAt = this.placeInData(slot, code, length);
    if (toAt !== NONE) copyBytes(this.memory, toAt, from, at, length);
    return toAt !== NONE;
  }

  private noteDataEnd(index: number): void {
    this.dataEnds[index & ((this.mask << 1) | 1)] = this.dataUsed;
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
    const offset = this.reserve(piece);
    if (offset === -1) return -1;
    words[slot + Slot.code] = code | PayloadLocation.ring;
    words[slot + Slot.piece] = piece;
    words[slot + Slot.body] = offset;
    return this.layout.data + offset;
  }

  /**
   * Reserves contiguous, cache-aligned space for the next descriptor's payload. Returns its offset
   * in the data area, or -1 if there is no room.
   */
  private reserve(length: number): number {
    const { dataSize } = this.layout;
    const size = (length + LINE - 1) & -LINE;
    const offset = this.dataUsed & (dataSize - 1);
    const skipped = offset + size > dataSize ? dataSize - offset : 0;
    if (serialDiff(this.dataUsed, this.dataFreed) + skipped + size > dataSize) return -1;
    this.dataUsed = (this.dataUsed + skipped + size) | 0;
    return skipped > 0 ? 0 : offset;
  }

  commit(slot: number): void {
    this.noteDataEnd(this.sent);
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
  /** The `Slot.acknowledged` of the last send that `receiveSends` took. */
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

  /** Returns how many descriptors to consume before acknowledging, given that the next is ready. */
  countBatch(): number {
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
