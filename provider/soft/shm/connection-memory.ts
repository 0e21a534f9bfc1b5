import { sealedSize } from '../../../ffi/libc/memfd.js';
import {
  Control,
  Records,
  type RingShape,
  REQUEST_RING,
  RESPONSE_RING,
  Slot,
  State,
} from './format.js';
import { Mapping } from './mapping.js';
import { acquire, fence, publish } from './ordering.js';
import { type RingLayout, RingReader, RingWriter } from './ring.js';

const WORD = Int32Array.BYTES_PER_ELEMENT;
const CONTROL_BLOCKS_SIZE = 4096;

const slotsSize = ({ slots }: RingShape): number => slots * Slot.size * WORD;
const ringSize = (shape: RingShape): number => slotsSize(shape) + shape.dataSize;
const SIDE_SIZE = ringSize(REQUEST_RING) + ringSize(RESPONSE_RING);

/** The size before revision 2, and so the offset of the message rings. */
export const BASE_SIZE = CONTROL_BLOCKS_SIZE + 2 * SIDE_SIZE;

export const CONNECTION_MEMORY_SIZE = BASE_SIZE + 2 * Records.span;

/** Whether the side that made this memfd gave it message rings. */
export const hasMessageRings = (file: number): boolean =>
  sealedSize(file) >= CONNECTION_MEMORY_SIZE;

/** 0 for the side that connects, 1 for the side that accepts. */
export type Side = 0 | 1;

function layoutOf(producer: number, ring: 'requests' | 'responses'): RingLayout {
  const shape = ring === 'requests' ? REQUEST_RING : RESPONSE_RING;
  const start =
    CONTROL_BLOCKS_SIZE + producer * SIDE_SIZE + (ring === 'requests' ? 0 : ringSize(REQUEST_RING));
  const taken =
    (1 - producer) * Control.size +
    (ring === 'requests' ? Control.requestsTaken : Control.responsesTaken);
  const { slots, dataSize } = shape;
  return { slots, dataSize, firstSlot: start / WORD, data: start + slotsSize(shape), taken };
}

/**
 * The memfd that the two ends of a connection share, as one side sees it.
 *
 *     0                       4096
 *     | control 0 | control 1 | requests 0 | responses 0 | requests 1 | responses 1 |
 *     | messages 0 | messages 1 |
 *
 * Each side writes the control block and the three rings that have its number.
 */
export class ConnectionMemory {
  readonly memory: Mapping;
  readonly words: Int32Array;
  /** The word index of our control block. */
  readonly ownControl: number;
  /** The word index of the peer's control block. */
  readonly peerControl: number;
  readonly requestsOut: RingWriter;
  readonly responsesOut: RingWriter;
  readonly requestsIn: RingReader;
  readonly responsesIn: RingReader;
  /** A reference count: one for the connection, and one for its open message ring. */
  private holders = 1;

  constructor(
    file: number,
    readonly side: Side,
  ) {
    if (sealedSize(file) < BASE_SIZE) throw new Error('its memory is too small, or not sealed');
    const size = hasMessageRings(file) ? CONNECTION_MEMORY_SIZE : BASE_SIZE;
    const memory = (this.memory = new Mapping(file, 0, size));
    this.words = memory.words;
    this.ownControl = side * Control.size;
    this.peerControl = (1 - side) * Control.size;
    this.requestsOut = new RingWriter(memory, layoutOf(side, 'requests'));
    this.responsesOut = new RingWriter(memory, layoutOf(side, 'responses'));
    this.requestsIn = new RingReader(memory, layoutOf(1 - side, 'requests'));
    this.responsesIn = new RingReader(memory, layoutOf(1 - side, 'responses'));
  }

  retain(): void {
    this.holders++;
  }

  release(): void {
    if (--this.holders === 0) this.memory.unmap();
  }

  /** Whether both sides have mapped the message rings. */
  get hasMessageRings(): boolean {
    return this.memory.bytes.length > BASE_SIZE && this.loadPeer(Control.revision) >= 2;
  }

  /** Returns the byte offset of the message ring that a side writes. */
  messageRingOf(producer: number): number {
    return BASE_SIZE + producer * Records.span;
  }

  /** Writes a word of our control block, with release ordering. */
  store(word: number, value: number): void {
    publish(this.words, this.ownControl + word, value);
  }

  /** Reads a word of the peer's control block, with acquire ordering. */
  loadPeer(word: number): number {
    return acquire(this.words, this.peerControl + word);
  }

  /** Whether the peer has not closed or broken the connection, so that we may access its memory. */
  get peerIsOpen(): boolean {
    return this.loadPeer(Control.state) === State.open;
  }

  /**
   * Whether the peer checks, after copying from our memory, that its access had not been revoked.
   */
  get peerChecksCopies(): boolean {
    return this.loadPeer(Control.revision) >= 1;
  }

  /**
   * Announces a direct write to the peer's memory: stores `mark` in our `Control.inUse`, fences,
   * and checks that the peer is still open. A revoking peer stores its change and then loads the
   * mark (Dekker's pattern), so at least one side sees the other. If this returns `true`, the
   * caller must call `endWrite`.
   */
  beginWrite(mark: number): boolean {
    this.store(Control.inUse, mark);
    fence();
    if (this.peerIsOpen) return true;
    this.endWrite();
    return false;
  }

  endWrite(): void {
    this.store(Control.inUse, 0);
  }

  /**
   * Atomically clears the peer's `asleep` flag. Returns whether it was set, in which case the
   * caller must ring the doorbell.
   */
  claimDoorbell(): boolean {
    if (this.loadPeer(Control.asleep) === 0) return false;
    return Atomics.exchange(this.words, this.peerControl + Control.asleep, 0) !== 0;
  }
}
