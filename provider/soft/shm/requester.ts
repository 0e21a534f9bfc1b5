import { copyShort } from '../../../ffi/memory/copy.js';
import { WorkFlag, type WorkRequest } from '../../work.js';
import { ATOMIC_SIZE } from '../atomics.js';
import { Cursor } from '../cursor.js';
import type { SoftRegistration } from '../registration.js';
import type { RequestQueue } from '../request-queue.js';
import type { Arena } from './arena.js';
import { Carrier, Flag, MAX_PIECE, Opcode, Slot } from './format.js';
import type { LaneReader, LaneWriter } from './lane.js';
import type { Mailbox } from './mailbox.js';
import { OneSided } from './one-sided.js';
import type { Peer } from './peer.js';
import { bodyOf, pieceOf, putCopy, putReference, takeCopy } from './pieces.js';
import { detachedMemory, type Stop, violation } from './stop.js';

/** How many bytes one call copies before it lets the rest of the thread have a turn. */
export const BYTES_PER_TURN = 2 * MAX_PIECE;

const NO_SLOT = -1;

function flagsOf({ flags }: WorkRequest): number {
  if (flags === 0) return 0;
  return (
    ((flags & WorkFlag.solicited) === 0 ? 0 : Flag.solicited) |
    ((flags & WorkFlag.immediate) === 0 ? 0 : Flag.immediate) |
    ((flags & WorkFlag.invalidate) === 0 ? 0 : Flag.invalidate)
  );
}

/** Carries out one side's requests, in order: by itself where it can, else through the peer. */
export class Requester {
  private readonly lane: LaneWriter;
  private readonly answers: LaneReader;
  private readonly oneSided: OneSided;

  /** The request that is under way, how much of it has gone, and its slot if it is one-sided. */
  private current: WorkRequest | undefined = undefined;
  private readonly local = new Cursor();
  private done = 0;
  private keySlot = NO_SLOT;
  /** Whether only its immediate data is left to send. */
  private placed = false;
  private budget = 0;
  /** Whether a descriptor that is not acknowledged may point into our process. */
  private offeredPulls = false;

  private readonly answerSink = new Cursor();
  private answered = 0;

  constructor(
    private readonly requests: RequestQueue,
    private readonly mailbox: Mailbox,
    private readonly arena: Arena,
    peer: Peer,
  ) {
    this.lane = mailbox.requestsOut;
    this.answers = mailbox.responsesIn;
    this.oneSided = new OneSided(mailbox, peer);
  }

  /** Whether there is anything to look out for. */
  get busy(): boolean {
    const { lane, requests } = this;
    return lane.sent !== lane.taken || requests.hasWaiting || requests.awaitedAnswer !== undefined;
  }

  /** Takes in acknowledgements and answers, and says whether there were any. */
  collect(): boolean {
    // In this order, so that the answer to each acknowledged read is seen.
    const acknowledged = this.lane.refresh();
    const answered = this.requests.awaitedAnswer !== undefined && this.takeAnswers();
    if (acknowledged && this.offeredPulls) this.checkPulled();
    if (acknowledged) this.requests.placed(this.lane.taken);
    return acknowledged || answered;
  }

  /** The peer cannot tell that a buffer was detached before it pulled from it, so we check after. */
  private checkPulled(): void {
    if (this.requests.hasDetached) throw this.lostMemory();
    this.offeredPulls = this.lane.taken !== this.lane.sent;
  }

  /** Starts what can be started, and says whether anything moved. */
  pump(): boolean {
    const moved = this.current === undefined && this.sendSmall();
    if (!this.requests.hasWaiting || this.lane.nextSlot() === -1) return moved;
    return this.pumpAny() || moved;
  }

  /** A short cut for plain sends that fit a descriptor. It leaves anything unusual to `pumpAny`. */
  private sendSmall(): boolean {
    const { lane, requests } = this;
    const { words, view } = lane.memory;
    const { sent } = lane;
    const first = lane.nextSlot();
    for (let request; (request = requests.next()) !== undefined;) {
      const { length } = request;
      if (request.operation !== 'send' || request.flags !== 0) break;
      if (request.spanCount !== 1 || length > Slot.inlineSize) break;
      const span = request.firstSpan;
      const source = span.registration as SoftRegistration;
      const slot = lane.nextSlot();
      if (slot === -1 || source.bytes.length === 0) break;
      copyShort(view, (slot + Slot.body) * 4, source.view, span.offset, length);
      words[slot + Slot.code] = Opcode.send | Carrier.inline;
      words[slot + Slot.total] = words[slot + Slot.piece] = length;
      const ticket = lane.count();
      if (slot !== first) lane.show(slot, ticket);
      requests.start(request, ticket);
    }
    if (lane.sent === sent) return false;
    // The first is shown last: a consumer at our heels would fight us for each cache line.
    lane.show(first, (sent + 1) | 0);
    return true;
  }

