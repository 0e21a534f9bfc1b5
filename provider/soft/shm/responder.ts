import { copyShort } from '../../../ffi/memory/copy.js';
import type { Arrival } from '../../contract.js';
import { Access } from '../../work.js';
import { applyAtomic, ATOMIC_SIZE, blockOf, describeMisaligned } from '../atomics.js';
import { Cursor } from '../cursor.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { describeRefused } from '../refusal.js';
import type { SoftRegistration } from '../registration.js';
import { Carrier, Flag, Opcode, Slot } from './format.js';
import type { LaneReader, LaneWriter } from './lane.js';
import type { Mailbox } from './mailbox.js';
import type { Peer } from './peer.js';
import { bodyOf, pieceOf, putCopy, takeCopy, takeReference } from './pieces.js';
import { BYTES_PER_TURN } from './requester.js';
import { detachedMemory, Stop, violation } from './stop.js';

/** Bounds the descriptors of one turn, as `BYTES_PER_TURN` does the bytes. */
const DESCRIPTOR_COST = BYTES_PER_TURN / 256;

/** Checks each of the peer's requests, and does what it says. One that must wait stays in its lane. */
export class Responder {
  /** Whether the next request is waiting for a receive. */
  starved = false;
  private readonly lane: LaneReader;
  private readonly answers: LaneWriter;
  private readonly words: Int32Array;
  private budget = 0;

  /** The request that is under way: its code is 0 between requests. */
  private code = 0;
  private total = 0;
  private rest = 0;
  private value = 0;
  private readonly memory = new Cursor();

  constructor(
    private readonly queuePair: SoftQueuePair,
    private readonly mailbox: Mailbox,
    private readonly peer: Peer,
  ) {
    this.lane = mailbox.requestsIn;
    this.answers = mailbox.responsesOut;
    this.words = mailbox.words;
  }

  /** The ticket of the descriptor that is being served. */
  get ticket(): number {
    return (this.lane.taken + 1) | 0;
  }

  /** Serves what has come, and says whether anything moved. */
  serve(): boolean {
    const slot = this.lane.peek();
    return slot !== -1 && this.serveFrom(slot);
  }

  private serveFrom(slot: number): boolean {
    const { lane } = this;
    this.budget = BYTES_PER_TURN;
    while (slot !== -1 && this.budget > 0 && (this.receiveSmall(slot) || this.step(slot))) {
      this.budget -= DESCRIPTOR_COST;
      slot = lane.peek();
    }
    lane.acknowledge();
    return this.budget < BYTES_PER_TURN;
  }

  /** A short cut for a plain send that fits its descriptor. It leaves anything unusual to `step`. */
  private receiveSmall(slot: number): boolean {
    const { words } = this;
    const length = words[slot + Slot.total];
    if (words[slot + Slot.code] !== (Opcode.send | Carrier.inline) || this.code !== 0) return false;
    if (length <= 0 || length > Slot.inlineSize || length !== words[slot + Slot.piece])
      return false;
    const { receives } = this.queuePair;
    const receive = receives.claim();
    if (receive === undefined || receive.spanCount !== 1 || length > receive.length) return false;
    const span = receive.firstSpan;
    const sink = span.registration as SoftRegistration;
    if (sink.bytes.length === 0) return false;
    copyShort(sink.view, span.offset, this.mailbox.memory.view, (slot + Slot.body) * 4, length);
    this.starved = false;
    this.lane.advance();
    receives.complete(length, false, undefined, 0);
    return true;
  }

