import { randomInt } from 'node:crypto';
import { readlinkSync } from 'node:fs';
import { basename } from 'node:path';
import { sendPacket } from '../../../ffi/libc/unix-socket.js';
import { changeOnExit } from '../../../ffi/memory/process-memory.js';
import type { SocketAddress } from '../../attributes.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { ConnectionMemory, type Side } from './connection-memory.js';
import { ShmConnection } from './connection.js';
import { Control, Pulls, REVISION, State } from './format.js';
import { encodeGreeting, type Greeting } from './greeting.js';
import type { ShmLink } from './link.js';
import { PeerArena } from './peer-arena.js';
import { Peer } from './peer.js';
import { RevocationFence } from './revocation-fence.js';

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

/**
 * Connection set-up, which both sides share: maps the connection's memory, sends our greeting, and
 * builds the connection from the peer's greeting.
 *
 *     connecting side                                        accepting side
 *        | -- request greeting, arena, connection memory --> |
 *        | <------------------- accept greeting, arena ----- |
 *
 * The connection keeps this object, to revoke the peer's access and unmap the memory when it ends.
 */
export class Handshake {
  private readonly shared: ConnectionMemory;
  private readonly peerFence: RevocationFence;
  private readonly nonceAddress: number;
  private readonly cancelExitHook: () => void;

  constructor(
    private readonly link: ShmLink,
    private readonly queuePair: SoftQueuePair,
    private readonly socket: number,
    private readonly route: Route,
    private readonly memoryFile: number,
    private readonly side: Side,
  ) {
    const shared = (this.shared = new ConnectionMemory(memoryFile, side));
    shared.store(Control.revision, REVISION);
    shared.store(Control.nonce, randomInt(1, 2 ** 30));
    shared.store(Control.asleep, 1);
    this.nonceAddress = shared.memory.address + (shared.ownControl + Control.nonce) * 4;
    this.cancelExitHook = changeOnExit(this.nonceAddress);
    this.peerFence = new RevocationFence(socket, shared);
    link.revocation.addFence(this.peerFence);
  }

  /**
   * Sends our greeting, with our arena's memfd. The connecting side also sends the memfd of the
   * connection's memory.
   */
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
    const descriptors = this.side === 0 ? [arena.file, this.memoryFile] : [arena.file];
    sendPacket(this.socket, { bytes, descriptors });
  }

  /**
   * Builds the connection and reports `established`. It takes ownership of `arenaFile`, even if it
   * throws. The accepting side passes its private data as `replyData`; its greeting is sent only
   * once nothing else can fail.
   */
  establish(greeting: Greeting, arenaFile: number, replyData?: Uint8Array): ShmConnection {
    const { link, queuePair, socket, shared } = this;
    const arena = PeerArena.join(arenaFile, link.peerArenas);
    let connection: ShmConnection;
    try {
      const peer = new Peer(socket, shared, arena, greeting);
      this.peerFence.thread = peer.thread;
      connection = new ShmConnection(link, queuePair, socket, shared, peer, this);
      if (replyData !== undefined) this.greet(replyData);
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
      // Two copies through shared memory, one on each core, are faster than one `process_vm_readv`.
      prefersStagedSends: true,
      peerReadsRegistered: () => shared.loadPeer(Control.pulls) === Pulls.allowed,
      openMessageRing: (onReady) => connection.openMessageRing(onReady),
      readDirectly: (sink, source, bounds) => connection.readDirectly(sink, source, bounds),
      maxReadsOut: Math.min(queuePair.options.maxReadsOut, greeting.maxReadsIn),
    });
    return connection;
  }

  /**
   * Cancels the handshake before `establish`. The peer may already have our arena, so its access
   * must be revoked.
   */
  abandon(): void {
    this.revokeAll(State.closed);
    this.unmap();
  }

  revokeAll(state: number): void {
    this.link.revocation.revokeAll(this.peerFence, state);
  }

  unmap(): void {
    this.cancelExitHook();
    this.shared.release();
  }
}
