import { Access } from '../../work.js';
import { describeAccessError, type AccessError } from '../access-error.js';
import { applyAtomic, ATOMIC_SIZE, atomicResultBlock, describeMisaligned } from '../atomics.js';
import { Cursor } from '../cursor.js';
import { MAX_MESSAGE_SIZE } from '../limits.js';
import type { SoftQueuePair } from '../queue-pair.js';
import type { FrameHandler } from './deframer.js';
import type { FlowControl } from './flow-control.js';
import type { ReadySignal, Negotiated } from './mpa.js';
import type { ReceiveMatcher } from './receive-matcher.js';
import {
  Cause,
  detachedMemory,
  readCause,
  statusOf,
  type Termination,
  terminated,
  violation,
} from './terminate.js';
import type { Transmitter } from './transmitter.js';
import {
  At,
  AtomicOperation,
  AtomicRequest,
  AtomicResponse,
  DDP_LAST,
  DDP_TAGGED,
  Extent,
  Immediate,
  invalidates,
  isImmediate,
  MAX_LONG_PAYLOAD,
  PLACEHOLDER_KEY,
  Opcode,
  Queue,
  ReadRequest,
  Status,
  UNTAGGED_HEADER,
} from './wire.js';

/**
 * The Terminate cause for each access error: `tagged` for a Write, whose key and range DDP checks,
 * and `cause` for a read or an atomic, which RDMAP checks.
 */
const ACCESS_ERROR_CAUSES = {
  key: { cause: Cause.badKey, tagged: Cause.badTaggedKey },
  bounds: { cause: Cause.badBounds, tagged: Cause.badTaggedBounds },
  rights: { cause: Cause.badRights, tagged: Cause.badRights },
};

/** The receive side of DDP and RDMAP: validates each incoming frame, and executes it. */
export class Receiver implements FrameHandler {
  announcedPayload = 0;
  /** The remaining length of the message, if an `Extent` frame has announced it; otherwise 0. */
  private announcedRest = 0;
  /** The MSN that each untagged queue expects. */
  private readonly sequences = [1, 1, 1, 1];
  /**
   * Set while part of MPA's ready-to-receive (RTR) exchange is still to arrive: the peer's empty
   * Send, or the response to our empty Read. Neither completes a work request.
   */
  private signal: ReadySignal | undefined;

  // The frame whose payload is arriving.
  private opcode = 0;
  private last = false;

  // A Send, a Write and a Read Response may each be in progress. Each length includes the frame
  // that is arriving.
  private sending = false;
  private sendLength = 0;
  private keyToInvalidate = 0;
  private writing = false;
  private writeLength = 0;
  private readonly writeSink = new Cursor();
  private responseLength = 0;
  private readonly responseSink = new Cursor();

  constructor(
    private readonly queuePair: SoftQueuePair,
    private readonly matcher: ReceiveMatcher,
    private readonly transmitter: Transmitter,
    private readonly flow: FlowControl | undefined,
    { signal, initiator }: Negotiated,
  ) {
    this.signal = signal === (initiator ? 'read' : 'send') ? signal : undefined;
  }

  get insideMessage(): boolean {
    return this.sending || this.writing || this.responseLength > 0;
  }

  beginData(view: DataView, at: number, opcode: number, payload: number): Cursor {
    const ddp = view.getUint8(at + At.ddp);
    const rest = Math.max(payload, this.announcedRest);
    this.announcedPayload = this.announcedRest = 0;
    this.opcode = opcode;
    this.last = (ddp & DDP_LAST) !== 0;
    if (this.flow !== undefined && this.flow.unacknowledgedBytes < MAX_LONG_PAYLOAD) {
      this.flow.unacknowledgedBytes += payload;
    }
    if ((ddp & DDP_TAGGED) === 0) return this.beginSend(view, at, payload, rest);
    if (opcode === Opcode.write) return this.beginWrite(view, at, payload, rest);
    if (opcode === Opcode.readResponse) return this.beginResponse(view, at, payload);
    throw violation(Cause.badOpcode, `a tagged frame with opcode ${opcode}`);
  }

  endData(): void {
    if (!this.last) return;
    if (this.opcode === Opcode.write) {
      this.writing = false;
      this.matcher.countRequest();
    } else if (this.opcode === Opcode.readResponse) {
      this.responseLength = 0;
      if (this.signal === 'read') this.signal = undefined;
      else this.queuePair.requests.responseArrived();
    } else {
      this.endSend();
    }
  }

  lostSink(): Termination {
    if (this.opcode === Opcode.write) return this.accessViolation(Access.remoteWrite, 'key');
    if (this.opcode !== Opcode.readResponse) return this.matcher.detached(this.matcher.ticket);
    return detachedMemory();
  }

