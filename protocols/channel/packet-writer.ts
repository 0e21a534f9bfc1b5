import type { Endpoint, Segment } from '../../dat/index.js';
import { TurnTimer } from '../../runtime/engine.js';
import { nextMicrotask, now } from '../../runtime/timers.js';
import type { Memory } from './memory.js';
import type { PacketReader } from './packet-reader.js';
import { protocolError } from './errors.js';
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
/** Packets leave this many requests for reads and a probe, which therefore never wait. */
const RESERVED_REQUESTS = MAX_READS + 2;
const SUPPRESS = { suppress: true } as const;

/** A sender is streaming after this many awaited sends in a row, each this soon after the last. */
const STREAK = 16;
const STREAK_GAP_MS = 0.05;
/** A stream's packet waits this many turns of the engine for the next message, and this long in all. */
const LINGER_TURNS = 6;
const LINGER_MS = 0.1;

/**
 * Puts frames into packets, and sends a packet only when the peer has a receive for it. The last
 * such slot is kept for a packet that gives slots back, so that the two sides cannot deadlock.
 */
export class PacketWriter {
  readonly block: BufferViews;
  /** What the peer is yet to be told: pieces that we have finished with, and bytes of credit. */
  piecesOwed = 0;
  creditOwed = 0;
  /** The bytes of small messages in the open packet. */
  messageBytes = 0;

  /** How many packets have been posted, and the number of the last that has a small message. */
  private posted = 0;
  private lastWithMessage = 0;
  private slotsReturned = 0;
  private readonly slots: Segment[] = [];
  /** What was last sent from each slot. Packets of one length are common, and then make nothing. */
  private readonly sent: Segment[];
  private freePeerSlots = PACKET_SLOTS;
  private index = 0;
  /** In the open packet: where the next frame goes and where the last one ends. 0 if none is open. */
  private next = 0;
  private end = 0;

  private bursting = false;
  private scheduled = false;
  private readonly lingerTimer = new TurnTimer(LINGER_TURNS, () => {
    this.streak = 0;
    this.postBurst();
  });
  private streak = 0;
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

  /** How many packets with small messages, at most, are not known to have reached the peer. */
  get unconfirmed(): number {
    const { endpoint } = this;
    const { placesOnCompletion } = endpoint.attributes;
    const arrived = placesOnCompletion ? endpoint.counters().sends : this.slotsReturned;
    return Math.max(this.lastWithMessage - arrived, 0);
  }

  /** Counts a small message that has just been added. */
  countMessage(length: number): void {
    this.messageBytes += length;
    this.lastWithMessage = this.posted + 1;
  }

  /** Whether a frame with a body of this length could be added now. */
  fits(length: number): boolean {
    const room = (this.index + 1) * PACKET_SIZE - this.next - FRAME_HEADER;
    return (this.next !== 0 && length <= room) || this.hasRoom;
  }

  /** Adds a frame, and gives the offset of its body for the caller to fill, or -1 if it must wait. */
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
   * leave in a microtask, which comes before the continuation of an awaited send.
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

  /** The peer has spoken, so the next message may well be an answer that it is waiting for. */
  messageReceived(): void {
    this.streak = 0;
    this.bursting = this.scheduled || this.lingerTimer.turnsLeft > 0;
  }

  /** A sender that has had to wait for room is streaming, though the wait has broken its streak. */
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
    // A completion is wanted only to wake us, should the device fall behind with them.
    const plenty = endpoint.requestsAvailable > MAX_REQUESTS / 2;
    endpoint.postSend(this.sent[index], plenty ? SUPPRESS : undefined);
    reader.repost();
  }

  /** Tells the peer what it may be waiting for, in a packet of its own if need be. */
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
    // A full packet has no room for the credit.
    if (this.creditOwed > 0) this.report();
  }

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

  /** A tight loop of awaited sends would otherwise pay for a packet with each. */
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
