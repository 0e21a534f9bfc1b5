/** A one-way queue with one producer and one consumer: a ring of descriptors, and one of data. */
import { lead } from '../serial.js';
import { type LaneShape, Slot } from './format.js';
import type { Mapping } from './mapping.js';
import { acquire, publish } from './ordering.js';
import { violation } from './stop.js';

const LINE = 64;

/** Where a lane's parts are in the mapping: `data` is a byte offset, the others word indexes. */
export interface LanePlace extends LaneShape {
  readonly firstSlot: number;
  readonly data: number;
  readonly taken: number;
}

export class LaneWriter {
  /** Counts of descriptors, which wrap. */
  sent = 0;
  taken = 0;
  readonly maxPiece: number;
  private readonly words: Int32Array;
  /** Counts of data bytes, which wrap too, and the first of them after each descriptor. */
  private dataUsed = 0;
  private dataFreed = 0;
  private readonly dataEnds: Int32Array;

  constructor(
    readonly memory: Mapping,
    readonly place: LanePlace,
  ) {
    this.words = memory.words;
    this.dataEnds = new Int32Array(place.slots);
    // Several pieces fit at once, so that both sides copy at the same time.
    this.maxPiece = place.dataSize / 4;
  }

  /** The word index of the next descriptor, or -1 if the ring is full. */
  nextSlot(): number {
    const { slots, firstSlot } = this.place;
    if (((this.sent - this.taken) | 0) === slots) return -1;
    return firstSlot + (this.sent & (slots - 1)) * Slot.size;
  }

  /** An offset in the lane's data with room for the next descriptor's bytes, or -1. */
  reserve(length: number): number {
    const { dataSize } = this.place;
    const size = (length + LINE - 1) & -LINE;
    const offset = this.dataUsed & (dataSize - 1);
    const skipped = offset + size > dataSize ? dataSize - offset : 0;
    if (lead(this.dataUsed, this.dataFreed) + skipped + size > dataSize) return -1;
    this.dataUsed = (this.dataUsed + skipped + size) | 0;
    return skipped > 0 ? 0 : offset;
  }

  commit(slot: number): void {
    this.show(slot, this.count());
  }

  /** Counts the next descriptor as sent, and gives its ticket. The consumer sees it after `show`. */
  count(): number {
    this.dataEnds[this.sent & (this.place.slots - 1)] = this.dataUsed;
    return (this.sent = (this.sent + 1) | 0);
  }

  show(slot: number, ticket: number): void {
    publish(this.words, slot + Slot.ticket, ticket);
  }

  /** Looks how far the consumer has got, and says whether that is news. */
  refresh(): boolean {
    if (this.taken === this.sent) return false;
    const taken = acquire(this.words, this.place.taken);
    if (taken === this.taken) return false;
    if (lead(taken, this.taken) < 0 || lead(this.sent, taken) < 0) {
      throw violation('an impossible acknowledgement');
    }
    this.taken = taken;
    this.dataFreed = this.dataEnds[(taken - 1) & (this.place.slots - 1)];
    return true;
  }
}

export class LaneReader {
  taken = 0;
  private told = 0;
  private readonly words: Int32Array;

  constructor(
    readonly memory: Mapping,
    readonly place: LanePlace,
  ) {
    this.words = memory.words;
  }

  /** The word index of the next descriptor, or -1 if it has not come. */
  peek(): number {
    const slot = this.place.firstSlot + (this.taken & (this.place.slots - 1)) * Slot.size;
    return acquire(this.words, slot + Slot.ticket) === ((this.taken + 1) | 0) ? slot : -1;
  }

  advance(): void {
    this.taken = (this.taken + 1) | 0;
  }

  /** Lets the producer have back what has been taken, and says whether there was any. */
  acknowledge(): boolean {
    if (this.told === this.taken) return false;
    publish(this.words, this.place.taken, (this.told = this.taken));
    return true;
  }
}
