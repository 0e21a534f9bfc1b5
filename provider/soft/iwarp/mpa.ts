/**
 * MPA connection set-up (RFC 5044 and 6581): the request, the reply, and what they negotiate.
 *
 *     0                    16      17         18       20        22        24
 *     | "MPA ID Req Frame" | flags | revision | length | A B IRD | C D ORD | private data ...
 *       or "... Rep Frame"                             '- if enhanced -----'
 *
 *     flags:  0x80 markers   0x40 CRC   0x20 rejected   0x10 enhanced
 *             0x04 our extension is offered (request)   0x02 it is agreed (reply)
 *
 * `length` counts the bytes after it. Bit A asks for peer-to-peer mode, in which the initiator
 * starts with a ready signal: a Send (B), a Write (C) or a Read (D).
 */
import { receiveInto, sendFrom, WOULD_BLOCK } from '../../../ffi/libc/socket.js';
import { Scratch } from '../../../ffi/memory/memory.js';
import { SystemError } from '../../../support/system-error.js';
import type { IwarpOptions, QueuePairOptions } from '../../contract.js';

export type MpaKind = 'request' | 'reply';
/**
 * RFC 6581's ready-to-receive (RTR) indication: a zero-length operation, after which the responder
 * may send.
 */
export type ReadySignal = 'write' | 'read' | 'send';

/** The fields that revision 2 adds: IRD, ORD and the ready signals. */
interface Enhancement {
  readonly readsIn: number;
  readonly readsOut: number;
  /**
   * The signals offered in a request, or the one chosen in a reply. Empty unless in peer-to-peer
   * mode.
   */
  readonly signals: readonly ReadySignal[];
}

export interface MpaFrame {
  readonly revision: number;
  readonly markers: boolean;
  readonly crc: boolean;
  readonly rejected: boolean;
  /** Whether the frame offers, or agrees to, our extension (see flow-control.ts). */
  readonly extended: boolean;
  readonly enhancement: Enhancement | undefined;
  readonly privateData: Uint8Array;
}

export interface Negotiated {
  readonly initiator: boolean;
  readonly crc: boolean;
  readonly extended: boolean;
  readonly signal: ReadySignal | undefined;
  readonly maxReadsOut: number;
}

const KEYS = { request: 'MPA ID Req Frame', reply: 'MPA ID Rep Frame' };
const At = { flags: 16, revision: 17, length: 18, readsIn: 20, readsOut: 22 };
const HEADER_SIZE = 20;
const ENHANCEMENT_SIZE = 4;
const MAX_BODY = 512;
const Flag = { markers: 0x80, crc: 0x40, rejected: 0x20, enhanced: 0x10 };
/**
 * Our extension's flags, which are reserved bits in the RFC. The request's and the reply's differ
 * because siw copies a request's flags into its reply.
 */
const EXTENDED = { request: 0x04, reply: 0x02 };
/** Bits A to D, with the IRD and ORD fields read as one 32-bit word. */
const PEER_TO_PEER = 1 << 31;
const SIGNALS = { write: 0x8000, read: 0x4000, send: 0x4000_0000 };
const DEPTH_MASK = 0x3fff;

export function encodeMpa(kind: MpaKind, frame: MpaFrame): Scratch {
  const { enhancement, privateData } = frame;
  const dataAt = HEADER_SIZE + (enhancement ? ENHANCEMENT_SIZE : 0);
  const encoded = new Scratch(dataAt + privateData.length);
  const { bytes, view } = encoded;
  bytes.set(Buffer.from(KEYS[kind]));
  bytes[At.flags] =
    (frame.crc ? Flag.crc : 0) |
    (frame.rejected ? Flag.rejected : 0) |
    (enhancement ? Flag.enhanced : 0) |
    (frame.extended ? EXTENDED[kind] : 0);
  bytes[At.revision] = frame.revision;
  view.setUint16(At.length, bytes.length - HEADER_SIZE);
  if (enhancement) {
    const { readsIn, readsOut, signals } = enhancement;
    const bits = signals.reduce((all, signal) => all | PEER_TO_PEER | SIGNALS[signal], 0);
    view.setInt32(At.readsIn, bits | (readsIn << 16) | readsOut);
  }
  bytes.set(privateData, dataAt);
  return encoded;
}

