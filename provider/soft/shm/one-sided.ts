import { Access, type WorkRequest } from '../../work.js';
import { applyAtomic, ATOMIC_SIZE, atomicResultBlock } from '../atomics.js';
import { Cursor } from '../cursor.js';
import type { ConnectionMemory } from './connection-memory.js';
import { DirectoryEntry } from './directory.js';
import { ByReference, Control, MAX_PIECE } from './format.js';
import { loadFence, storeFence } from './ordering.js';
import { type Peer, warnOfForbiddenPulls } from './peer.js';
import { Termination } from './termination.js';

/**
 * A copy longer than `ORDERED_COPY` may store its bytes in any order, but programs poll a write's
 * last bytes to detect its arrival. So the last `TAIL` bytes are copied separately, after the rest.
 */
const TAIL = 8;
const ORDERED_COPY = 512;

const entry = new DirectoryEntry();
const target = new Cursor();

function accessFor({ operation }: WorkRequest): number {
  if (operation === 'write') return Access.remoteWrite;
  return operation === 'read' ? Access.remoteRead : Access.remoteAtomic;
}

/** Executes reads, writes and atomics directly on the peer's memory, without the peer's thread. */
export class OneSided {
  constructor(
    private readonly shared: ConnectionMemory,
    private readonly peer: Peer,
  ) {}

  /**
   * Returns the directory slot of a request's rkey, or -1 if direct access is not possible. The
   * result is only a hint: `step` validates it.
   */
  find(request: WorkRequest): number {
    const { directory } = this.peer.arena;
    const slot = request.remoteKey === 0 ? -1 : directory.find(request.remoteKey);
    if (slot === -1) return -1;
    directory.read(slot, entry);
    return this.suits(request) ? slot : -1;
  }

  /** Whether the directory entry last read into `entry` lets this request be executed directly. */
  private suits(request: WorkRequest): boolean {
    if ((entry.access & accessFor(request)) === 0) return false;
    if (entry.fileLength !== 0) return true;
    if (request.operation !== 'read' || request.length < ByReference.process) return false;
    if (this.peer.isForbidden) warnOfForbiddenPulls();
    return this.peer.readable;
  }

  /**
   * Transfers the next piece of a request, of which `done` bytes have been transferred, and returns
   * its length. Returns -1 if any check fails: the request then goes through the ring, and the peer
   * reports the exact error.
   */
  step(request: WorkRequest, slot: number, local: Cursor, done: number): number {
    const { shared } = this;
    if (request.operation === 'read') return this.read(request, slot, local, done);
    if (!shared.beginWrite(slot + 1)) return -1;
    try {
      const piece = this.access(request, slot, local, done);
      storeFence();
      if (shared.loadPeer(Control.evicted) === 0) return piece;
      throw new Termination(
        'the peer took its memory back while this thread was stopped in mid-write',
      );
    } finally {
      shared.endWrite();
    }
  }

  /**
   * Reads one piece. The owner does not wait for readers when it revokes a key, so the copy counts
   * only if the key and the connection are still valid after it.
   */
  private read(request: WorkRequest, slot: number, local: Cursor, done: number): number {
    const { shared } = this;
    const { directory } = this.peer.arena;
    if (!shared.peerIsOpen) return -1;
    const piece = this.access(request, slot, local, done);
    loadFence();
    if (!shared.peerIsOpen || !directory.holds(slot, request.remoteKey)) return -1;
    // The offset differs if the owner moved the allocation to new pages during the copy.
    return directory.fileOffsetAt(slot) === entry.fileOffset ? piece : -1;
  }

  private access(request: WorkRequest, slot: number, local: Cursor, done: number): number {
    const { peer } = this;
    const { directory } = peer.arena;
    if (!directory.holds(slot, request.remoteKey)) return -1;
    directory.read(slot, entry);
    loadFence();
    if (!directory.holds(slot, request.remoteKey)) return -1;
    if (!this.suits(request) || entry.domain !== peer.domain) return -1;
    if (entry.scope !== 0 && entry.scope !== peer.queuePair) return -1;
    const address = (request.remoteAddressHigh >>> 0) * 2 ** 32 + (request.remoteAddressLow >>> 0);
    const offset = address - entry.start;
    if (!(offset >= 0 && offset + request.length <= entry.length)) return -1;
    return this.move(request, local, entry.offset + offset + done, request.length - done);
  }

  private move(request: WorkRequest, local: Cursor, at: number, rest: number): number {
    const { operation } = request;
    const splitsTail = operation === 'write' && rest > ORDERED_COPY;
    const piece = Math.min(splitsTail ? rest - TAIL : rest, MAX_PIECE);
    if (entry.fileLength === 0) return this.peer.pull(local, at, piece) ? piece : -1;
    const memory = this.peer.arena.map(entry.fileOffset, entry.fileLength, at, piece);
    const offset = at < 2 ** 31 ? at | 0 : at;
    if (operation === 'write') local.copyTo(memory, offset, piece);
    else if (operation === 'read') local.copyFrom(memory, offset, piece);
    else {
      target.pointAtRange(memory, offset, ATOMIC_SIZE, undefined);
      const compare = operation === 'compare-swap' ? request.compare : undefined;
      const old = applyAtomic(target, request.operand, compare);
      if (old === undefined) return -1;
      local.copyFrom(atomicResultBlock(old), 0, ATOMIC_SIZE);
    }
    return piece;
  }
}
