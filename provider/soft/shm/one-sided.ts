import { copyLong } from '../../../ffi/memory/copy.js';
import { Scratch } from '../../../ffi/memory/memory.js';
import { addressOf } from '../../../ffi/native.js';
import { Access, type RemoteRange, type WorkRequest } from '../../work.js';
import { applyAtomic, ATOMIC_SIZE, atomicResultBlock } from '../atomics.js';
import { Cursor } from '../cursor.js';
import type { ConnectionMemory } from './connection-memory.js';
import { DirectoryEntry } from './directory.js';
import { ByReference, Control, MAX_PIECE } from './format.js';
import type { Mapping } from './mapping.js';
import { fullFence, KEEPS_ORDER, loadFence } from './ordering.js';
import { type Peer, warnOfForbiddenPulls } from './peer.js';
import { Termination } from './termination.js';

/**
 * Programs poll a write's last bytes to detect its arrival, so each of the last `TAIL` must become
 * visible no sooner than all the bytes before it. On x64 a copy of up to `ORDERED_COPY` bytes does
 * that. A longer one may store in any order, so its tail is copied separately, after the rest.
 */
const TAIL = 8;
const ORDERED_COPY = 512;

const entry = new DirectoryEntry();
const target = new Cursor();

type RemoteOperation = RemoteRange & Pick<WorkRequest, 'operation'>;

function accessFor({ operation }: RemoteOperation): number {
  if (operation === 'write') return Access.remoteWrite;
  return operation === 'read' ? Access.remoteRead : Access.remoteAtomic;
}

function copyTailLast(local: Cursor, memory: Mapping, at: number, length: number): void {
  local.copyTo(memory, at, length - TAIL);
  local.copyTo(memory, at + length - TAIL, TAIL);
}

/** Executes reads, writes and atomics directly on the peer's memory, without the peer's thread. */
export class OneSided {
  constructor(
    private readonly shared: ConnectionMemory,
    protected readonly peer: Peer,
  ) {}

  /**
   * Returns the directory slot of a request's rkey, or -1 if direct access is not possible. The
   * result is only a hint: `step` validates it.
   */
  find(request: RemoteOperation): number {
    const { directory } = this.peer.arena;
    const slot = request.remoteKey === 0 ? -1 : directory.find(request.remoteKey);
    if (slot === -1) return -1;
    directory.read(slot, entry);
    return this.suits(request) ? slot : -1;
  }

  /** Whether the directory entry last read into `entry` lets this request be executed directly. */
  private suits(request: RemoteOperation): boolean {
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
      fullFence();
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
    if (!this.shared.peerIsOpen) return -1;
    const piece = this.access(request, slot, local, done);
    return this.wasValid(request.remoteKey, slot) ? piece : -1;
  }

  /**
   * See `ConnectionInfo.readDirectly`. It is `read` for many ranges of allocated memory, or for
   * one range of registered memory.
   */
  gather(sink: Uint8Array, source: RemoteRange, bounds: readonly number[]): boolean {
    const { remoteAddressHigh, remoteAddressLow, remoteKey, length } = source;
    const request = {
      operation: 'read',
      remoteAddressHigh,
      remoteAddressLow,
      remoteKey,
      length,
    } as const;
    const slot = this.shared.peerIsOpen ? this.find(request) : -1;
    const start = slot === -1 ? -1 : this.locate(request, slot);
    if (start === -1) return false;
    if (entry.fileLength === 0) {
      return (
        bounds.length === 2 &&
        this.peer.pullTo(addressOf(sink), start + bounds[0], bounds[1]) &&
        this.wasValid(remoteKey, slot)
      );
    }
    const memory = this.peer.arena.map(entry.fileOffset, entry.fileLength, start, length);
    for (let i = 0, to = addressOf(sink); i < bounds.length; to += bounds[i + 1], i += 2) {
      copyLong(to, memory.address + start + bounds[i], bounds[i + 1]);
    }
    return this.wasValid(remoteKey, slot);
  }

  private wasValid(key: number, slot: number): boolean {
    const { directory } = this.peer.arena;
    loadFence();
    if (!this.shared.peerIsOpen || !directory.holds(slot, key)) return false;
    // The offset differs if the owner moved the allocation to new pages during the copy.
    return directory.fileOffsetAt(slot) === entry.fileOffset;
  }

  private access(request: WorkRequest, slot: number, local: Cursor, done: number): number {
    const start = this.locate(request, slot);
    return start === -1 ? -1 : this.move(request, local, start + done, request.length - done);
  }

  /** Reads the key's entry, and returns where the range starts, or -1 if the entry does not allow it. */
  private locate(request: RemoteOperation, slot: number): number {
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
    return offset >= 0 && offset + request.length <= entry.length ? entry.offset + offset : -1;
  }

  protected move(request: WorkRequest, local: Cursor, at: number, rest: number): number {
    const { operation } = request;
    const piece = Math.min(rest, MAX_PIECE);
    if (entry.fileLength === 0) return this.peer.pull(local, at, piece) ? piece : -1;
    const memory = this.peer.arena.map(entry.fileOffset, entry.fileLength, at, piece);
    const offset = at < 2 ** 31 ? at | 0 : at;
    if (operation === 'write') {
      if (piece > ORDERED_COPY) copyTailLast(local, memory, offset, piece);
      else local.copyTo(memory, offset, piece);
    } else if (operation === 'read') local.copyFrom(memory, offset, piece);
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

/**
 * For arm64, where the stores of even a short copy may be seen in any order. It is a subclass because a
 * branch in `move` would exceed V8's inlining budget on x64.
 */
class WeaklyOrderedOneSided extends OneSided {
  private readonly tail = new Scratch(TAIL);

  protected override move(request: WorkRequest, local: Cursor, at: number, rest: number): number {
    if (request.operation !== 'write') return super.move(request, local, at, rest);
    const piece = Math.min(rest, MAX_PIECE);
    const body = Math.max(piece - TAIL, 0);
    const memory = this.peer.arena.map(entry.fileOffset, entry.fileLength, at, piece);
    local.copyTo(memory, at, body);
    local.copyTo(this.tail, 0, piece - body);
    this.releaseTail(memory, at + body, piece - body);
    return piece;
  }

  /** Stores `tail` with store-releases, in ascending order. An aligned word takes a single one. */
  private releaseTail(memory: Mapping, at: number, length: number): void {
    const { bytes, view } = this.tail;
    if (length === 8 && at % 8 === 0) {
      Atomics.store(new BigInt64Array(memory.bytes.buffer, at, 1), 0, view.getBigInt64(0, true));
      return;
    }
    for (let done = 0; done < length;) {
      const to = at + done;
      const isWord = to % 4 === 0 && length - done >= 4;
      if (isWord) Atomics.store(memory.words, to / 4, view.getInt32(done, true));
      else Atomics.store(memory.bytes, to, bytes[done]);
      done += isWord ? 4 : 1;
    }
  }
}

export function createOneSided(shared: ConnectionMemory, peer: Peer): OneSided {
  return KEEPS_ORDER ? new OneSided(shared, peer) : new WeaklyOrderedOneSided(shared, peer);
}
