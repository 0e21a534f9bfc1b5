/** The two transports: a channel to another rank, and a direct copy to this rank itself. */
import type { DatError } from '../../dat/index.js';
import { bytesOf } from '../../support/arguments.js';
import type { Channel } from '../channel/index.js';
import { protocolViolation } from './errors.js';
import { Head, Limit } from './format.js';
import type { Wire } from './outbound.js';
import type { RegistrationCache } from './registration-cache.js';
import { copy, elementSize, type TypedArray, typeOf, viewOf } from './values.js';

/** The consumer of a wire's incoming messages: `Inbound`, or the handshake before it. */
export interface Sink {
  /** Handles the head at offset `at`, and returns the array for its body of `length` bytes. */
  place(head: DataView, at: number, length: number): TypedArray;
  /** Called when the oldest outstanding array from `place` has been filled. */
  arrived(): void;
}

/** How many long bodies may be arriving at once. */
const PIPELINE = 8;
/** Up to this many bytes, a copy loop is cheaper than making the view that `set` needs. */
const MAX_LOOP_COPY = 128;

const ignore = (): undefined => undefined;

/** Sends and receives MPI messages over the channel to one other rank. */
export class ChannelWire implements Wire {
  /** Typed views of the channel's outgoing packet buffers, indexed by type code. */
  private readonly packets: (TypedArray | undefined)[] = [];

  constructor(
    readonly channel: Channel,
    public sink: Sink,
    private readonly registrations: RegistrationCache,
    /** Called when the channel ends: with no error if the peer closed it. */
    private readonly onEnd: (error?: unknown) => void,
  ) {
    const into = (head: DataView, length: number): TypedArray => {
      const body = this.sink.place(head, 0, length);
      registrations.prepare(channel, body);
      return body;
    };
    const options = { into, headSize: Head.size, concurrency: PIPELINE };
    channel.raw
      .consume(this.takeSmall, () => this.sink.arrived(), options)
      .subscribe({ error: onEnd, complete: onEnd });
  }

  trySend(head: DataView, body: TypedArray): boolean {
    const { raw } = this.channel;
    const length = body.byteLength;
    const at = raw.reserve(Head.size + length);
    if (at === -1) return false;
    const { view } = raw;
    for (let i = 0; i < (Head.size as number); i += 4) {
      view.setInt32(at + i, head.getInt32(i, true), true);
    }
    if (length > 0) this.put(body, at + Head.size, length);
    raw.commit();
    return true;
  }

  send(head: DataView, body: TypedArray, sent: () => void = ignore): void {
    if (this.trySend(head, body)) {
      sent();
      return;
    }
    // The channel drops a queued message whose buffer is detached. The peer could not detect a
    // missing eager message, so a short body is copied.
    const isShort = body.byteLength <= Limit.eager;
    const prefix = new Uint8Array(Head.size + (isShort ? body.byteLength : 0));
    prefix.set(bytesOf(head));
    if (isShort) prefix.set(bytesOf(body), Head.size);
    else if (this.channel.raw.sendsInPlace) this.registrations.prepare(this.channel, body);
    this.channel.send(isShort ? prefix : [prefix, body]).then(sent, this.onRefused);
  }

  /**
   * Ends the wire if the channel dropped a send because its body was detached. Any other rejection
   * means that the channel has ended, which the subscription reports.
   */
  private readonly onRefused = (error: unknown): void => {
    if ((error as DatError).code === 'DAT_INVALID_PARAMETER') this.onEnd(error);
  };

  private put(body: TypedArray, at: number, length: number): void {
    const { view } = this.channel.raw;
    if (length <= MAX_LOOP_COPY && body instanceof Float64Array) {
      for (let i = 0; i < body.length; i++) view.setFloat64(at + 8 * i, body[i], true);
      return;
    }
    const type = typeOf(body);
    const packets = (this.packets[type] ??= viewOf(type, view.buffer, 0, view.byteLength & ~7));
    (packets as Uint8Array).set(body as Uint8Array, at / elementSize(type));
  }

  private readonly takeSmall = (view: DataView, at: number, size: number): void => {
    const { sink } = this;
    const start = at + Head.size;
    const length = size - Head.size;
    if (length < 0) throw protocolViolation('it sent a message with half a head');
    const body = sink.place(view, at, length);
    if (length <= MAX_LOOP_COPY && body instanceof Float64Array) {
      for (let i = 0; i < body.length; i++) body[i] = view.getFloat64(start + 8 * i, true);
    } else if (length > 0) copy(viewOf(typeOf(body), view.buffer, start, length), body);
    sink.arrived();
  };
}

/** Sends to this rank itself. The message is delivered before the call returns. */
export class LoopbackWire implements Wire {
  constructor(private readonly sink: Sink) {}

  trySend(head: DataView, body: TypedArray): boolean {
    const place = this.sink.place(head, 0, body.byteLength);
    if (body.byteLength > 0) copy(body, place);
    this.sink.arrived();
    return true;
  }

  send(head: DataView, body: TypedArray, sent?: () => void): void {
    this.trySend(head, body);
    sent?.();
  }
}