  private step(slot: number): boolean {
    const code = this.words[slot + Slot.code];
    if (this.code === 0 && !this.begin(slot, code)) return false;
    if (!this.memory.intact) throw this.lostMemory();
    const opcode = this.code & Opcode.mask;
    if (opcode >= Opcode.read) return this.answer();
    if (!this.place(slot, code & Carrier.mask)) return false;
    this.lane.advance();
    if (this.rest === 0) this.end(opcode);
    else this.lane.acknowledge();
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
    this.starved = receive === undefined;
    if (receive === undefined) return false;
    if (total > receive.length) {
      queuePair.receives.fail('local-length');
      throw new Stop('the peer sent a message longer than its receive', 'remote-responder');
    }
    if ((code & Flag.invalidate) !== 0) {
      this.value = this.words[slot + Slot.key];
      if (!queuePair.mayInvalidate(this.value)) {
        throw new Stop('the peer named a key that it may not invalidate', 'remote-access');
      }
    }
    this.memory.overWork(receive);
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
      this.starved = immediate && this.queuePair.receives.claim() === undefined;
      this.value = this.words[slot + Slot.immediate];
      return !this.starved;
    } else throw violation(`the unknown request ${opcode}`);
    return true;
  }

  /** Waits for room first, since its result is kept where the next atomic would overwrite it. */
  private beginAtomic(slot: number, opcode: number, total: number): boolean {
    if (total !== ATOMIC_SIZE) throw violation('an atomic of the wrong size');
    this.answers.refresh();
    if (this.answers.nextSlot() === -1) return false;
    this.authorize(slot, ATOMIC_SIZE, Access.remoteAtomic);
    const { view } = this.mailbox.memory;
    const operand = view.getBigUint64(bodyOf(slot), true);
    const swap = opcode === Opcode.compareSwap;
    const compare = swap ? view.getBigUint64(bodyOf(slot) + ATOMIC_SIZE, true) : undefined;
    const low = this.words[slot + Slot.addressLow];
    const old = low % ATOMIC_SIZE === 0 ? applyAtomic(this.memory, operand, compare) : undefined;
    if (old === undefined) {
      throw new Stop(`the peer asked for ${describeMisaligned(low)}`, 'remote-responder');
    }
    this.memory.overRange(blockOf(old), 0, ATOMIC_SIZE, undefined);
    return true;
  }

  /** Checks the whole range, so that a bad request changes no byte. An empty one needs no key. */
  private authorize(slot: number, length: number, access: number): void {
    const { words, memory } = this;
    memory.overRange(this.mailbox.memory, 0, 0, undefined);
    if (length === 0) return;
    const key = words[slot + Slot.key];
    const high = words[slot + Slot.addressHigh];
    const low = words[slot + Slot.addressLow];
    const refusal = this.queuePair.authorize(memory, key, high, low, length, access);
    if (refusal === undefined) return;
    throw new Stop(`the peer asked for ${describeRefused(access, refusal)}`, 'remote-access');
  }

  private place(slot: number, carrier: number): boolean {
    const piece = pieceOf(this.lane, slot, this.rest);
    if (carrier < Carrier.arena) takeCopy(this.lane, slot, carrier, this.memory, piece);
    else if (!takeReference(this.mailbox, this.peer, slot, carrier, this.memory, piece))
      return false;
    this.rest -= piece;
    this.budget -= piece;
    return true;
  }

  private end(opcode: number): void {
    const { code, queuePair } = this;
    let arrival: Arrival | undefined;
    this.code = 0;
    if (opcode !== Opcode.send) {
      if ((code & Flag.immediate) === 0) return;
      arrival = 'write-immediate';
    } else if ((code & Flag.invalidate) !== 0) {
      arrival = 'send-invalidate';
      queuePair.invalidate(this.value);
    }
    queuePair.receives.complete(this.total, (code & Flag.solicited) !== 0, arrival, this.value);
  }

  /** Sends the next piece of an answer. Later requests wait, so a read never sees a later write. */
  private answer(): boolean {
    const { answers } = this;
    answers.refresh();
    const slot = answers.nextSlot();
    const piece =
      slot === -1 ? -1 : putCopy(answers, slot, Opcode.response, this.memory, this.rest);
    if (piece === -1) return false;
    answers.commit(slot);
    this.rest -= piece;
    this.budget -= piece;
    if (this.rest > 0) return true;
    this.code = 0;
    this.lane.advance();
    return true;
  }

  private lostMemory(): Stop {
    if ((this.code & Opcode.mask) !== Opcode.send) {
      return new Stop('a key was revoked while the peer was using it', 'remote-access');
    }
    this.queuePair.receives.fail('local-protection');
    return new Stop(detachedMemory().message, 'remote-responder');
  }
}
