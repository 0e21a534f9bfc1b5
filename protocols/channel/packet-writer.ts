/**
 * Puts frames into packets, and sends a packet only when the peer has a receive posted for it. Each
 * of the peer's `PACKET_SLOTS` receives, its slots, moves round this ledger:
 *
 *     PacketWriter (this side)              PacketReader (the peer)
 *
 *     freePeerSlots ------- packet -------> held: being parsed, or lent to a reader
 *           ^                                  | recycle()
 *           |                               spent
 *           |                                  | repost()
 *           `---- header of any packet ---- owed
 *
 * The last free slot is kept for a packet that returns slots, so the two sides cannot deadlock.
 * Packets are built in a ring of `PACKET_SLOTS` send buffers. A send buffer is free again when the
 * peer has returned the slot that its packet used.
 */
import type { Endpoint, Segment } from '../../dat/index.js';
import { TurnTimer } from '../../runtime/engine.js';
import { nextMicrotask, now } from '../../runtime/timers.js';
import { protocolError } from './errors.js';
import type { Memory } from './memory.js';
import type { PacketReader } from './packet-reader.js';
import {
  BufferViews,
  FRAME_HEADER,
  frameSpan,
  FrameKind,
  PACKET_HEADER,
  PACKET_SIZE,
  PACKET_SLOTS,
} from './wire.js';

export const MAX_READS = 8;
export const MAX_REQUESTS = 64;
/** Send queue entries that packets leave free, so that reads and keep-alive probes never wait. */
const RESERVED_REQUESTS = MAX_READS + 2;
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

export class PacketWriter {
  readonly block: BufferViews;
  /** How many rendezvous pieces have been read, for the next packet's header to report. */
  piecesOwed = 0;
  /** Bytes of credit for the next Credit frame to grant. */
  creditOwed = 0;
  /** The bytes of eager messages in the open packet, which is the one being filled. */
  messageBytes = 0;

  /** How many packets have been posted. */
  private posted = 0;
  /** The number, counting from 1, of the last packet that has an eager message. */
  private lastWithMessage = 0;
  private slotsReturned = 0;
  private readonly slots: Segment[] = [];
  /**
   * The segment last sent from each buffer. The next packet reuses it if it has the same length.
   */
  private readonly sent: Segment[];
  private freePeerSlots = PACKET_SLOTS;
  /** The send buffer of the open packet, or of the next. */
  private index = 0;
  /** The offset in `block` for the open packet's next frame, or 0 if no packet is open. */
  private next = 0;
  /** The offset in `block` at which the open packet's last frame ends, without its padding. */
  private end = 0;

  /** Whether a message has just been sent, so that the next ones share a packet. */
  private bursting = false;
  /** Whether `endBurst` is waiting in a microtask. */
  private scheduled = false;
  private readonly lingerTimer = new TurnTimer(LINGER_TURNS, (isEarly) => {
    if (!isEarly) this.streak = 0;
    this.postBurst();
  });
  private streak = 0;
  /** `added` is when `endBurst` last ran, and `posted` is when it last chose not to linger. */
  private readonly clock = { added: -Infinity, posted: -Infinity };

  constructor(
    private readonly endpoint: Endpoint,
    memory: Memory,
    private readonly reader: PacketReader,
  ) {
    const { region, bytes } = memory.source(PACKET_SLOTS * PACKET_SIZE);
    this.block = new BufferViews(bytes.buffer);
    for (let index = 0; index < PACKET_SLOTS; index++) {
      this.slots.push(region.segment(index * PACKET_SIZE, PACKET_SIZE));
    }
    this.sent = [...this.slots];
  }

  /** Whether a frame of any length could be added now. */
  get hasRoom(): boolean {
    const open = this.next === 0 ? 0 : 1;
    return (
      this.freePeerSlots - open > 1 && this.endpoint.requestsAvailable - open > RESERVED_REQUESTS
    );
  }

  /** How many packets with eager messages, at most, are not known to have reached the peer. */
  get unconfirmed(): number {
    const { endpoint } = this;
    const { placesOnCompletion } = endpoint.attributes;
    const arrived = placesOnCompletion ? endpoint.counters().sends : this.slotsReturned;
    return Math.max(this.lastWithMessage - arrived, 0);
  }

