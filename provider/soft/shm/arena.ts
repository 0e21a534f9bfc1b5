import { createSealedFile, extentsOf, growFile, punchHole } from '../../../ffi/libc/memfd.js';
import { Pages, pageSize } from '../../../ffi/memory/memory.js';
import { closeDescriptor } from '../../../ffi/ownership.js';
import { warnOfSlowPath } from '../../../support/slow-path.js';
import { Access, type Memory, type PrivateAllocation } from '../../work.js';
import type { Grant } from '../keys.js';
import { Directory, DIRECTORY_SIZE, DirectoryEntry } from './directory.js';
import { Mapping } from './mapping.js';

const REMOTE = Access.remoteRead | Access.remoteWrite | Access.remoteAtomic;

/** An allocation in the arena, which peers can map. */
export class ArenaAllocation implements PrivateAllocation {
  readonly address: number;
  readonly bytes: Uint8Array;
  readonly fileLength: number;
  /**
   * False once `move` has had to put the allocation in private pages, because the arena could not
   * grow.
   */
  isShared = true;
  private readonly pages: Pages;

  constructor(
    readonly arena: Arena,
    public fileOffset: number,
    readonly length: number,
    isForUser: boolean,
  ) {
    this.fileLength = roundToPages(length);
    this.pages = new Pages(length, { descriptor: arena.file, offset: fileOffset }, isForUser);
    this.address = this.pages.address;
    this.bytes = this.pages.bytes;
  }

  /**
   * Copies the contents to new pages and maps them at the same addresses. Returns a function that
   * frees the old pages. This cuts off a peer that is stopped in mid-write: see revocation.ts.
   */
  move(): () => void {
    const { arena, fileOffset, fileLength } = this;
    const offset = arena.extend(fileLength);
    const target = offset === undefined ? undefined : { descriptor: arena.file, offset };
    this.pages.move(target, extentsOf(arena.file, fileOffset, fileLength));
    this.isShared = offset !== undefined;
    this.fileOffset = offset ?? fileOffset;
    return () => punchHole(arena.file, fileOffset, fileLength);
  }

  discard(offset: number, length: number): void {
    this.pages.discard(offset, length);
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
 * One sparse memfd that holds a device's directory of rkeys and all its allocations. Every peer
 * gets its file descriptor.
 *
 *     0           DIRECTORY_SIZE                                   size
 *     | directory | allocation | hole (freed) | allocation | ...   |
 *
 * Offsets are never reused, so a peer's stale mapping can only show a hole.
 */
export class Arena {
  readonly file = createSealedFile('udapl-arena', DIRECTORY_SIZE);
  private readonly mapping: Mapping;
  private readonly directory: Directory;
  private readonly allocations = new WeakMap<ArrayBufferLike, ArenaAllocation>();
  private readonly slots = new Map<Grant, number>();
  private readonly grants = new Map<number, Grant>();
  private readonly numbers = new WeakMap<object, number>();
  private lastNumber = 0;
  private size = DIRECTORY_SIZE;
  /** A reference count: one for the link, and one for each allocation. */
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

  /** Allocates memory that peers can map. Returns `undefined` if the arena cannot grow. */
  allocate(length: number, isForUser: boolean): PrivateAllocation | undefined {
    const offset = this.extend(roundToPages(length));
    if (offset === undefined) return undefined;
    const allocation = new ArenaAllocation(this, offset, length, isForUser);
    this.allocations.set(allocation.bytes.buffer, allocation);
    this.holders++;
    return allocation;
  }

  /**
   * Grows the file, and returns the offset of the new pages. Returns `undefined` if that fails, as
   * it can where a private allocation would not, since RLIMIT_FSIZE applies to a memfd.
   */
  extend(length: number): number | undefined {
    try {
      growFile(this.file, this.size + length);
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

  /** The allocation that `memory` is all or part of, if peers can map it. */
  allocationOf(memory: Memory): ArenaAllocation | undefined {
    const allocation = this.allocations.get(memory.bytes.buffer);
    return allocation?.isShared === true ? allocation : undefined;
  }

  /** The number by which the directory names a domain or a queue pair. */
  numberOf(owner: object): number {
    let number = this.numbers.get(owner);
    if (number === undefined) this.numbers.set(owner, (number = ++this.lastNumber));
    return number;
  }

  /**
   * Publishes a key in the directory, if a peer could use it without our help. Outside the arena a
   * peer can only read, with `process_vm_readv`.
   */
  addKey(grant: Grant): void {
    const { registration, offset, length, access, domain, scope } = grant.terms;
    const { memory } = registration;
    const allocation = this.allocationOf(memory);
    const entry = new DirectoryEntry();
    entry.access = access & (allocation ? REMOTE : Access.remoteRead);
    if (entry.access === 0) return;
    entry.domain = this.numberOf(domain);
    entry.scope = scope === undefined ? 0 : this.numberOf(scope);
    entry.start = registration.remoteAddress + offset;
    entry.length = length;
    entry.fileOffset = allocation?.fileOffset ?? 0;
    entry.fileLength = allocation?.fileLength ?? 0;
    entry.offset = memory.address + offset - (allocation?.address ?? 0);
    const slot = this.directory.add(grant.key, entry);
    if (slot === -1) {
      const loss = "Peers on this host reach some regions only through this thread's event loop";
      warnOfSlowPath(loss, `${this.slots.size} keys are open to peers, which crowds their table`);
      return;
    }
    this.slots.set(grant, slot);
    this.grants.set(slot, grant);
  }

  /**
   * Removes a key from the directory. Returns the slot that it had, if any, which peers may still
   * be using.
   */
  removeKey(grant: Grant): number | undefined {
    const slot = this.slots.get(grant);
    if (slot === undefined) return undefined;
    this.directory.remove(slot);
    this.slots.delete(grant);
    this.grants.delete(slot);
    return slot;
  }

  /**
   * Keeps a removed key's slot from being reused, since a stopped peer may still read the entry
   * when it resumes.
   */
  retire(slot: number): void {
    this.directory.retire(slot);
  }

  grantAt(slot: number): Grant | undefined {
    return this.grants.get(slot);
  }

  /** The keys in the directory that cover part of an allocation. */
  grantsOver(allocation: ArenaAllocation): Grant[] {
    return [...this.slots.keys()].filter(
      ({ terms }) => this.allocationOf(terms.registration.memory) === allocation,
    );
  }

  /** Releases one reference. The last one unmaps the directory and closes the memfd. */
  drop(): void {
    if (--this.holders > 0) return;
    this.mapping.unmap();
    closeDescriptor(this.file);
  }
}