  control(view: DataView, at: number, opcode: number, payload: number): void {
    const { flow } = this;
    const body = at + UNTAGGED_HEADER;
    if (flow !== undefined && opcode === Opcode.status) {
      this.checkControl(view, at, Queue.extension, payload >= Status.size);
      flow.readStatus(view, body, this.transmitter.framed);
    } else if (flow !== undefined && opcode === Opcode.extent) {
      this.checkControl(view, at, Queue.extension, payload >= Extent.size);
      this.handleExtent(view.getInt32(body + Extent.rest), view.getInt32(body + Extent.payload));
    } else if (opcode === Opcode.readRequest) {
      this.checkControl(view, at, Queue.read, payload === ReadRequest.size);
      this.serveRead(view, body);
    } else if (flow !== undefined && isImmediate(opcode)) {
      this.checkControl(view, at, Queue.send, payload === Immediate.size && !this.sending);
      this.matcher.beginMessage();
      this.matcher.expect(0, 0);
      this.matcher.endMessage(opcode, this.writeLength, view.getInt32(body + Immediate.value));
    } else if (flow !== undefined && opcode === Opcode.atomicRequest) {
      this.checkControl(view, at, Queue.read, payload === AtomicRequest.size);
      this.serveAtomic(view, body);
    } else if (flow !== undefined && opcode === Opcode.atomicResponse) {
      this.checkControl(view, at, Queue.atomic, payload === AtomicResponse.size);
      this.handleAtomicResponse(view, body);
    } else if (opcode === Opcode.terminate) {
      // A Terminate is never answered with another, so it is not validated. If it is too short, its
      // padding and CRC are read as its control word.
      throw this.handleTerminate(view, body);
    } else {
      throw violation(Cause.badOpcode, `an untagged frame with opcode ${opcode}`);
    }
  }

  private checkUntagged(view: DataView, at: number, queue: number, offset: number): void {
    if (view.getInt32(at + At.queue) !== queue) {
      throw violation(Cause.badQueue, 'a message on the wrong queue');
    }
    if (queue !== Queue.extension && view.getInt32(at + At.sequence) !== this.sequences[queue]) {
      throw violation(Cause.badSequence, 'a message out of sequence');
    }
    if (view.getInt32(at + At.offset) !== offset) {
      throw violation(Cause.badOffset, 'part of a message out of order');
    }
  }

  private checkControl(view: DataView, at: number, queue: number, wellSized: boolean): void {
    this.checkUntagged(view, at, queue, 0);
    if (!wellSized || (view.getUint8(at + At.ddp) & DDP_LAST) === 0) {
      throw violation(Cause.badOperation, `a malformed message on queue ${queue}`);
    }
    if (queue !== Queue.extension) this.sequences[queue] = (this.sequences[queue] + 1) | 0;
  }

  private handleExtent(rest: number, payload: number): void {
    if (payload <= 0 || payload > rest || payload > MAX_LONG_PAYLOAD) {
      throw violation(Cause.badOperation, 'an Extent of an impossible length');
    }
    this.announcedRest = rest;
    this.announcedPayload = payload;
  }

  private beginSend(view: DataView, at: number, payload: number, rest: number): Cursor {
    const { matcher } = this;
    if (!this.sending) this.sendLength = 0;
    this.checkUntagged(view, at, Queue.send, this.sendLength);
    if (this.signal === 'send') {
      if (payload === 0 && this.last) return matcher.sink;
      throw violation(Cause.badOperation, 'a message in place of its ready signal');
    }
    this.keyToInvalidate = invalidates(this.opcode) ? view.getInt32(at + At.key) : 0;
    if (invalidates(this.opcode) && !this.queuePair.mayInvalidate(this.keyToInvalidate)) {
      throw violation(Cause.cannotInvalidate, 'a key that it may not invalidate', matcher.ticket);
    }
    if (!this.sending) matcher.beginMessage();
    this.sending = true;
    matcher.expect(payload, this.sendLength + rest);
    this.sendLength += payload;
    return matcher.sink;
  }

  private endSend(): void {
    this.sending = false;
    this.sequences[Queue.send] = (this.sequences[Queue.send] + 1) | 0;
    if (this.signal === 'send') {
      this.signal = undefined;
      this.matcher.countRequest();
      return;
    }
    if (this.keyToInvalidate !== 0) this.queuePair.invalidate(this.keyToInvalidate);
    this.matcher.endMessage(this.opcode, this.sendLength, this.keyToInvalidate);
  }

  /**
   * Begins a Write frame. If an Extent announced the rest of the message, that whole range is
   * checked, so that an invalid Write changes no byte.
   */
  private beginWrite(view: DataView, at: number, payload: number, rest: number): Cursor {
    if (rest > 0) this.authorize(this.writeSink, view, at + At.key, rest, Access.remoteWrite);
    this.writeLength = Math.min((this.writing ? this.writeLength : 0) + payload, MAX_MESSAGE_SIZE);
    this.writing = true;
    return this.writeSink;
  }

