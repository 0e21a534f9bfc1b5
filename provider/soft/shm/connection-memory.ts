import { sealedSize } from '../../../ffi/libc/memfd.js';
import { Control, type RingShape, REQUEST_RING, RESPONSE_RING, Slot, State } from './format.js';
import { Mapping } from './mapping.js';
import { acquire, fence, publish } from './ordering.js';
import { type RingLayout, RingReader, RingWriter } from './ring.js';

const WORD = Int32Array.BYTES_PER_ELEMENT;
const CONTROL_BLOCKS_SIZE = 4096;

const slotsSize = ({ slots }: RingShape): number => slots * Slot.size * WORD;
const ringSize = (shape: RingShape): number => slotsSize(shape) + shape.dataSize;
const SIDE_SIZE = ringSize(REQUEST_RING) + ringSize(RESPONSE_RING);

export const CONNECTION_MEMORY_SIZE = CONTROL_BLOCKS_SIZE + 2 * SIDE_SIZE;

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
 *
 * Each side writes the control block and the two rings that have its number.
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

  constructor(file: number, side: Side) {
    if (sealedSize(file) < CONNECTION_MEMORY_SIZE) {
      throw new Error('its memory is too small, or not sealed');
    }
    const memory = (this.memory = new Mapping(file, 0, CONNECTION_MEMORY_SIZE));
    this.words = memory.words;
    this.ownControl = side * Control.size;
    this.peerControl = (1 - side) * Control.size;
    this.requestsOut = new RingWriter(memory, layoutOf(side, 'requests'));
    this.responsesOut = new RingWriter(memory, layoutOf(side, 'responses'));
    this.requestsIn = new RingReader(memory, layoutOf(1 - side, 'requests'));
    this.responsesIn = new RingReader(memory, layoutOf(1 - side, 'responses'));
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