  /** Counts an eager message that has just been added. */
  countMessage(length: number): void {
    this.messageBytes += length;
    this.lastWithMessage = this.posted + 1;
  }

  /** Whether a frame with a body of this length could be added now. */
  fits(length: number): boolean {
    const room = (this.index + 1) * PACKET_SIZE - this.next - FRAME_HEADER;
    return (this.next !== 0 && length <= room) || this.hasRoom;
  }

  /**
   * Adds a frame. Returns the offset of its body for the caller to fill, or -1 if there is no room.
   */
  add(kind: number, length: number): number {
    const start = this.index * PACKET_SIZE;
    if (this.next === 0) {
      if (!this.hasRoom) return -1;
      this.next = start + PACKET_HEADER;
    } else if (this.next + FRAME_HEADER + length > start + PACKET_SIZE) {
      this.post();
      return this.add(kind, length);
    }
    return this.append(kind, length);
  }

  /**
   * Sends the first message of a burst at once, for latency. Those that follow share packets, and
   * leave in a microtask, which runs before the continuation of an awaited send.
   */
  postSoon(): void {
    if (!this.bursting) {
      this.bursting = true;
      this.post();
      return;
    }
    if (this.scheduled) return;
    this.scheduled = true;
    nextMicrotask(this.endBurst);
  }

  /** Stops batching, since our next message may be a reply that the peer is waiting for. */
  messageReceived(): void {
    this.streak = 0;
    this.bursting = this.scheduled || this.lingerTimer.turnsLeft > 0;
  }

  /** Counts the sender as streaming after a wait for room, which would otherwise end its streak. */
  resumeStreak(): void {
    this.streak = STREAK;
    this.clock.added = this.clock.posted = now();
  }

  /** Sends the open packet, if there is one. */
  post(): void {
    if (this.next === 0) return;
    const { endpoint, reader, index } = this;
    const start = index * PACKET_SIZE;
    if (this.creditOwed > 0 && this.next + frameSpan(4) <= start + PACKET_SIZE) {
      this.block.view.setUint32(this.append(FrameKind.credit, 4), this.creditOwed, true);
      this.creditOwed = 0;
    }
    if (reader.returnable >= PACKET_SLOTS / 4 || this.freePeerSlots === 1) reader.repost();
    this.block.view.setInt32(start, reader.owed | (this.piecesOwed << 8), true);
    const length = this.end - start;
    reader.owed = this.piecesOwed = this.messageBytes = this.next = 0;
    this.index = (index + 1) % PACKET_SLOTS;
    this.freePeerSlots--;
    this.posted++;
    if (endpoint.state !== 'connected') return;
    if (this.sent[index].length !== length) this.sent[index] = this.slots[index].slice(0, length);
    // Sends suppress their completion events until the send queue is half full. Beyond that, the
    // events wake the session, which may be waiting for room in the queue.
    const plenty = endpoint.requestsAvailable > MAX_REQUESTS / 2;
    endpoint.postSend(this.sent[index], plenty ? SUPPRESS : undefined);
    reader.repost();
  }

  /**
   * Sends a packet now if the peer is owed credit, pieces, or at least half of the slots, since it
   * may be waiting for them. If no packet is open, the packet has no messages.
   */
  report(): void {
    const { returnable } = this.reader;
    if (returnable < PACKET_SLOTS / 2 && this.piecesOwed === 0 && this.creditOwed === 0) return;
    if (this.next === 0) {
      if (this.freePeerSlots < (returnable > 0 ? 1 : 2)) return;
      if (this.endpoint.requestsAvailable <= RESERVED_REQUESTS) return;
      this.next = this.end = this.index * PACKET_SIZE + PACKET_HEADER;
      this.reader.repost();
    }
    this.post();
    // If that packet was too full for a Credit frame, another follows.
    if (this.creditOwed > 0) this.report();
  }

  /** Records that the peer has reposted this many receives. */
  returned(slots: number): void {
    this.freePeerSlots += slots;
    this.slotsReturned += slots;
    if (this.freePeerSlots > PACKET_SLOTS) throw protocolError('back more slots than it was using');
  }

  private append(kind: number, length: number): number {
    const body = this.next + FRAME_HEADER;
    this.block.view.setInt32(this.next, length | (kind << 16), true);
    this.next += frameSpan(length);
    this.end = body + length;
    return body;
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
}
