import type { Arrival } from '../../contract.js';
import { Access } from '../../work.js';
import { describeAccessError } from '../access-error.js';
import { applyAtomic, ATOMIC_SIZE, atomicResultBlock, describeMisaligned } from '../atomics.js';
import { Cursor } from '../cursor.js';
import type { SoftQueuePair } from '../queue-pair.js';
import type { ReceiveQueue } from '../receive-queue.js';
import type { ConnectionMemory } from './connection-memory.js';
import { Control, PayloadLocation, Flag, Opcode, Slot } from './format.js';
import type { Peer } from './peer.js';
import { bodyOf, pieceOf, putCopy, takeReference } from './pieces.js';
import { BYTES_PER_TURN } from './requester.js';
import type { RingReader, RingWriter } from './ring.js';
import { detachedMemory, Termination, violation } from './termination.js';

/**
 * Validates and executes the peer's requests, in order. A request that must wait, for a receive or
 * for room to respond, stays in the ring.
 */
export class Responder {
  /** Whether the next request is waiting for a receive. */
  needsReceive = false;
  private readonly ring: RingReader;
  private readonly responses: RingWriter;
  private readonly receives: ReceiveQueue;
  private readonly words: Int32Array;
  private budget = 0;
  /**
   * How many more turns must ignore `Slot.acknowledged`. After a request has waited, the
   * descriptors in the ring may be so old that their acknowledgements have wrapped around.
   */
  private staleTurns = 0;
  private readonly peerRevision: number;
  /** The flags of a send that need no action here. */
  private readonly ignoredFlags: number;

  /** The `Slot.code` of the request in progress; 0 between requests. */
  private code = 0;
  private total = 0;
  private rest = 0;
  /** The request's immediate data, or the key that it invalidates. */
  private value = 0;
  private readonly memory = new Cursor();

  constructor(
    private readonly queuePair: SoftQueuePair,
    private readonly shared: ConnectionMemory,
    private readonly peer: Peer,
  ) {
    this.ring = shared.requestsIn;
    this.responses = shared.responsesOut;
    this.receives = queuePair.receives;
    this.words = shared.words;
    this.ignoredFlags = this.receives.onSolicited === undefined ? Flag.solicited : 0;
    this.peerRevision = shared.loadPeer(Control.revision);
  }

  /** Whether no request is in progress, and the next one's acknowledgement can be trusted. */
  get isBetweenRequests(): boolean {
    return this.code === 0 && this.staleTurns === 0;
  }

  /** The ticket of the descriptor that is being served. */
  get ticket(): number {
    return (this.ring.taken + 1) | 0;
  }

  /** Executes the requests in the ring, which has at least one. Returns whether it made progress. */
  serve(): boolean {
    const { ring } = this;
    let received = ring.isBatchNext ? this.receiveBatch() : 0;
    let count = received;
    if (received === 0) {
      count = ring.isReadyAt(1) ? ring.countRun() : 1;
      if (this.receives.shared && this.isSendNext()) this.receives.claim();
      received = this.receiveWhole(count);
    }
    // Whatever the peer has done may be its answer to our requests, which must complete with it.
    if (received === count && this.staleTurns === 0 && this.peerRevision >= 2) {
      this.shared.requestsOut.acknowledgedInReply(ring.peerTaken);
    } else {
      this.shared.requestsOut.pollsToSkip = 0;
      if (this.staleTurns > 0) this.staleTurns--;
    }
    const moved = received === count || this.servePieces(count - received) || received > 0;
    ring.acknowledge();
    return moved;
  }

  private isSendNext(): boolean {
    return (this.words[this.ring.slotAt(0) + Slot.code] & Opcode.mask) === Opcode.send;
  }

  /** Receives up to `limit` short sends, and returns how many. */
  private receiveWhole(limit: number): number {
    if (this.code !== 0) return 0;
    return this.completeReceives(
      this.ring.receiveSends(this.receives.ring, limit, this.ignoredFlags),
    );
  }

  private receiveBatch(): number {
    if (this.code !== 0) throw violation('a batch inside a message');
    return this.completeReceives(this.ring.receiveBatch(this.receives.ring));
  }

  private completeReceives(count: number): number {
    if (count === 0) return 0;
    this.needsReceive = false;
    this.receives.ring.complete(0);
    return count;
  }

  /** Serves up to `count` descriptors piece by piece, but no batch. Returns whether it made progress. */
  private servePieces(count: number): boolean {
    const { ring } = this;
    const end = (ring.taken + count) | 0;
    let moved = false;
    for (this.budget = BYTES_PER_TURN; this.budget > 0 && ring.taken !== end; moved = true) {
      if (ring.isBatchNext) break;
      if (!this.step(ring.slotAt(0))) {
        this.staleTurns = ring.layout.slots;
        break;
      }
      this.receiveWhole((end - ring.taken) | 0);
    }
    return moved;
  }

  private step(slot: number): boolean {
    const code = this.words[slot + Slot.code];
    if (this.code === 0 && !this.begin(slot, code)) return false;
    if (!this.memory.intact) throw this.lostMemory();
    const opcode = this.code & Opcode.mask;
    if (opcode >= Opcode.read) return this.respond();
    if (!this.placePiece(slot, code & PayloadLocation.mask)) return false;
    this.ring.advance();
    if (this.rest === 0) this.end(opcode);
    else this.ring.acknowledge();
    return true;
  }