  private beginResponse(view: DataView, at: number, payload: number): Cursor {
    if (this.signal === 'read' && payload === 0 && this.last) return this.responseSink;
    const read = this.queuePair.requests.awaitingResponse;
    if (read?.operation !== 'read' || this.signal === 'read') {
      throw violation(Cause.badOpcode, 'a response to no read');
    }
    const length = this.responseLength + payload;
    if (read.length > 0 && view.getInt32(at + At.key) !== PLACEHOLDER_KEY) {
      throw this.badResponse(Cause.badTaggedKey);
    }
    if (
      view.getInt32(at + At.addressHigh) !== 0 ||
      view.getInt32(at + At.addressLow) !== this.responseLength ||
      (this.last ? length !== read.length : length > read.length)
    ) {
      throw this.badResponse(Cause.badTaggedBounds);
    }
    if (this.responseLength === 0) this.responseSink.pointAtWork(read);
    this.responseLength = length;
    return this.responseSink;
  }

  private serveRead(view: DataView, at: number): void {
    const response = this.transmitter.newResponse();
    const length = view.getInt32(at + ReadRequest.length);
    if (length < 0) throw this.accessViolation(Access.remoteRead, 'bounds');
    if (length > 0) {
      this.authorize(response.source, view, at + ReadRequest.key, length, Access.remoteRead);
    }
    response.opcode = Opcode.readResponse;
    response.ticket = this.matcher.ticket;
    response.key = view.getInt32(at + ReadRequest.sinkKey);
    response.addressHigh = view.getInt32(at + ReadRequest.sinkHigh);
    response.addressLow = view.getInt32(at + ReadRequest.sinkLow);
    response.length = length;
    this.transmitter.respond(response);
    this.matcher.countRequest();
  }

  private serveAtomic(view: DataView, at: number): void {
    const response = this.transmitter.newResponse();
    const low = view.getInt32(at + AtomicRequest.addressLow);
    this.authorize(response.source, view, at + AtomicRequest.key, ATOMIC_SIZE, Access.remoteAtomic);
    const operation = view.getInt32(at + AtomicRequest.operation);
    const swap = operation === AtomicOperation.compareSwap;
    const mask = view.getBigInt64(at + AtomicRequest.operandMask);
    const plain = swap
      ? (mask & view.getBigInt64(at + AtomicRequest.compareMask)) === -1n
      : operation === AtomicOperation.fetchAdd && mask === 0n;
    const operand = view.getBigUint64(at + AtomicRequest.operand);
    const compare = swap ? view.getBigUint64(at + AtomicRequest.compare) : undefined;
    const aligned = low % ATOMIC_SIZE === 0;
    const original = plain && aligned ? applyAtomic(response.source, operand, compare) : undefined;
    if (original === undefined) {
      const what = plain ? describeMisaligned(low) : 'a masked or unknown atomic operation';
      throw violation(Cause.badOperation, what, this.matcher.ticket);
    }
    response.opcode = Opcode.atomicResponse;
    response.key = view.getInt32(at + AtomicRequest.id);
    response.original = original;
    this.transmitter.respond(response);
    this.matcher.countRequest();
  }

  private handleAtomicResponse(view: DataView, at: number): void {
    const { requests } = this.queuePair;
    const atomic = requests.awaitingResponse;
    if (atomic === undefined || atomic.operation === 'read') {
      throw violation(Cause.badOpcode, 'a response to no atomic operation');
    }
    if (view.getInt32(at + AtomicResponse.id) !== atomic.id) {
      throw this.badResponse(Cause.badOperation);
    }
    this.responseSink.pointAtWork(atomic);
    if (!this.responseSink.intact) throw detachedMemory();
    const old = atomicResultBlock(view.getBigUint64(at + AtomicResponse.value));
    this.responseSink.copyFrom(old, 0, Math.min(ATOMIC_SIZE, atomic.length));
    requests.responseArrived();
  }

  private handleTerminate(view: DataView, at: number): Termination {
    const cause = readCause(view, at);
    const refusedTicket = this.flow?.refusedTicket;
    const termination = terminated(view, at);
    if (refusedTicket !== undefined) {
      termination.failRequest = (requests) => requests.failTicket(refusedTicket, statusOf(cause));
    } else if (cause >= Cause.badKey && cause <= Cause.badBounds) {
      // A peer without the extension does not name the failed request, but only a read can cause
      // these errors.
      termination.failRequest = (requests) => requests.failAwaitingResponse('remote-access');
    }
    return termination;
  }

  /**
   * Checks a remote access and points `cursor` at it. In every request the STag is at `at`,
   * followed by the 64-bit tagged offset.
   */
  private authorize(
    cursor: Cursor,
    view: DataView,
    at: number,
    length: number,
    access: number,
  ): void {
    const key = view.getInt32(at);
    const high = view.getInt32(at + 4);
    const low = view.getInt32(at + 8);
    const error = this.queuePair.authorize(cursor, key, high, low, length, access);
    if (error !== undefined) throw this.accessViolation(access, error);
  }

  private accessViolation(access: number, error: AccessError): Termination {
    const { cause, tagged } = ACCESS_ERROR_CAUSES[error];
    const what = describeAccessError(access, error);
    return violation(access === Access.remoteWrite ? tagged : cause, what, this.matcher.ticket);
  }

  private badResponse(cause: number): Termination {
    const termination = violation(cause, 'a response that does not match its request');
    termination.failRequest = (requests) => requests.failAwaitingResponse('bad-response');
    return termination;
  }
}
