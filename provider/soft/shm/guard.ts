import { existsSync } from 'node:fs';
import { libc } from '../../../ffi/libc/libc.js';
import { shutdownOutput } from '../../../ffi/libc/socket.js';
import { peerHasClosed } from '../../../ffi/libc/unix-socket.js';
import { now } from '../../../runtime/timers.js';
import { readSystemFile } from '../../../support/system-files.js';
import { Board } from './format.js';
import type { Mailbox } from './mailbox.js';

/** How long a peer's thread may be seen stopped or asleep in mid-write before it is evicted. */
const STOPPED_MS = 25;
/** The same for one that is waiting for a core, or whose state we cannot see. */
const RUNNABLE_MS = 500;

/** Watches one peer's use of our memory. It stands from when the peer gets our arena. */
export class Guard {
  /** The peer's entry in /proc, if we can see it. */
  thread: string | undefined = undefined;

  constructor(
    private readonly socket: number,
    readonly mailbox: Mailbox,
  ) {}

  /** The slot of our directory under whose key the peer is writing, or a negative number. */
  get slotInUse(): number {
    return this.mailbox.hear(Board.inUse) - 1;
  }

  /**
   * Returns `true` once the peer has finished with a slot or is dead, and `false` if it seems
   * stopped. It marks a slot for one copy only, and runs no user code meanwhile.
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
    this.mailbox.tell(Board.evicted, 1);
    shutdownOutput(this.socket);
  }

  /** A terminated worker of revision 0 leaves its socket open, so its thread is looked for too. */
  private peerLives(): boolean {
    return !peerHasClosed(this.socket) && (this.thread === undefined || existsSync(this.thread));
  }

  private mayBeRunnable(): boolean {
    if (this.thread === undefined) return true;
    // The state follows the thread's name: stopped, traced, or asleep as in a frozen cgroup.
    return !/\) [TtS] [^)]*$/.test(readSystemFile(`${this.thread}/stat`));
  }
}
