import type { LoopRef } from '../../runtime/loop-ref.js';
import type { DatError } from '../channel/index.js';
import type { ValueSink } from './connection.js';
import type { FrameWriter } from './frame-writer.js';
import { ItemQueue } from './item-queue.js';
import { type Offer, PREFETCH_BYTES } from './large-values.js';
import { Kind, protocolError } from './wire.js';

export const DEFAULT_WINDOW = 64;

/**
 * Queues a stream's items, and returns their credit as the reader takes them, a quarter of the window at
 * a time.
 */
export class StreamReceiver implements ValueSink {
  readonly queue: ItemQueue;
  /** Set while the call is running. */
  private writer: FrameWriter | undefined = undefined;
  private id = 0;
  /** How many more items the peer may send. */
  private credit: number;
  private taken = 0;
  /** A large item that waits for room in the queue. */
  private offer: Offer | undefined = undefined;

  constructor(
    ref: LoopRef,
    readonly window: number,
    readonly onBadValue: (error: DatError) => void,
  ) {
    this.queue = new ItemQueue(ref, () => this.onTaken());
    this.credit = window;
  }

  /** The caller tells the peer of the window. */
  open(writer: FrameWriter, id: number): void {
    this.writer = writer;
    this.id = id;
  }

  /** The call has ended, and its id may be reused. */
  close(): void {
    this.writer = this.offer = undefined;
  }

  onValue(value: unknown, size: number): void {
    if (this.credit-- === 0) throw protocolError('an item for which it had no credit');
    this.queue.push(value, size);
  }

  onOffer(offer: Offer): void {
    if (this.queue.bytes < PREFETCH_BYTES) offer.fetch(this);
    else this.offer = offer;
  }

  private onTaken(): void {
    const { offer } = this;
    this.offer = undefined;
    if (offer !== undefined) this.onOffer(offer);
    if (++this.taken < this.window >> 2) return;
    this.writer?.sendControl(Kind.credit, this.id, this.taken);
    this.credit += this.taken;
    this.taken = 0;
  }
}
