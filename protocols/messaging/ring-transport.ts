/**
 * Frames on a provider's message ring, one in each record. The ring is already ordered and
 * flow-controlled, so there are no packets, receives or completions.
 */
import type { MessageRing } from '../../dat/index.js';
import { engine } from '../../runtime/engine.js';
import { BufferViews } from '../../support/buffer-views.js';
import type { FrameSink, Transport } from './transport.js';
import { FrameKind } from './wire.js';

/** The most frames that one `receive` takes, so that a flood cannot hold up other connections. */
const MAX_BATCH = 2048;
/** Messages are batched only after this many in a row. */
const STREAK = 16;

export class RingTransport implements Transport {
  readonly block: BufferViews;
  creditOwed = 0;
  piecesOwed = 0;
  readonly unsentBytes = 0;
  /** The ring's producer index after the last eager message. */
  private lastMessageEnd = 0;
  /** Messages sent since a frame arrived. The first few may be replies, so are not batched. */
  private streak = 0;

  /** @internal */
  constructor(
    private readonly ring: MessageRing,
    private readonly sink: FrameSink,
  ) {
    this.block = new BufferViews(ring.bytes);
  }

  get unconfirmed(): number {
    const { ring } = this;
    const unread = (ring.sent - ring.peerTaken()) | 0;
    return Math.max(unread - ((ring.sent - this.lastMessageEnd) >>> 0), 0);
  }

  fits(length: number): boolean {
    return this.ring.fits(length);
  }

  add(kind: number, length: number): number {
    const { ring } = this;
    const at = ring.reserve(kind, length);
    if (at !== -1 && kind === FrameKind.message) {
      this.lastMessageEnd = ring.sent;
      if (this.streak < STREAK) this.streak++;
    }
    return at;
  }

  post(): void {
    this.ring.commit();
  }

  postSoon(): void {
    if (this.streak === STREAK && engine.isStreaming) this.ring.commitLazily();
    else this.ring.commit();
  }

  resumeStreak(): void {
    // `postSoon` detects a stream by `engine.isStreaming`, and needs no clock.
  }

  report(): void {
    if (this.creditOwed === 0 && this.piecesOwed === 0) return;
    this.piecesOwed = this.addCount(FrameKind.returned, this.piecesOwed);
    this.creditOwed = this.addCount(FrameKind.credit, this.creditOwed);
    this.ring.commit();
  }

  /** Adds a frame whose body is a count, unless that is 0. Returns what is still owed. */
  private addCount(kind: number, count: number): number {
    const at = count === 0 ? -1 : this.ring.reserve(kind, 4);
    if (at === -1) return count;
    this.block.view.setUint32(at, count, true);
    return 0;
  }

  get expectsReply(): boolean {
    return this.streak > 0;
  }

  spin(): boolean {
    return this.ring.spin();
  }

  awaitMessage(length: number): number {
    return this.ring.awaitRecord(FrameKind.message, length);
  }

  skipMessage(): void {
    this.streak = 0;
    this.ring.skip();
  }

  receive(all: boolean): void {
    const { ring, sink, block } = this;
    // Looking for a second record can be a cache miss, which would delay the reply to the first.
    for (
      let left = ring.wasIdle && !all ? 1 : MAX_BATCH, at;
      left > 0 && (at = ring.next()) !== -1;
      left--
    ) {
      const { kind, length } = ring;
      if (kind !== FrameKind.credit) this.streak = 0;
      if (kind !== FrameKind.returned || length !== 4) sink.onFrame(kind, block, at, length);
      else sink.onPiecesReturned(block.view.getUint32(at, true));
    }
    ring.acknowledge();
  }

  trim(): boolean {
    return this.ring.trim();
  }

  close(): void {
    this.ring.close();
  }
}
