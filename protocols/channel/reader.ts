/** What those who take messages have in common. */
import type { AsyncResource } from 'node:async_hooks';
import { DatError } from '../../dat/index.js';
import { peerError } from '../../runtime/peer-errors.js';
import { checkInteger, checkView, invalidParameter } from '../../support/arguments.js';
import type { Loan } from './packet-reader.js';
import { LEAD_SIZE } from './wire.js';

export interface Message {
  /** 8-byte aligned, unless it is in memory of yours. */
  readonly data: Uint8Array;
}

/**
 * Chooses where a message goes, before its body moves. `head` is valid only during the call, and
 * `length` is that of the body. With `undefined` the channel finds the memory.
 */
export type Placer = (head: DataView, length: number) => ArrayBufferView | undefined;

/** Where messages are put. By default each is in memory that is yours to keep. */
export interface PlacementOptions {
  readonly into?: Placer;
  /** How many leading bytes, up to 64, `into` sees as `head`. They are left out of `data`. */
  readonly headSize?: number;
  /**
   * Saves a copy, but `data` is then valid only until the handler has finished or, with `receive`,
   * until the next one.
   */
  readonly borrow?: boolean;
}

/** Takes a small message where it lies, for the duration of the call. */
export type SmallHandler = (view: DataView, at: number, length: number) => void;

export abstract class Reader {
  readonly into: Placer | ArrayBufferView | undefined;
  readonly headSize: number;
  readonly borrow: boolean;
  onSmall: SmallHandler | undefined = undefined;
  /** For a stream: the async context in which it subscribed, and in which it is called. */
  context: AsyncResource | undefined = undefined;
  /** How many more messages it can take now. */
  room = 1;
  /** Whether it has been cancelled or unsubscribed. */
  isWithdrawn = false;

  constructor(options: Omit<PlacementOptions, 'into'> & { readonly into?: Reader['into'] }) {
    const { into, headSize, borrow = false } = options;
    if (into !== undefined && typeof into !== 'function' && !ArrayBuffer.isView(into)) {
      throw invalidParameter('into', 'a typed array or a function', into);
    }
    if (typeof into === 'object') checkView('into', into);
    if (headSize !== undefined) {
      checkInteger('headSize', headSize, 0, typeof into === 'function' ? LEAD_SIZE : 0);
    }
    if (typeof borrow !== 'boolean') throw invalidParameter('borrow', 'true or false', borrow);
    this.into = into;
    this.headSize = headSize ?? 0;
    this.borrow = borrow;
  }

  /** The reader must return the credit, and release the loan, when it is done with the message. */
  abstract take(message: Message, cost: number, loan: Loan | undefined): void;
  /** No more will come: after an orderly end, with no error. */
  abstract end(error: DatError | undefined): void;
  /** Its `into` has failed. The message stays for the next reader. */
  abstract fail(error: unknown): void;

  /** No more have come for now. */
  pause(): void {
    // Only a reader of batches cares.
  }
}

/** Asks readers where a message should go. */
export class Placement {
  private readonly head = new Uint8Array(new ArrayBuffer(LEAD_SIZE));
  private headView = new DataView(this.head.buffer, 0, 0);

  /** `breakWith` takes a misfit that nobody handles: the peer chose the message's length. */
  constructor(private readonly breakWith: (error: DatError) => void) {}

  /** The place for the body of the message whose first bytes are at `at`, if the reader has one. */
  ask(reader: Reader, source: Uint8Array, at: number, length: number): Uint8Array | undefined {
    const { into, headSize } = reader;
    const bodyLength = length - headSize;
    if (bodyLength < 0) {
      const message = `A message of ${length} bytes is shorter than headSize, ${headSize}`;
      throw this.misfit(message);
    }
    const target =
      typeof into === 'function' ? into(this.show(source, at, headSize), bodyLength) : into;
    if (target === undefined) return undefined;
    checkView('into', target);
    if (target.byteLength < bodyLength) {
      const message = `A message of ${bodyLength} bytes does not fit into ${target.byteLength}`;
      throw this.misfit(`${message}; it is kept for the next receive`);
    }
    const fits = target.byteLength === bodyLength && bodyLength > 0;
    if (fits && target instanceof Uint8Array) return target;
    return new Uint8Array(target.buffer, target.byteOffset, bodyLength);
  }

  private misfit(message: string): DatError {
    return peerError(new DatError('DAT_LENGTH_ERROR', message), this.breakWith);
  }

  private show(source: Uint8Array, at: number, size: number): DataView {
    const { head } = this;
    for (let i = 0; i < size; i++) head[i] = source[at + i];
    if (this.headView.byteLength !== size) this.headView = new DataView(head.buffer, 0, size);
    return this.headView;
  }
}
