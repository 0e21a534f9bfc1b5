/**
 * The format of packets, and their parser. docs/channel.md specifies it. All is little-endian.
 *
 * A packet is one send. Its header returns receive slots and rendezvous pieces to the peer.
 *
 *     0       1        2      4
 *     | slots | pieces | zero | frame | frame | ...
 *
 * A frame starts 4 bytes past a multiple of 8, so that its body is 8-byte aligned.
 *
 *     0        2      4
 *     | length | kind | body: `length` bytes | padding |
 *
 * A small message is sent eagerly, as the body of one frame. A large one goes by rendezvous, which
 * offers.ts draws.
 */
import { oversizeError, protocolError } from './errors.js';

/** How many receives each side keeps posted. Each is a slot for one packet. */
export const PACKET_SLOTS = 16;
/** The lead is the start of a large message. It travels in the frame that announces the message. */
export const LEAD_SIZE = 64;
/** The longest message that goes in a packet: 16 KiB, and room for a header of the user's. */
export const MAX_EAGER = 16384 + LEAD_SIZE;
export const PACKET_SIZE = MAX_EAGER + 64;

export const PACKET_HEADER = 4;
export const FRAME_HEADER = 4;

/** What a message costs in credit besides its length, so that empty ones are bounded too. */
export const MESSAGE_OVERHEAD = 64;
/** The most pieces (remote segments of large messages) that may be offered and not yet returned. */
export const MAX_PIECES = 64;
/** The size of an encoded `RemoteSegment`. */
export const PIECE_SIZE = 16;
export const PROOF_SIZE = 16;

export const FrameKind = {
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
  [FrameKind.large]: 4 + LEAD_SIZE,
  [FrameKind.piece]: PIECE_SIZE,
  [FrameKind.credit]: 4,
  [FrameKind.end]: 0,
  [FrameKind.close]: 0,
  [FrameKind.closed]: 0,
  [FrameKind.hello]: PROOF_SIZE,
};

/** The bytes that a frame with a body of this length takes up, with its header and padding. */
export const frameSpan = (length: number): number => (length + FRAME_HEADER + 7) & ~7;

/** A buffer with a byte view and a `DataView` of all of it, made once since views are costly. */
export class BufferViews {
  readonly bytes: Uint8Array;
  readonly view: DataView;

  constructor(readonly buffer: ArrayBufferLike) {
    this.bytes = new Uint8Array(buffer);
    this.view = new DataView(buffer);
  }
}

export interface FrameSink {
  /** The peer has reposted this many receives, and has finished with this many pieces. */
  onHeader(slots: number, pieces: number): void;
  /**
   * Consecutive message frames lie from `at` to `end`. `cost` is the credit that they use in all,
   * and `lastCost` that of the last one.
   */
  onEagerFrames(at: number, end: number, cost: number, lastCost: number): void;
  /** Any other frame. Its body is at the offset `body`, and has the right length for its kind. */
  onControlFrame(kind: number, body: number): void;
}

/** Checks the shape of the packet from `start` to `end`, and passes its contents to the sink. */
export function parsePacket(
  view: DataView,
  start: number,
  end: number,
  maxMessageSize: number,
  sink: FrameSink,
): void {
  if (end - start < PACKET_HEADER) throw protocolError('a packet with no header');
  const header = view.getInt32(start, true);
  if (header >>> 16 !== 0) throw protocolError('a packet with unknown flags');
  if (header !== 0) sink.onHeader(header & 0xff, header >>> 8);
  let at = start + PACKET_HEADER;
  let runStart = at;
  let cost = 0;
  let lastCost = 0;
  while (at < end) {
    if (at + FRAME_HEADER > end) throw protocolError('a frame with half a header');
    const length = view.getUint16(at, true);
    const kind = view.getUint16(at + 2, true);
    if (at + FRAME_HEADER + length > end) throw protocolError('a frame longer than its packet');
    if (kind === FrameKind.message) {
      if (length > maxMessageSize) throw oversizeError(length, maxMessageSize);
      cost += lastCost = length + MESSAGE_OVERHEAD;
    } else {
      if (BODY_SIZES[kind] !== length)
        throw protocolError(`a frame of kind ${kind}, ${length} long`);
      if (cost > 0) sink.onEagerFrames(runStart, at, cost, lastCost);
      sink.onControlFrame(kind, at + FRAME_HEADER);
      runStart = at + frameSpan(length);
      cost = 0;
    }
    at += frameSpan(length);
  }
  if (cost > 0) sink.onEagerFrames(runStart, end, cost, lastCost);
}
