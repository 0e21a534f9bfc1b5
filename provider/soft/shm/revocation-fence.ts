import { existsSync } from 'node:fs';
import { libc } from '../../../ffi/libc/libc.js';
import { shutdownOutput } from '../../../ffi/libc/socket.js';
import { peerHasClosed } from '../../../ffi/libc/unix-socket.js';
import { now } from '../../../runtime/timers.js';
import { readSystemFile } from '../../../support/system-files.js';
import type { ConnectionMemory } from './connection-memory.js';
import { Control } from './format.js';

/**
 * How long a peer's thread may be stopped or asleep in the middle of a write before we stop waiting
 * for it, and `evict` it.
 */
const STOPPED_MS = 25;
/** The same limit for a thread that is runnable, or whose state we cannot see. */
const RUNNABLE_MS = 500;

/**
 * Lets a revocation wait until one peer has finished writing our memory. It exists from before the
 * peer gets our arena's memfd until the connection ends.
 */
export class RevocationFence {
  /** The /proc path of the peer's thread, if it is visible. */
  thread: string | undefined = undefined;

  constructor(
    private readonly socket: number,
    readonly shared: ConnectionMemory,
  ) {}

  /**
   * The directory slot of the rkey with which the peer is writing; negative if it is not writing.
   */
  get slotInUse(): number {
    return this.shared.loadPeer(Control.inUse) - 1;
  }

  /**
   * Spins while the peer's `Control.inUse` mark names this directory slot. Returns `true` once the
   * mark changes or the peer is dead, and `false` if the peer seems stopped. The wait is normally
   * short: a peer holds the mark for one copy, and runs no user code meanwhile.
   */
  awaitRelease(slot: number): boolean {
    if (this.slotInUse !== slot) return true;
    const start = now();
    for (let lastRunnable = start; this.slotInUse === slot && this.peerLives();) {
      const time = now();
      if (this.mayBeRunnable()) lastRunnable = time;
      if (time - lastRunnable > STOPPED_MS || time - start > RUNNABLE_MS) return false;
      libc().sched_yield();
    }
    return true;
  }

  /** Makes the peer fail its write when it runs again, and end the connection. */
  evict(): void {
    this.shared.store(Control.evicted, 1);
    shutdownOutput(this.socket);
  }

  /**
   * Whether the peer's socket is open and its thread exists. Both are checked, since a terminated
   * worker that speaks `REVISION` 0 leaves its socket open.
   */
  private peerLives(): boolean {
    return !peerHasClosed(this.socket) && (this.thread === undefined || existsSync(this.thread));
  }

  private mayBeRunnable(): boolean {
    if (this.thread === undefined) return true;
    // In `stat` the state follows the thread's name: T is stopped, t traced, and S asleep, as in a
    // frozen cgroup.
    return !/\) [TtS] [^)]*$/.test(readSystemFile(`${this.thread}/stat`));
  }
}
