import { IoVector, receiverInto, type Transfer } from '../../../ffi/libc/socket.js';
import { copyBytes } from '../../../ffi/memory/copy.js';
import { Scratch } from '../../../ffi/memory/memory.js';
import { Cursor } from '../cursor.js';
import { crc32c } from './crc32c.js';
import { Cause, Termination, violation } from './terminate.js';
import {
  At,
  CRC_SIZE,
  DDP_TAGGED,
  DDP_VERSION,
  DDP_VERSION_MASK,
  isSend,
  LENGTH_SIZE,
  MAX_FRAME,
  OPCODE_MASK,
  RDMAP_VERSION,
  RDMAP_VERSION_MASK,
  TAGGED_HEADER,
  trailerSize,
  UNTAGGED_HEADER,
} from './wire.js';

/**
 * The offset in the staging buffer at which `recv` writes. An incomplete frame from the previous
 * read is copied to just before it.
 *
 *     0                       INPUT_AT                INPUT_AT + INPUT_SIZE
 *     |          | leftover   | new input             |
 */
const INPUT_AT = MAX_FRAME + 56;
const INPUT_SIZE = 1 << 16;
/**
 * After a payload this long, another long one is likely. So only `HEADERS_ONLY` bytes are read into
 * the staging buffer, and the rest of that payload goes straight to its destination.
 */
const LONG_PAYLOAD = 1 << 14;
const HEADERS_ONLY = 512;
/** The longest payload of a control frame, which is a Terminate's. */
const MAX_CONTROL_PAYLOAD = 256;

/** The buffer in which input is parsed. A device's connections share it, one at a time. */
export class Staging {
  readonly block = new Scratch(INPUT_AT + INPUT_SIZE);
  readonly receive: Transfer = receiverInto(this.block.address + INPUT_AT);
  readonly vector = new IoVector(2);
}

/**
 * Handles the parsed frames. Each method may throw a `Termination`. `at` is the frame's offset in
 * `view`.
 */
export interface FrameHandler {
  /** The next frame's payload size, if an `Extent` frame has announced it; otherwise 0. */
  readonly announcedPayload: number;
  /** Handles a complete control frame: any but a Send, a Write or a Read Response. */
  control(view: DataView, at: number, opcode: number, payload: number): void;
  /** Handles the header of a data frame. Returns the cursor at which to place the payload. */
  beginData(view: DataView, at: number, opcode: number, payload: number): Cursor;
  endData(): void;
  /** Returns the error to throw when the cursor from `beginData` is no longer intact. */
  lostSink(): Termination;
}

const NO_SINK = new Cursor();

/**
 * Splits a TCP stream into frames (FPDUs), wherever the reads cut it, and places each payload in
 * its sink: the memory that `FrameHandler.beginData` returns for it.
 */
export class Deframer {
  /** Whether the last read filled its buffers, so that more input is probably waiting. */
  saturated = false;
  private sink = NO_SINK;
  private payloadLeft = 0;
  private trailerLeft = 0;
  private inputSize = INPUT_SIZE;
  private leftover: Scratch | undefined = undefined;
  private leftoverSize = 0;

  constructor(
    private readonly staging: Staging,
    private readonly handler: FrameHandler,
    private readonly crc: boolean,
  ) {}

  get insideFrame(): boolean {
    return this.trailerLeft > 0 || this.leftoverSize > 0;
  }

  /** Reads once. Returns how many bytes came, 0 at the end of the stream, or minus the errno. */
  read(socket: number): number {
    if (this.payloadLeft > 0) return this.readInPlace(socket);
    const { staging, inputSize } = this;
    const result = staging.receive(socket, inputSize);
    this.saturated = result === inputSize;
    if (result <= 0) return result;
    const start = INPUT_AT - this.leftoverSize;
    if (start < INPUT_AT) {
      copyBytes(staging.block, start, this.leftover as Scratch, 0, this.leftoverSize);
    }
    this.parse(start, INPUT_AT + result);
    return result;
  }

  /**
   * Direct placement: one scatter read puts the rest of the payload in its sink, and what follows
   * in the staging buffer.
   */
  private readInPlace(socket: number): number {
    const { sink, inputSize } = this;
    const { vector, block } = this.staging;
    if (!sink.intact) throw this.handler.lostSink();
    const wanted = Math.min(this.payloadLeft, sink.contiguous);
    const ends = wanted === this.payloadLeft;
    vector.set(0, sink.block, sink.offset, wanted);
    vector.set(1, block, INPUT_AT, inputSize);
    const result = vector.receive(socket, ends ? 2 : 1);
    this.saturated = result === wanted + (ends ? inputSize : 0);
    if (result <= 0) return result;
    const placed = Math.min(result, wanted);
    sink.advance(placed);
    this.payloadLeft -= placed;
    if (result > placed) this.parse(INPUT_AT, INPUT_AT + result - placed);
    return result;
  }

