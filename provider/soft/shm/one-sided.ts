import { Access, type WorkRequest } from '../../work.js';
import { applyAtomic, ATOMIC_SIZE, blockOf } from '../atomics.js';
import { Cursor } from '../cursor.js';
import { Listing } from './directory.js';
import { Board, MAX_PIECE } from './format.js';
import type { Mailbox } from './mailbox.js';
import { loadFence, storeFence } from './ordering.js';
import { type Peer, warnOfForbiddenPulls } from './peer.js';
import { MIN_PULL } from './pieces.js';
import { Stop } from './stop.js';

/** A long copy goes in any order, but programs watch a write's last bytes to see that it is whole. */
const TAIL = 8;
const ORDERED_COPY = 512;

const listing = new Listing();
const target = new Cursor();

function accessFor({ operation }: WorkRequest): number {
  if (operation === 'write') return Access.remoteWrite;
  return operation === 'read' ? Access.remoteRead : Access.remoteAtomic;
}

/** Does reads, writes and atomics in the peer's memory, with no help from the peer's thread. */
export class OneSided {
  constructor(
    private readonly mailbox: Mailbox,
    private readonly peer: Peer,
  ) {}

  /** The directory slot of a request's key, or -1. It is a guess until `step` has checked it. */
  find(request: WorkRequest): number {
    const { directory } = this.peer.arena;
    const slot = request.remoteKey === 0 ? -1 : directory.find(request.remoteKey);
    if (slot === -1) return -1;
    directory.read(slot, listing);
    return this.suits(request) ? slot : -1;
  }

  private suits(request: WorkRequest): boolean {
    if ((listing.access & accessFor(request)) === 0) return false;
    if (listing.fileLength !== 0) return true;
    if (request.operation !== 'read' || request.length < MIN_PULL) return false;
    if (this.peer.isForbidden) warnOfForbiddenPulls();
    return this.peer.readable;
  }

  /**
   * Moves the next piece of a request, of which `done` bytes have been moved, and gives its length.
   * It gives -1 if anything is amiss: the peer is then asked, and refuses with the right reason.
   */
  step(request: WorkRequest, slot: number, local: Cursor, done: number): number {
    const { mailbox } = this;
    if (request.operation === 'read') return this.read(request, slot, local, done);
    if (!mailbox.enter(slot + 1)) return -1;
    try {
      const piece = this.access(request, slot, local, done);
      storeFence();
      if (mailbox.hear(Board.evicted) === 0) return piece;
      throw new Stop('the peer took its memory back while this thread was stopped in mid-write');
    } finally {
      mailbox.leave();
    }
  }

  /** The owner does not wait for a reader, so the bytes count only if the key outlasted the copy. */
  private read(request: WorkRequest, slot: number, local: Cursor, done: number): number {
    const { mailbox } = this;
    const { directory } = this.peer.arena;
    if (!mailbox.peerIsOpen) return -1;
    const piece = this.access(request, slot, local, done);
    loadFence();
    if (!mailbox.peerIsOpen || !directory.holds(slot, request.remoteKey)) return -1;
    return directory.fileOffsetAt(slot) === listing.fileOffset ? piece : -1;
  }

  private access(request: WorkRequest, slot: number, local: Cursor, done: number): number {
    const { peer } = this;
    const { directory } = peer.arena;
    if (!directory.holds(slot, request.remoteKey)) return -1;
    directory.read(slot, listing);
    loadFence();
    if (!directory.holds(slot, request.remoteKey)) return -1;
    if (!this.suits(request) || listing.domain !== peer.domain) return -1;
    if (listing.scope !== 0 && listing.scope !== peer.queuePair) return -1;
    const address = (request.remoteAddressHigh >>> 0) * 2 ** 32 + (request.remoteAddressLow >>> 0);
    const offset = address - listing.start;
    if (!(offset >= 0 && offset + request.length <= listing.length)) return -1;
    return this.move(request, local, listing.offset + offset + done, request.length - done);
  }

  private move(request: WorkRequest, local: Cursor, at: number, rest: number): number {
    const { operation } = request;
    const holdsBack = operation === 'write' && rest > ORDERED_COPY;
    const piece = Math.min(holdsBack ? rest - TAIL : rest, MAX_PIECE);
    if (listing.fileLength === 0) return this.peer.pull(local, at, piece) ? piece : -1;
    const memory = this.peer.arena.map(listing.fileOffset, listing.fileLength, at, piece);
    const offset = at < 2 ** 31 ? at | 0 : at;
    if (operation === 'write') local.pour(memory, offset, piece);
    else if (operation === 'read') local.fill(memory, offset, piece);
    else {
      target.overRange(memory, offset, ATOMIC_SIZE, undefined);
      const compare = operation === 'compare-swap' ? request.compare : undefined;
      const old = applyAtomic(target, request.operand, compare);
      if (old === undefined) return -1;
      local.fill(blockOf(old), 0, ATOMIC_SIZE);
    }
    return piece;
  }
}
