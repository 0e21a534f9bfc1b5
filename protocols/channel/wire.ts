/** The format of packets, and their parser. docs/channel.md describes it. All is little-endian. */
import { DatError } from '../../dat/index.js';

/** How many receives each side keeps posted. */
export const PACKET_SLOTS = 16;
/** The first bytes of a large message travel with its announcement. */
export const LEAD_SIZE = 64;
/** The longest message that goes in a packet: 16 KiB, and room for a header of the user's. */
export const MAX_SMALL = 16384 + LEAD_SIZE;
export const PACKET_SIZE = MAX_SMALL + 64;

/** Both are 4 bytes, so a frame's body is 8-byte aligned. */
export const PACKET_HEADER = 4;
export const FRAME_HEADER = 4;

/** What a message costs in credit besides its length, so that empty ones are bounded too. */
export const MESSAGE_OVERHEAD = 64;
/** How many pieces of large messages may be on offer at once. */
export const MAX_PIECES = 64;
export const PIECE_SIZE = 16;
export const PROOF_SIZE = 16;

export const Kind = {
  message: 1,
  large: 2,
  piece: 3,
  credit: 4,
  end: 5,
  close: 6,
  closed: 7,
  hello: 8,
} as const;

const BODY_SIZES: Partial<Record<number, number>> = {
  [Kind.large]: 4 + LEAD_SIZE,
  [Kind.piece]: PIECE_SIZE,
  [Kind.credit]: 4,
  [Kind.end]: 0,
  [Kind.close]: 0,
  [Kind.closed]: 0,
  [Kind.hello]: PROOF_SIZE,
};

/** How far the next frame is from one whose body has this length. */
export const frameSpan = (length: number): number => (length + FRAME_HEADER + 7) & ~7;

/** Memory in the forms by which it is reached, each of them over the whole buffer. */
export class Block {
  readonly bytes: Uint8Array;
  readonly view: DataView;

  constructor(readonly buffer: ArrayBufferLike) {
    this.bytes = new Uint8Array(buffer);
    this.view = new DataView(buffer);
  }
}

export function violation(what: string): DatError {
  const message = `The channel broke: the peer sent ${what}`;
  return new DatError('DAT_CONNECTION_EVENT_BROKEN', message, { reason: 'broken' });
}

export function lostMemory(): DatError {
  const message = 'The channel broke: the memory of a message was transferred while it was moving';
  return new DatError('DAT_CONNECTION_EVENT_BROKEN', message, { reason: 'broken' });
}

export interface FrameSink {
  /** The peer has reposted this many receives, and has finished with this many pieces. */
  returned(slots: number, pieces: number): void;
  /** Message frames lie from `at` to `end`. Together they cost `cost`, and the last `lastCost`. */
  messages(at: number, end: number, cost: number, lastCost: number): void;
  /** Any other frame, whose body has the right length for its kind. */
  control(kind: number, body: number): void;
}

/** Checks the shape of the packet from `start` to `end`, and passes on what is in it. */
export function parsePacket(
  view: DataView,
  start: number,
  end: number,
  maxMessageSize: number,
  sink: FrameSink,
): void {
  if (end - start < PACKET_HEADER) throw violation('a packet with no header');
  const header = view.getInt32(start, true);
  if (header >>> 16 !== 0) throw violation('a packet with unknown flags');
  if (header !== 0) sink.returned(header & 0xff, header >>> 8);
  let at = start + PACKET_HEADER;
  let run = at;
  let cost = 0;
  let lastCost = 0;
  while (at < end) {
    if (at + FRAME_HEADER > end) throw violation('a frame with half a header');
    const length = view.getUint16(at, true);
    const kind = view.getUint16(at + 2, true);
    if (at + FRAME_HEADER + length > end) throw violation('a frame longer than its packet');
    if (kind === Kind.message) {
      if (length > maxMessageSize) throw overLimit(length, maxMessageSize);
      cost += lastCost = length + MESSAGE_OVERHEAD;
    } else {
      if (BODY_SIZES[kind] !== length) throw violation(`a frame of kind ${kind}, ${length} long`);
      if (cost > 0) sink.messages(run, at, cost, lastCost);
      sink.control(kind, at + FRAME_HEADER);
      run = at + frameSpan(length);
      cost = 0;
    }
    at += frameSpan(length);
  }
  if (cost > 0) sink.messages(run, end, cost, lastCost);
}

export function overLimit(length: number, limit: number): DatError {
  return violation(`a message of ${length} bytes, and maxMessageSize is ${limit}`);
}
