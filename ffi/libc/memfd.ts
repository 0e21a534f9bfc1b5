/** memfds that are sealed against shrinking, since touching a truncated page raises SIGBUS. */
import { type BigIntStats, fstatSync, statSync } from 'node:fs';
import { isDeno } from '../../support/js-runtime.js';
import { constants } from '../layout.js';
import { closeDescriptor, own } from '../ownership.js';
import { checked } from './errno.js';
import { libc, MFD_CLOEXEC } from './libc.js';

const C = constants({
  MFD_ALLOW_SEALING: 2,
  F_ADD_SEALS: 1033,
  F_GET_SEALS: 1034,
  F_SEAL_SEAL: 1,
  F_SEAL_SHRINK: 2,
  FALLOC_FL_KEEP_SIZE: 1,
  FALLOC_FL_PUNCH_HOLE: 2,
  SEEK_DATA: 3,
  SEEK_HOLE: 4,
});

/**
 * Creates a memfd that can grow but not shrink. `F_SEAL_SEAL` keeps a peer from adding a write
 * seal.
 */
export function createSealedFile(name: string, size: number): number {
  const file = checked(
    'memfd_create',
    libc().memfd_create(name, MFD_CLOEXEC | C.MFD_ALLOW_SEALING),
  );
  own('descriptor', file);
  try {
    growFile(file, size);
    checked('fcntl', libc().fcntl(file, C.F_ADD_SEALS, C.F_SEAL_SHRINK | C.F_SEAL_SEAL));
    return file;
  } catch (error) {
    closeDescriptor(file);
    throw error;
  }
}

export function growFile(file: number, size: number): void {
  checked('ftruncate', libc().ftruncate(file, size));
}

/** Deno's `fstat` refuses a descriptor that Deno did not open, and glibc exports none before 2.33. */
export function statFile(file: number): BigIntStats {
  const options = { bigint: true } as const;
  return isDeno ? statSync(`/proc/self/fd/${file}`, options) : fstatSync(file, options);
}

/**
 * Returns how many bytes of a peer's file are safe to map: 0 unless it is sealed against shrinking.
 */
export function sealedSize(file: number): number {
  const seals = libc().fcntl(file, C.F_GET_SEALS, 0);
  return seals !== -1 && (seals & C.F_SEAL_SHRINK) !== 0 ? Number(statFile(file).size) : 0;
}

/**
 * Yields the parts of a range that are not holes, each as a start and an end relative to `offset`.
 */
export function* extentsOf(
  file: number,
  offset: number,
  length: number,
): Generator<[number, number]> {
  const limit = offset + length;
  for (let end = offset; end < limit;) {
    const start = libc().lseek(file, end, C.SEEK_DATA);
    if (start === -1 || start >= limit) return;
    end = Math.min(checked('lseek', libc().lseek(file, start, C.SEEK_HOLE)), limit);
    yield [start - offset, end - offset];
  }
}

/** Whether a range has no data. Unlike `extentsOf` it avoids `SEEK_HOLE`, which walks every page up to the hole. */
export function isHole(file: number, offset: number, length: number): boolean {
  const start = libc().lseek(file, offset, C.SEEK_DATA);
  return start === -1 || start >= offset + length;
}

/** Frees the pages of a range, for every process that maps them. */
export function punchHole(file: number, offset: number, length: number): void {
  libc().fallocate(file, C.FALLOC_FL_PUNCH_HOLE | C.FALLOC_FL_KEEP_SIZE, offset, length);
}
