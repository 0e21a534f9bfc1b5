import { closeDescriptor } from '../../../ffi/ledger.js';
import { EPOLLIN } from '../../../ffi/libc/epoll.js';
import { WOULD_BLOCK } from '../../../ffi/libc/socket.js';
import {
  discardPacket,
  type Packet,
  receivePacket,
  sendPacket,
} from '../../../ffi/libc/unix-socket.js';
import type { SocketAddress } from '../../attributes.js';
import type { ReadDepths } from '../../contract.js';
import type { Watched } from '../descriptor-set.js';
import type { Connection, LinkRequest } from '../link.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { decodeGreeting, encodeGreeting, type Greeting, GREETING_ROOM } from './handshake.js';
import { whyUntrusted } from './identity.js';
import type { ShmLink } from './link.js';
import { Opening } from './opening.js';

/** Gives nothing until the request has come, and throws if it is bad or another user's. */
export function readRequest(link: ShmLink, socket: number, port: number): LinkRequest | undefined {
  const distrust = whyUntrusted(socket);
  if (distrust !== undefined) throw new Error(distrust);
  const packet = receivePacket(socket, GREETING_ROOM);
  if (packet === undefined) return undefined;
  try {
    const greeting = decodeGreeting(packet.bytes);
    if (greeting.kind === 'request' && packet.lostDescriptors) {
      refuse(socket, { ...greeting, kind: 'decline', privateData: new Uint8Array(0) });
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

/** Answers whatever has come, or is yet to, with a rejection. */
export function rejectUnread(socket: number, local: SocketAddress, privateData: Uint8Array): void {
  const numbers = { pid: 0, thread: 0, domain: 0, queuePair: 0, nonceAddress: 0 };
  const ends = { port: local.port, from: local.address, to: local.address };
  refuse(socket, {
    kind: 'reject',
    maxReadsIn: 0,
    maxReadsOut: 0,
    ...numbers,
    ...ends,
    privateData,
  });
}

function refuse(socket: number, answer: Greeting): void {
  try {
    sendPacket(socket, { bytes: encodeGreeting(answer), descriptors: [] });
  } catch {
    // The peer has given up, and needs no answer.
  }
}

/** The listening side, from the request until it is answered. */
class ShmRequest implements LinkRequest, Watched {
  readonly local: SocketAddress;
  readonly remote: SocketAddress;
  readonly privateData: Uint8Array;
  readonly readDepths: ReadDepths;
  /** Holds the peer's arena and the mailbox, until the request is answered or given up. */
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
    this.packet = packet;
    link.host.descriptors.watch(socket, EPOLLIN, this);
  }

  /** A peer must be silent until it has the answer, so any input means that it has given up. */
  ready(): void {
    if (this.link.hearDoorbell(this.socket, 1) !== WOULD_BLOCK) this.drop();
  }

  accept(queuePair: SoftQueuePair, privateData: Uint8Array): Connection | undefined {
    const { link, socket, local, remote, packet } = this;
    let opening;
    try {
      if (packet === undefined) throw new Error('the peer gave up before it was accepted');
      const [arenaFile, mailboxFile] = packet.descriptors;
      opening = new Opening(link, queuePair, socket, { local, remote }, mailboxFile, 1);
      this.packet = { ...packet, descriptors: [mailboxFile] };
      const connection = opening.establish(this.greeting, arenaFile, privateData);
      closeDescriptor(mailboxFile);
      this.packet = undefined;
      return connection;
    } catch (cause) {
      opening?.abandon();
      this.drop();
      queuePair.ended({ reason: 'accept-error', detail: (cause as Error).message, cause });
      return undefined;
    }
  }

  reject(privateData: Uint8Array): void {
    if (this.packet === undefined) return;
    refuse(this.socket, { ...this.greeting, kind: 'reject', privateData });
    this.drop();
  }

  drop(): void {
    if (this.packet === undefined) return;
    discardPacket(this.packet);
    this.packet = undefined;
    this.link.host.descriptors.release(this.socket);
  }
}
