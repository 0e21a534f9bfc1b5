import { Scratch } from '../../../ffi/memory/memory.js';
import type { Cursor } from '../cursor.js';
import { isImmediate } from './wire.js';

/** What a message costs in a stash besides its payload. */
export const STASH_OVERHEAD = 16;

/** How many bytes a peer may send ahead of its credit. Shared receives cannot be promised. */
export function stashCapacity(shared: boolean): number {
  return shared ? 1 << 18 : 1 << 13;
}

const At = { ticket: 0, opcode: 4, length: 8, value: 12 };

/** Messages that came before their receives, oldest first. Its memory is made when first needed. */
export class Stash {
  /** How many messages are whole. One more may be arriving behind them. */
  count = 0;
  private memory: Scratch | undefined = undefined;
  private head = 0;
  /** Where the arriving message starts, and where what has been reserved for it ends. */
  private arriving = 0;
  private tail = 0;

  constructor(private readonly capacity: number) {}

  /** These describe the oldest message. */
  get ticket(): number {
    return this.field(At.ticket);
  }

  get opcode(): number {
    return this.field(At.opcode);
  }

  get length(): number {
    return this.field(At.length);
  }

  get value(): number {
    return this.field(At.value);
  }

  /** Points `sink` at room for more of the arriving message, unless that would pass the bound. */
  reserve(sink: Cursor, payload: number): boolean {
    const size = payload + (this.tail === this.arriving ? STASH_OVERHEAD : 0);
    if (this.tail - this.head + size > this.capacity) return false;
    // With twice the room, moving the contents down is rare.
    const memory = (this.memory ??= new Scratch(2 * this.capacity));
    if (this.head === this.tail || this.tail + size > memory.bytes.length) {
      if (this.head < this.tail) memory.bytes.copyWithin(0, this.head, this.tail);
      this.arriving -= this.head;
      this.tail -= this.head;
      this.head = 0;
    }
    this.tail += size;
    sink.overRange(memory, this.tail - payload, payload, undefined);
    return true;
  }

  /** The arriving message is whole. */
  commit(ticket: number, opcode: number, length: number, value: number): void {
    const { view } = this.memory as Scratch;
    view.setInt32(this.arriving + At.ticket, ticket, true);
    view.setInt32(this.arriving + At.opcode, opcode, true);
    view.setInt32(this.arriving + At.length, length, true);
    view.setInt32(this.arriving + At.value, value, true);
    this.arriving = this.tail;
    this.count++;
  }

  /** Removes the oldest message, and copies its payload to `sink`. */
  shift(sink: Cursor): void {
    const payload = isImmediate(this.opcode) ? 0 : this.length;
    sink.fill(this.memory as Scratch, this.head + STASH_OVERHEAD, payload);
    this.head += STASH_OVERHEAD + payload;
    this.count--;
  }

  private field(offset: number): number {
    return (this.memory as Scratch).view.getInt32(this.head + offset, true);
  }
}
