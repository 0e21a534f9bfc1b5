/**
 * A UD queue pair: one UDP socket, whose port is the queue pair's number, and one more socket for
 * each multicast group that it has joined.
 */
import { networkInterfaces } from 'node:os';
import {
  DatagramBuffer,
  droppedByKernel,
  joinGroup,
  openDatagramSocket,
  setMulticastInterface,
  setReceiveBuffer,
} from '../../../ffi/libc/datagram-socket.js';
import { EPOLLIN, EPOLLOUT } from '../../../ffi/libc/epoll.js';
import { AF_INET } from '../../../ffi/libc/libc.js';
import { decodeSocketAddress, familyOf, interfaceIndex } from '../../../ffi/libc/socket-address.js';
import { allowAddressReuse } from '../../../ffi/libc/socket-options.js';
import { bindSocket, localAddressOf, WOULD_BLOCK } from '../../../ffi/libc/socket.js';
import { unreachableBecause } from '../../../support/connection-end.js';
import { Fifo } from '../../../support/fifo.js';
import {
  type DatagramEvents,
  type DatagramOptions,
  type DatagramPeer,
  type DatagramQueuePair,
  MULTICAST_QUEUE_PAIR,
} from '../../datagrams.js';
import type { Outcome } from '../../routes.js';
import { SenderCache } from '../../sender-cache.js';
import type { Watched } from '../../sockets/descriptor-set.js';
import { WorkFlag, type WorkRequest } from '../../work.js';
import { Cursor, isAttached } from '../cursor.js';
import type { SoftDevice } from '../device.js';
import type { SoftDestination } from './destination.js';
import { DatagramAt, Kind, LIMITS, MULTICAST_PORT } from './wire.js';

const HEADER = DatagramAt.payload;
const MAX_LENGTH = HEADER + LIMITS.maxSize;
/**
 * The SO_RCVBUF bytes to request for each receive. The kernel doubles the value, so this is half of
 * what the longest datagram may occupy.
 */
const BUFFER_PER_RECEIVE = 4608;
/**
 * The most datagrams that are read from one socket in a turn, so that other sockets are not
 * starved.
 */
const BATCH = 64;

/** The index of the interface that has this address; loopback's for a wildcard. */
function interfaceOf(address: string): number {
  const [host] = address.split('%');
  const owner = Object.entries(networkInterfaces()).find(([, entries]) =>
    entries?.some((entry) => entry.address === host),
  );
  return interfaceIndex(owner?.[0].split(':')[0] ?? 'lo');
}

export class SoftDatagramQueuePair implements DatagramQueuePair, Watched {
  readonly address: string;
  readonly number: number;
  private readonly socket: number;
  private readonly groupSockets = new Set<number>();
  private readonly buffer = new DatagramBuffer(MAX_LENGTH);
  private readonly cursor = new Cursor();
  private readonly senders = new SenderCache();
  private readonly requests = new Fifo<WorkRequest>();
  private readonly receives = new Fifo<WorkRequest>();
  private interface = 0;
  private blocked = false;
  private dropped = 0;

  constructor(
    private readonly device: SoftDevice,
    private readonly options: DatagramOptions,
    private readonly events: DatagramEvents,
  ) {
    const address = options.localAddress ?? device.attributes.address;
    this.socket = openDatagramSocket(familyOf(address), (socket) => {
      this.sizeBuffer(socket);
      bindSocket(socket, { address, port: 0 });
      this.interface = interfaceOf(localAddressOf(socket).address);
      setMulticastInterface(socket, familyOf(address), this.interface);
      device.descriptors.watch(socket, EPOLLIN, this);
    });
    ({ address: this.address, port: this.number } = localAddressOf(this.socket));
  }

  postRequest(request: WorkRequest): void {
    this.requests.push(request);
  }

  postReceive(receive: WorkRequest): void {
    this.receives.push(receive);
  }

  submit(): void {
    if (this.requests.length > 0 && !this.blocked) this.transmit();
  }

  ready(events: number): void {
    if (this.blocked && (events & EPOLLOUT) !== 0) {
      this.setBlocked(false);
      this.transmit();
    }
    this.read(this.socket);
  }

  join(group: string, sendOnly: boolean, outcome: Outcome<DatagramPeer>): { close(): void } {
    let socket: number | undefined;
    try {
      if (this.address !== '::' && familyOf(group) !== familyOf(this.address)) {
        throw new Error(`the endpoint's address ${this.address} is of another family`);
      }
      if (!sendOnly) socket = this.openGroupSocket(group);
      const { qkey } = this.options;
      outcome.succeeded({ address: group, queuePair: MULTICAST_QUEUE_PAIR, qkey });
    } catch (cause) {
      outcome.failed(unreachableBecause(cause));
    }
    return {
      close: () => {
        if (socket === undefined) return;
        this.dropped += droppedByKernel(socket);
        this.groupSockets.delete(socket);
        this.device.descriptors.release(socket);
        socket = undefined;
      },
    };
  }

