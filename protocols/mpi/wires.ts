/** The two ways to a rank: a channel, and for this rank itself a copy. */
import type { DatError } from '../../dat/index.js';
import { bytesOf } from '../../support/arguments.js';
import type { Channel } from '../channel/index.js';
import { violation } from './errors.js';
import { Head, Limit } from './format.js';
import type { Wire } from './outbound.js';
import type { Registrations } from './registrations.js';
import { copy, elementSize, type TypedArray, typeOf, viewOf } from './values.js';

/** What takes the messages of a wire; see `Inbound`. */
export interface Sink {
  place(head: DataView, at: number, length: number): TypedArray;
  landed(): void;
}

/** How many large bodies may be on their way in at once. */
const PIPELINE = 8;
/** Up to this many bytes, a loop costs less than the view that `set` needs. */
const SHORT = 128;

const ignore = (): undefined => undefined;

export class ChannelWire implements Wire {
  /** By type, the memory of the channel's packets. */
  private readonly packets: (TypedArray | undefined)[] = [];

  constructor(
    readonly channel: Channel,
    public sink: Sink,
    private readonly registrations: Registrations,
    /** Called with the error, unless the peer closed the channel. */
    private readonly onEnd: (error?: unknown) => void,
  ) {
    const into = (head: DataView, length: number): TypedArray => {
      const body = this.sink.place(head, 0, length);
      registrations.prepare(channel, body);
      return body;
    };
    const options = { into, headSize: Head.size, concurrency: PIPELINE };
    channel.raw
      .consume(this.takeSmall, () => this.sink.landed(), options)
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
    // The channel drops a message whose memory is detached in its queue. The peer would not notice
    // a missing eager one, so a short body is copied.
    const isShort = body.byteLength <= Limit.eager;
    const lead = new Uint8Array(Head.size + (isShort ? body.byteLength : 0));
    lead.set(bytesOf(head));
    if (isShort) lead.set(bytesOf(body), Head.size);
    else if (this.channel.raw.sendsInPlace) this.registrations.prepare(this.channel, body);
    this.channel.send(isShort ? lead : [lead, body]).then(sent, this.onRefused);
  }

  /** The end of the channel is reported by its stream, so this is for a body that it has dropped. */
  private readonly onRefused = (error: unknown): void => {
    if ((error as DatError).code === 'DAT_INVALID_PARAMETER') this.onEnd(error);
  };

  private put(body: TypedArray, at: number, length: number): void {
    const { view } = this.channel.raw;
    if (length <= SHORT && body instanceof Float64Array) {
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
    if (length < 0) throw violation('it sent a message with half a head');
    const body = sink.place(view, at, length);
    if (length <= SHORT && body instanceof Float64Array) {
      for (let i = 0; i < body.length; i++) body[i] = view.getFloat64(start + 8 * i, true);
    } else if (length > 0) copy(viewOf(typeOf(body), view.buffer, start, length), body);
    sink.landed();
  };
}

/** It delivers from inside the call. */
export class LoopbackWire implements Wire {
  constructor(private readonly sink: Sink) {}

  trySend(head: DataView, body: TypedArray): boolean {
    const place = this.sink.place(head, 0, body.byteLength);
    if (body.byteLength > 0) copy(body, place);
    this.sink.landed();
    return true;
  }

  send(head: DataView, body: TypedArray, sent?: () => void): void {
    this.trySend(head, body);
    sent?.();
  }
}
