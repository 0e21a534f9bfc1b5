/**
 * The table at the start of an arena, in which its owner lists the keys that peers may use without
 * its help. A key that is not listed is not thereby refused: the peer asks the owner instead.
 */
import type { Mapping } from './mapping.js';
import { acquire, publish } from './ordering.js';

const SLOTS = 1 << 16;
const SLOT_SIZE = 64;
/** A key is in one of this many slots from its own, so removing one needs no marker. */
const NEIGHBOURS = 8;

export const DIRECTORY_SIZE = SLOTS * SLOT_SIZE;

/** Byte offsets: four words, then doubles. */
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

export class Listing {
  access = 0;
  /** The numbers of its protection domain and, unless 0, of the one queue pair that it serves. */
  domain = 0;
  scope = 0;
  /** The range, in the addresses that peers use. */
  start = 0;
  length = 0;
  /** The allocation in the arena, and where in it the range starts. */
  fileOffset = 0;
  fileLength = 0;
  /** With a `fileLength` of 0 the memory is not in the arena, and this is its address. */
  offset = 0;
}

const keyIndex = (slot: number): number => (slot * SLOT_SIZE + At.key) / 4;

export class Directory {
  constructor(private readonly memory: Mapping) {}

  /** The slot that has this key, or -1. No key is 0, which marks an empty slot. */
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

  /** Unless the slot is marked as in use, it can change during the read: check `holds` after it. */
  read(slot: number, into: Listing): void {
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

  /** Gives the slot, or -1 if there is no room near the key's own. */
  add(key: number, listing: Listing): number {
    const slot = this.find(0, key);
    if (slot === -1) return -1;
    const { view, words } = this.memory;
    const at = slot * SLOT_SIZE;
    view.setInt32(at + At.access, listing.access, true);
    view.setInt32(at + At.domain, listing.domain, true);
    view.setInt32(at + At.scope, listing.scope, true);
    view.setFloat64(at + At.start, listing.start, true);
    view.setFloat64(at + At.length, listing.length, true);
    view.setFloat64(at + At.fileOffset, listing.fileOffset, true);
    view.setFloat64(at + At.fileLength, listing.fileLength, true);
    view.setFloat64(at + At.offset, listing.offset, true);
    publish(words, keyIndex(slot), key);
    return slot;
  }

  /** Where the allocation of a slot is in the arena. */
  fileOffsetAt(slot: number): number {
    return this.memory.view.getFloat64(slot * SLOT_SIZE + At.fileOffset, true);
  }

  /** Fills a slot for good, with a key that is never looked for there. Its listing stays as it is. */
  retire(slot: number): void {
    publish(this.memory.words, keyIndex(slot), slot + SLOTS / 2);
  }

  remove(slot: number): void {
    publish(this.memory.words, keyIndex(slot), 0);
  }
}
