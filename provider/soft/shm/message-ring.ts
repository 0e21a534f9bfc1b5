/**
 * A connection's two rings of variable-length records, one for each direction.
 *
 *                     taken                  sent        size
 *     ring    | free  | record | record      | free      | overrun |
 *
 *             0        4        6      8
 *     record  | ticket | length | kind | body | padding to a cache line |
 *
 * The indexes count bytes. A record's ticket is its index plus 1, and is written last, so a short
 * record costs the consumer one cache miss. No record wraps: one that starts near the end runs on
 * into the overrun area, and the next starts at offset 0.
 */
import { nextMicrotask } from '../../../runtime/timers.js';
import { NoRecord, type MessageRing } from '../../message-ring.js';
import { serialDiff } from '../serial.js';
import type { ConnectionMemory } from './connection-memory.js';
import { Control, Records } from './format.js';
import { acquire, fence, publish, spinUntil } from './ordering.js';
import { violation } from './termination.js';

/** What a message ring needs of its connection. */
export interface RingOwner {
  /** Fences, and rings the doorbell if the peer is asleep. */
  ringIfAsleep(): void;
  /** Like `ringIfAsleep`, but the fence and a second check are left to the next poll. */
  ringWithoutFence(): void;
  startPolling(): void;
}

const NONE = -1;
/** The bytes of lazily committed records that the consumer sees at once. */
const BATCH_SIZE = 4096;
/** A few microseconds: several round trips between cores that share no cache. */
const SPIN_POLLS = 4096;

/** Returns the index that follows a record at `index`. */
function indexAfter(index: number, length: number): number {
  const span = (length + Records.header + Records.line - 1) & -Records.line;
  const rest = Records.size - (index & Records.mask);
  return (index + (span < rest ? span : rest)) | 0;
}

export class ShmMessageRing implements MessageRing {
  readonly bytes: Uint8Array;
  readonly view: DataView;
  sent = 0;
  kind = 0;
  length = 0;
  wasIdle = false;
  private readonly words: Int32Array;
  /** The byte offsets of the two rings. */
  private readonly outgoing: number;
  private readonly incoming: number;
  /** The word index of the reserved record, and its first two words. */
  private reserved = NONE;
  private reservedTicket = 0;
  private reservedHeader = 0;
  /**
   * The word index of the first record of a batch, whose ticket is written last. Otherwise the
   * consumer would poll each cache line while we are writing it.
   */
  private withheld = NONE;
  private withheldTicket = 0;
  private secondTicket = 0;
  private isFenceOwed = false;
  /** The peer's consumer index, as last read. It is read only when room is short. */
  private freed = 0;
  private wantsRoom = false;
  private taken = 0;
  /** The index that follows the record of the last `awaitRecord`. */
  private afterAwaited = 0;
  private isAckOwed = false;
  /** The value of `taken` at the last check of the peer's `wantsRoom`. */
  private takenAtRoomCheck = 0;
  private isStopped = false;
  private isClosed = false;

  constructor(
    private readonly shared: ConnectionMemory,
    private readonly owner: RingOwner,
    private readonly onReady: () => void,
  ) {
    ({ bytes: this.bytes, view: this.view, words: this.words } = shared.memory);
    this.outgoing = shared.messageRingOf(shared.side);
    this.incoming = shared.messageRingOf(1 - shared.side);
    shared.retain();
  }

  peerTaken(): number {
    if (this.isClosed) return this.freed;
    const taken = this.shared.loadPeer(Control.messagesTaken);
    // An impossible index frees nothing, so it stalls only the peer that wrote it.
    const isPossible = serialDiff(taken, this.freed) >= 0 && serialDiff(this.sent, taken) >= 0;
    return isPossible ? (this.freed = taken) : this.freed;
  }

  fits(length: number): boolean {
    return this.reaches(indexAfter(this.sent, length));
  }

  /** Whether the ring is free up to `end`, and so is the cache line at `end`, which `reserve` may clear. */
  private reaches(end: number): boolean {
    if (this.isStopped) return false;
    if (serialDiff(end, this.freed) < Records.size) return true;
    if (serialDiff(end, this.peerTaken()) < Records.size) return true;
    if (!this.wantsRoom) this.shared.store(Control.wantsRoom, 1);
    this.wantsRoom = true;
    this.owner.startPolling();
    return false;
  }

  reserve(kind: number, length: number): number {
    const { sent, words, outgoing } = this;
    const end = indexAfter(sent, length);
    if ((((end - this.freed) | 0) >= Records.size || this.isStopped) && !this.reaches(end))
      return NONE;
    if (this.reserved !== NONE) this.publishReserved();
    // An old body may hold the next ticket by chance. Only then is that cache line written.
    const following = (outgoing + (end & Records.mask)) >> 2;
    if (words[following] === (end | 1)) words[following] = 0;
    const at = outgoing + (sent & Records.mask);
    // This takes the record's last cache line early. The consumer polls the first, which is written late.
    words[(at + length + 4) >> 2] = 0;
    this.reserved = at >> 2;
    this.reservedHeader = length | (kind << 16);
    this.reservedTicket = sent | 1;
    this.sent = end;
    return at + Records.header;
  }

  commit(): void {
    const hasPublished = this.publishReserved();
    if (this.withheld !== NONE) this.publishWithheld();
    if (hasPublished || this.isFenceOwed) this.owner.ringIfAsleep();
    this.isFenceOwed = false;
  }

