import { Scratch } from '../../../ffi/memory/memory.js';
import type { Cursor } from '../cursor.js';
import { isImmediate } from './wire.js';

/** The size of a buffered message's header. */
export const UNEXPECTED_OVERHEAD = 16;

/**
 * How many bytes a peer may send without credit. The limit is higher if we use an SRQ (`shared`),
 * which gives no credit in advance.
 */
export function unexpectedCapacity(shared: boolean): number {
  return shared ? 1 << 18 : 1 << 13;
}

const At = { ticket: 0, opcode: 4, length: 8, value: 12 };

/**
 * Holds the messages that arrived before their receives were posted, oldest first. Its memory is
 * allocated on first use.
 *
 *     head                                    arriving                  tail
 *     | header | payload | header | payload   | header | payload so far |
 *
 *     header:  | ticket | opcode | length | immediate data or invalidated key |
 */
export class UnexpectedBuffer {
  /** The number of complete messages. One more may be arriving behind them. */
  count = 0;
  private memory: Scratch | undefined = undefined;
  private head = 0;
  /** The offset of the arriving message's header. */
  private arriving = 0;
  /** The end of the space reserved so far for the arriving message. */
  private tail = 0;

  constructor(private readonly capacity: number) {}

  /** The oldest message's ticket (sequence number). */
  get ticket(): number {
    return this.field(At.ticket);
  }

  /** The oldest message's opcode. */
  get opcode(): number {
    return this.field(At.opcode);
  }

  /** The oldest message's length. */
  get length(): number {
    return this.field(At.length);
  }

  /** The oldest message's immediate data or invalidated key. */
  get value(): number {
    return this.field(At.value);
  }

  /**
   * Points `sink` at space for more of the arriving message. Returns `false` if that would exceed
   * the capacity.
   */
  reserve(sink: Cursor, payload: number): boolean {
    const size = payload + (this.tail === this.arriving ? UNEXPECTED_OVERHEAD : 0);
    if (this.tail - this.head + size > this.capacity) return false;
    // Twice the capacity is allocated, so that compaction is rare.
    const memory = (this.memory ??= new Scratch(2 * this.capacity));
    if (this.head === this.tail || this.tail + size > memory.bytes.length) {
      if (this.head < this.tail) memory.bytes.copyWithin(0, this.head, this.tail);
      this.arriving -= this.head;
      this.tail -= this.head;
      this.head = 0;
    }
    this.tail += size;
    sink.pointAtRange(memory, this.tail - payload, payload, undefined);
    return true;
  }

  /** Completes the arriving message by writing its header. */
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
    sink.copyFrom(this.memory as Scratch, this.head + UNEXPECTED_OVERHEAD, payload);
    this.head += UNEXPECTED_OVERHEAD + payload;
    this.count--;
  }

  private field(offset: number): number {
    return (this.memory as Scratch).view.getInt32(this.head + offset, true);
  }
}
