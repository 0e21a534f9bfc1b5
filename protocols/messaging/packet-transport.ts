/**
 * Frames on an endpoint, batched into packets. A packet is sent only when the peer has a receive
 * posted for it. Each of the peer's receives, its slots, moves round this cycle:
 *
 *     this side                             the peer
 *
 *     freePeerSlots ------- packet -------> spent
 *           ^                                  | repost()
 *           `---- header of any packet ---- slotsOwed
 *
 * The last free slot is kept for a packet that returns slots, so the two sides cannot deadlock.
 * One pooled buffer holds two rings of packets: those to send, and then those to receive, unless
 * the receives are shared. With `PACKET_SLOTS` send buffers, each is free again by the time that the
 * peer has returned its slot. With fewer, each is free when its send has completed.
 */
import { NoRecord, type Endpoint, type Segment } from '../../dat/index.js';
import { TurnTimer } from '../../runtime/engine.js';
import { nextMicrotask, now } from '../../runtime/timers.js';
import type { BufferViews } from '../../support/buffer-views.js';
import type { BufferPool, Lease } from '../common/buffer-pool.js';
import { protocolError } from './errors.js';
import type { SharedReceive } from './shared-receives.js';
import type { FrameSink, Transport } from './transport.js';
import {
  FRAME_HEADER,
  FrameKind,
  frameSpan,
  PACKET_HEADER,
  PACKET_SIZE,
  PACKET_SLOTS,
  type PacketSink,
  parsePacket,
} from './wire.js';

export const MAX_READS = 8;
export const MAX_REQUESTS = 64;
/** Send queue entries that packets leave free, so that reads and keep-alive probes never wait. */
export const RESERVED_REQUESTS = MAX_READS + 2;
const SUPPRESS = { suppress: true } as const;

/** A sender counts as streaming after `STREAK` awaited sends, less than `STREAK_GAP_MS` apart. */
const STREAK = 16;
const STREAK_GAP_MS = 0.05;
/**
 * As in Nagle's algorithm, a streaming sender's packet stays open for more messages: for
 * `LINGER_TURNS` engine turns after each message, and about `LINGER_MS` in all.
 */
const LINGER_TURNS = 6;
const LINGER_MS = 0.1;
/** `now()` costs half as much as a send, so it is called once for this many messages. */
const MESSAGES_PER_CLOCK = 8;

export interface PacketBuffers {
  /** How many send buffers there are. */
  readonly sends: number;
  /** How many packets the peer may have in flight. */
  readonly slots: number;
  /** Whether those land in a shared receive queue. */
  readonly isShared: boolean;
}

export class PacketTransport implements Transport, PacketSink {
  readonly block: BufferViews;
  piecesOwed = 0;
  creditOwed = 0;
  unsentBytes = 0;
  readonly expectsReply = false;
  private readonly lease: Lease;
  private readonly slots: number;
  private readonly sendBuffers: number;
  /** The size of the ring of send buffers, which is the offset of the first receive. */
  private readonly sendRingSize: number;
  /** The memory of the packet that is being parsed. */
  private incoming: BufferViews;

  /** How many packets have been posted. */
  private posted = 0;
  /** The number, counting from 1, of the last packet that has an eager message. */
  private lastWithMessage = 0;
  private slotsReturned = 0;
  /** How many sends have completed. It counts them all only if there are few send buffers. */
  private sendsCompleted = 0;
  /** The segment last sent from each buffer. The next packet reuses it if it is as long. */
  private readonly sendSegments: (Segment | undefined)[] = [];
  private freePeerSlots: number;
  /** The offset in `block` of the open packet, which is the one being filled, or of the next. */
  private start = 0;
  /** The offset for the open packet's next frame, or 0 if no packet is open. */
  private next = 0;
  /** The offset at which the open packet's last frame ends, without its padding. */
  private end = 0;

  private readonly receiveSegments: Segment[] = [];
  /** How many packets have been parsed. */
  private received = 0;
  /** Parsed slots. They are reposted after any reply is sent, so as not to delay the reply. */
  private spent = 0;
  /** Slots that have been reposted, and not yet returned to the peer in a packet's header. */
  private slotsOwed = 0;

  /** Whether a message has just been sent, so that the next ones share a packet. */
  private bursting = false;
  /** Whether `endBurst` is waiting in a microtask. */
  private scheduled = false;
  private readonly lingerTimer = new TurnTimer(LINGER_TURNS, (isEarly) => {
    if (!isEarly) this.streak = 0;
    this.postBurst();
  });
  private streak = 0;
  /** How many messages have joined a lingering packet since the clock was read. */
  private untimed = 0;
  /** `added` is when `lingers` last ran, and `posted` is when it last chose not to linger. */
  private readonly clock = { added: -Infinity, posted: -Infinity };

