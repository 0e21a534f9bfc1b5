/** The shared-memory link, for peers of the same user on the same host. */
import { libc } from '../../../ffi/libc/libc.js';
import { familyOf } from '../../../ffi/libc/socket-address.js';
import { allowPortReuse } from '../../../ffi/libc/socket-options.js';
import {
  bindSocket,
  localAddressOf,
  openStreamSocket,
  receiverInto,
  senderFrom,
  type Transfer,
} from '../../../ffi/libc/socket.js';
import { listenAtName, peerCredentials } from '../../../ffi/libc/unix-socket.js';
import { Scratch } from '../../../ffi/memory/memory.js';
import { closeDescriptor } from '../../../ffi/ownership.js';
import type { DialParameters } from '../../../support/connection-options.js';
import { canonical } from '../../../support/ip.js';
import { warnOfSlowPath } from '../../../support/slow-path.js';
import { Errno, SystemError } from '../../../support/system-error.js';
import type { SocketAddress } from '../../attributes.js';
import type { Listener } from '../../contract.js';
import { Acceptor, KERNEL_BACKLOG } from '../../sockets/acceptor.js';
import { dialFailure } from '../../sockets/dial-failure.js';
import type { ReplySource } from '../../work-ring.js';
import type { PrivateAllocation } from '../../work.js';
import { fallbackAddress } from '../dialing.js';
import type { Grant } from '../keys.js';
import type { Connection, LinkDriver, LinkHost, LinkRequest } from '../link.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { Arena } from './arena.js';
import type { ShmConnection } from './connection.js';
import { Dialer, findListener } from './dialer.js';
import { isOfThisHost, socketName } from './greeting.js';
import type { PeerArena } from './peer-arena.js';
import { readRequest, rejectUnread } from './request.js';
import { Revocation } from './revocation.js';
import { listenInFreeSlot } from './shared-port.js';

/**
 * While rings are being polled, the doorbell sockets are polled once in this many turns: that
 * system call costs as much as dozens of turns.
 */
const DOORBELL_POLL_INTERVAL = 512;
/**
 * After this many ring polls, summed over all connections, `sweep` stops polling and arms the
 * connections that have been idle since the last sweep.
 */
const POLLS_PER_SWEEP = 1 << 15;
/**
 * With at most this many connections polled, `sweep` arms none: polling them costs less than waking
 * them.
 */
const ALWAYS_POLLED = 2;
/** After this many idle turns we call `sched_yield`, since the peer may be waiting for our core. */
const TURNS_PER_YIELD = 2048;

function openArena(): Arena {
  // Under Node's permission model, checking a peer's thread in /proc would throw later.
  const { permission } = process as Partial<NodeJS.Process>;
  if (permission?.has('fs.read', '/proc/self') === false) {
    throw new Error('Node does not allow reading /proc; run it with --allow-fs-read=/proc');
  }
  return new Arena();
}

export class ShmLink implements LinkDriver {
  pollInterval = 0;
  /** Whether a polled connection has ended. It must be dropped, so that it can be collected. */
  pollsEnded = false;
  readonly arena = openArena();
  readonly peerArenas = new Map<bigint, PeerArena>();
  readonly revocation = new Revocation(this.arena);
  readonly ringDoorbell: Transfer;
  readonly readDoorbell: Transfer;
  private readonly doorbell = new Scratch(8);
  /**
   * Whether the TCP link is off. This link must then reserve ports and report connection failures
   * itself.
   */
  private readonly isOnlyLink: boolean;
  private readonly polled: ShmConnection[] = [];
  private polls = 0;
  private idleTurns = 0;

  constructor(readonly host: LinkHost) {
    this.ringDoorbell = senderFrom(this.doorbell.address);
    this.readDoorbell = receiverInto(this.doorbell.address);
    this.isOnlyLink = host.options.links?.includes('tcp') === false;
  }

  connect(
    queuePair: SoftQueuePair,
    target: SocketAddress,
    privateData: Uint8Array,
    parameters: DialParameters,
  ): Connection | undefined {
    const remote = { address: canonical(target.address), port: target.port };
    try {
      if (!isOfThisHost(remote.address)) return undefined;
      const socket = findListener(remote);
      const ends = { localAddress: parameters.localAddress, remote };
      if (socket !== undefined) return new Dialer(this, queuePair, socket, ends, privateData);
    } catch (error) {
      if (this.isOnlyLink) queuePair.ended(dialFailure(error));
      else queuePair.slowPathCause = (error as Error).message;
      return undefined;
    }
    // The TCP link must try the requested address before any link tries the fallback address.
    if (!this.isOnlyLink) return undefined;
    const next = fallbackAddress(remote, canonical(this.host.address), parameters);
    if (next !== undefined) return this.connect(queuePair, next, privateData, parameters);
    const detail = 'nobody of this user listens there for shared memory';
    const cause = new SystemError('connect', Errno.ECONNREFUSED);
    queuePair.ended({ reason: 'non-peer-rejected', detail, cause });
    return undefined;
  }

