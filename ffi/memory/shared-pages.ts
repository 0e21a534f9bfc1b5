/**
 * Pages that unrelated processes of one user find by name. They live in a memfd, which a newcomer
 * opens through /proc from any process that holds it. The kernel frees the memfd when its last
 * holder closes it or dies, so there is never anything to clean up.
 */
import { readdirSync, readlinkSync, statSync } from 'node:fs';
import { SystemError } from '../../support/system-error.js';
import { constants } from '../layout.js';
import { O_CLOEXEC } from '../libc/libc.js';
import { createSealedFile, sealedSize } from '../libc/memfd.js';
import { claimName } from '../libc/unix-socket.js';
import { lazyLibrary } from '../native.js';
import { closeDescriptor, own } from '../ownership.js';
import { Pages } from './memory.js';

const calls = lazyLibrary(null, { open: 'int open(const char *, int)' });

const { O_RDWR } = constants({ O_RDWR: 2 });

/**
 * `lock` retries for about five seconds, which is ample: a process holds the lock only while it
 * searches /proc and opens or creates the memfd.
 */
const LOCK_ATTEMPTS = 5000;
const LOCK_PAUSE_MS = 1;

/**
 * Takes a lock between processes, and returns the descriptor to close to release it. The lock is an
 * abstract socket name, which the kernel releases even if its holder is killed.
 */
function lock(name: string): number {
  for (let attempt = 1; ; attempt++) {
    try {
      return claimName(name);
    } catch (error) {
      const held = error instanceof SystemError && error.code === 'EADDRINUSE';
      if (!held || attempt === LOCK_ATTEMPTS) throw error;
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, LOCK_PAUSE_MS);
    }
  }
}

/** Ignores errors, since processes and descriptors can vanish during the search of /proc. */
function unlessGone<T>(look: () => T): T | undefined {
  try {
    return look();
  } catch {
    return undefined;
  }
}

/** Opens a process's descriptor through /proc, if that is allowed and it is the memfd `name`. */
export function openMemfd(path: string, name: string): number | undefined {
  const isWanted = (link: string): boolean =>
    unlessGone(() => readlinkSync(link)) === `/memfd:${name} (deleted)`;
  const descriptor = isWanted(path) ? calls().open(path, O_RDWR | O_CLOEXEC) : -1;
  if (descriptor === -1) return undefined;
  own('descriptor', descriptor);
  // Check again: the other process may have reused the descriptor's number before our `open`.
  if (isWanted(`/proc/self/fd/${descriptor}`)) return descriptor;
  closeDescriptor(descriptor);
  return undefined;
}

function openExisting(name: string, user: number): number | undefined {
  for (const pid of readdirSync('/proc').filter((entry) => /^\d+$/.test(entry))) {
    if (unlessGone(() => statSync(`/proc/${pid}`).uid) !== user) continue;
    for (const entry of unlessGone(() => readdirSync(`/proc/${pid}/fd`)) ?? []) {
      const descriptor = openMemfd(`/proc/${pid}/fd/${entry}`, name);
      if (descriptor !== undefined) return descriptor;
    }
  }
  return undefined;
}

export class SharedPages {
  readonly pages: Pages;
  private readonly descriptor: number;

  /** Maps the pages called `key`, whatever their size, or creates them with `length` zero bytes. */
  constructor(key: string, length: number) {
    const user = process.geteuid?.() ?? 0;
    const name = `udapl-shared-${user}-${key}`;
    const held = lock(name);
    try {
      this.descriptor = openExisting(name, user) ?? createSealedFile(name, length);
    } finally {
      closeDescriptor(held);
    }
    try {
      this.pages = Pages.forUser(sealedSize(this.descriptor), {
        descriptor: this.descriptor,
        offset: 0,
      });
    } catch (error) {
      closeDescriptor(this.descriptor);
      throw error;
    }
  }

  release(): void {
    this.pages.release();
    closeDescriptor(this.descriptor);
  }
}
