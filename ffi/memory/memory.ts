/** Native memory: pages that JavaScript can view, and scratch space for C structs. */
import { constants } from '../layout.js';
import { checked } from '../libc/errno.js';
import {
  libc,
  MAP_ANONYMOUS,
  MAP_FIXED,
  MAP_NORESERVE,
  MAP_PRIVATE,
  MAP_SHARED,
  PROT_NONE,
  PROT_READ,
  PROT_WRITE,
} from '../libc/libc.js';
import { addressOf, bufferAt } from '../native.js';
import { copyLong } from './copy.js';
import { discardPages, lastingAddress } from './lasting-addresses.js';
import { claimMapping } from './mapping-budget.js';
import { retireRange, reuseRange } from './retired-ranges.js';
import { listPages, unlistPages } from './worker-pages.js';

const TWO_TO_32 = 2 ** 32;
const HUGE_PAGE_SIZE = 2 ** 21;
const { MREMAP_MAYMOVE, MREMAP_FIXED, MADV_DONTNEED, MADV_REMOVE, MADV_DONTFORK, MADV_HUGEPAGE } =
  constants({
    MREMAP_MAYMOVE: 1,
    MREMAP_FIXED: 2,
    MADV_DONTNEED: 4,
    MADV_REMOVE: 9,
    MADV_DONTFORK: 10,
    MADV_HUGEPAGE: 14,
  });

export function pageSize(): number {
  return libc().getpagesize();
}

interface FilePart {
  readonly descriptor: number;
  readonly offset: number;
}

/** Maps `file`, or anonymous memory, at `address`. If that is 0, the kernel chooses the address. */
function map(address: number, length: number, file: FilePart | undefined): number {
  const sharing = file === undefined ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  const flags = address === 0 ? sharing : sharing | MAP_FIXED;
  const { descriptor = -1, offset = 0 } = file ?? {};
  const access = PROT_READ | PROT_WRITE;
  return checked('mmap', libc().mmap(address, length, access, flags, descriptor, offset));
}

/** Reserves a range that starts at a multiple of `alignment`. Returns 0 to let the kernel choose. */
function alignedAddress(length: number, alignment: number | undefined): number {
  if (alignment === undefined) return 0;
  const size = Math.ceil(length / pageSize()) * pageSize();
  const start = libc().mmap(0, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start === -1) return 0;
  const address = Math.ceil(start / alignment) * alignment;
  if (address > start) libc().munmap(start, address - start);
  libc().munmap(address + size, start + alignment - address);
  return address;
}

/** Page-aligned memory outside the JavaScript heap. */
export class Pages {
  readonly address: number;
  readonly bytes: Uint8Array;
  /** Kept separately, since `bytes.length` becomes 0 if a user detaches the buffer. */
  readonly length: number;
  private isShared: boolean;
  private released = false;

  /** Maps pages that a user will see. */
  static forUser(length: number, file?: FilePart): Pages {
    return new Pages(length, file, true);
  }

  /**
   * Maps pages that a device will pin. Huge pages need fewer of its address translations. A fork would
   * copy pinned pages at once, so a child does not get them. Both are only advice to the kernel.
   */
  static forPinning(length: number, isForUser: boolean): Pages {
    const isHuge = length >= HUGE_PAGE_SIZE;
    const pages = new Pages(length, undefined, isForUser, isHuge ? HUGE_PAGE_SIZE : undefined);
    if (isHuge) libc().madvise(pages.address, length, MADV_HUGEPAGE);
    libc().madvise(pages.address, length, MADV_DONTFORK);
    return pages;
  }

  /** Maps new zeroed pages, or part of a file shared with whoever else maps it. */
  constructor(
    length: number,
    file?: FilePart,
    private readonly lasting = false,
    alignment?: number,
  ) {
    claimMapping();
    const retired = lasting ? undefined : reuseRange(length);
    const address = lasting
      ? lastingAddress(length, alignment)
      : (retired?.address ?? alignedAddress(length, alignment));
    try {
      this.address = map(address, length, file);
    } catch (error) {
      // A failed `MAP_FIXED` may leave a hole, which another thread's `mmap` can take.
      if (retired !== undefined) unlistPages(address);
      throw error;
    }
    // A retired range has stayed listed.
    if (retired === undefined) listPages(this.address, length, lasting);
    // Node already marks this external buffer as untransferable. Marking it again would abort Node
    // 26 at exit.
    this.bytes = new Uint8Array(retired?.buffer ?? bufferAt(this.address, length));
    this.length = length;
    this.isShared = file !== undefined;
  }

  /**
   * Replaces the backing with `file`, or with anonymous memory, at the same addresses. Only the
   * `extents` are copied over, and the rest is left as the new backing has it.
   */
  move(file: FilePart | undefined, extents: Iterable<[start: number, end: number]>): void {
    const { address, length } = this;
    const copy = map(0, length, file);
    for (const [start, end] of extents) copyLong(copy + start, address + start, end - start);
    checked('mremap', libc().mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, address));
    this.isShared = file !== undefined;
  }

  /** Zeroes a range, and returns its whole pages to the kernel. */
  discard(offset: number, length: number): void {
    const page = pageSize();
    const end = offset + length;
    const first = Math.ceil(offset / page) * page;
    const last = Math.floor(end / page) * page;
    const advice = this.isShared ? MADV_REMOVE : MADV_DONTNEED;
    if (first < last && libc().madvise(this.address + first, last - first, advice) === 0) {
      this.bytes.fill(0, offset, first).fill(0, last, end);
    } else this.bytes.fill(0, offset, end);
  }

  /**
   * Frees the memory. Pages from `forUser` keep their addresses, since a view of them may live on
   * anywhere. The addresses of others are reused, so those must never be written again.
   */
  release(): void {
    if (this.released) return;
    this.released = true;
    if (this.lasting) {
      unlistPages(this.address);
      discardPages(this.address, this.length);
    } else {
      const flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
      libc().mmap(this.address, this.length, PROT_READ | PROT_WRITE, flags, -1, 0);
      retireRange(this.address, this.length, this.bytes.buffer);
    }
  }
}

/** Zeroed space at a fixed address, for structs that C reads or fills. It is garbage collected. */
export class Scratch {
  readonly bytes: Uint8Array;
  readonly view: DataView;
  readonly address: number;

  constructor(length: number) {
    const buffer = new ArrayBuffer(length);
    this.bytes = new Uint8Array(buffer);
    this.view = new DataView(buffer);
    this.address = addressOf(this.bytes);
  }
}

/**
 * A view of a struct that C owns. The caller guarantees that the struct is not freed while the view
 * is in use.
 */
export function viewAt(address: number, length: number): DataView {
  return new DataView(bufferAt(address, length));
}

export function readPointer(view: DataView, offset: number): number {
  return view.getUint32(offset, true) + view.getUint32(offset + 4, true) * TWO_TO_32;
}

export function writePointer(view: DataView, offset: number, address: number): void {
  view.setUint32(offset, address >>> 0, true);
  view.setUint32(offset + 4, address / TWO_TO_32, true);
}
