import { ftruncateSync } from 'node:fs';
import { closeDescriptor } from '../../../ffi/ledger.js';
import { createSealedFile, extentsOf, punchHole } from '../../../ffi/libc/memfd.js';
import { Pages, pageSize } from '../../../ffi/memory/memory.js';
import { warnOfSlowPath } from '../../../support/slow-path.js';
import { Access, type Allocation, type Memory } from '../../work.js';
import type { Grant } from '../keys.js';
import { Directory, DIRECTORY_SIZE, Listing } from './directory.js';
import { Mapping } from './mapping.js';

const REMOTE = Access.remoteRead | Access.remoteWrite | Access.remoteAtomic;

/** Memory in an arena, which a peer can map. */
export class ArenaAllocation implements Allocation {
  readonly address: number;
  readonly bytes: Uint8Array;
  readonly fileLength: number;
  /** False once it has had to move to private pages. */
  isShared = true;
  private readonly pages: Pages;

  constructor(
    readonly arena: Arena,
    public fileOffset: number,
    readonly length: number,
  ) {
    this.fileLength = roundToPages(length);
    this.pages = Pages.forUser(length, { descriptor: arena.file, offset: fileOffset });
    this.address = this.pages.address;
    this.bytes = this.pages.bytes;
  }

  /** Moves to new pages behind the same addresses, and returns what frees the old ones. */
  move(): () => void {
    const { arena, fileOffset, fileLength } = this;
    const offset = arena.extend(fileLength);
    const target = offset === undefined ? undefined : { descriptor: arena.file, offset };
    this.pages.move(target, extentsOf(arena.file, fileOffset, fileLength));
    this.isShared = offset !== undefined;
    this.fileOffset = offset ?? fileOffset;
    return () => punchHole(arena.file, fileOffset, fileLength);
  }

  release(): void {
    this.pages.release();
    if (this.isShared) punchHole(this.arena.file, this.fileOffset, this.fileLength);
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
  private readonly grants = new Map<number, Grant>();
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

  /** Returns nothing if the arena cannot grow. */
  allocate(length: number): Allocation | undefined {
    const offset = this.extend(roundToPages(length));
    if (offset === undefined) return undefined;
    const allocation = new ArenaAllocation(this, offset, length);
    this.holders++;
    return allocation;
  }

  /** The offset of new pages. A limit on file sizes binds the arena, but not private memory. */
  extend(length: number): number | undefined {
    try {
      ftruncateSync(this.file, this.size + length);
    } catch (cause) {
      const loss = "Peers on this host reach new memory only through this thread's event loop";
      warnOfSlowPath(`${loss}, since shared memory cannot grow (see ulimit -f)`, cause);
      return undefined;
    }
    this.size += length;
    return this.size - length;
  }

  holds(memory: Memory): memory is ArenaAllocation {
    return memory instanceof ArenaAllocation && memory.arena === this && memory.isShared;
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
    const inArena = this.holds(memory);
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
    if (slot === -1) {
      const loss = "Peers on this host reach some regions only through this thread's event loop";
      warnOfSlowPath(loss, `${this.slots.size} keys are open to peers, which crowds their table`);
      return;
    }
    this.slots.set(grant, slot);
    this.grants.set(slot, grant);
  }

  /** Gives the slot that the key had, which peers may still be using, or nothing. */
  unlist(grant: Grant): number | undefined {
    const slot = this.slots.get(grant);
    if (slot === undefined) return undefined;
    this.directory.remove(slot);
    this.slots.delete(grant);
    this.grants.delete(slot);
    return slot;
  }

  /** Keeps an unlisted slot from being used again, since a stopped peer may yet read its listing. */
  retire(slot: number): void {
    this.directory.retire(slot);
  }

  grantAt(slot: number): Grant | undefined {
    return this.grants.get(slot);
  }

  /** The listed keys that open some of this memory. */
  grantsOver(memory: Memory): Grant[] {
    return [...this.slots.keys()].filter(({ terms }) => terms.registration.memory === memory);
  }

  drop(): void {
    if (--this.holders > 0) return;
    this.mapping.unmap();
    closeDescriptor(this.file);
  }
}