  private pumpAny(): boolean {
    let moved = false;
    for (this.budget = BYTES_PER_TURN; this.budget > 0; moved = true) {
      const request = this.current ?? this.begin();
      if (request === undefined) break;
      if (!this.local.intact) throw this.lostMemory();
      const went = this.keySlot === NO_SLOT ? this.ask(request) : this.act(request);
      if (!went) break;
    }
    return moved;
  }

  /** Makes a request that is only partly sent one that a failure can name. */
  cutShort(): void {
    if (this.current !== undefined) this.finish(this.current, (this.lane.sent + 1) | 0);
  }

  private begin(): WorkRequest | undefined {
    const request = this.requests.next();
    if (request === undefined) return undefined;
    const mayAct = request.operation !== 'send' && request.length > 0;
    this.current = request;
    this.placed = false;
    this.restart(request, mayAct ? this.oneSided.find(request) : NO_SLOT);
    return request;
  }

  private restart(request: WorkRequest, keySlot: number): void {
    this.local.overWork(request);
    this.done = 0;
    this.keySlot = keySlot;
  }

  private finish(request: WorkRequest, ticket: number): void {
    this.current = undefined;
    this.requests.start(request, ticket);
  }

  /** Moves a piece with no help. It must not overtake what the peer has yet to do. */
  private act(request: WorkRequest): boolean {
    const { lane, requests } = this;
    if (lane.sent !== lane.taken || requests.awaitedAnswer !== undefined) return false;
    const piece = this.oneSided.step(request, this.keySlot, this.local, this.done);
    if (piece === -1) {
      this.restart(request, NO_SLOT);
      return true;
    }
    this.done += piece;
    this.budget -= piece;
    if (this.done < request.length) return true;
    if ((request.flags & WorkFlag.immediate) !== 0) {
      this.placed = true;
      this.keySlot = NO_SLOT;
      return true;
    }
    this.finish(request, lane.sent);
    if (request.operation === 'write') requests.placed(lane.sent);
    else requests.answered();
    return true;
  }

  /** Puts one descriptor in the lane. */
  private ask(request: WorkRequest): boolean {
    const { lane } = this;
    const slot = lane.nextSlot();
    if (slot === -1) return false;
    const { operation, length } = request;
    const carries = operation === 'send' || (operation === 'write' && !this.placed);
    if (!carries) this.describe(request, slot);
    else if (!this.carry(request, slot)) return false;
    const { words } = lane.memory;
    words[slot + Slot.total] = length;
    words[slot + Slot.key] = request.remoteKey;
    if (operation !== 'send') {
      words[slot + Slot.addressLow] = request.remoteAddressLow;
      words[slot + Slot.addressHigh] = request.remoteAddressHigh;
      words[slot + Slot.immediate] = request.immediate;
    }
    lane.commit(slot);
    if (!carries || this.done === length) this.finish(request, lane.sent);
    return true;
  }

  private carry(request: WorkRequest, slot: number): boolean {
    const { local } = this;
    const code = (request.operation === 'send' ? Opcode.send : Opcode.write) | flagsOf(request);
    let piece = putReference(this.mailbox, this.arena, slot, code, local);
    if (piece === -1) piece = putCopy(this.lane, slot, code, local, request.length - this.done);
    if (piece === -1) return false;
    const carrier = this.lane.memory.words[slot + Slot.code] & Carrier.mask;
    if (carrier === Carrier.process) this.offeredPulls = true;
    this.done += piece;
    return true;
  }

  private describe(request: WorkRequest, slot: number): void {
    const { words, view } = this.lane.memory;
    const { operation } = request;
    words[slot + Slot.piece] = 0;
    if (operation === 'write') words[slot + Slot.code] = Opcode.written | flagsOf(request);
    else if (operation === 'read') words[slot + Slot.code] = Opcode.read;
    else {
      words[slot + Slot.code] = operation === 'fetch-add' ? Opcode.fetchAdd : Opcode.compareSwap;
      view.setBigUint64(bodyOf(slot), request.operand, true);
      view.setBigUint64(bodyOf(slot) + ATOMIC_SIZE, request.compare, true);
    }
  }

  private takeAnswers(): boolean {
    const { answers, answerSink, requests } = this;
    let count = 0;
    for (; count < answers.place.slots; count++) {
      const request = requests.awaitedAnswer;
      const slot = request === undefined ? -1 : answers.peek();
      if (request === undefined || slot === -1) break;
      const code = answers.memory.words[slot + Slot.code];
      if ((code & Opcode.mask) !== Opcode.response)
        throw violation('a request among its responses');
      if (this.answered === 0) answerSink.overWork(request);
      if (!answerSink.intact) throw this.lostMemory();
      const piece = pieceOf(answers, slot, request.length - this.answered);
      takeCopy(answers, slot, code & Carrier.mask, answerSink, piece);
      answers.advance();
      answers.acknowledge();
      this.answered += piece;
      if (this.answered < request.length) continue;
      this.answered = 0;
      requests.answered();
    }
    return count > 0;
  }

  private lostMemory(): Stop {
    this.cutShort();
    this.requests.failDetached();
    return detachedMemory();
  }
}
