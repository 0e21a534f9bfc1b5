/** Puts the bytes of a message into a lane, and takes them out, a piece for each descriptor. */
import type { Cursor } from '../cursor.js';
import type { SoftRegistration } from '../registration.js';
import type { Arena } from './arena.js';
import { Board, Carrier, MAX_PIECE, Pulls, Reference, Slot } from './format.js';
import type { LaneReader, LaneWriter } from './lane.js';
import type { Mailbox } from './mailbox.js';
import { loadFence } from './ordering.js';
import { type Peer, warnOfForbiddenPulls } from './peer.js';
import { Stop, violation } from './stop.js';

/** From these sizes one copy by the receiver beats two through the lane. A pull is a system call. */
const MIN_BY_REFERENCE = 1 << 11;
export const MIN_PULL = 1 << 14;

export const bodyOf = (slot: number): number => (slot + Slot.body) * 4;

/** Copies the next piece into the lane. Gives its length, or -1 if there is no room yet. */
export function putCopy(
  lane: LaneWriter,
  slot: number,
  code: number,
  source: Cursor,
  rest: number,
): number {
  const { memory } = lane;
  let piece = rest;
  if (rest <= Slot.inlineSize) {
    source.pour(memory, bodyOf(slot), rest);
    memory.words[slot + Slot.code] = code | Carrier.inline;
  } else {
    piece = Math.min(rest, lane.maxPiece);
    const offset = lane.reserve(piece);
    if (offset === -1) return -1;
    source.pour(memory, lane.place.data + offset, piece);
    memory.words[slot + Slot.body] = offset;
    memory.words[slot + Slot.code] = code | Carrier.lane;
  }
  memory.words[slot + Slot.piece] = piece;
  return piece;
}

/** Tells the peer where to copy the next piece from. Gives its length, or -1 if that would not pay. */
export function putReference(
  mailbox: Mailbox,
  arena: Arena,
  slot: number,
  code: number,
  source: Cursor,
): number {
  if (source.run < MIN_BY_REFERENCE || !mailbox.peerChecksCopies) return -1;
  const { view, words } = mailbox.memory;
  const { memory } = source.block as SoftRegistration;
  const body = bodyOf(slot);
  if (arena.holds(memory)) {
    view.setFloat64(body + Reference.fileOffset, memory.fileOffset, true);
    view.setFloat64(body + Reference.fileLength, memory.fileLength, true);
    view.setFloat64(body + Reference.offset, source.offset, true);
    words[slot + Slot.code] = code | Carrier.arena;
  } else {
    if (source.run < MIN_PULL) return -1;
    const pulls = mailbox.hear(Board.pulls);
    if (pulls === Pulls.forbidden) warnOfForbiddenPulls();
    if (pulls !== Pulls.allowed) return -1;
    view.setFloat64(body + Reference.address, memory.address + source.offset, true);
    words[slot + Slot.code] = code | Carrier.process;
  }
  const piece = Math.min(source.run, MAX_PIECE);
  words[slot + Slot.piece] = piece;
  source.advance(piece);
  return piece;
}

/** The length of a descriptor's piece. Each word is read once, since the peer can still change it. */
export function pieceOf(lane: LaneReader, slot: number, rest: number): number {
  const piece = lane.memory.words[slot + Slot.piece];
  if (piece > rest || piece > MAX_PIECE || piece < (rest > 0 ? 1 : 0)) {
    throw violation('a piece of an impossible length');
  }
  return piece;
}

/** Copies out a piece that is in the lane itself. */
export function takeCopy(
  lane: LaneReader,
  slot: number,
  carrier: number,
  sink: Cursor,
  piece: number,
): void {
  const { memory, place } = lane;
  if (carrier === Carrier.inline && piece <= Slot.inlineSize) {
    sink.fill(memory, bodyOf(slot), piece);
    return;
  }
  const offset = memory.words[slot + Slot.body];
  if (carrier !== Carrier.lane || offset < 0 || offset + piece > place.dataSize) {
    throw violation('a piece outside its lane');
  }
  sink.fill(memory, place.data + offset, piece);
}

/**
 * Copies a piece from the peer's own memory. Returns `false` if the peer has closed, before or
 * during the copy, and so taken that memory back.
 */
export function takeReference(
  mailbox: Mailbox,
  peer: Peer,
  slot: number,
  carrier: number,
  sink: Cursor,
  piece: number,
): boolean {
  if (!mailbox.peerIsOpen) return false;
  const { view } = mailbox.memory;
  const body = bodyOf(slot);
  let isWhole = true;
  if (carrier === Carrier.process) {
    isWhole = peer.pull(sink, view.getFloat64(body + Reference.address, true), piece);
  } else {
    const fileOffset = view.getFloat64(body + Reference.fileOffset, true);
    const fileLength = view.getFloat64(body + Reference.fileLength, true);
    const offset = view.getFloat64(body + Reference.offset, true);
    sink.fill(peer.arena.map(fileOffset, fileLength, offset, piece), offset, piece);
  }
  loadFence();
  if (!mailbox.peerIsOpen) return false;
  if (isWhole) return true;
  throw new Stop("the peer's memory could not be read: its thread may have ended");
}
