/** Whatever takes messages from the inbox, and the choice of their buffers. */
import type { AsyncResource } from 'node:async_hooks';
import { DatError } from '../../dat/index.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import {
  checkBoolean,
  checkInteger,
  checkView,
  invalidParameter,
} from '../../support/arguments.js';
import { LEAD_SIZE, type BorrowedBuffer } from '../messaging/index.js';

export interface Message {
  /** 8-byte aligned, unless it is in memory of yours. */
  readonly data: Uint8Array;
}

/**
 * Returns the buffer for a message's body, before the body is transferred, or `undefined` to let
 * the channel allocate one. `head` is the first `headSize` bytes, and is valid only during the
 * call. `length` is that of the body.
 */
export type Placer = (head: DataView, length: number) => ArrayBufferView | undefined;

/** Where messages are put. By default each is in memory that is yours to keep. */
export interface PlacementOptions {
  readonly into?: Placer;
  /** How many leading bytes, up to 64, `into` sees as `head`. They are left out of `data`. */
  readonly headSize?: number;
  /**
   * Delivers `data` in a buffer of the channel's, which saves a copy. It is then valid only until
   * the handler has finished or, with `receive`, until the next `receive`.
   */
  readonly borrow?: boolean;
}

/** `PlacementOptions` after checking, with their defaults. */
export interface Placement {
  readonly into: Placer | ArrayBufferView | undefined;
  readonly headSize: number;
  readonly borrow: boolean;
}

export const KEEP: Placement = { into: undefined, headSize: 0, borrow: false };

export function checkPlacement(into: Placement['into'], headSize = 0, borrow = false): Placement {
  if (into !== undefined && typeof into !== 'function' && !ArrayBuffer.isView(into)) {
    throw invalidParameter('into', 'a typed array or a function', into);
  }
  if (typeof into === 'object') checkView('into', into);
  checkInteger('headSize', headSize, 0, typeof into === 'function' ? LEAD_SIZE : 0);
  checkBoolean('borrow', borrow);
  return { into, headSize, borrow };
}

/** A posted receive, which takes one message, or a subscriber, which takes many. */
export interface Reader {
  readonly placement: Placement;
  /** How many more messages it can take now. */
  readonly capacity: number;
  /** Whether it has been cancelled or unsubscribed. */
  isCancelled: boolean;
  /**
   * Delivers a message. When the reader is done with it, it must return `cost` bytes of credit, and
   * release `borrowed`, the channel's buffer that the message is in.
   */
  take(message: Message, cost: number, borrowed: BorrowedBuffer | undefined): void;
  /** Called when no more messages will come. `error` is `undefined` after an orderly end. */
  end(error: DatError | undefined): void;
  /** Called when `into` throws or the message does not fit. The next reader gets the message. */
  fail(error: unknown): void;
}

export interface Subscription extends Reader {
  /** The async context in which it subscribed, and in which it is called. */
  readonly context: AsyncResource;
  /** Called when no more messages can be delivered for now. */
  flushBatch(): void;
}

/** Resolves a reader's `into` to the buffer for one message. */
export class BufferChooser {
  private readonly head = new Uint8Array(new ArrayBuffer(LEAD_SIZE));
  private headView = new DataView(this.head.buffer, 0, 0);

  /**
   * `breakWith` gets any unhandled length error: the peer chooses the lengths, and must not be able
   * to end the process.
   */
  constructor(private readonly breakWith: (error: DatError) => void) {}

  /**
   * Returns the buffer for the body of a message of `length` bytes that starts at `at` in `source`,
   * or `undefined` if the reader leaves the choice to the channel.
   */
  bufferFor(
    { into, headSize }: Placement,
    source: Uint8Array,
    at: number,
    length: number,
  ): Uint8Array | undefined {
    const bodyLength = length - headSize;
    if (bodyLength < 0) {
      const message = `A message of ${length} bytes is shorter than headSize, ${headSize}`;
      throw this.lengthError(message);
    }
    const target =
      typeof into === 'function' ? into(this.copyHead(source, at, headSize), bodyLength) : into;
    if (target === undefined) return undefined;
    checkView('into', target);
    if (target.byteLength < bodyLength) {
      const message = `A message of ${bodyLength} bytes does not fit into ${target.byteLength}`;
      throw this.lengthError(`${message}; it is kept for the next receive`);
    }
    const fits = target.byteLength === bodyLength && bodyLength > 0;
    if (fits && target instanceof Uint8Array) return target;
    return new Uint8Array(target.buffer, target.byteOffset, bodyLength);
  }

  private lengthError(message: string): DatError {
    return markPeerError(new DatError('DAT_LENGTH_ERROR', message), this.breakWith);
  }

  private copyHead(source: Uint8Array, at: number, size: number): DataView {
    const { head } = this;
    for (let i = 0; i < size; i++) head[i] = source[at + i];
    if (this.headView.byteLength !== size) this.headView = new DataView(head.buffer, 0, size);
    return this.headView;
  }
}
