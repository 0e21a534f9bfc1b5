/**
 * A value that does not fit its frame goes by rendezvous, so that its receiver decides when it takes
 * memory. The values of a connection take turns, chunk by chunk, and other frames pass between chunks.
 *
 *     sender                                          receiver
 *       | -- Call, Result or Item, large: lengths -->  |
 *       | <----------------------------------- Fetch   |  once it has room
 *       | -- Chunk, and its bytes ------------------>  |  the encoding, which it then decodes
 *       | -- Chunk, and its bytes ------------------>  |  each array, into its final buffer
 */
import { lengthNow } from '../../support/arguments.js';
import { toDatError } from '../../support/errors.js';
import { WaitQueue } from '../../support/wait-queue.js';
import { DatError } from '../channel/index.js';
import type { FrameWriter } from './frame-writer.js';
import { checkHeap } from './heap-guard.js';
import type { HeldHandle } from './remote-memory.js';
import { IncomingValue, MAX_ENCODING, NONE, type OutgoingValue } from './values.js';
import { HEADER_SIZE, Kind, MAX_CHUNK, protocolError } from './wire.js';

export const OFFER_SIZE = HEADER_SIZE + 8;
/** A queue of values fetches no more while it holds this many bytes. */
export const PREFETCH_BYTES = 1 << 24;

/** A position in the parts of a value. */
class Parts {
  private index = 0;
  private offset = 0;

  constructor(private readonly parts: readonly Uint8Array[]) {}

  get isDone(): boolean {
    return this.index === this.parts.length;
  }

  /** The bytes left in the present part. It is 0 or negative if that part has been detached. */
  get rest(): number {
    return lengthNow(this.parts[this.index]) - this.offset;
  }

  take(length: number): Uint8Array {
    const part = this.parts[this.index];
    const bytes = part.subarray(this.offset, (this.offset += length));
    if (this.offset < part.length) return bytes;
    this.index++;
    this.offset = 0;
    return bytes;
  }
}

/** The sender of a large value. */
export interface ValueOwner {
  readonly id: number;
  /** The value's arrays are no longer in use. With `error`, it could not be sent. */
  onSent(error?: DatError): void;
}

interface Offered {
  readonly owner: ValueOwner;
  readonly parts: Parts;
  isFetched: boolean;
}

export class LargeSender {
  /** By call id. A call has at most one in each direction. */
  private readonly offered = new Map<number, Offered>();
  private readonly turns = new WaitQueue<Offered>();
  private isSending = false;
  /** The chunk that the channel has now. */
  private moving: { readonly owner: ValueOwner; readonly sent: Promise<void> } | undefined =
    undefined;

  constructor(private readonly writer: FrameWriter) {}

  /** Returns the frame that offers the value, with room for its header. */
  offer(owner: ValueOwner, value: OutgoingValue): Uint8Array {
    const encoding = value.keep().frame.subarray(HEADER_SIZE);
    const parts = new Parts([encoding, ...(value.arrays ?? NONE)]);
    this.offered.set(owner.id, { owner, parts, isFetched: false });
    return new Uint8Array(Uint32Array.of(0, 0, encoding.length, value.size).buffer);
  }

  /** Sends no more of a call's value, if it has one. */
  withdraw(id: number): void {
    const offered = this.offered.size > 0 ? this.offered.get(id) : undefined;
    if (offered === undefined) return;
    this.offered.delete(id);
    this.turns.remove(offered);
  }

  /** If the channel is using the memory of `owner`'s value, returns a promise of the end of that. */
  chunkOf(owner: ValueOwner): Promise<void> | undefined {
    return this.moving?.owner === owner ? this.moving.sent : undefined;
  }

  onFetch(id: number): void {
    const offered = this.offered.get(id);
    if (offered === undefined) return;
    if (offered.isFetched) throw protocolError('a second fetch of a value');
    offered.isFetched = true;
    this.turns.push(offered);
    this.pump();
  }

  /** Call this when the writer is no longer blocked. */
  pump(): void {
    if (!this.isSending) void this.sendChunks();
  }

  close(): void {
    this.offered.clear();
    this.turns.clear();
  }

  private isWanted(offered: Offered): boolean {
    return this.offered.get(offered.owner.id) === offered;
  }

  private async sendChunks(): Promise<void> {
    this.isSending = true;
    while (this.turns.length > 0 && !this.writer.isBlocked) {
      const offered = this.turns.shift();
      const { owner, parts } = offered;
      const length = Math.min(parts.rest, MAX_CHUNK);
      if (length > 0) {
        this.moving = { owner, sent: this.writer.sendChunk(owner.id, parts.take(length)) };
        await this.moving.sent;
        this.moving = undefined;
        if (!this.isWanted(offered)) continue;
      }
      if (length > 0 && !parts.isDone) this.turns.push(offered);
      else {
        this.offered.delete(owner.id);
        owner.onSent(length > 0 ? undefined : detachedError());
      }
    }
    this.isSending = false;
  }
}

