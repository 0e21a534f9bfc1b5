import { EPOLLIN } from '../../../ffi/libc/epoll.js';
import { createSealedFile } from '../../../ffi/libc/memfd.js';
import { connectToName, discardPacket, receivePacket } from '../../../ffi/libc/unix-socket.js';
import { closeDescriptor } from '../../../ffi/ownership.js';
import type { ConnectionEnd } from '../../../support/connection-end.js';
import { canonical, isWildcard } from '../../../support/ip.js';
import { Errno, SystemError } from '../../../support/system-error.js';
import type { SocketAddress } from '../../attributes.js';
import type { Watched } from '../../sockets/descriptor-set.js';
import type { Connection } from '../link.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { defaultSource } from '../source.js';
import { CONNECTION_MEMORY_SIZE } from './connection-memory.js';
import { decodeGreeting, GREETING_BUFFER_SIZE, namesFor, takePort } from './greeting.js';
import { Handshake } from './handshake.js';
import { whyUntrusted } from './identity.js';
import type { ShmLink } from './link.js';
import { sharedNames } from './shared-port.js';

/** Unshared listeners come first, so that connecting to one never scans for a shared port. */
function* namesToTry(remote: SocketAddress): Generator<string> {
  const names = namesFor(remote);
  yield* names;
  yield* sharedNames(names, remote.port);
}

/**
 * Returns a socket connected to the listener for this address, if there is one. Throws if only
 * another user listens there.
 */
export function findListener(remote: SocketAddress): number | undefined {
  let distrust;
  for (const name of namesToTry(remote)) {
    const socket = connectToName(name);
    if (socket === undefined) continue;
    distrust = whyUntrusted(socket);
    if (distrust === undefined) return socket;
    closeDescriptor(socket);
  }
  if (distrust !== undefined) throw new Error(distrust);
  return undefined;
}

/**
 * Sends our greeting, and ignores a closed socket: a full listener sends its rejection and closes
 * without waiting for the request.
 */
function greetUnlessAnswered(handshake: Handshake, privateData: Uint8Array): void {
  try {
    handshake.greet(privateData);
  } catch (error) {
    if (!['EPIPE', 'ECONNRESET'].includes((error as SystemError).code)) throw error;
  }
}

/** The connecting side: sends the request, waits for the reply, and hands over to the connection. */
export class Dialer implements Connection, Watched {
  private handshake: Handshake | undefined;

  /** Takes ownership of the socket, even if it throws. */
  constructor(
    private readonly link: ShmLink,
    private readonly queuePair: SoftQueuePair,
    private readonly socket: number,
    { localAddress, remote }: { localAddress: string | undefined; remote: SocketAddress },
    privateData: Uint8Array,
  ) {
    let file;
    try {
      link.host.descriptors.watch(socket, EPOLLIN, this);
      const source = localAddress ?? defaultSource(link.host.options, remote.address);
      const address = canonical(
        source === undefined || isWildcard(source) ? remote.address : source,
      );
      const port = queuePair.heldPort?.local.port ?? takePort(socket);
      const route = { local: { address, port }, remote };
      file = createSealedFile('udapl-mailbox', CONNECTION_MEMORY_SIZE);
      this.handshake = new Handshake(link, queuePair, socket, route, file, 0);
      greetUnlessAnswered(this.handshake, privateData);
    } catch (error) {
      this.handshake?.abandon();
      link.host.descriptors.release(socket);
      throw error;
    } finally {
      if (file !== undefined) closeDescriptor(file);
    }
  }

  ready(): void {
    try {
      this.readReply();
    } catch (cause) {
      // The listener closed without reading the request. If it sent a reply, the next read returns
      // that.
      if ((cause as SystemError).code === 'ECONNRESET') return;
      const detail = `the listener's answer could not be used: ${(cause as Error).message}`;
      this.fallBack({ reason: 'non-peer-rejected', detail, cause });
    }
  }

  /** Abandons this attempt and tries the next link. Every failure but a rejection leads here. */
  private fallBack(failure: ConnectionEnd): void {
    this.close();
    this.queuePair.slowPathCause = failure.detail;
    this.queuePair.tryNextLink(failure);
  }

  private readReply(): void {
    const packet = receivePacket(this.socket, GREETING_BUFFER_SIZE);
    if (packet === undefined || this.handshake === undefined) return;
    let greeting;
    try {
      if (packet.bytes.length === 0) throw new Error('it closed');
      greeting = decodeGreeting(packet.bytes);
      if (packet.lostDescriptors) throw new SystemError('recvmsg', Errno.EMFILE);
      const expected = { accept: 1, reject: 0, decline: 0, request: NaN }[greeting.kind];
      if (packet.descriptors.length !== expected) throw new Error('it sent the wrong descriptors');
    } catch (error) {
      discardPacket(packet);
      throw error;
    }
    if (greeting.kind === 'decline') {
      const detail = 'the listener has no descriptors to spare for shared memory';
      this.fallBack({ reason: 'non-peer-rejected', detail });
      return;
    }
    if (greeting.kind === 'reject') {
      const { privateData } = greeting;
      this.abort({ reason: 'peer-rejected', detail: 'the peer refused it', privateData });
      return;
    }
    this.queuePair.connection = this.handshake.establish(greeting, packet.descriptors[0]);
    this.handshake = undefined;
  }

  submit(): void {
    // Only receives can be posted before the connection is established.
  }

  disconnect(): void {
    // Only an established connection is disconnected.
  }

  close(): void {
    if (this.handshake === undefined) return;
    this.handshake.abandon();
    this.handshake = undefined;
    this.link.host.descriptors.release(this.socket);
  }

  abort(end: ConnectionEnd): void {
    this.close();
    this.queuePair.ended(end);
  }
}
