import { existsSync } from 'node:fs';
import { libc } from '../../../ffi/libc.js';
import { peerHasClosed } from '../../../ffi/unix-socket.js';
import { Board } from './format.js';
import type { Mailbox } from './mailbox.js';
import { fence } from './ordering.js';

/** Keeps a peer out of memory that we take back. It stands from when the peer gets our arena. */
export class Guard {
  /** The peer's entry in /proc, if we can see it. */
  thread: string | undefined = undefined;

  constructor(
    private readonly socket: number,
    private readonly mailbox: Mailbox,
    private readonly guards: Set<Guard>,
  ) {
    guards.add(this);
  }

  /**
   * Returns once the peer has stopped using our memory under this mark, or under any if none is
   * given, or is dead. It holds a mark for one copy only, and runs no user code meanwhile.
   */
  awaitRelease(mark?: number): void {
    for (;;) {
      const held = this.mailbox.hear(Board.inUse);
      if (held === 0 || (mark !== undefined && held !== mark) || !this.peerLives()) return;
      libc().sched_yield();
    }
  }

  /** Announces the end. Once this returns, the peer touches none of our memory. */
  shutOut(state: number): void {
    this.mailbox.tell(Board.state, state);
    fence();
    this.awaitRelease();
    this.guards.delete(this);
  }

  /** A terminated worker leaves its socket open, so its thread is looked for too. */
  private peerLives(): boolean {
    return !peerHasClosed(this.socket) && (this.thread === undefined || existsSync(this.thread));
  }
}