  private parse(start: number, end: number): void {
    let at = start;
    while (at < end) {
      const used =
        this.trailerLeft > 0 ? this.parseBody(at, end - at) : this.parseHeader(at, end - at);
      if (used === 0) break;
      at += used;
    }
    const size = (this.leftoverSize = end - at);
    if (size === 0) return;
    if (this.leftover === undefined || this.leftover.bytes.length < size) {
      this.leftover = new Scratch(
        size > 2 * MAX_CONTROL_PAYLOAD ? MAX_FRAME : 2 * MAX_CONTROL_PAYLOAD,
      );
    }
    copyBytes(this.leftover, 0, this.staging.block, at, size);
  }

  private parseBody(at: number, available: number): number {
    const payload = Math.min(this.payloadLeft, available);
    if (payload > 0) {
      if (!this.sink.intact) throw this.handler.lostSink();
      this.sink.copyFrom(this.staging.block, at, payload);
      this.payloadLeft -= payload;
    }
    const trailer = Math.min(this.trailerLeft, available - payload);
    this.trailerLeft -= trailer;
    if (this.trailerLeft === 0) this.handler.endData();
    return payload + trailer;
  }

  /** Parses the start of a frame. Returns the bytes consumed, or 0 if more input is needed. */
  private parseHeader(at: number, available: number): number {
    if (available < TAGGED_HEADER) return 0;
    const { view, bytes } = this.staging.block;
    const header =
      (view.getUint8(at + At.ddp) & DDP_TAGGED) !== 0 ? TAGGED_HEADER : UNTAGGED_HEADER;
    if (available < header) return 0;
    try {
      return this.parseFrame(view, at, header, available);
    } catch (error) {
      if (error instanceof Termination) error.header = bytes.slice(at, at + header);
      throw error;
    }
  }

  private parseFrame(view: DataView, at: number, header: number, available: number): number {
    const { handler } = this;
    const opcode = view.getUint8(at + At.rdmap) & OPCODE_MASK;
    const data = header === TAGGED_HEADER || isSend(opcode);
    let payload = view.getUint16(at) + LENGTH_SIZE - header;
    if (handler.announcedPayload > 0) {
      if (!data || payload !== 0) throw violation(Cause.badOperation, 'an Extent without its data');
      payload = handler.announcedPayload;
    }
    const size = header + payload + trailerSize(payload);
    if (payload < 0 || (this.crc && size > MAX_FRAME)) {
      throw violation(Cause.badOperation, 'a frame of an impossible length');
    }
    if (this.crc) {
      // Wait for the whole frame: no byte may be placed before the CRC is checked.
      if (available < size) return 0;
      const sumAt = at + size - CRC_SIZE;
      if (crc32c(view, at, sumAt) !== view.getInt32(sumAt, true)) {
        throw violation(Cause.badCrc, 'a frame with a bad CRC');
      }
    }
    if ((view.getUint8(at + At.ddp) & DDP_VERSION_MASK) !== DDP_VERSION) {
      const cause = header === TAGGED_HEADER ? Cause.badTaggedVersion : Cause.badUntaggedVersion;
      throw violation(cause, 'a frame of an unknown DDP version');
    }
    if ((view.getUint8(at + At.rdmap) & RDMAP_VERSION_MASK) !== RDMAP_VERSION) {
      throw violation(Cause.badRdmapVersion, 'a frame of an unknown RDMAP version');
    }
    if (!data) {
      if (payload > MAX_CONTROL_PAYLOAD) {
        throw violation(Cause.tooLong, `${payload} bytes with opcode ${opcode}`);
      }
      if (available < size) return 0;
      handler.control(view, at, opcode, payload);
      return size;
    }
    this.sink = handler.beginData(view, at, opcode, payload);
    this.payloadLeft = payload;
    this.trailerLeft = trailerSize(payload);
    this.inputSize = payload >= LONG_PAYLOAD && !this.crc ? HEADERS_ONLY : INPUT_SIZE;
    return header;
  }
}
