import { WorkFlag, type WorkRequest } from '../../work.js';
import { ATOMIC_SIZE } from '../atomics.js';
import { Cursor } from '../cursor.js';
import type { RequestQueue } from '../request-queue.js';
import type { Arena } from './arena.js';
import type { ConnectionMemory } from './connection-memory.js';
import { Control, PayloadLocation, Flag, MAX_PIECE, Opcode, Slot } from './format.js';
import { createOneSided, type OneSided } from './one-sided.js';
import type { Peer } from './peer.js';
import { bodyOf, pieceOf, putCopy, putReference } from './pieces.js';
import { isShortSend, type RingReader, type RingWriter } from './ring.js';
import { detachedMemory, type Termination, violation } from './termination.js';

/** How many bytes the requester, or the responder, may copy before it returns to the engine. */
export const BYTES_PER_TURN = 2 * MAX_PIECE;

const NO_SLOT = -1;

function flagsOf({ flags }: WorkRequest): number {
  return (
    ((flags & WorkFlag.solicited) === 0 ? 0 : Flag.solicited) |
    ((flags & WorkFlag.immediate) === 0 ? 0 : Flag.immediate) |
    ((flags & WorkFlag.invalidate) === 0 ? 0 : Flag.invalidate)
  );
}

/**
 * Executes the send queue in order. Reads, writes and atomics access the peer's memory directly
 * where they can; everything else goes through the request ring.
 */
export class Requester {
  private readonly ring: RingWriter;
  private readonly responses: RingReader;
  readonly oneSided: OneSided;
  private readonly peerTakesBatches: boolean;

  /** The request in progress. */
  private current: WorkRequest | undefined = undefined;
  private readonly local = new Cursor();
  /** How many bytes of `current` have been transferred. */
  private done = 0;
  /** The slot of `current`'s rkey in the peer's directory, or `NO_SLOT` to use the ring. */
  private keySlot = NO_SLOT;
  /**
   * Whether a write's payload has been placed directly, so that only its immediate data is left to
   * send.
   */
  private placed = false;
  private budget = 0;
  /**
   * Whether an unacknowledged descriptor may ask the peer to pull (`process_vm_readv`) from our
   * process.
   */
  private offeredPulls = false;

  private readonly responseSink = new Cursor();
  private responseLength = 0;

  constructor(
    private readonly requests: RequestQueue,
    private readonly shared: ConnectionMemory,
    private readonly arena: Arena,
    peer: Peer,
  ) {
    this.ring = shared.requestsOut;
    this.responses = shared.responsesIn;
    this.oneSided = createOneSided(shared, peer);
    this.peerTakesBatches = shared.loadPeer(Control.revision) >= 3;
  }

  /** Whether any request is waiting to start, unacknowledged, or waiting for its response. */
  get busy(): boolean {
    return this.requests.isBusy;
  }

  /** Whether an acknowledgement is all that the started requests need. */
  get isPlain(): boolean {
    return !this.offeredPulls && !this.requests.hasBindings;
  }

  /**
   * Counts a poll that found no request from the peer. Returns whether `collect` can be left out,
   * because nothing is outstanding, or only sends and writes that a reply is likely to acknowledge.
   */
  skipsPoll(): boolean {
    const { ring, requests } = this;
    if (!requests.isBusy) return true;
    if (ring.pollsToSkip === 0 || requests.hasWaiting) return false;
    ring.pollsToSkip--;
    return requests.pendingReads.length === 0;
  }

  /** Processes acknowledgements and responses, and returns whether there were any. */
  collect(): boolean {
    const { ring, requests } = this;
    const awaitsResponse = requests.pendingReads.length > 0;
    // Acknowledgements first: the peer writes a read's response before it acknowledges the read, so
    // the response to every acknowledged read is then visible.
    if (awaitsResponse || requests.hasWaiting || ring.pollsToSkip === 0) ring.refresh();
    const responded = awaitsResponse && this.takeResponses();
    if (ring.taken === requests.placedTicket) return responded;
    if (this.offeredPulls) this.checkPulled();
    requests.placed(ring.taken);
    return true;
  }

  /**
   * Fails if a started request's buffer has been detached. The peer cannot detect that when it
   * pulls from the buffer, so we check once it has acknowledged.
   */
  private checkPulled(): void {
    if (this.requests.hasDetached) throw this.lostMemory();
    this.offeredPulls = this.ring.taken !== this.ring.sent;
  }

  /**
   * Starts the waiting requests while they are short sends, unless another is in progress. Returns
   * whether it stopped at another kind, and not at the end of the queue or for lack of room.
   */
  private sendWhole(): boolean {
    if (this.current !== undefined) return true;
    const { ring, requests } = this;
    const { acknowledged } = this.shared.requestsIn;
    while (requests.hasWaiting) {
      const isBatched =
        this.peerTakesBatches &&
        requests.hasSeveralWaiting &&
        ring.putBatch(requests.ring, acknowledged);
      if (!isBatched && !ring.putSend(requests.ring, acknowledged)) {
        return !isShortSend(requests.ring.waiting);
      }
    }
    return false;
  }

