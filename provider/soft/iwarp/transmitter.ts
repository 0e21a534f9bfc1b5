import { Fifo } from '../../../support/fifo.js';
import { WorkFlag, type WorkRequest } from '../../work.js';
import { Cursor } from '../cursor.js';
import { MAX_READS } from '../limits.js';
import type { RequestQueue } from '../request-queue.js';
import type { Batch } from './batch.js';
import type { FlowControl } from './flow-control.js';
import type { ReadySignal } from './mpa.js';
import {
  Cause,
  detachedMemory,
  type Termination,
  TERMINATE_CONTROL_SIZE,
  TERMINATE_HAS_HEADER,
  violation,
} from './terminate.js';
import {
  AtomicOperation,
  AtomicRequest,
  AtomicResponse,
  Extent,
  Immediate,
  isSend,
  MAX_PAYLOAD,
  PLACEHOLDER_KEY,
  Opcode,
  Queue,
  ReadRequest,
  StatusFlag,
} from './wire.js';

/** An outgoing RDMAP message, a request or a response, and how much of it has been framed. */
export class Outgoing {
  opcode = 0;
  /** A request's ticket (sequence number); for a response, the ticket of the peer's request. */
  ticket = 0;
  /** The STag; for an atomic response, the id of its request. */
  key = 0;
  addressHigh = 0;
  addressLow = 0;
  length = 0;
  framed = 0;
  /** For an atomic response, the target's old value. */
  original = 0n;
  readonly source = new Cursor();
}

/**
 * The send side of RDMAP and DDP: segments our requests, and our responses to the peer's, into
 * frames.
 */
export class Transmitter {
  /** The ticket of the last request whose frames have all been added to a batch. */
  framed = 0;
  private ticket = 0;
  private sendSequence = 0;
  private readSequence = 0;
  private atomicSequence = 0;
  private current: Outgoing | undefined = undefined;
  private readonly request = new Outgoing();
  /**
   * The current work request, if it needs an Immediate Data message (after its Write) or an Atomic
   * Request message that has not been framed yet.
   */
  private trailing: WorkRequest | undefined = undefined;
  private readonly responses = new Fifo<Outgoing>();
  private readonly spareResponses = new Fifo<Outgoing>();
  private requestsTurn = false;
  private requestsStopped = false;

  constructor(
    private readonly requests: RequestQueue,
    private readonly flow: FlowControl | undefined,
    private readonly maxPayload: number,
  ) {}

  get hasResponses(): boolean {
    return this.responses.length > 0;
  }

  /** Whether `fill` might find something other than a Status to send. */
  get hasWork(): boolean {
    return this.current !== undefined || this.responses.length > 0 || this.requests.hasWaiting;
  }

  /**
   * Returns a response for the caller to fill in and pass to `respond`. Throws if the peer has too
   * many reads in flight.
   */
  newResponse(): Outgoing {
    if (this.responses.length >= MAX_READS) {
      throw violation(Cause.tooManyReads, `more than ${MAX_READS} reads at once`);
    }
    return this.spareResponses.length > 0 ? this.spareResponses.shift() : new Outgoing();
  }

  respond(response: Outgoing): void {
    response.framed = 0;
    this.responses.push(response);
  }

  /** From now on only responses are sent. */
  stopRequests(): void {
    this.requestsStopped = true;
    this.trailing = undefined;
    if (this.current === this.request) this.current = undefined;
  }

  writeReadySignal(batch: Batch, signal: ReadySignal): void {
    if (signal === 'read') {
      this.writeRead(batch, PLACEHOLDER_KEY, 0, 0, 0);
    } else {
      batch.tagged(Opcode.write, true, 0, PLACEHOLDER_KEY, 0, 0);
      batch.endFrame();
    }
    this.framed = this.ticket = 1;
  }

  /**
   * Adds frames until the batch is full or nothing more may be sent. If our acknowledgement or
   * credit has changed, a Status frame goes first. With no other frame to send, the Status is added
   * only if `statusDue`.
   */
  fill(batch: Batch, statusDue: boolean): void {
    const { flow } = this;
    let hasUpdate = flow?.hasUpdate === true;
    while (!batch.full) {
      const message = (this.current ??= this.choose());
      if (hasUpdate && (statusDue || message !== undefined)) {
        flow?.writeStatus(batch, 0, 0);
        hasUpdate = false;
      }
      if (message === undefined) break;
      this.writeFrame(batch, message);
    }
    if (flow?.mustRequestCredit === true) flow.writeCreditRequest(batch);
  }

