import { EPOLLIN } from '../../../ffi/libc/epoll.js';
import { WOULD_BLOCK } from '../../../ffi/libc/socket.js';
import {
  discardPacket,
  type Packet,
  receivePacket,
  sendPacket,
} from '../../../ffi/libc/unix-socket.js';
import { closeDescriptor } from '../../../ffi/ownership.js';
import type { SocketAddress } from '../../attributes.js';
import type { ReadDepths } from '../../contract.js';
import type { Watched } from '../../sockets/descriptor-set.js';
import type { Connection, LinkRequest } from '../link.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { hasMessageRings } from './connection-memory.js';
import { decodeGreeting, encodeGreeting, type Greeting, GREETING_BUFFER_SIZE } from './greeting.js';
import { Handshake } from './handshake.js';
import { whyUntrusted } from './identity.js';
import type { ShmLink } from './link.js';

/**
 * Returns `undefined` until the connection request has arrived. Throws if it is invalid or from
 * another user.
 */
export function readRequest(link: ShmLink, socket: number, port: number): LinkRequest | undefined {
  const distrust = whyUntrusted(socket);
  if (distrust !== undefined) throw new Error(distrust);
  const packet = receivePacket(socket, GREETING_BUFFER_SIZE);
  if (packet === undefined) return undefined;
  try {
    const greeting = decodeGreeting(packet.bytes);
    if (greeting.kind === 'request' && packet.lostDescriptors) {
      sendRejection(socket, { ...greeting, kind: 'decline', privateData: new Uint8Array(0) });
      throw new Error('there is no room for its descriptors');
    }
    if (greeting.kind !== 'request' || packet.descriptors.length !== 2) {
      throw new Error('it sent no request');
    }
    return new ShmRequest(link, socket, port, greeting, packet);
  } catch (error) {
    discardPacket(packet);
    throw error;
  }
}

/** Sends a rejection without reading the request, which need not have arrived. */
export function rejectUnread(socket: number, local: SocketAddress, privateData: Uint8Array): void {
  sendRejection(socket, {
    kind: 'reject',
    pid: 0,
    thread: 0,
    domain: 0,
    queuePair: 0,
    maxReadsIn: 0,
    maxReadsOut: 0,
    port: local.port,
    nonceAddress: 0,
    from: local.address,
    to: local.address,
    privateData,
  });
}

function sendRejection(socket: number, answer: Greeting): void {
  try {
    sendPacket(socket, { bytes: encodeGreeting(answer), descriptors: [] });
  } catch {
    // The peer has given up, and needs no answer.
  }
}

/** The accepting side: holds a connection request until it is accepted or rejected. */
class ShmRequest implements LinkRequest, Watched {
  readonly local: SocketAddress;
  readonly remote: SocketAddress;
  readonly privateData: Uint8Array;
  readonly readDepths: ReadDepths;
  readonly hasMessageRing: boolean;
  /**
   * The packet that carried the request. It owns the memfds of the peer's arena and of the
   * connection's memory, until the request is answered or dropped.
   */
  private packet: Packet | undefined;

  constructor(
    private readonly link: ShmLink,
    private readonly socket: number,
    port: number,
    private readonly greeting: Greeting,
    packet: Packet,
  ) {
    this.local = { address: greeting.to, port };
    this.remote = { address: greeting.from, port: greeting.port };
    this.privateData = greeting.privateData;
    this.readDepths = { maxReadsIn: greeting.maxReadsOut, maxReadsOut: greeting.maxReadsIn };
    this.hasMessageRing = hasMessageRings(packet.descriptors[1]);
    this.packet = packet;
    link.host.descriptors.watch(socket, EPOLLIN, this);
  }

  /**
   * The peer may send nothing before the reply, so any input or end of stream means that it has
   * given up.
   */
  ready(): void {
    if (this.link.readDoorbell(this.socket, 1) !== WOULD_BLOCK) this.drop();
  }

  accept(queuePair: SoftQueuePair, privateData: Uint8Array): Connection | undefined {
    const { link, socket, local, remote, packet } = this;
    let handshake;
    try {
      if (packet === undefined) throw new Error('the peer gave up before it was accepted');
      const [arenaFile, memoryFile] = packet.descriptors;
      handshake = new Handshake(link, queuePair, socket, { local, remote }, memoryFile, 1);
      // `establish` takes ownership of `arenaFile`, so `drop` must no longer close it.
      this.packet = { ...packet, descriptors: [memoryFile] };
      const connection = handshake.establish(this.greeting, arenaFile, privateData);
      closeDescriptor(memoryFile);
      this.packet = undefined;
      return connection;
    } catch (cause) {
      handshake?.abandon();
      this.drop();
      queuePair.ended({ reason: 'accept-error', detail: (cause as Error).message, cause });
      return undefined;
    }
  }

  reject(privateData: Uint8Array): void {
    if (this.packet === undefined) return;
    sendRejection(this.socket, { ...this.greeting, kind: 'reject', privateData });
    this.drop();
  }

  drop(): void {
    if (this.packet === undefined) return;
    discardPacket(this.packet);
    this.packet = undefined;
    this.link.host.descriptors.release(this.socket);
  }
}