  listen(
    wanted: SocketAddress,
    reusePort: boolean,
    onRequest: (request: LinkRequest) => void,
  ): Listener {
    // Without the TCP link, reserve the TCP port here, so that no other listener can have the same
    // address.
    const holder = this.isOnlyLink
      ? openStreamSocket(familyOf(wanted.address), (socket) => {
          if (reusePort) allowPortReuse(socket);
          bindSocket(socket, wanted);
        })
      : undefined;
    const local = holder === undefined ? wanted : localAddressOf(holder);
    let acceptor: Acceptor<LinkRequest> | undefined;
    let marker: number | undefined;
    const close = (): void => {
      acceptor?.close();
      if (marker !== undefined) closeDescriptor(marker);
      if (holder !== undefined) closeDescriptor(holder);
    };
    try {
      const slot = reusePort ? listenInFreeSlot(local) : undefined;
      marker = slot?.marker;
      const listening = slot?.listening ?? listenAtName(socketName(local), KERNEL_BACKLOG);
      acceptor = new Acceptor<LinkRequest>(this.host.descriptors, listening, {
        sourceOf: (socket) => String(peerCredentials(socket).pid),
        readerFor: (socket) => () => readRequest(this, socket, local.port),
        reject: (socket, privateData) => rejectUnread(socket, local, privateData),
        onRequest,
      });
    } catch (error) {
      // Another user may have bound the name. Our peers detect that too, and connect over TCP.
      if (this.isOnlyLink) {
        close();
        throw error;
      }
      warnOfSlowPath('A service point takes peers on this host over TCP, not shared memory', error);
    }
    return { local, close };
  }

  allocate(length: number, isForUser: boolean): PrivateAllocation | undefined {
    return this.arena.allocate(length, isForUser);
  }

  granted(grant: Grant): void {
    this.arena.addKey(grant);
  }

  revoking(grant: Grant): void {
    this.revocation.revoke(grant);
  }

  progress(): boolean {
    const { polled } = this;
    if (polled.length === 1 && !this.pollsEnded ? polled[0].turn() : this.pollAll()) {
      this.idleTurns = 0;
      return true;
    }
    if (polled.length > 0 && ++this.idleTurns === TURNS_PER_YIELD) this.yieldCore();
    return false;
  }

  replySource(): ReplySource | undefined {
    return this.polled.length === 1 ? this.polled[0].replySource() : undefined;
  }

  private pollAll(): boolean {
    if (this.pollsEnded) this.armUnless((connection) => !connection.isEnded);
    const { polled } = this;
    const polledCount = polled.length;
    let worked = false;
    for (let index = 0; index < polledCount; index++) if (polled[index].turn()) worked = true;
    if ((this.polls += polledCount) >= POLLS_PER_SWEEP) this.sweep();
    return worked;
  }

  private yieldCore(): void {
    this.idleTurns = 0;
    libc().sched_yield();
  }

  arm(): boolean {
    this.armUnless(() => false);
    this.revocation.collect();
    return this.polled.length > 0;
  }

  close(): void {
    this.arena.drop();
  }

  addPolled(connection: ShmConnection): void {
    connection.isPolled = true;
    this.polled.push(connection);
    this.pollInterval = DOORBELL_POLL_INTERVAL;
    this.host.wake();
  }

  private sweep(): void {
    this.polls = 0;
    if (this.polled.length > ALWAYS_POLLED) this.armUnless((connection) => connection.active);
  }

  private armUnless(stays: (connection: ShmConnection) => boolean): void {
    const { polled } = this;
    let kept = 0;
    this.pollsEnded = false;
    for (let index = 0; index < this.polled.length; index++) {
      const connection = polled[index];
      connection.isPolled = stays(connection) || !connection.tryArm();
      connection.active = false;
      if (connection.isPolled) polled[kept++] = connection;
    }
    polled.length = kept;
    if (kept === 0) this.pollInterval = 0;
  }
}