  constructor(
    private readonly endpoint: Endpoint,
    private readonly pool: BufferPool,
    private readonly sink: FrameSink,
    { sends, slots, isShared }: PacketBuffers,
    private readonly peerSlots: number,
  ) {
    this.slots = slots;
    this.freePeerSlots = peerSlots;
    this.sendBuffers = sends;
    this.sendRingSize = sends * PACKET_SIZE;
    const size = this.sendRingSize + (isShared ? 0 : slots * PACKET_SIZE);
    this.lease = pool.acquire(endpoint.zone, size);
    this.block = this.incoming = this.lease.block;
    for (let at = this.sendRingSize; at < size; at += PACKET_SIZE) {
      const segment = this.lease.region.segment(at, PACKET_SIZE);
      this.receiveSegments.push(segment);
      endpoint.postReceive(segment);
    }
  }

  get unconfirmed(): number {
    const { endpoint } = this;
    const { placesOnCompletion } = endpoint.attributes;
    const arrived = placesOnCompletion ? endpoint.counters().sends : this.slotsReturned;
    return Math.max(this.lastWithMessage - arrived, 0);
  }

  /** Whether another packet could be opened now, after the open one if there is one. */
  private get mayOpen(): boolean {
    const open = this.next === 0 ? 0 : 1;
    return this.freePeerSlots - open > 1 && this.mayPost(open);
  }

  /** Whether there is a send buffer and a send queue entry, after `open` more have been taken. */
  private mayPost(open: number): boolean {
    const { sendBuffers } = this;
    return (
      (sendBuffers === PACKET_SLOTS || this.posted + open - this.sendsCompleted < sendBuffers) &&
      this.endpoint.requestsAvailable - open > RESERVED_REQUESTS
    );
  }

  private fitsOpenPacket(length: number): boolean {
    return this.next !== 0 && this.next + FRAME_HEADER + length <= this.start + PACKET_SIZE;
  }

  fits(length: number): boolean {
    return this.fitsOpenPacket(length) || this.mayOpen;
  }

  add(kind: number, length: number): number {
    if (!this.fitsOpenPacket(length)) {
      this.post();
      if (!this.mayOpen) return -1;
      this.next = this.start + PACKET_HEADER;
    }
    if (kind === FrameKind.message) {
      this.unsentBytes += length;
      this.lastWithMessage = this.posted + 1;
    }
    return this.append(kind, length);
  }

  private append(kind: number, length: number): number {
    const body = this.next + FRAME_HEADER;
    this.block.view.setInt32(this.next, length | (kind << 16), true);
    this.next += frameSpan(length);
    this.end = body + length;
    return body;
  }

  /**
   * Sends the first message of a burst at once, for latency. Those that follow share packets, and
   * leave in a microtask, which runs before the continuation of an awaited send.
   */
  postSoon(): void {
    if (this.lingerTimer.turnsLeft > 0) {
      this.untimed = (this.untimed + 1) % MESSAGES_PER_CLOCK;
      if (this.untimed === 0) this.endBurst();
      else this.lingerTimer.restart();
    } else if (!this.bursting) {
      this.bursting = true;
      this.post();
    } else if (!this.scheduled) {
      this.scheduled = true;
      nextMicrotask(this.endBurst);
    }
  }

  /** Counts the sender as streaming after a wait for room, which would otherwise end its streak. */
  resumeStreak(): void {
    this.streak = STREAK;
    this.clock.added = this.clock.posted = now();
  }

  private readonly endBurst = (): void => {
    this.scheduled = false;
    if (this.lingers()) this.lingerTimer.restart();
    else this.postBurst();
  };

  private postBurst(): void {
    this.lingerTimer.cancel();
    this.bursting = false;
    this.post();
  }

  /**
   * Whether to keep the packet open. A tight loop of awaited sends would otherwise post one packet
   * for each message.
   */
  private lingers(): boolean {
    const { clock } = this;
    const time = now();
    this.streak = time - clock.added < STREAK_GAP_MS ? Math.min(this.streak + 1, STREAK) : 0;
    clock.added = time;
    if (this.streak === STREAK && time - clock.posted < LINGER_MS) return true;
    clock.posted = time;
    return false;
  }

