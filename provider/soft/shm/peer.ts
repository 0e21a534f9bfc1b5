import { existsSync } from 'node:fs';
import { peerCredentials } from '../../../ffi/libc/unix-socket.js';
import { type Nonce, readProcess } from '../../../ffi/memory/process-memory.js';
import { warnOfSlowPath } from '../../../support/slow-path.js';
import type { Cursor } from '../cursor.js';
import type { ConnectionMemory } from './connection-memory.js';
import { Control, Pulls } from './format.js';
import type { Greeting } from './greeting.js';
import type { PeerArena } from './peer-arena.js';

export function warnOfForbiddenPulls(): void {
  warnOfSlowPath(
    "Large transfers of registered memory on this host take two copies, and its owner's event loop",
    "process_vm_readv is not allowed, as under Yama's ptrace_scope or in a container; use allocate()",
  );
}

/**
 * The thread at the other end of a connection. Its memory is reached through its arena, or by pulls
 * (`process_vm_readv`).
 */
export class Peer {
  readonly domain: number;
  readonly queuePair: number;
  /** Whether we can pull from the peer's process. */
  readonly readable: boolean;
  /** The /proc path of the peer's thread, if it is visible. */
  readonly thread: string | undefined;
  /** Whether the peer's format `REVISION` supports pulls, but the kernel forbids them. */
  readonly isForbidden: boolean;
  private readonly pid: number;
  private readonly nonce: Nonce;

  constructor(
    socket: number,
    shared: ConnectionMemory,
    readonly arena: PeerArena,
    greeting: Greeting,
  ) {
    this.domain = greeting.domain;
    this.queuePair = greeting.queuePair;
    this.pid = peerCredentials(socket).pid;
    const thread = `/proc/${this.pid}/task/${greeting.thread}`;
    // If the two pids differ, the peer is in another PID namespace, and its thread id is not valid
    // here.
    this.thread = greeting.pid === this.pid && existsSync(thread) ? thread : undefined;
    const nonce = (this.nonce = {
      address: greeting.nonceAddress,
      value: shared.loadPeer(Control.nonce),
    });
    const supportsPulls = shared.peerChecksCopies;
    // A zero-length pull reads only the nonce, which tests whether the kernel allows pulls.
    this.readable = supportsPulls && this.pid > 0 && readProcess(this.pid, nonce, 0, 0, 0);
    this.isForbidden = supportsPulls && !this.readable;
    if (supportsPulls) shared.store(Control.pulls, this.readable ? Pulls.allowed : Pulls.forbidden);
  }

  /**
   * Copies from an address in the peer's process, and advances `sink`. Returns `false` if the
   * memory is unmapped or the peer's thread has ended.
   */
  pull(sink: Cursor, address: number, length: number): boolean {
    for (let done = 0; done < length;) {
      const part = Math.min(length - done, sink.contiguous);
      if (!this.pullTo(sink.block.address + sink.offset, address + done, part)) return false;
      sink.advance(part);
      done += part;
    }
    return true;
  }

  /** Like `pull`. The caller guarantees that it may write at the address `to`. */
  pullTo(to: number, from: number, length: number): boolean {
    return this.readable && readProcess(this.pid, this.nonce, from, to, length);
  }
}
