/**
 * Pages that unrelated processes of one user find by name. They live in a memfd, which a newcomer
 * opens through /proc from any process that holds it. The kernel frees it with its last holder,
 * however that ends, so there is never anything to clean up.
 */
import { fstatSync, ftruncateSync, readdirSync, readlinkSync, statSync } from 'node:fs';
import { array, constants, struct, u16, u8 } from './layout.js';
import { closeDescriptor, own } from './ledger.js';
import { libc, MFD_CLOEXEC, O_CLOEXEC, SOCK_CLOEXEC, SOCK_DGRAM } from './libc.js';
import { Pages, Scratch } from './memory.js';
import { errno, lazyLibrary } from './native.js';
import { checked, Errno, SystemError } from './system-error.js';

const calls = lazyLibrary(null, {
  bind: 'int bind(int, uintptr_t, uint32_t)',
  open: 'int open(const char *, int)',
});

const C = constants({
  AF_UNIX: 1,
  O_RDWR: 2,
  MFD_ALLOW_SEALING: 2,
  F_ADD_SEALS: 1033,
  F_SEAL_SHRINK: 2,
  F_SEAL_GROW: 4,
});

const sockaddrUn = struct('struct sockaddr_un', { sun_family: u16, sun_path: array(u8, 108) });

/** Another process holds the lock only for as long as it takes to look through /proc. */
const LOCK_ATTEMPTS = 5000;
const LOCK_PAUSE_MS = 1;

/** The lock is an abstract socket name, which also goes when its holder is killed. */
function withLock<T>(name: string, action: () => T): T {
  const address = new Scratch(sockaddrUn.size);
  address.view.setUint16(sockaddrUn.at.sun_family, C.AF_UNIX, true);
  new TextEncoder().encodeInto(name, address.bytes.subarray(sockaddrUn.at.sun_path + 1));
  const lock = checked('socket', libc().socket(C.AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  own('descriptor', lock);
  try {
    for (let attempt = 1; calls().bind(lock, address.address, sockaddrUn.size) !== 0; attempt++) {
      if (errno() !== Errno.EADDRINUSE) throw new SystemError('bind');
      if (attempt === LOCK_ATTEMPTS) throw new SystemError(`lock ${name}`, Errno.ETIMEDOUT);
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, LOCK_PAUSE_MS);
    }
    return action();
  } finally {
    closeDescriptor(lock);
  }
}

/** Processes and descriptors come and go while we look at them. */
function unlessGone<T>(look: () => T): T | undefined {
  try {
    return look();
  } catch {
    return undefined;
  }
}

function openExisting(name: string, user: number): number | undefined {
  const names = (path: string): boolean =>
    unlessGone(() => readlinkSync(path)) === `/memfd:${name} (deleted)`;
  for (const pid of readdirSync('/proc').filter((entry) => /^\d+$/.test(entry))) {
    if (unlessGone(() => statSync(`/proc/${pid}`).uid) !== user) continue;
    for (const entry of unlessGone(() => readdirSync(`/proc/${pid}/fd`)) ?? []) {
      const path = `/proc/${pid}/fd/${entry}`;
      const descriptor = names(path) ? calls().open(path, C.O_RDWR | O_CLOEXEC) : -1;
      if (descriptor === -1) continue;
      if (names(`/proc/self/fd/${descriptor}`)) return descriptor;
      libc().close(descriptor);
    }
  }
  return undefined;
}

export class SharedPages {
  readonly pages: Pages;
  private readonly descriptor: number;

  /** Joins the pages called `key`, whatever their size, or makes them with `length` zero bytes. */
  constructor(key: string, length: number) {
    const user = process.geteuid?.() ?? 0;
    const name = `udapl-shared-${user}-${key}`;
    this.descriptor = withLock(name, () => openExisting(name, user) ?? create(name, length));
    own('descriptor', this.descriptor);
    try {
      const { size } = fstatSync(this.descriptor);
      this.pages = new Pages(size, { descriptor: this.descriptor, offset: 0 });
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

/** Sealed, because touching pages that another holder had cut off would kill this process. */
function create(name: string, length: number): number {
  const flags = MFD_CLOEXEC | C.MFD_ALLOW_SEALING;
  const descriptor = checked('memfd_create', libc().memfd_create(name, flags));
  try {
    ftruncateSync(descriptor, length);
    checked('fcntl', libc().fcntl(descriptor, C.F_ADD_SEALS, C.F_SEAL_SHRINK | C.F_SEAL_GROW));
    return descriptor;
  } catch (error) {
    libc().close(descriptor);
    throw error;
  }
}