  commitLazily(): void {
    if (this.reserved === NONE) return;
    if (this.withheld === NONE) {
      this.words[this.reserved + 1] = this.reservedHeader;
      this.withheld = this.reserved;
      this.withheldTicket = this.reservedTicket;
      this.secondTicket = this.sent | 1;
      this.reserved = NONE;
      this.owner.startPolling();
    } else {
      if (this.reservedTicket === this.secondTicket) this.prefetch();
      this.publishReserved();
    }
    if (((this.sent - this.withheldTicket) | 0) >= BATCH_SIZE) this.publishWithheld();
  }

  /**
   * Takes the rest of a batch's cache lines from the consumer, by a store to each. In this tight
   * loop the misses overlap; spread over the sends they would not.
   */
  private prefetch(): void {
    const { words, outgoing } = this;
    const end = (this.withheldTicket - 1 + BATCH_SIZE) | 0;
    if (serialDiff(end, this.freed) >= (Records.size as number)) return;
    for (let index = this.sent; serialDiff(end, index) > 0; index = (index + Records.line) | 0) {
      words[((outgoing + (index & Records.mask)) >> 2) + 1] = 0;
    }
  }

  private publishWithheld(): void {
    publish(this.words, this.withheld, this.withheldTicket);
    this.withheld = NONE;
    this.isFenceOwed = true;
    this.owner.ringWithoutFence();
  }

  private publishReserved(): boolean {
    const { words, reserved } = this;
    if (reserved === NONE) return false;
    words[(reserved + 1) | 0] = this.reservedHeader;
    publish(words, reserved, this.reservedTicket);
    this.reserved = NONE;
    // A reply is likely, and polling for it saves the peer a doorbell.
    this.owner.startPolling();
    return true;
  }

  /** One poll by the connection. Returns whether it called `onReady`. */
  poll(): boolean {
    if (this.isClosed) return false;
    if (this.withheld !== NONE) this.publishWithheld();
    if (this.isAckOwed) this.acknowledge();
    const { taken } = this;
    const hasRecord =
      acquire(this.words, (this.incoming + (taken & Records.mask)) >> 2) === (taken | 1);
    if (!(this.wantsRoom && this.hasGainedRoom()) && !hasRecord) {
      this.wasIdle = true;
      return false;
    }
    this.onReady();
    return true;
  }

  private hasGainedRoom(): boolean {
    // Waiting for half of the ring keeps the two sides off each other's cache lines.
    if (serialDiff(this.sent, this.peerTaken()) > Records.size / 2) return false;
    this.wantsRoom = false;
    this.shared.store(Control.wantsRoom, 0);
    return true;
  }

  spin(): boolean {
    if (this.isClosed || this.withheld !== NONE) return false;
    const { taken } = this;
    this.wasIdle = true;
    const at = this.incoming + (taken & Records.mask);
    return spinUntil(this.words, at >> 2, taken | 1, SPIN_POLLS);
  }

  awaitRecord(kind: number, length: number): number {
    if (this.isClosed || this.withheld !== NONE) return NoRecord.none;
    // This also keeps the connection polled, so that a poll acknowledges the record.
    this.acknowledge();
    const { taken, words } = this;
    const at = (this.incoming + (taken & Records.mask)) | 0;
    const header = length | (kind << 16);
    this.afterAwaited = indexAfter(taken, length);
    this.wasIdle = true;
    if (!spinUntil(words, at >> 2, taken | 1, SPIN_POLLS)) return NoRecord.none;
    return words[((at >> 2) + 1) | 0] === header ? (at + Records.header) | 0 : NoRecord.other;
  }

  skip(): void {
    this.taken = this.afterAwaited;
    this.isAckOwed = true;
  }

  next(): number {
    if (this.isClosed) return NONE;
    const { taken, words } = this;
    const at = this.incoming + (taken & Records.mask);
    if (acquire(words, at >> 2) !== (taken | 1)) return NONE;
    const header = words[(at >> 2) + 1];
    const length = (this.length = header & 0xffff);
    if (length > Records.maxBody) throw violation('a record of an impossible length');
    this.kind = header >>> 16;
    this.taken = indexAfter(taken, length);
    return at + Records.header;
  }

  acknowledge(): void {
    if (this.isClosed) return;
    this.shared.store(Control.messagesTaken, this.taken);
    this.isAckOwed = false;
    this.wasIdle = false;
    if (serialDiff(this.taken, this.takenAtRoomCheck) >= Records.size / 4) this.wakeBlockedPeer();
    // An armed connection has no doorbell for the records that are left.
    this.owner.startPolling();
  }

  /**
   * A peer sleeps for room only if it sees more than half of the ring unread, and it sees at least
   * `takenAtRoomCheck`. So a check after each quarter always finds it.
   */
  private wakeBlockedPeer(): void {
    this.takenAtRoomCheck = this.taken;
    fence();
    if (this.shared.loadPeer(Control.wantsRoom) !== 0) this.owner.ringIfAsleep();
  }

  trim(): boolean {
    if (this.isClosed) return true;
    if (this.peerTaken() !== this.sent) return false;
    this.shared.memory.discard(this.outgoing, Records.span);
    return true;
  }

  /** The connection has ended, so the peer must see no further record. */
  stopSending(): void {
    this.isStopped = true;
    this.reserved = this.withheld = NONE;
  }

  close(): void {
    if (this.isClosed) return;
    this.peerTaken();
    this.isClosed = true;
    this.stopSending();
    // A caller up the stack may still be reading a record.
    nextMicrotask(() => this.shared.release());
  }
}
