import { ftruncateSync } from 'node:fs';
import { closeDescriptor } from '../../../ffi/ledger.js';
import { createSealedFile, punchHole } from '../../../ffi/memfd.js';
import { Pages, pageSize } from '../../../ffi/memory.js';
import { type Allocation, Access } from '../../work.js';
import type { Grant } from '../keys.js';
import { Directory, DIRECTORY_SIZE, Listing } from './directory.js';
import { Mapping } from './mapping.js';

const REMOTE = Access.remoteRead | Access.remoteWrite | Access.remoteAtomic;

/** Memory in an arena, which a peer can map. */
export class ArenaAllocation implements Allocation {
  readonly address: number;
  readonly bytes: Uint8Array;
  readonly fileLength: number;
  private readonly pages: Pages;

  constructor(
    readonly arena: Arena,
    readonly fileOffset: number,
    readonly length: number,
  ) {
    this.fileLength = roundToPages(length);
    this.pages = Pages.forUser(length, { descriptor: arena.file, offset: fileOffset });
    this.address = this.pages.address;
    this.bytes = this.pages.bytes;
  }

  release(): void {
    this.pages.release();
    punchHole(this.arena.file, this.fileOffset, this.fileLength);
    this.arena.drop();
  }
}

function roundToPages(length: number): number {
  return Math.ceil(length / pageSize()) * pageSize();
}

/**
 * One sparse file that holds all of a device's allocations, behind the directory of its keys.
 * Offsets are never used twice, so a peer's stale mapping can only ever show a hole.
 */
export class Arena {
  readonly file = createSealedFile('udapl-arena', DIRECTORY_SIZE);
  private readonly mapping: Mapping;
  private readonly directory: Directory;
  private readonly slots = new Map<Grant, number>();
  private readonly numbers = new WeakMap<object, number>();
  private lastNumber = 0;
  private size = DIRECTORY_SIZE;
  /** The link, and each allocation. */
  private holders = 1;

  constructor() {
    try {
      this.mapping = new Mapping(this.file, 0, DIRECTORY_SIZE);
    } catch (error) {
      closeDescriptor(this.file);
      throw error;
    }
    this.directory = new Directory(this.mapping);
  }

  allocate(length: number): Allocation {
    const offset = this.size;
    ftruncateSync(this.file, offset + roundToPages(length));
    this.size += roundToPages(length);
    const allocation = new ArenaAllocation(this, offset, length);
    this.holders++;
    return allocation;
  }

  /** The number by which the directory names a domain or a queue pair. */
  numberOf(owner: object): number {
    let number = this.numbers.get(owner);
    if (number === undefined) this.numbers.set(owner, (number = ++this.lastNumber));
    return number;
  }

  /** Lists a key, if a peer could do anything with it alone. Other memory it can only read. */
  list(grant: Grant): void {
    const { registration, offset, length, access, domain, scope } = grant.terms;
    const { memory } = registration;
    const inArena = memory instanceof ArenaAllocation && memory.arena === this;
    const listing = new Listing();
    listing.access = access & (inArena ? REMOTE : Access.remoteRead);
    if (listing.access === 0) return;
    listing.domain = this.numberOf(domain);
    listing.scope = scope === undefined ? 0 : this.numberOf(scope);
    listing.start = registration.remoteAddress + offset;
    listing.length = length;
    listing.fileOffset = inArena ? memory.fileOffset : 0;
    listing.fileLength = inArena ? memory.fileLength : 0;
    listing.offset = inArena ? offset : memory.address + offset;
    const slot = this.directory.add(grant.key, listing);
    if (slot !== -1) this.slots.set(grant, slot);
  }

  /** Gives the slot that the key had, which peers may still be using, or nothing. */
  unlist(grant: Grant): number | undefined {
    const slot = this.slots.get(grant);
    if (slot !== undefined) this.directory.remove(slot);
    this.slots.delete(grant);
    return slot;
  }

  drop(): void {
    if (--this.holders > 0) return;
    this.mapping.unmap();
    closeDescriptor(this.file);
  }
}