const detachedError = (): DatError =>
  new DatError(
    'DAT_INVALID_PARAMETER',
    'An array was transferred or shrunk before it had been sent',
  );

/** The receiver of a value. */
export interface Recipient {
  onValue(value: unknown, size: number): void;
  /** The value could not be read, which fails only its call. */
  onBadValue(error: DatError): void;
}

/** A large value that the peer has offered. */
export class Offer {
  private recipient: Recipient | undefined = undefined;
  private parts: Parts | undefined = undefined;
  /** Set while the encoding is arriving. */
  private encoding: Uint8Array | undefined = undefined;
  private value: unknown = undefined;

  constructor(
    private readonly receiver: LargeReceiver,
    readonly id: number,
    private readonly encodingLength: number,
    readonly size: number,
    private handles: readonly HeldHandle[],
  ) {}

  fetch(recipient: Recipient): void {
    this.recipient = recipient;
    this.receiver.writer.sendControl(Kind.fetch, this.id);
  }

  /** Returns where the next chunk belongs. */
  place(length: number): Uint8Array {
    if (this.recipient === undefined) throw protocolError('a chunk that was not asked for');
    this.parts ??= new Parts([(this.encoding = new Uint8Array(this.encodingLength))]);
    if (length > this.parts.rest) throw protocolError('a chunk that does not fit its value');
    return this.parts.take(length);
  }

  onChunk(): void {
    const recipient = this.recipient as Recipient;
    const encoding = this.parts?.isDone === true ? this.encoding : undefined;
    if (encoding !== undefined) checkHeap(encoding.length);
    try {
      if (encoding !== undefined) this.decode(encoding);
    } catch (error) {
      this.receiver.drop(this.id);
      recipient.onBadValue(toDatError('read a value', error));
      return;
    }
    if (this.parts?.isDone !== true) return;
    this.receiver.drop(this.id);
    recipient.onValue(this.value, this.size);
  }

  releaseHandles(): void {
    for (const held of this.handles) held.release();
    this.handles = NONE;
  }

  private decode({ buffer, length }: Uint8Array): void {
    const incoming = new IncomingValue(this.handles, this.size - length);
    this.value = incoming.decode(new DataView(buffer), 0, length);
    this.encoding = undefined;
    this.parts = new Parts(incoming.arrays ?? NONE);
  }
}

export class LargeReceiver {
  /** After a Chunk frame: the length of the next message. Otherwise 0. */
  chunkLength = 0;
  /** Where that message goes, unless its value has been dropped. */
  target: Uint8Array | undefined = undefined;
  private arriving: Offer | undefined = undefined;
  private readonly offers = new Map<number, Offer>();

  constructor(
    readonly writer: FrameWriter,
    private readonly maxSize: number,
  ) {}

  has(id: number): boolean {
    return this.offers.size > 0 && this.offers.has(id);
  }

  /** Takes over the caller's hold on `handles`. */
  onOffer(id: number, frame: DataView, handles: readonly HeldHandle[]): Offer {
    const encodingLength = frame.getUint32(HEADER_SIZE, true);
    const size = frame.getUint32(HEADER_SIZE + 4, true);
    if (encodingLength === 0 || encodingLength > Math.min(size, MAX_ENCODING)) {
      throw protocolError(`an encoding of ${encodingLength} bytes`);
    }
    if (size > this.maxSize) {
      throw protocolError(`a value of ${size} bytes, and maxMessageSize is ${this.maxSize}`);
    }
    const offer = new Offer(this, id, encodingLength, size, handles);
    this.offers.set(id, offer);
    return offer;
  }

  /** Forgets a call's value, if it has one. Chunks that are on their way are discarded. */
  drop(id: number): void {
    if (this.offers.size === 0) return;
    this.offers.get(id)?.releaseHandles();
    this.offers.delete(id);
  }

  onChunkFrame(id: number, length: number): void {
    if (length <= 0 || length > MAX_CHUNK) throw protocolError(`a chunk of ${length} bytes`);
    this.chunkLength = length;
    this.arriving = this.offers.get(id);
    this.target = this.arriving?.place(length);
  }

  onChunk(length: number): void {
    const { arriving } = this;
    if (length !== this.chunkLength) throw protocolError('a chunk of the wrong length');
    this.chunkLength = 0;
    this.arriving = this.target = undefined;
    if (arriving !== undefined && this.offers.get(arriving.id) === arriving) arriving.onChunk();
  }

  close(): void {
    this.offers.clear();
  }
}