  drops(): number {
    const sockets = [this.socket, ...this.groupSockets];
    return sockets.reduce((sum, socket) => sum + droppedByKernel(socket), this.dropped);
  }

  close(): void {
    this.requests.clear();
    this.receives.clear();
    this.device.descriptors.release(this.socket);
  }

  /**
   * Sizes the socket's buffer to hold a datagram for each receive, since datagrams wait there while
   * the thread is busy.
   */
  private sizeBuffer(socket: number): void {
    setReceiveBuffer(socket, (this.options.maxReceives + 1) * BUFFER_PER_RECEIVE);
  }

  private openGroupSocket(group: string): number {
    const family = familyOf(group);
    const address = family === AF_INET ? group : `${group.split('%')[0]}%${this.interface}`;
    const opened = openDatagramSocket(family, (socket) => {
      this.sizeBuffer(socket);
      allowAddressReuse(socket);
      bindSocket(socket, { address, port: MULTICAST_PORT });
      joinGroup(socket, group, this.interface);
      this.device.descriptors.watch(socket, EPOLLIN, { ready: () => this.read(socket) });
    });
    this.groupSockets.add(opened);
    return opened;
  }

  private setBlocked(blocked: boolean): void {
    this.blocked = blocked;
    this.device.descriptors.watch(this.socket, blocked ? EPOLLIN | EPOLLOUT : EPOLLIN, this);
  }

  private transmit(): void {
    const { requests, events } = this;
    while (requests.length > 0) {
      const request = requests.at(0);
      if (!isAttached(request)) {
        events.requestCompleted(requests.shift().id, 'local-protection');
        continue;
      }
      const result = this.device.outage === undefined ? this.send(request) : 0;
      if (result === WOULD_BLOCK) {
        this.setBlocked(true);
        return;
      }
      events.requestCompleted(requests.shift().id, result < 0 ? 'transport' : 'success');
    }
  }

  private send(request: WorkRequest): number {
    const { buffer, cursor } = this;
    const { name, qkey } = request.destination as SoftDestination;
    const immediate = (request.flags & WorkFlag.immediate) !== 0;
    buffer.view.setInt32(DatagramAt.kind, immediate ? Kind.datagramWithImmediate : Kind.datagram);
    buffer.view.setInt32(DatagramAt.qkey, qkey);
    buffer.view.setInt32(DatagramAt.immediate, immediate ? request.immediate : 0);
    cursor.pointAtWork(request);
    cursor.copyTo(buffer, HEADER, request.length);
    return buffer.send(this.socket, HEADER + request.length, name);
  }

  /**
   * Reads a batch of datagrams. As on hardware, one that finds no receive is dropped. But if the
   * receives run out during a batch, reading stops, so that the user gets a turn in which to post
   * more.
   */
  private read(socket: number): void {
    const { receives } = this;
    const hasNoReceives = receives.length === 0;
    for (let count = 0; count < BATCH && (hasNoReceives || receives.length > 0); count++) {
      const length = this.buffer.receive(socket);
      if (length < 0) return;
      if (hasNoReceives || !this.isForUs(length)) this.dropped++;
      else if (!this.deliver(length - HEADER)) return;
    }
  }

  private isForUs(length: number): boolean {
    if (length < HEADER || length > MAX_LENGTH || this.device.outage !== undefined) return false;
    const { view } = this.buffer;
    const kind = view.getInt32(DatagramAt.kind);
    if (kind !== Kind.datagram && kind !== Kind.datagramWithImmediate) return false;
    return view.getInt32(DatagramAt.qkey) === this.options.qkey;
  }

  /**
   * Completes the next receive with the buffered datagram. Returns `false` if the queue pair has
   * failed.
   */
  private deliver(length: number): boolean {
    const { buffer, cursor } = this;
    const receive = this.receives.shift();
    if (!isAttached(receive)) {
      this.receives.clear();
      this.events.ended({ reason: 'broken', detail: 'the memory of a receive has been detached' });
      return false;
    }
    cursor.pointAtWork(receive);
    cursor.copyFrom(buffer, HEADER, Math.min(length, receive.length));
    const plain = buffer.view.getInt32(DatagramAt.kind) === Kind.datagram;
    const immediate = plain ? undefined : buffer.view.getInt32(DatagramAt.immediate);
    this.events.received(receive.id, length, this.sender(), immediate);
    return true;
  }

  private sender(): DatagramPeer {
    const { senders } = this;
    const { view } = this.buffer.sender;
    // The cache key is from the `sockaddr`: family and port, then the IPv4 address repeated, or the
    // IPv6 address and its scope.
    const ipv4 = view.getUint16(0, true) === AF_INET;
    senders.key[0] = view.getInt32(0);
    for (let word = 1; word < 6; word++) {
      senders.key[word] = ipv4 ? view.getInt32(4) : view.getInt32(4 + 4 * word);
    }
    const known = senders.find();
    if (known !== undefined) return known;
    const { address, port } = decodeSocketAddress(view);
    return senders.add({ address, queuePair: port, qkey: this.options.qkey });
  }
}
