import { randomInt } from 'node:crypto';
import { readlinkSync } from 'node:fs';
import { basename } from 'node:path';
import { sendPacket } from '../../../ffi/libc/unix-socket.js';
import { changeOnExit } from '../../../ffi/memory/process-memory.js';
import type { SocketAddress } from '../../attributes.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { ShmConnection } from './connection.js';
import { Board, REVISION, State } from './format.js';
import { Guard } from './guard.js';
import { encodeGreeting, type Greeting } from './handshake.js';
import type { ShmLink } from './link.js';
import { Mailbox, type Side } from './mailbox.js';
import { PeerArena } from './peer-arena.js';
import { Peer } from './peer.js';

export interface Route {
  readonly local: SocketAddress;
  readonly remote: SocketAddress;
}

let ownThread: number | undefined;

function threadNumber(): number {
  try {
    return (ownThread ??= Number(basename(readlinkSync('/proc/thread-self'))));
  } catch {
    return 0; // Without /proc no peer could look for the thread anyway.
  }
}

/** What both sides do to turn a socket and a mailbox into a connection. */
export class Opening {
  private readonly mailbox: Mailbox;
  private readonly guard: Guard;
  private readonly nonceAddress: number;
  private readonly cancelExitHook: () => void;

  constructor(
    private readonly link: ShmLink,
    private readonly queuePair: SoftQueuePair,
    private readonly socket: number,
    private readonly route: Route,
    private readonly mailboxFile: number,
    private readonly side: Side,
  ) {
    const mailbox = (this.mailbox = new Mailbox(mailboxFile, side));
    mailbox.tell(Board.revision, REVISION);
    mailbox.tell(Board.nonce, randomInt(1, 2 ** 30));
    mailbox.tell(Board.asleep, 1);
    this.nonceAddress = mailbox.memory.address + (mailbox.mine + Board.nonce) * 4;
    this.cancelExitHook = changeOnExit(this.nonceAddress);
    this.guard = new Guard(socket, mailbox);
    link.revocation.admit(this.guard);
  }

  /** Sends our greeting with our arena; the side that connects sends the mailbox too. */
  greet(privateData: Uint8Array): void {
    const { arena } = this.link;
    const { queuePair, route } = this;
    const bytes = encodeGreeting({
      kind: this.side === 0 ? 'request' : 'accept',
      pid: process.pid,
      thread: threadNumber(),
      domain: arena.numberOf(queuePair.domain),
      queuePair: arena.numberOf(queuePair),
      maxReadsIn: queuePair.options.maxReadsIn,
      maxReadsOut: queuePair.options.maxReadsOut,
      port: route.local.port,
      nonceAddress: this.nonceAddress,
      from: route.local.address,
      to: route.remote.address,
      privateData,
    });
    const descriptors = this.side === 0 ? [arena.file, this.mailboxFile] : [arena.file];
    sendPacket(this.socket, { bytes, descriptors });
  }

  /**
   * Takes over the peer's arena, even if it throws, and reports `established`. The side that accepts
   * gives its `answer`, which is sent only once nothing else can fail.
   */
  establish(greeting: Greeting, arenaFile: number, answer?: Uint8Array): ShmConnection {
    const { link, queuePair, socket, mailbox } = this;
    const arena = PeerArena.join(arenaFile, link.peerArenas);
    let connection;
    try {
      const peer = new Peer(socket, mailbox, arena, greeting);
      this.guard.thread = peer.thread;
      connection = new ShmConnection(link, queuePair, socket, mailbox, peer, this);
      if (answer !== undefined) this.greet(answer);
    } catch (error) {
      arena.leave();
      throw error;
    }
    queuePair.established({
      ...this.route,
      link: 'shm',
      privateData: this.side === 0 ? greeting.privateData : new Uint8Array(0),
      placesOnCompletion: true,
      sendWaitsForReceive: true,
      immediateData: true,
      atomics: true,
      // Two copies through shared memory, one on each core, beat one cross-process copy by the kernel.
      prefersStagedSends: true,
      maxReadsOut: Math.min(queuePair.options.maxReadsOut, greeting.maxReadsIn),
    });
    return connection;
  }

  /** Gives up before `establish`. The peer may have our arena already, so it must be shut out. */
  abandon(): void {
    this.shutOut(State.closed);
    this.unmap();
  }

  shutOut(state: number): void {
    this.link.revocation.shutOut(this.guard, state);
  }

  unmap(): void {
    this.cancelExitHook();
    this.mailbox.memory.unmap();
  }
}
