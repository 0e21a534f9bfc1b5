import { isHole, sealedSize, statFile } from '../../../ffi/libc/memfd.js';
import { pageSize } from '../../../ffi/memory/memory.js';
import { closeDescriptor } from '../../../ffi/ownership.js';
import { warnOfSlowPath } from '../../../support/slow-path.js';
import { Directory, DIRECTORY_SIZE } from './directory.js';
import { Mapping } from './mapping.js';
import { violation } from './termination.js';

/**
 * The most allocations of one peer that stay mapped. Linux allows a process about 65,000 mappings.
 */
const MAX_MAPPINGS = 1024;
const MAX_DROPPED = 16 * MAX_MAPPINGS;
/** The fewest new mappings between two searches for those of freed allocations. */
const MIN_SWEEP_INTERVAL = 8;

/**
 * A peer's `Arena`, as this process maps it. Its allocations are mapped when they are first used.
 */
export class PeerArena {
  private table: Mapping | undefined = undefined;
  private keys: Directory | undefined = undefined;
  private readonly mappings = new Map<number, Mapping>();
  /**
   * The offsets of recently unmapped allocations. Mapping one of them again means that the cache is
   * thrashing.
   */
  private readonly dropped = new Set<number>();
  private last: Mapping | undefined = undefined;
  private lastOffset = -1;
  private mappingsUntilSweep = MIN_SWEEP_INTERVAL;
  private users = 1;

  private constructor(
    private readonly file: number,
    private readonly forget: () => void,
  ) {}

  /**
   * It is mapped on first use, since V8 counts a mapping as external memory: the directories of
   * sixteen peers cause a full collection.
   */
  get directory(): Directory {
    return this.keys ?? this.mapDirectory();
  }

  private mapDirectory(): Directory {
    this.table = new Mapping(this.file, 0, DIRECTORY_SIZE);
    return (this.keys = new Directory(this.table));
  }

  /**
   * Returns the `PeerArena` for a peer's memfd, and takes ownership of `file`. Connections to one
   * device share a `PeerArena`, which `known` holds by inode. Each caller must call `leave`.
   */
  static join(file: number, known: Map<bigint, PeerArena>): PeerArena {
    let arena;
    try {
      if (sealedSize(file) < DIRECTORY_SIZE) {
        throw new Error('its arena is too small, or not sealed');
      }
      const { ino } = statFile(file);
      arena = known.get(ino);
      if (arena === undefined) {
        arena = new PeerArena(file, () => known.delete(ino));
        known.set(ino, arena);
      } else {
        arena.users++;
      }
      return arena;
    } finally {
      if (arena?.file !== file) closeDescriptor(file);
    }
  }

  /**
   * Returns the mapping of an allocation, after checking that it holds `length` bytes from
   * `offset`.
   */
  map(fileOffset: number, fileLength: number, offset: number, length: number): Mapping {
    let mapping = this.last;
    if (mapping === undefined || fileOffset !== this.lastOffset) {
      mapping = this.last = this.mappings.get(fileOffset) ?? this.mapAnew(fileOffset, fileLength);
      this.lastOffset = fileOffset;
    }
    if (Number.isInteger(offset) && offset >= 0 && offset + length <= mapping.bytes.length) {
      return mapping;
    }
    throw violation('a range outside its allocation');
  }

  private mapAnew(offset: number, length: number): Mapping {
    const paged = offset % pageSize() === 0 && length % pageSize() === 0;
    const inside = offset >= DIRECTORY_SIZE && offset + length <= sealedSize(this.file);
    if (!paged || !inside || length <= 0) throw violation('an allocation outside its arena');
    if (--this.mappingsUntilSweep === 0) this.unmapFreed();
    if (this.mappings.size === MAX_MAPPINGS) {
      const [[oldest, mapping]] = this.mappings;
      this.mappings.delete(oldest);
      this.last = undefined;
      mapping.unmap();
      this.noteChurn(oldest, offset);
    }
    const mapping = new Mapping(this.file, offset, length);
    this.mappings.set(offset, mapping);
    return mapping;
  }

  /** The peer sends no notice when it frees an allocation, but that leaves a hole in its memfd. */
  private unmapFreed(): void {
    this.last = undefined;
    for (const [offset, mapping] of this.mappings) {
      if (!isHole(this.file, offset, mapping.bytes.length)) continue;
      this.mappings.delete(offset);
      mapping.unmap();
    }
    this.mappingsUntilSweep = Math.max(this.mappings.size, MIN_SWEEP_INTERVAL);
  }

  private noteChurn(dropped: number, wanted: number): void {
    if (this.dropped.has(wanted)) {
      const cause = `more than ${MAX_MAPPINGS} of its allocations are in use; use fewer, larger ones`;
      warnOfSlowPath("A peer's shared memory is being mapped again and again", cause);
    }
    if (this.dropped.size === MAX_DROPPED) this.dropped.clear();
    this.dropped.add(dropped);
  }

  leave(): void {
    if (--this.users > 0) return;
    this.forget();
    for (const mapping of [this.table, ...this.mappings.values()]) mapping?.unmap();
    closeDescriptor(this.file);
  }
}