  /** Adds a connection's last frames: a closing Status, or a Status and a Terminate. */
  writeFinalFrames(batch: Batch, { end, terminate, failedTicket, header }: Termination): void {
    if (terminate === undefined) {
      if (end.reason === 'disconnected') this.flow?.writeStatus(batch, StatusFlag.closing, 0);
      return;
    }
    this.flow?.writeStatus(
      batch,
      failedTicket === undefined ? 0 : StatusFlag.refused,
      failedTicket ?? 0,
    );
    const size = TERMINATE_CONTROL_SIZE + (header?.length ?? 0);
    const at = batch.message(Opcode.terminate, Queue.terminate, 1, size);
    batch.view.setInt32(at, (terminate << 16) | (header ? TERMINATE_HAS_HEADER << 8 : 0));
    header?.forEach((byte, index) =>
      batch.view.setUint8(at + TERMINATE_CONTROL_SIZE + index, byte),
    );
    batch.endFrame();
  }

  /** Picks the next message to frame, alternating between requests and responses. */
  private choose(): Outgoing | undefined {
    if (this.responses.length === 0) return this.startRequest();
    this.requestsTurn = !this.requestsTurn;
    return (this.requestsTurn ? this.startRequest() : undefined) ?? this.responses.at(0);
  }

  private startRequest(): Outgoing | undefined {
    const work = this.requestsStopped ? undefined : this.requests.next();
    if (work === undefined) return undefined;
    const { flow, request } = this;
    const { operation, flags } = work;
    const immediate = operation === 'write' && (flags & WorkFlag.immediate) !== 0;
    // Immediate data is a message of its own, with a ticket of its own.
    const ticket = (this.ticket + (immediate ? 2 : 1)) | 0;
    if (operation === 'send') {
      if (flow?.admitMessage(work.length, ticket) === false) return undefined;
      const solicited = (flags & WorkFlag.solicited) !== 0;
      if ((flags & WorkFlag.invalidate) === 0) {
        request.opcode = solicited ? Opcode.sendSolicited : Opcode.send;
        request.key = 0;
      } else {
        request.opcode = solicited ? Opcode.sendSolicitedInvalidate : Opcode.sendInvalidate;
        request.key = work.remoteKey;
      }
      this.sendSequence = (this.sendSequence + 1) | 0;
    } else {
      if (flow?.admitOneSided() === false) return undefined;
      if (immediate && flow?.admitMessage(0, ticket) === false) return undefined;
      if (operation === 'write') request.opcode = Opcode.write;
      else request.opcode = operation === 'read' ? Opcode.readRequest : Opcode.atomicRequest;
      request.key = work.remoteKey;
      request.addressHigh = work.remoteAddressHigh;
      request.addressLow = work.remoteAddressLow;
      if (immediate || request.opcode === Opcode.atomicRequest) this.trailing = work;
    }
    request.ticket = this.ticket = ticket;
    request.length = work.length;
    request.framed = 0;
    request.source.pointAtWork(work);
    this.requests.start(ticket);
    return request;
  }

  private writeFrame(batch: Batch, message: Outgoing): void {
    const { opcode } = message;
    if (opcode === Opcode.readRequest) {
      this.writeRead(batch, message.key, message.addressHigh, message.addressLow, message.length);
    } else if (opcode === Opcode.atomicResponse) {
      this.writeAtomicResponse(batch, message);
    } else if (opcode !== Opcode.atomicRequest && !this.writeData(batch, message)) {
      return;
    }
    this.current = undefined;
    if (message !== this.request) {
      this.spareResponses.push(this.responses.shift());
      return;
    }
    const { trailing } = this;
    if (trailing !== undefined) {
      this.trailing = undefined;
      if (opcode === Opcode.write) this.writeImmediate(batch, trailing);
      else this.writeAtomic(batch, trailing);
    }
    this.framed = message.ticket;
  }

