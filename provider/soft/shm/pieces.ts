/**
 * Passes a message's payload through a ring, one piece for each descriptor, by copy or by
 * reference.
 */
import type { Cursor } from '../cursor.js';
import type { SoftRegistration } from '../registration.js';
import type { Arena } from './arena.js';
import type { ConnectionMemory } from './connection-memory.js';
import {
  ByReference,
  Control,
  PayloadLocation,
  MAX_PIECE,
  Pulls,
  Reference,
  Slot,
} from './format.js';
import { loadFence } from './ordering.js';
import { type Peer, warnOfForbiddenPulls } from './peer.js';
import type { RingReader, RingWriter } from './ring.js';
import { Termination, violation } from './termination.js';

/** The byte offset of a descriptor's body, given the descriptor's word index. */
export const bodyOf = (slot: number): number => (slot + Slot.body) * 4;

/** Copies the next piece into the ring. Returns its length, or -1 if there is no room yet. */
export function putCopy(
  ring: RingWriter,
  slot: number,
  code: number,
  source: Cursor,
  rest: number,
): number {
  const piece = Math.min(rest, ring.maxPiece);
  const at = ring.place(slot, code, piece);
  if (at === -1) return -1;
  source.copyTo(ring.memory, at, piece);
  return piece;
}

/**
 * Writes a reference from which the peer will copy the next piece. Returns the piece's length, or
 * -1 if the piece is too short or the peer cannot read it.
 */
export function putReference(
  shared: ConnectionMemory,
  arena: Arena,
  slot: number,
  code: number,
  source: Cursor,
): number {
  if (source.contiguous < ByReference.arena || !shared.peerChecksCopies) return -1;
  const { view, words } = shared.memory;
  const { memory } = source.block as SoftRegistration;
  const body = bodyOf(slot);
  if (arena.holds(memory)) {
    view.setFloat64(body + Reference.fileOffset, memory.fileOffset, true);
    view.setFloat64(body + Reference.fileLength, memory.fileLength, true);
    view.setFloat64(body + Reference.offset, source.offset, true);
    words[slot + Slot.code] = code | PayloadLocation.arena;
  } else {
    if (source.contiguous < ByReference.process) return -1;
    const pulls = shared.loadPeer(Control.pulls);
    if (pulls === Pulls.forbidden) warnOfForbiddenPulls();
    if (pulls !== Pulls.allowed) return -1;
    view.setFloat64(body + Reference.address, memory.address + source.offset, true);
    words[slot + Slot.code] = code | PayloadLocation.process;
  }
  const piece = Math.min(source.contiguous, MAX_PIECE);
  words[slot + Slot.piece] = piece;
  source.advance(piece);
  return piece;
}

/**
 * Returns the validated length of a descriptor's piece. Each word is read only once, since the peer
 * can still change it.
 */
export function pieceOf(ring: RingReader, slot: number, rest: number): number {
  const piece = ring.memory.words[slot + Slot.piece];
  if (piece > rest || piece > MAX_PIECE || piece < (rest > 0 ? 1 : 0)) {
    throw violation('a piece of an impossible length');
  }
  return piece;
}

/**
 * Copies a piece that a reference points to. Returns `false` if the peer closed before or during
 * the copy, since it may then have reused the memory.
 */
export function takeReference(
  shared: ConnectionMemory,
  peer: Peer,
  slot: number,
  location: number,
  sink: Cursor,
  piece: number,
): boolean {
  if (!shared.peerIsOpen) return false;
  const { view } = shared.memory;
  const body = bodyOf(slot);
  let isWhole = true;
  if (location === PayloadLocation.process) {
    isWhole = peer.pull(sink, view.getFloat64(body + Reference.address, true), piece);
  } else {
    const fileOffset = view.getFloat64(body + Reference.fileOffset, true);
    const fileLength = view.getFloat64(body + Reference.fileLength, true);
    const offset = view.getFloat64(body + Reference.offset, true);
    sink.copyFrom(peer.arena.map(fileOffset, fileLength, offset, piece), offset, piece);
  }
  loadFence();
  if (!shared.peerIsOpen) return false;
  if (isWhole) return true;
  throw new Termination("the peer's memory could not be read: its thread may have ended");
}
