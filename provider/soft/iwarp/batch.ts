import { IoVector, senderFrom, type Transfer } from '../../../ffi/libc/socket.js';
import { type Block, copyBytes, SHORT_COPY } from '../../../ffi/memory/copy.js';
import { Scratch } from '../../../ffi/memory/memory.js';
import type { Cursor } from '../cursor.js';
import type { Grant } from '../keys.js';
import { MAX_SEGMENTS } from '../limits.js';
import { crc32c } from './crc32c.js';
import {
  At,
  CRC_SIZE,
  DDP_LAST,
  DDP_TAGGED,
  DDP_VERSION,
  LENGTH_SIZE,
  MAX_FRAME,
  MAX_LONG_PAYLOAD,
  RDMAP_VERSION,
  TAGGED_HEADER,
  UNTAGGED_HEADER,
} from './wire.js';

/**
 * A batch is full once its copied bytes, referenced bytes or iovecs reach these limits. It has room
 * for one more frame beyond each.
 */
const FULL_COPIED = 1 << 16;
const FULL_REFERENCED = MAX_LONG_PAYLOAD;
const FULL_PIECES = 256;
const MAX_PIECES = FULL_PIECES + 2 * MAX_SEGMENTS + 2;
/** Extra buffer space for the control frames that may accompany that last frame. */
const SMALL_FRAMES = 512;

/** One `iovec` of the batch. `grant` is set if it points into memory that a peer is reading. */
class Piece {
  offset = 0;
  length = 0;
  grant: Grant | undefined = undefined;

  constructor(public block: Block) {}
}

/**
 * Outgoing frames (FPDUs), gathered for one system call. Headers and short payloads are copied into
 * one buffer. Long payloads are only referenced, and the kernel copies them from the user's memory.
 *
 *     buffer:  | header | payload | CRC | header |                 | CRC | header ...
 *     pieces:  |            piece 0              | piece 1: user's |    piece 2
 *                                                  long payload
 *
 * A batch with no long payload needs no pieces, and goes out with a plain send(2).
 */
export class Batch {
  crc = false;
  readonly view: DataView;
  private readonly buffer = new Scratch(FULL_COPIED + MAX_FRAME + SMALL_FRAMES);
  private readonly sendBuffer: Transfer = senderFrom(this.buffer.address);
  private readonly vector = new IoVector(MAX_PIECES);
  private readonly pieces: Piece[] = [];
  private pieceCount = 0;
  private sentPieces = 0;
  private copied = 0;
  /** How many of the bytes copied into `buffer` are already covered by a piece. */
  private covered = 0;
  private referenced = 0;
  private frameStart = 0;
  private framePayload = 0;

  constructor() {
    this.view = this.buffer.view;
  }

  get empty(): boolean {
    return this.copied === 0;
  }

  get full(): boolean {
    return (
      this.copied >= FULL_COPIED ||
      this.referenced >= FULL_REFERENCED ||
      this.pieceCount >= FULL_PIECES
    );
  }

  /** Whether every buffer that is still to be sent is attached. */
  get intact(): boolean {
    for (let index = this.sentPieces; index < this.pieceCount; index++) {
      if (this.pieces[index].block.bytes.length === 0) return false;
    }
    return true;
  }

  /**
   * Begins a tagged frame. `stated` is the payload size to put in its length field, which is 0 if
   * an `Extent` frame (see wire.ts) has announced the real size.
   */
  tagged(
    opcode: number,
    last: boolean,
    stated: number,
    key: number,
    high: number,
    low: number,
  ): void {
    const at = this.begin(TAGGED_HEADER, DDP_TAGGED | (last ? DDP_LAST : 0), opcode, stated, key);
    this.view.setInt32(at + At.addressHigh, high);
    this.view.setInt32(at + At.addressLow, low);
  }

  untagged(
    opcode: number,
    last: boolean,
    stated: number,
    key: number,
    queue: number,
    sequence: number,
    offset: number,
  ): void {
    const at = this.begin(UNTAGGED_HEADER, last ? DDP_LAST : 0, opcode, stated, key);
    this.view.setInt32(at + At.queue, queue);
    this.view.setInt32(at + At.sequence, sequence);
    this.view.setInt32(at + At.offset, offset);
  }

  /**
   * Begins an untagged message of one frame. Returns the offset in `view` at which the caller must
   * write the payload.
   */
  message(opcode: number, queue: number, sequence: number, size: number): number {
    this.untagged(opcode, true, size, 0, queue, sequence, 0);
    this.framePayload = size;
    this.copied += size;
    return this.copied - size;
  }

