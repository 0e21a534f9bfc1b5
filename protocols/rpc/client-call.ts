/**
 * One call at the client. It is settled once its caller has an outcome. It keeps its id until the server
 * has ended it, which after a cancellation is later.
 */
import { markPeerError } from '../../runtime/peer-errors.js';
import type { DatError } from '../channel/index.js';
import type { Connection, ValueSink } from './connection.js';
import type { Offer, ValueOwner } from './large-values.js';
import { discard, localBuffering, type Overflow, OVERFLOWS, type Stream } from './source.js';
import type { StreamReceiver } from './stream-receiver.js';
import { type StreamOwner, StreamSender } from './stream-sender.js';
import type { Trace } from './tracing.js';
import { OutgoingValue } from './values.js';
import { Flag, Kind } from './wire.js';

export const enum Failure {
  /** The handler has failed, or the call could not be made, or has been cancelled. */
  final,
  /** The connection has ended, so the handler may or may not have run. */
  lost,
  timedOut,
  /** The server is closing, and has not called the handler. */
  notStarted,
}

/** Who has made a call. It learns the outcome exactly once. A stream's result is `undefined`. */
export interface Caller {
  /** The call has left the client's queue, for this connection. */
  onStart?(connection: Connection): void;
  resolve(result: unknown): void;
  reject(error: unknown, failure: Failure): void;
}

export class ClientCall implements ValueSink, ValueOwner, StreamOwner {
  id = 0;
  /** Set from when the call is sent until the server has ended it. */
  connection: Connection | undefined = undefined;
  isSettled = false;
  readonly hasStream: boolean;
  /** For a streamed input. */
  readonly sender: StreamSender | undefined;
  /** The connection of an earlier attempt, which is chosen only if no other has room. */
  avoided: Connection | undefined = undefined;
  trace: Trace | undefined = undefined;

  /** With `receiver`, the result is a stream. */
  constructor(
    readonly method: string,
    private input: OutgoingValue | Stream | undefined,
    private readonly caller: Caller,
    readonly receiver: StreamReceiver | undefined,
    private readonly overflow: Overflow | undefined,
  ) {
    const isValue = input instanceof OutgoingValue;
    this.sender = isValue ? undefined : new StreamSender(this, 0, localBuffering(overflow));
    this.hasStream = receiver !== undefined || !isValue;
  }

  /** Copies the input out of the codec's scratch buffer. Call this if the call has to wait. */
  keepInput(): void {
    if (this.input instanceof OutgoingValue) this.input.keep();
  }

  /** If it throws, it has sent nothing. */
  send(connection: Connection, id: number, methodIndex: number): void {
    const { input, receiver, overflow } = this;
    const argument = methodIndex | ((receiver?.window ?? 0) << 16);
    let flags = receiver === undefined ? 0 : Flag.streamsOutput;
    if (overflow !== undefined) flags |= (OVERFLOWS.indexOf(overflow) + 1) << Flag.overflowShift;
    this.id = id;
    if (this.sender === undefined) {
      connection.sendValue(Kind.call, flags, argument, input as OutgoingValue, this);
      this.input = undefined;
    } else connection.writer.sendControl(Kind.call, id, argument, flags | Flag.streamsInput);
    this.connection = connection;
    receiver?.open(connection.writer, id);
    this.sender?.open(connection);
    this.caller.onStart?.(connection);
  }

  /** Subscribes to a streamed input, even if the call has to wait, so that a hot one loses no item. */
  startInput(items: Stream): void {
    if (this.isSettled) discard(items);
    else this.sender?.source.start(items);
  }

  /** Fails the call here, and tells the server if that has it. */
  cancel(error: unknown, failure = Failure.final): void {
    if (this.isSettled) return;
    const flags = failure === Failure.timedOut ? Flag.timedOut : 0;
    this.connection?.writer.sendControl(Kind.cancel, this.id, 0, flags);
    this.fail(error, failure);
  }

  fail(error: unknown, failure: Failure): void {
    if (!this.settle()) return;
    this.trace?.reject(error);
    this.caller.reject(error, failure);
  }

  /** Ends a stream whose reader has left, which is no failure. */
  abandon(): void {
    if (!this.isSettled) this.connection?.writer.sendControl(Kind.cancel, this.id);
    this.onValue(undefined);
  }

  onValue(result: unknown): void {
    if (!this.settle()) return;
    this.trace?.resolve(result);
    this.caller.resolve(result);
  }

  onOffer(offer: Offer): void {
    offer.fetch(this);
  }

  onBadValue(error: DatError): void {
    this.cancel(markPeerError(error));
  }

  /** The large input has left. */
  onSent(error?: DatError): void {
    if (error !== undefined) this.cancel(error);
  }

  onStreamEnd(): void {
    this.connection?.writer.sendControl(Kind.end, this.id);
  }

  onStreamError(error: unknown): void {
    this.cancel(error);
  }

  /** Returns whether the call was unsettled. */
  private settle(): boolean {
    if (this.isSettled) return false;
    this.isSettled = true;
    this.input = undefined;
    this.connection?.dropValues(this.id);
    this.receiver?.close();
    this.sender?.stop();
    return true;
  }
}
