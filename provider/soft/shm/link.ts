/** The shared-memory link, for peers of the same user on the same host. */
import { closeDescriptor } from '../../../ffi/ledger.js';
import { libc } from '../../../ffi/libc/libc.js';
import { familyOf } from '../../../ffi/libc/socket-address.js';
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
import type { DialParameters } from '../../../support/connection-options.js';
import { canonical } from '../../../support/ip.js';
import { warnOfSlowPath } from '../../../support/slow-path.js';
import { Errno, SystemError } from '../../../support/system-error.js';
import type { SocketAddress } from '../../attributes.js';
import type { Listener } from '../../contract.js';
import type { Allocation } from '../../work.js';
import { Acceptor, KERNEL_BACKLOG } from '../acceptor.js';
import { dialFailure, secondChoice } from '../dialing.js';
import type { Grant } from '../keys.js';
import type { Connection, LinkDriver, LinkHost, LinkRequest } from '../link.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { Arena } from './arena.js';
import type { ShmConnection } from './connection.js';
import { Dialer, findListener } from './dialer.js';
import { isOfThisHost, socketName } from './handshake.js';
import type { PeerArena } from './peer-arena.js';
import { readRequest, rejectUnread } from './request.js';
import { Revocation } from './revocation.js';

/** A look at the doorbells is a system call, which costs as much as dozens of turns. */
const WARM_PATIENCE = 512;
/** A connection that moved nothing in this many looks at all warm ones goes cold. */
const LOOKS_PER_SWEEP = 1 << 15;
/** This few cost less to poll than to wake. */
const ALWAYS_WARM = 2;
/** After this many empty turns the peer may be waiting for this very core. */
const TURNS_PER_YIELD = 2048;

function openArena(): Arena {
  // Under Node's permission model, looking for a peer's thread would throw.
  const { permission } = process as Partial<NodeJS.Process>;
  if (permission?.has('fs.read', '/proc/self') === false) {
    throw new Error('Node does not allow reading /proc; run it with --allow-fs-read=/proc');
  }
  return new Arena();
}

export class ShmLink implements LinkDriver {
  patience = 0;
  readonly arena = openArena();
  readonly peerArenas = new Map<bigint, PeerArena>();
  readonly revocation = new Revocation(this.arena);
  readonly ring: Transfer;
  readonly hearDoorbell: Transfer;
  private readonly doorbell = new Scratch(8);
  /** With no TCP link behind it, this one must do what that would. */
  private readonly alone: boolean;
  private readonly warm: ShmConnection[] = [];
  private looks = 0;
  private idleTurns = 0;

  constructor(readonly host: LinkHost) {
    this.ring = senderFrom(this.doorbell.address);
    this.hearDoorbell = receiverInto(this.doorbell.address);
    this.alone = host.options.links?.includes('tcp') === false;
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
      if (this.alone) queuePair.ended(dialFailure(error));
      else queuePair.slowPathCause = (error as Error).message;
      return undefined;
    }
    // A TCP listener at the address that was asked for comes before any second choice.
    if (!this.alone) return undefined;
    const next = secondChoice(remote, canonical(this.host.address), parameters);
    if (next !== undefined) return this.connect(queuePair, next, privateData, parameters);
    const detail = 'nobody of this user listens there for shared memory';
    const cause = new SystemError('connect', Errno.ECONNREFUSED);
    queuePair.ended({ reason: 'non-peer-rejected', detail, cause });
    return undefined;
  }

  listen(wanted: SocketAddress, onRequest: (request: LinkRequest) => void): Listener {
    // The port is the TCP port's, so that no two listeners can answer to one address.
    const holder = this.alone
      ? openStreamSocket(familyOf(wanted.address), (socket) => bindSocket(socket, wanted))
      : undefined;
    const local = holder === undefined ? wanted : localAddressOf(holder);
    let acceptor: Acceptor<LinkRequest> | undefined;
    const close = (): void => {
      acceptor?.close();
      if (holder !== undefined) closeDescriptor(holder);
    };
    try {
      const listening = listenAtName(socketName(local), KERNEL_BACKLOG);
      acceptor = new Acceptor<LinkRequest>(this.host.descriptors, listening, {
        sourceOf: (socket) => String(peerCredentials(socket).pid),
        readerFor: (socket) => () => readRequest(this, socket, local.port),
        reject: (socket, privateData) => rejectUnread(socket, local, privateData),
        onRequest,
      });
    } catch (error) {
      // Another user may have taken the name. Our peers see that too, and come over TCP.
      if (this.alone) {
        close();
        throw error;
      }
      warnOfSlowPath('A service point takes peers on this host over TCP, not shared memory', error);
    }
    return { local, close };
  }

  allocate(length: number): Allocation | undefined {
    return this.arena.allocate(length);
  }

  granted(grant: Grant): void {
    this.arena.list(grant);
  }

  revoking(grant: Grant): void {
    this.revocation.revoke(grant);
  }

  progress(): boolean {
    const { warm } = this;
    const warmCount = warm.length;
    if (warmCount === 0) return false;
    let worked = false;
    for (let index = 0; index < warmCount; index++) if (warm[index].turn()) worked = true;
    if ((this.looks += warmCount) >= LOOKS_PER_SWEEP) this.sweep();
    if (worked) this.idleTurns = 0;
    else if (++this.idleTurns === TURNS_PER_YIELD) {
      this.idleTurns = 0;
      libc().sched_yield();
    }
    return worked;
  }

  arm(): boolean {
    this.coolUnless(() => false);
    this.revocation.collect();
    return this.warm.length > 0;
  }

  close(): void {
    this.arena.drop();
  }

  addWarm(connection: ShmConnection): void {
    connection.warm = true;
    this.warm.push(connection);
    this.patience = WARM_PATIENCE;
    this.host.wake();
  }

  private sweep(): void {
    this.looks = 0;
    if (this.warm.length > ALWAYS_WARM) this.coolUnless((connection) => connection.active);
  }

  private coolUnless(stays: (connection: ShmConnection) => boolean): void {
    const { warm } = this;
    let kept = 0;
    for (let index = 0; index < this.warm.length; index++) {
      const connection = warm[index];
      connection.warm = stays(connection) || !connection.cool();
      connection.active = false;
      if (connection.warm) warm[kept++] = connection;
    }
    warm.length = kept;
    if (kept === 0) this.patience = 0;
  }
}