  post(): void {
    if (this.next === 0) return;
    const { endpoint, start } = this;
    if (this.creditOwed > 0 && this.fitsOpenPacket(4)) {
      this.block.view.setUint32(this.append(FrameKind.credit, 4), this.creditOwed, true);
      this.creditOwed = 0;
    }
    if (this.returnable >= this.slots >> 2 || this.freePeerSlots === 1) this.repost();
    this.block.view.setInt32(start, this.slotsOwed | (this.piecesOwed << 8), true);
    const length = this.end - start;
    const index = this.posted++ % this.sendBuffers;
    this.slotsOwed = this.piecesOwed = this.unsentBytes = this.next = 0;
    this.start = (start + PACKET_SIZE) % this.sendRingSize;
    this.freePeerSlots--;
    if (endpoint.state !== 'connected') return;
    let segment = this.sendSegments[index];
    if (segment?.length !== length) {
      segment = this.sendSegments[index] = this.lease.region.segment(start, length);
    }
    // Sends suppress their completion events until the send queue is half full. Beyond that, the
    // events wake the session, which may be waiting for room in the queue, or for a send buffer.
    const plenty =
      this.sendBuffers === PACKET_SLOTS && endpoint.requestsAvailable > MAX_REQUESTS / 2;
    endpoint.postSend(segment, plenty ? SUPPRESS : undefined);
    this.repost();
  }

  /** How many slots could be returned to the peer now. */
  private get returnable(): number {
    return this.slotsOwed + this.spent;
  }

  /** Sends a packet, even one with no messages, if credit, pieces or half the slots are owed. */
  report(): void {
    const { returnable } = this;
    if (returnable < this.slots >> 1 && this.piecesOwed === 0 && this.creditOwed === 0) return;
    if (this.next === 0) {
      if (this.freePeerSlots < (returnable > 0 ? 1 : 2)) return;
      if (!this.mayPost(0)) return;
      this.next = this.end = this.start + PACKET_HEADER;
      this.repost();
    }
    this.post();
    // If that packet was too full for a Credit frame, another follows.
    if (this.creditOwed > 0) this.report();
  }

  private repost(): void {
    const { endpoint } = this;
    if (this.spent === 0 || endpoint.state !== 'connected') return;
    this.slotsOwed += this.spent;
    endpoint.cork();
    for (; this.spent > 0; this.spent--) {
      endpoint.postReceive(this.receiveSegments[(this.received - this.spent) % this.slots]);
    }
    endpoint.uncork();
  }

  /** The offset of the oldest posted receive, in which the next packet lands. */
  private get nextArrival(): number {
    return this.sendRingSize + (this.received % this.slots) * PACKET_SIZE;
  }

  spin(): boolean {
    return false;
  }

  awaitMessage(): number {
    return NoRecord.none;
  }

  skipMessage(): void {
    // `awaitMessage` finds none.
  }

  receive(): void {
    // Packets are reported by completions.
  }

  /** Checks the packet that a receive has completed with, and passes its frames to the sink. */
  onPacket(length: number): void {
    const { nextArrival } = this;
    parsePacket(this.block.view, nextArrival, nextArrival + length, this);
    this.received++;
    this.spent++;
  }

  /** Like `onPacket`, for a receive of a shared queue, which the caller reposts. */
  onSharedPacket({ block, at }: SharedReceive, length: number): void {
    if (this.slotsOwed === this.slots) throw protocolError('a packet for which it had no slot');
    this.incoming = block;
    parsePacket(block.view, at, at + length, this);
    this.slotsOwed++;
  }

  onSendCompleted(): void {
    this.sendsCompleted++;
  }

  onHeader(slots: number, pieces: number): void {
    this.freePeerSlots += slots;
    this.slotsReturned += slots;
    if (this.freePeerSlots > this.peerSlots)
      throw protocolError('back more slots than it was using');
    if (pieces > 0) this.sink.onPiecesReturned(pieces);
  }

  onFrame(kind: number, at: number, length: number): void {
    // An earlier frame may have ended the session, and the buffer is then no longer ours.
    if (this.lease.isReleased) return;
    if (kind === FrameKind.message || kind === FrameKind.large) this.stopBatching();
    this.sink.onFrame(kind, this.incoming, at, length);
  }

  /** A message has arrived, so our next one may be a reply that the peer is waiting for. */
  private stopBatching(): void {
    this.streak = 0;
    this.bursting = this.scheduled || this.lingerTimer.turnsLeft > 0;
  }

  /**
   * Hardware writes to the pages that were registered, so only a software device's can be freed.
   * Such a device writes only to the next receive, so that one's pages are kept.
   */
  trim(): boolean {
    const { endpoint, nextArrival } = this;
    if (endpoint.adapter.attributes.directMemoryAccess) return true;
    const isSending = this.next !== 0 || endpoint.requestsAvailable < MAX_REQUESTS;
    if (isSending || endpoint.counters().receives !== this.received) return false;
    const { memory } = this.lease.buffer;
    memory.discard(0, nextArrival);
    memory.discard(nextArrival + PACKET_SIZE, this.lease.region.length - nextArrival - PACKET_SIZE);
    return true;
  }

  close(): void {
    // With no open packet and no slots, nothing more is written to the buffer.
    this.next = this.unsentBytes = this.freePeerSlots = 0;
    this.pool.release(this.lease);
  }
}
