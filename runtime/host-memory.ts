/**
 * Memory that several processes of one host map. It is a memfd, so it has no name in /dev/shm, and
 * the kernel frees it with its last mapping. It is sealed against shrinking, so nothing that another
 * process does can make an access fault.
 */
import { randomBytes } from 'node:crypto';
import { readlinkSync } from 'node:fs';
import { createSealedFile, sealedSize } from '../ffi/libc/memfd.js';
import { Pages } from '../ffi/memory/memory.js';
import { openMemfd } from '../ffi/memory/shared-pages.js';
import { closeDescriptor } from '../ffi/ownership.js';
import { attempt, DatError } from '../support/errors.js';

/** `PID DESCRIPTOR NAME`. The name is random, so a reused pid or descriptor cannot match it. */
const HANDLE = /^(\d{1,10}) (\d{1,10}) (udapl-host-[\da-f]{32})$/;

export class HostMemory {
  private constructor(
    private readonly pages: Pages,
    /** What another process passes to `open`, until `stopSharing`. */
    readonly handle: string,
    private file: number | undefined,
  ) {}

  /** Maps `size` new bytes, which are zero. */
  static create(size: number): HostMemory {
    return attempt(`make ${size} bytes of shared memory`, () => {
      const name = `udapl-host-${randomBytes(16).toString('hex')}`;
      // In a pid namespace, /proc may know this process by another number than `process.pid`.
      const pid = readlinkSync('/proc/self');
      const descriptor = createSealedFile(name, size);
      try {
        const pages = Pages.forUser(size, { descriptor, offset: 0 });
        return new HostMemory(pages, `${pid} ${descriptor} ${name}`, descriptor);
      } catch (error) {
        closeDescriptor(descriptor);
        throw error;
      }
    });
  }

  /** Maps another process's memory, which must have `size` bytes. `handle` may be anything. */
  static open(handle: unknown, size: number): HostMemory {
    const match = typeof handle === 'string' ? HANDLE.exec(handle) : null;
    if (match === null) throw unreachable('its handle cannot be read');
    const path = `/proc/${match[1]}/fd/${match[2]}`;
    const descriptor = openMemfd(path, match[3]);
    if (descriptor === undefined) {
      throw unreachable(`${path} cannot be opened; the processes must share a user and a /proc`);
    }
    try {
      if (sealedSize(descriptor) !== size) throw unreachable('it has another size, or no seal');
      const pages = attempt(`map ${size} bytes of shared memory`, () =>
        Pages.forUser(size, { descriptor, offset: 0 }),
      );
      return new HostMemory(pages, match[0], undefined);
    } finally {
      closeDescriptor(descriptor);
    }
  }

  get buffer(): ArrayBufferLike {
    return this.pages.bytes.buffer;
  }

  /** Closes the descriptor through which others open the memory. Their mappings stay. */
  stopSharing(): void {
    if (this.file !== undefined) closeDescriptor(this.file);
    this.file = undefined;
  }

  /** Unmaps the memory from this process. Views of it then show private zeros. */
  release(): void {
    this.stopSharing();
    this.pages.release();
  }
}

const unreachable = (why: string): DatError =>
  new DatError('DAT_INVALID_ADDRESS', `Could not map another process's memory: ${why}`);
