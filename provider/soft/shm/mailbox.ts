import { sealedSize } from '../../../ffi/libc/memfd.js';
import { Board, type LaneShape, REQUEST_LANE, RESPONSE_LANE, Slot, State } from './format.js';
import { type LanePlace, LaneReader, LaneWriter } from './lane.js';
import { Mapping } from './mapping.js';
import { acquire, fence, publish } from './ordering.js';

const WORD = Int32Array.BYTES_PER_ELEMENT;
const BOARDS_SIZE = 4096;

const slotsSize = ({ slots }: LaneShape): number => slots * Slot.size * WORD;
const laneSize = (shape: LaneShape): number => slotsSize(shape) + shape.dataSize;
const SIDE_SIZE = laneSize(REQUEST_LANE) + laneSize(RESPONSE_LANE);

export const MAILBOX_SIZE = BOARDS_SIZE + 2 * SIDE_SIZE;

/** The side that connects is 0. */
export type Side = 0 | 1;

function placeOf(producer: number, lane: 'requests' | 'responses'): LanePlace {
  const shape = lane === 'requests' ? REQUEST_LANE : RESPONSE_LANE;
  const start =
    BOARDS_SIZE + producer * SIDE_SIZE + (lane === 'requests' ? 0 : laneSize(REQUEST_LANE));
  const taken =
    (1 - producer) * Board.size +
    (lane === 'requests' ? Board.requestsTaken : Board.responsesTaken);
  const { slots, dataSize } = shape;
  return { slots, dataSize, firstSlot: start / WORD, data: start + slotsSize(shape), taken };
}

/** The memory of one connection, as one side sees it: a board and two lanes for each side. */
export class Mailbox {
  readonly memory: Mapping;
  readonly words: Int32Array;
  /** The word indexes of the boards. */
  readonly mine: number;
  readonly theirs: number;
  readonly requestsOut: LaneWriter;
  readonly responsesOut: LaneWriter;
  readonly requestsIn: LaneReader;
  readonly responsesIn: LaneReader;

  constructor(file: number, side: Side) {
    if (sealedSize(file) < MAILBOX_SIZE) throw new Error('its memory is too small, or not sealed');
    const memory = (this.memory = new Mapping(file, 0, MAILBOX_SIZE));
    this.words = memory.words;
    this.mine = side * Board.size;
    this.theirs = (1 - side) * Board.size;
    this.requestsOut = new LaneWriter(memory, placeOf(side, 'requests'));
    this.responsesOut = new LaneWriter(memory, placeOf(side, 'responses'));
    this.requestsIn = new LaneReader(memory, placeOf(1 - side, 'requests'));
    this.responsesIn = new LaneReader(memory, placeOf(1 - side, 'responses'));
  }

  tell(word: number, value: number): void {
    publish(this.words, this.mine + word, value);
  }

  hear(word: number): number {
    return acquire(this.words, this.theirs + word);
  }

  /** Whether the peer still allows us into its memory. */
  get peerIsOpen(): boolean {
    return this.hear(Board.state) === State.open;
  }

  /** Whether the peer checks, after copying from our memory, that we had not taken it back. */
  get peerChecksCopies(): boolean {
    return this.hear(Board.revision) >= 1;
  }

  /**
   * Marks the peer's memory as in use, and only then looks whether the peer still allows it. The
   * peer does the reverse, so one of us always sees the other. After `true`, `leave` must follow.
   */
  enter(mark: number): boolean {
    this.tell(Board.inUse, mark);
    fence();
    if (this.peerIsOpen) return true;
    this.leave();
    return false;
  }

  leave(): void {
    this.tell(Board.inUse, 0);
  }

  /** Says whether the peer is asleep, to one caller only. */
  claimDoorbell(): boolean {
    if (this.hear(Board.asleep) === 0) return false;
    return Atomics.exchange(this.words, this.theirs + Board.asleep, 0) !== 0;
  }
}
