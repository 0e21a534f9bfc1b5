/** A socket's receiving side: its queue of unread messages, and its bit in the congestion map. */
import type { DatError } from '../../dat/index.js';
import { EventQueue } from '../../runtime/event-queue.js';
import type { LoopRef } from '../../runtime/loop-ref.js';
import type { FullAddress, Peer } from './address.js';
import { counters, Violation } from './counters.js';
import type { Host, BoundSocket } from './host.js';
import { costOf, Slab } from './slab.js';
import { tunables } from './tunables.js';
import { type MessageHeader, FRAGMENT_SIZE } from './wire.js';

/** A datagram with its sender's address, as `recvmsg` returns them. */
export interface Message extends FullAddress {
  /** The payload. The library never reuses its memory, so you may keep it. */
  readonly data: Buffer;
  /** The RDMA cookie (`Region.cookie`) that the sender attached, if any: `RDS_CMSG_RDMA_DEST`. */
  readonly cookie: bigint | undefined;
}

export class Receiver implements BoundSocket {
  readonly messages: EventQueue<Message>;
  /**
   * Unread bytes. The port becomes congested when this exceeds `bufferSize`, and stays so until
   * this falls below half of `bufferSize`.
   */
  buffered = 0;
  congested = false;
  private readonly slab = new Slab('exposed');
  private host!: Host;
  private port = 0;

  constructor(
    readonly bufferSize: number,
    readersRef: LoopRef,
    readonly abort: (error: DatError) => void,
  ) {
    this.messages = new EventQueue(readersRef, 'messages', (message) => this.dequeued(message));
  }

  attach(host: Host, port: number): void {
    this.host = host;
    this.port = port;
    host.sockets.set(port, this);
  }

  detach(): void {
    this.host.sockets.delete(this.port);
    this.buffered = 0;
    if (this.congested) this.setCongested(false);
  }

  deliver({ address, servicePort }: Peer, header: MessageHeader, payload: Uint8Array): void {
    const cost = costOf(payload.length);
    if (this.buffered + cost > this.bufferSize + tunables.congestionAllowance) {
      throw new Violation('overruns', `it kept sending to the congested port ${this.port}`);
    }
    // A payload of several fragments is already a copy, which the reassembler made.
    const data = payload.length > FRAGMENT_SIZE ? (payload as Buffer) : this.slab.copy(payload);
    const { sourcePort: port, cookie } = header;
    counters.received++;
    // A message that goes straight to a waiting `receive` is not queued, and takes no buffer space.
    if (!this.messages.push({ data, address, port, servicePort, cookie })) return;
    this.buffered += cost;
    if (this.buffered > this.bufferSize && !this.congested) this.setCongested(true);
  }

  private dequeued({ data }: Message): void {
    this.buffered -= costOf(data.length);
    if (this.congested && this.buffered < this.bufferSize / 2) this.setCongested(false);
  }

  private setCongested(congested: boolean): void {
    this.congested = congested;
    this.host.setCongested(this.port, congested);
  }
}