  /** Starts the requests that can start, and returns whether there was any progress. */
  pump(): boolean {
    const { ring } = this;
    const { sent } = ring;
    return (this.sendWhole() && this.pumpPieces()) || ring.sent !== sent;
  }

  /** Moves the other requests piece by piece, and returns whether there was any progress. */
  private pumpPieces(): boolean {
    let moved = false;
    this.budget = BYTES_PER_TURN;
    do {
      const request = this.requests.next();
      if (request === undefined) break;
      // `next` may have executed a bind. A short send behind that is left to `sendWhole`.
      const isShort = this.current === undefined && isShortSend(this.requests.ring.waiting);
      if (!isShort && !this.step(request)) break;
      moved = true;
    } while (this.budget > 0 && this.sendWhole());
    return moved;
  }

  /** Moves one piece. Returns `false` if it must wait. */
  private step(request: WorkRequest): boolean {
    if (this.ring.nextSlot() === -1) return false;
    if (this.current === undefined) this.begin(request);
    if (!this.local.intact) throw this.lostMemory();
    return this.keySlot === NO_SLOT ? this.postDescriptor(request) : this.executeDirectly(request);
  }

  /** Marks a partly sent request as started, so that a failure can be reported against it. */
  markStarted(): void {
    if (this.current !== undefined) this.finish((this.ring.sent + 1) | 0);
  }

  private begin(request: WorkRequest): void {
    const mayBeDirect = request.operation !== 'send' && request.length > 0;
    this.current = request;
    this.placed = false;
    this.restart(request, mayBeDirect ? this.oneSided.find(request) : NO_SLOT);
  }

  private restart(request: WorkRequest, keySlot: number): void {
    this.local.pointAtWork(request);
    this.done = 0;
    this.keySlot = keySlot;
  }

  private finish(ticket: number): void {
    this.current = undefined;
    this.local.clear();
    this.requests.start(ticket);
  }

  /**
   * Transfers one piece directly. Returns `false` while earlier requests are in the ring or await a
   * response, since a direct access must not overtake them.
   */
  private executeDirectly(request: WorkRequest): boolean {
    const { ring, requests } = this;
    if (ring.sent !== ring.taken || requests.awaitingResponse !== undefined) return false;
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
    this.finish(ring.sent);
    if (request.operation === 'write') requests.placed(ring.sent);
    else requests.responseArrived();
    return true;
  }

  /** Puts the request's next descriptor in the ring. Returns `false` if there is no room. */
  private postDescriptor(request: WorkRequest): boolean {
    const { ring } = this;
    const slot = ring.nextSlot();
    const { operation, length } = request;
    const hasPayload = operation === 'send' || (operation === 'write' && !this.placed);
    if (!hasPayload) this.putOperands(request, slot);
    else if (!this.putPayload(request, slot)) return false;
    const { words } = ring.memory;
    words[slot + Slot.total] = length;
    words[slot + Slot.key] = request.remoteKey;
    if (operation === 'send') words[slot + Slot.acknowledged] = this.shared.requestsIn.acknowledged;
    else {
      words[slot + Slot.addressLow] = request.remoteAddressLow;
      words[slot + Slot.addressHigh] = request.remoteAddressHigh;
      words[slot + Slot.immediate] = request.immediate;
    }
    ring.commit(slot);
    if (!hasPayload || this.done === length) this.finish(ring.sent);
    return true;
  }

  private putPayload(request: WorkRequest, slot: number): boolean {
    const { local } = this;
    const code = (request.operation === 'send' ? Opcode.send : Opcode.write) | flagsOf(request);
    let piece = putReference(this.shared, this.arena, slot, code, local);
    if (piece === -1) piece = putCopy(this.ring, slot, code, local, request.length - this.done);
    if (piece === -1) return false;
    const location = this.ring.memory.words[slot + Slot.code] & PayloadLocation.mask;
    if (location === PayloadLocation.process) this.offeredPulls = true;
    this.done += piece;
    return true;
  }

  private putOperands(request: WorkRequest, slot: number): void {
    const { words, view } = this.ring.memory;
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

  private takeResponses(): boolean {
    const { responses, responseSink, requests } = this;
    let count = 0;
    for (; count < responses.layout.slots; count++) {
      const request = requests.awaitingResponse;
      if (request === undefined || !responses.isReady) break;
      const slot = responses.slotAt(0);
      const code = responses.memory.words[slot + Slot.code];
      if ((code & Opcode.mask) !== Opcode.response) {
        throw violation('a request among its responses');
      }
      if (this.responseLength === 0) responseSink.pointAtWork(request);
      if (!responseSink.intact) throw this.lostMemory();
      const piece = pieceOf(responses, slot, request.length - this.responseLength);
      const at = responses.find(slot, code & PayloadLocation.mask, piece);
      responseSink.copyFrom(responses.memory, at, piece);
      responses.advance();
      responses.acknowledge();
      this.responseLength += piece;
      if (this.responseLength < request.length) continue;
      this.responseLength = 0;
      responseSink.clear();
      requests.responseArrived();
    }
    return count > 0;
  }

  private lostMemory(): Termination {
    this.markStarted();
    this.requests.failDetached();
    return detachedMemory();
  }
}