function decodeMpa(kind: MpaKind, { bytes, view }: Scratch, size: number): MpaFrame {
  const flags = bytes[At.flags];
  const revision = bytes[At.revision];
  if (revision !== 1 && revision !== 2) throw new Error(`the peer speaks MPA revision ${revision}`);
  let enhancement: Enhancement | undefined;
  if (revision === 2 && (flags & Flag.enhanced) !== 0) {
    if (size < HEADER_SIZE + ENHANCEMENT_SIZE) throw new Error(`the peer's MPA ${kind} is short`);
    const words = view.getInt32(At.readsIn);
    const offered = (signal: ReadySignal): boolean => (words & SIGNALS[signal]) !== 0;
    enhancement = {
      readsIn: (words >> 16) & DEPTH_MASK,
      readsOut: words & DEPTH_MASK,
      signals: words & PEER_TO_PEER ? (['write', 'read', 'send'] as const).filter(offered) : [],
    };
  }
  return {
    revision,
    markers: (flags & Flag.markers) !== 0,
    crc: (flags & Flag.crc) !== 0,
    rejected: (flags & Flag.rejected) !== 0,
    extended: (flags & (EXTENDED.request | EXTENDED.reply)) === EXTENDED[kind],
    enhancement,
    privateData: bytes.slice(HEADER_SIZE + (enhancement ? ENHANCEMENT_SIZE : 0), size),
  };
}

/**
 * Sends a whole frame, for which a new socket always has room. Returns `false` if the socket is
 * still connecting.
 */
export function sendMpa(socket: number, { address, bytes }: Scratch): boolean {
  const result = sendFrom(socket, address, bytes.length);
  if (result === WOULD_BLOCK) return false;
  if (result < 0) throw new SystemError('send', result);
  if (result < bytes.length) throw new Error('the socket took only part of an MPA frame');
  return true;
}

/** Reads one MPA frame from a socket, and leaves the bytes behind it for the deframer. */
export class MpaReader {
  private readonly buffer = new Scratch(HEADER_SIZE + MAX_BODY);
  private filled = 0;

  constructor(private readonly kind: MpaKind) {}

  /**
   * Returns `undefined` until the frame is complete. Throws if it is invalid or the socket has
   * closed.
   */
  read(socket: number): MpaFrame | undefined {
    const { buffer, kind } = this;
    for (;;) {
      const body = this.filled < HEADER_SIZE ? 0 : buffer.view.getUint16(At.length);
      if (body > MAX_BODY) throw new Error(`the peer's MPA ${kind} is too long`);
      const missing = HEADER_SIZE + body - this.filled;
      if (missing === 0) return decodeMpa(kind, buffer, this.filled);
      const result = receiveInto(socket, buffer.address + this.filled, missing);
      if (result === WOULD_BLOCK) return undefined;
      if (result < 0) throw new SystemError('recv', result);
      if (result === 0) throw new Error(`the peer closed the connection before its MPA ${kind}`);
      this.filled += result;
      const key = String.fromCharCode(...buffer.bytes.subarray(0, Math.min(this.filled, At.flags)));
      if (!KEYS[kind].startsWith(key)) throw new Error('the peer does not speak iWARP');
    }
  }
}

export function requestFor(
  { crc = false, extensions = true }: IwarpOptions,
  { maxReadsIn, maxReadsOut }: QueuePairOptions,
  privateData: Uint8Array,
): MpaFrame {
  return {
    revision: 2,
    markers: false,
    crc,
    rejected: false,
    extended: extensions,
    enhancement: { readsIn: maxReadsIn, readsOut: maxReadsOut, signals: ['write', 'read'] },
    privateData,
  };
}

/**
 * Builds the accepting reply. It has the request's revision, and is enhanced only if the request
 * was.
 */
export function replyTo(
  request: MpaFrame,
  { crc = false, extensions = true }: IwarpOptions,
  { maxReadsIn, maxReadsOut }: Pick<QueuePairOptions, 'maxReadsIn' | 'maxReadsOut'>,
  privateData: Uint8Array,
): MpaFrame {
  const asked = request.enhancement;
  return {
    revision: request.revision,
    markers: false,
    crc: crc || request.crc,
    rejected: false,
    extended: extensions && request.extended,
    enhancement: asked && {
      readsIn: maxReadsIn,
      readsOut: Math.min(maxReadsOut, asked.readsIn),
      signals: asked.signals.slice(0, 1),
    },
    privateData,
  };
}

export function rejectionOf(request: MpaFrame, privateData: Uint8Array): MpaFrame {
  const reply = replyTo(request, {}, { maxReadsIn: 0, maxReadsOut: 0 }, privateData);
  return { ...reply, rejected: true, extended: false };
}

/**
 * A revision 1 rejection, which every initiator understands. It is for a request that has not been
 * read.
 */
export function plainRejection(privateData: Uint8Array): MpaFrame {
  return {
    revision: 1,
    markers: false,
    crc: false,
    rejected: true,
    extended: false,
    enhancement: undefined,
    privateData,
  };
}

export function negotiate(
  request: MpaFrame,
  reply: MpaFrame,
  initiator: boolean,
  { maxReadsOut }: QueuePairOptions,
): Negotiated {
  const peer = initiator ? reply : request;
  const offered = request.enhancement?.signals ?? [];
  return {
    initiator,
    crc: request.crc || reply.crc,
    extended: request.extended && reply.extended,
    signal: reply.enhancement?.signals.find((signal) => offered.includes(signal)),
    maxReadsOut: Math.min(maxReadsOut, peer.enhancement?.readsIn ?? maxReadsOut),
  };
}