  /**
   * Adds the frame's payload. With CRCs on it is always copied, so that it cannot change after the
   * CRC is computed.
   */
  payload(source: Cursor, length: number): void {
    this.framePayload = length;
    for (let left = length; left > 0;) {
      const part = Math.min(left, source.contiguous);
      if (part <= SHORT_COPY || this.crc) {
        copyBytes(this.buffer, this.copied, source.block, source.offset, part);
        this.copied += part;
      } else {
        this.addCopiedPiece();
        this.addPiece(source.block, source.offset, part, source.grant);
        this.referenced += part;
      }
      source.advance(part);
      left -= part;
    }
  }

  /** Adds the padding and the CRC field, which is 0 when CRCs are off. */
  endFrame(): void {
    const { view } = this;
    view.setInt32(this.copied, 0);
    const end = this.copied + (-this.framePayload & 3);
    view.setInt32(end, this.crc ? crc32c(view, this.frameStart, end) : 0, true);
    this.copied = end + CRC_SIZE;
  }

  /**
   * Sends as much as the socket takes. Returns the byte count or minus the errno. The batch is
   * `empty` once all is sent.
   */
  send(socket: number): number {
    let result: number;
    if (this.pieceCount === 0) {
      result = this.sendBuffer(socket, this.copied);
      if (result === this.copied) this.copied = 0;
      else this.addCopiedPiece();
    } else {
      this.addCopiedPiece();
      const count = this.pieceCount - this.sentPieces;
      for (let index = 0; index < count; index++) {
        const { block, offset, length } = this.pieces[this.sentPieces + index];
        this.vector.set(index, block, offset, length);
      }
      result = this.vector.send(socket, count);
    }
    if (result > 0 && this.pieceCount > 0) this.skip(result);
    return result;
  }

  /**
   * Replaces the unsent references to memory under this rkey with copies, so that the key can be
   * revoked.
   */
  copyUnsent(grant: Grant): void {
    for (let index = this.sentPieces; index < this.pieceCount; index++) {
      const piece = this.pieces[index];
      if (piece.grant !== grant || piece.block.bytes.length === 0) continue;
      const copy = new Scratch(piece.length);
      copyBytes(copy, 0, piece.block, piece.offset, piece.length);
      Object.assign(piece, { block: copy, offset: 0, grant: undefined });
    }
  }

  /** Empties the batch, which must be `intact`, and returns a copy of its unsent bytes. */
  takeUnsent(): Buffer {
    this.addCopiedPiece();
    const rest = this.pieces
      .slice(this.sentPieces, this.pieceCount)
      .map(({ block, offset, length }) => block.bytes.subarray(offset, offset + length));
    this.clear();
    return Buffer.concat(rest);
  }

  clear(): void {
    for (let index = 0; index < this.pieceCount; index++) {
      this.pieces[index].block = this.buffer;
      this.pieces[index].grant = undefined;
    }
    this.pieceCount = this.sentPieces = this.copied = this.covered = this.referenced = 0;
  }

  private begin(header: number, ddp: number, opcode: number, stated: number, key: number): number {
    const at = this.copied;
    const control = ((ddp | DDP_VERSION) << 8) | RDMAP_VERSION | opcode;
    this.view.setInt32(at, ((header - LENGTH_SIZE + stated) << 16) | control);
    this.view.setInt32(at + At.key, key);
    this.frameStart = at;
    this.framePayload = 0;
    this.copied = at + header;
    return at;
  }

  private addCopiedPiece(): void {
    if (this.covered === this.copied) return;
    this.addPiece(this.buffer, this.covered, this.copied - this.covered, undefined);
    this.covered = this.copied;
  }

  private addPiece(block: Block, offset: number, length: number, grant: Grant | undefined): void {
    if (this.pieceCount === this.pieces.length) this.pieces.push(new Piece(block));
    const piece = this.pieces[this.pieceCount++];
    piece.block = block;
    piece.offset = offset;
    piece.length = length;
    piece.grant = grant;
  }

  private skip(sent: number): void {
    for (let left = sent; left > 0;) {
      const piece = this.pieces[this.sentPieces];
      const part = Math.min(left, piece.length);
      piece.offset += part;
      piece.length -= part;
      left -= part;
      if (piece.length === 0) this.sentPieces++;
    }
    if (this.sentPieces === this.pieceCount) this.clear();
  }
}