  /**
   * Adds the next frame of a Send, Write or Read Response. Returns whether it was the message's
   * last.
   */
  private writeData(batch: Batch, message: Outgoing): boolean {
    const { opcode, key, framed, source } = message;
    const rest = message.length - framed;
    if (rest > 0 && !source.intact) throw this.lostSource(message);
    const payload = Math.min(rest, this.maxPayload);
    const last = payload === rest;
    let stated = payload;
    if (this.flow !== undefined && (!last || payload > MAX_PAYLOAD)) {
      writeExtent(batch, rest, payload);
      stated = 0;
    }
    if (isSend(opcode)) {
      batch.untagged(opcode, last, stated, key, Queue.send, this.sendSequence, framed);
    } else {
      const low = (message.addressLow >>> 0) + framed;
      const high = (message.addressHigh + (low > 0xffff_ffff ? 1 : 0)) | 0;
      batch.tagged(opcode, last, stated, key, high, low | 0);
    }
    batch.payload(source, payload);
    batch.endFrame();
    message.framed = framed + payload;
    return last;
  }

  private lostSource(message: Outgoing): Termination {
    if (message === this.request) return detachedMemory();
    this.current = undefined;
    this.responses.clear();
    return violation(Cause.badKey, 'a read whose key died before it was served', message.ticket);
  }

  private writeRead(batch: Batch, key: number, high: number, low: number, length: number): void {
    const { view } = batch;
    this.readSequence = (this.readSequence + 1) | 0;
    const at = batch.message(Opcode.readRequest, Queue.read, this.readSequence, ReadRequest.size);
    view.setInt32(at + ReadRequest.sinkKey, PLACEHOLDER_KEY);
    view.setInt32(at + ReadRequest.sinkHigh, 0);
    view.setInt32(at + ReadRequest.sinkLow, 0);
    view.setInt32(at + ReadRequest.length, length);
    view.setInt32(at + ReadRequest.key, key);
    view.setInt32(at + ReadRequest.addressHigh, high);
    view.setInt32(at + ReadRequest.addressLow, low);
    batch.endFrame();
  }

  private writeImmediate(batch: Batch, { flags, immediate }: WorkRequest): void {
    const opcode = flags & WorkFlag.solicited ? Opcode.immediateSolicited : Opcode.immediate;
    this.sendSequence = (this.sendSequence + 1) | 0;
    const at = batch.message(opcode, Queue.send, this.sendSequence, Immediate.size);
    batch.view.setInt32(at + Immediate.value, immediate);
    batch.view.setInt32(at + Immediate.value + 4, 0);
    batch.endFrame();
  }

  private writeAtomic(batch: Batch, work: WorkRequest): void {
    const { view } = batch;
    const swap = work.operation === 'compare-swap';
    const sequence = (this.readSequence = (this.readSequence + 1) | 0);
    const at = batch.message(Opcode.atomicRequest, Queue.read, sequence, AtomicRequest.size);
    const operation = swap ? AtomicOperation.compareSwap : AtomicOperation.fetchAdd;
    view.setInt32(at + AtomicRequest.operation, operation);
    view.setInt32(at + AtomicRequest.id, work.id);
    view.setInt32(at + AtomicRequest.key, work.remoteKey);
    view.setInt32(at + AtomicRequest.addressHigh, work.remoteAddressHigh);
    view.setInt32(at + AtomicRequest.addressLow, work.remoteAddressLow);
    view.setBigUint64(at + AtomicRequest.operand, work.operand);
    view.setBigInt64(at + AtomicRequest.operandMask, swap ? -1n : 0n);
    view.setBigUint64(at + AtomicRequest.compare, swap ? work.compare : 0n);
    view.setBigInt64(at + AtomicRequest.compareMask, -1n);
    batch.endFrame();
  }

  private writeAtomicResponse(batch: Batch, { key, original }: Outgoing): void {
    const sequence = (this.atomicSequence = (this.atomicSequence + 1) | 0);
    const at = batch.message(Opcode.atomicResponse, Queue.atomic, sequence, AtomicResponse.size);
    batch.view.setInt32(at + AtomicResponse.id, key);
    batch.view.setBigUint64(at + AtomicResponse.value, original);
    batch.endFrame();
  }
}

function writeExtent(batch: Batch, rest: number, payload: number): void {
  const { view } = batch;
  const size = payload > MAX_PAYLOAD ? Extent.padded : Extent.size;
  const at = batch.message(Opcode.extent, Queue.extension, 0, size);
  view.setInt32(at + Extent.rest, rest);
  view.setInt32(at + Extent.payload, payload);
  for (let pad = Extent.size; pad < size; pad += 4) view.setInt32(at + pad, 0);
  batch.endFrame();
}