  private begin(slot: number, code: number): boolean {
    const { words } = this;
    const opcode = code & Opcode.mask;
    const total = words[slot + Slot.total];
    if (total < 0) throw violation('a negative length');
    if (opcode === Opcode.send) {
      if (!this.beginSend(slot, code, total)) return false;
    } else if (!this.beginOther(slot, code, total)) return false;
    this.code = code;
    this.total = total;
    this.rest = opcode === Opcode.written ? 0 : total;
    return true;
  }

  private beginSend(slot: number, code: number, total: number): boolean {
    const { queuePair } = this;
    const receive = queuePair.receives.claim();
    this.needsReceive = receive === undefined;
    if (receive === undefined) return false;
    if (total > receive.length) {
      queuePair.receives.fail('local-length');
      throw new Termination('the peer sent a message longer than its receive', 'remote-responder');
    }
    if ((code & Flag.invalidate) !== 0) {
      this.value = this.words[slot + Slot.key];
      if (!queuePair.mayInvalidate(this.value)) {
        throw new Termination('the peer named a key that it may not invalidate', 'remote-access');
      }
    }
    this.memory.pointAtWork(receive);
    return true;
  }

  private beginOther(slot: number, code: number, total: number): boolean {
    const opcode = code & Opcode.mask;
    const immediate = (code & Flag.immediate) !== 0;
    if (opcode === Opcode.read) this.authorize(slot, total, Access.remoteRead);
    else if (opcode === Opcode.fetchAdd || opcode === Opcode.compareSwap) {
      return this.beginAtomic(slot, opcode, total);
    } else if (opcode === Opcode.write || (opcode === Opcode.written && immediate)) {
      this.authorize(slot, opcode === Opcode.write ? total : 0, Access.remoteWrite);
      this.needsReceive = immediate && this.queuePair.receives.claim() === undefined;
      this.value = this.words[slot + Slot.immediate];
      return !this.needsReceive;
    } else throw violation(`the unknown request ${opcode}`);
    return true;
  }

  /**
   * Executes an atomic, or returns `false` if the response ring is full. The response must be sent
   * at once, since the old value is kept in a scratch block that any other atomic would overwrite.
   */
  private beginAtomic(slot: number, opcode: number, total: number): boolean {
    if (total !== ATOMIC_SIZE) throw violation('an atomic of the wrong size');
    this.responses.refresh();
    if (this.responses.nextSlot() === -1) return false;
    this.authorize(slot, ATOMIC_SIZE, Access.remoteAtomic);
    const { view } = this.shared.memory;
    const operand = view.getBigUint64(bodyOf(slot), true);
    const swap = opcode === Opcode.compareSwap;
    const compare = swap ? view.getBigUint64(bodyOf(slot) + ATOMIC_SIZE, true) : undefined;
    const low = this.words[slot + Slot.addressLow];
    const old = low % ATOMIC_SIZE === 0 ? applyAtomic(this.memory, operand, compare) : undefined;
    if (old === undefined) {
      throw new Termination(`the peer asked for ${describeMisaligned(low)}`, 'remote-responder');
    }
    this.memory.pointAtRange(atomicResultBlock(old), 0, ATOMIC_SIZE, undefined);
    return true;
  }

  /**
   * Points `memory` at the request's target. The whole range is checked first, so that an invalid
   * request changes no byte. A zero-length request needs no valid key.
   */
  private authorize(slot: number, length: number, access: number): void {
    const { words, memory } = this;
    memory.pointAtRange(this.shared.memory, 0, 0, undefined);
    if (length === 0) return;
    const key = words[slot + Slot.key];
    const high = words[slot + Slot.addressHigh];
    const low = words[slot + Slot.addressLow];
    const error = this.queuePair.authorize(memory, key, high, low, length, access);
    if (error === undefined) return;
    throw new Termination(
      `the peer asked for ${describeAccessError(access, error)}`,
      'remote-access',
    );
  }

  private placePiece(slot: number, location: number): boolean {
    const piece = pieceOf(this.ring, slot, this.rest);
    if (location < PayloadLocation.arena) {
      this.memory.copyFrom(this.ring.memory, this.ring.find(slot, location, piece), piece);
    } else if (!takeReference(this.shared, this.peer, slot, location, this.memory, piece)) {
      return false;
    }
    this.rest -= piece;
    this.budget -= piece;
    return true;
  }

  private end(opcode: number): void {
    const { code, queuePair } = this;
    let arrival: Arrival | undefined;
    this.code = 0;
    this.memory.clear();
    if (opcode !== Opcode.send) {
      if ((code & Flag.immediate) === 0) return;
      arrival = 'write-immediate';
    } else if ((code & Flag.invalidate) !== 0) {
      arrival = 'send-invalidate';
      queuePair.invalidate(this.value);
    }
    queuePair.receives.complete(this.total, (code & Flag.solicited) !== 0, arrival, this.value);
  }

  /**
   * Sends the next piece of a response. Later requests wait, so a read never sees a later write.
   */
  private respond(): boolean {
    const { responses } = this;
    responses.refresh();
    const slot = responses.nextSlot();
    const piece =
      slot === -1 ? -1 : putCopy(responses, slot, Opcode.response, this.memory, this.rest);
    if (piece === -1) return false;
    responses.commit(slot);
    this.rest -= piece;
    this.budget -= piece;
    if (this.rest > 0) return true;
    this.code = 0;
    this.memory.clear();
    this.ring.advance();
    return true;
  }

  private lostMemory(): Termination {
    if ((this.code & Opcode.mask) !== Opcode.send) {
      return new Termination('a key was revoked while the peer was using it', 'remote-access');
    }
    this.queuePair.receives.fail('local-protection');
    return new Termination(detachedMemory().message, 'remote-responder');
  }
}
