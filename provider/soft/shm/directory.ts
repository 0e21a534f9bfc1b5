/**
 * The hash table at the start of an arena, in which the owner publishes the rkeys that peers may
 * use without its help. A key that is missing may still be valid: the peer then sends the request
 * through the ring, and the owner checks it.
 *
 *     0     4        8        12      16      24       32           40           48       56  64
 *     | key | access | domain | scope | start | length | fileOffset | fileLength | offset |   |
 *
 * `key` is written last, and cleared to revoke the entry.
 */
import type { Mapping } from './mapping.js';
import { acquire, publish } from './ordering.js';

const SLOTS = 1 << 16;
const SLOT_SIZE = 64;
/**
 * Linear probing always searches this many slots from the key's home slot, so removal needs no
 * tombstone.
 */
const NEIGHBOURS = 8;

export const DIRECTORY_SIZE = SLOTS * SLOT_SIZE;

/** Byte offsets in an entry: four 32-bit words, then doubles. */
const enum At {
  key = 0,
  access = 4,
  domain = 8,
  scope = 12,
  start = 16,
  length = 24,
  fileOffset = 32,
  fileLength = 40,
  offset = 48,
}

export class DirectoryEntry {
  access = 0;
  /** The key's protection domain, as numbered by `Arena.numberOf`. */
  domain = 0;
  /** The number of the only queue pair on which the key is valid, or 0 for any. */
  scope = 0;
  /** The remote address at which the key's range starts. */
  start = 0;
  length = 0;
  /** The offset in the arena of the allocation that contains the range. */
  fileOffset = 0;
  /** The length of that allocation, in bytes, rounded up to whole pages. */
  fileLength = 0;
  /**
   * Where the range starts in the allocation. If `fileLength` is 0, the memory is not in the arena,
   * and this is its address in the owner's process.
   */
  offset = 0;
}

const keyIndex = (slot: number): number => (slot * SLOT_SIZE + At.key) / 4;

export class Directory {
  constructor(private readonly memory: Mapping) {}

  /** Returns the slot that holds this key, or -1. No key is 0, which marks an empty slot. */
  find(key: number, near = key): number {
    for (let step = 0; step < NEIGHBOURS; step++) {
      const slot = (near + step) & (SLOTS - 1);
      if (this.holds(slot, key)) return slot;
    }
    return -1;
  }

  holds(slot: number, key: number): boolean {
    return acquire(this.memory.words, keyIndex(slot)) === key;
  }

  /**
   * Copies an entry out. The owner may change it meanwhile, unless our `Control.inUse` names the
   * slot, so check `holds` afterwards.
   */
  read(slot: number, into: DirectoryEntry): void {
    const { view } = this.memory;
    const at = slot * SLOT_SIZE;
    into.access = view.getInt32(at + At.access, true);
    into.domain = view.getInt32(at + At.domain, true);
    into.scope = view.getInt32(at + At.scope, true);
    into.start = view.getFloat64(at + At.start, true);
    into.length = view.getFloat64(at + At.length, true);
    into.fileOffset = view.getFloat64(at + At.fileOffset, true);
    into.fileLength = view.getFloat64(at + At.fileLength, true);
    into.offset = view.getFloat64(at + At.offset, true);
  }

  /**
   * Publishes an entry. Returns its slot, or -1 if all of the key's `NEIGHBOURS` slots are taken.
   */
  add(key: number, entry: DirectoryEntry): number {
    const slot = this.find(0, key);
    if (slot === -1) return -1;
    const { view, words } = this.memory;
    const at = slot * SLOT_SIZE;
    view.setInt32(at + At.access, entry.access, true);
    view.setInt32(at + At.domain, entry.domain, true);
    view.setInt32(at + At.scope, entry.scope, true);
    view.setFloat64(at + At.start, entry.start, true);
    view.setFloat64(at + At.length, entry.length, true);
    view.setFloat64(at + At.fileOffset, entry.fileOffset, true);
    view.setFloat64(at + At.fileLength, entry.fileLength, true);
    view.setFloat64(at + At.offset, entry.offset, true);
    publish(words, keyIndex(slot), key);
    return slot;
  }

  /** The offset in the arena of a slot's allocation. */
  fileOffsetAt(slot: number): number {
    return this.memory.view.getFloat64(slot * SLOT_SIZE + At.fileOffset, true);
  }

  /**
   * Occupies a slot permanently, with a key whose home slot is far away, so that no lookup matches
   * it. The rest of the entry is unchanged.
   */
  retire(slot: number): void {
    publish(this.memory.words, keyIndex(slot), slot + SLOTS / 2);
  }

  remove(slot: number): void {
    publish(this.memory.words, keyIndex(slot), 0);
  }
}
