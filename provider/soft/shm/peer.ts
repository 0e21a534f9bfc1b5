import { existsSync } from 'node:fs';
import { peerCredentials } from '../../../ffi/libc/unix-socket.js';
import { type Nonce, readProcess } from '../../../ffi/memory/process-memory.js';
import { warnOfSlowPath } from '../../../support/slow-path.js';
import type { Cursor } from '../cursor.js';
import { Board, Pulls } from './format.js';
import type { Greeting } from './handshake.js';
import type { Mailbox } from './mailbox.js';
import type { PeerArena } from './peer-arena.js';

export function warnOfForbiddenPulls(): void {
  warnOfSlowPath(
    "Large transfers of registered memory on this host take two copies, and its owner's event loop",
    "process_vm_readv is not allowed, as under Yama's ptrace_scope or in a container; use allocate()",
  );
}

/** The thread at the other end of a connection, and the ways into its memory. */
export class Peer {
  readonly domain: number;
  readonly queuePair: number;
  /** Whether the kernel lets us read its process. */
  readonly readable: boolean;
  /** Its entry in /proc, if we can see it. */
  readonly thread: string | undefined;
  /** Whether it does not, although both sides are willing. */
  readonly isForbidden: boolean;
  private readonly pid: number;
  private readonly nonce: Nonce;

  constructor(
    socket: number,
    mailbox: Mailbox,
    readonly arena: PeerArena,
    greeting: Greeting,
  ) {
    this.domain = greeting.domain;
    this.queuePair = greeting.queuePair;
    this.pid = peerCredentials(socket).pid;
    const thread = `/proc/${this.pid}/task/${greeting.thread}`;
    // In another namespace its numbers mean nothing here.
    this.thread = greeting.pid === this.pid && existsSync(thread) ? thread : undefined;
    const nonce = (this.nonce = {
      address: greeting.nonceAddress,
      value: mailbox.hear(Board.nonce),
    });
    const isWilling = mailbox.peerChecksCopies;
    this.readable = isWilling && this.pid > 0 && readProcess(this.pid, nonce, 0, 0, 0);
    this.isForbidden = isWilling && !this.readable;
    if (isWilling) mailbox.tell(Board.pulls, this.readable ? Pulls.allowed : Pulls.forbidden);
  }

  /**
   * Copies from an address in the peer's process, and moves the cursor on. Returns `false` if the
   * memory has gone, or the thread that owned it.
   */
  pull(sink: Cursor, address: number, length: number): boolean {
    for (let done = 0; done < length;) {
      const part = Math.min(length - done, sink.run);
      const to = sink.block.address + sink.offset;
      if (!this.readable || !readProcess(this.pid, this.nonce, address + done, to, part))
        return false;
      sink.advance(part);
      done += part;
    }
    return true;
  }
}
