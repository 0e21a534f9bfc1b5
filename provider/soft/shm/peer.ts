import { existsSync } from 'node:fs';
import { Scratch } from '../../../ffi/memory.js';
import { readProcess } from '../../../ffi/process-memory.js';
import { peerCredentials } from '../../../ffi/unix-socket.js';
import type { Cursor } from '../cursor.js';
import { Board } from './format.js';
import type { Greeting } from './handshake.js';
import type { Mailbox } from './mailbox.js';
import type { PeerArena } from './peer-arena.js';
import { Stop } from './stop.js';

/** The thread at the other end of a connection, and the ways into its memory. */
export class Peer {
  readonly domain: number;
  readonly queuePair: number;
  /** Whether the kernel lets us read its process. */
  readonly readable: boolean;
  /** Its entry in /proc, if we can see it. */
  readonly thread: string | undefined;
  private readonly pid: number;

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
    const probe = new Scratch(4);
    this.readable =
      this.pid > 0 &&
      readProcess(this.pid, greeting.nonceAddress, probe.address, 4) &&
      probe.view.getInt32(0, true) === mailbox.hear(Board.nonce);
    mailbox.tell(Board.pulls, this.readable ? 1 : 0);
  }

  /** Copies from an address in the peer's process, and moves the cursor on. */
  pull(sink: Cursor, address: number, length: number): void {
    for (let done = 0; done < length;) {
      const part = Math.min(length - done, sink.run);
      const to = sink.block.address + sink.offset;
      if (!this.readable || !readProcess(this.pid, address + done, to, part)) {
        throw new Stop("the peer's memory could not be read");
      }
      sink.advance(part);
      done += part;
    }
  }
}
