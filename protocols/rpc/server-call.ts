/**
 * One call at the server. The client's id and credit stay in use until the last frame, which is sent
 * only once the handler has settled: cancelling cannot make more handlers run at once. An iterator is
 * not waited for, since one that is idle would keep its place for ever.
 *
 *     arriving --input--> queued --its turn--> running --settled--> answering --last frame--> ended
 *
 * A call that has a stream, in either direction, is not queued.
 */
import type { Observable } from 'rxjs';
import type { SocketAddress } from '../../dat/index.js';
import type { LoopRef } from '../../runtime/loop-ref.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { isPromise } from '../../runtime/pending.js';
import { DatError } from '../channel/index.js';
import type { CallQueue } from './call-queue.js';
import type { Connection, ValueSink } from './connection.js';
import { type Feed, iterateFeed, observeFeed } from './item-queue.js';
import type { Offer, ValueOwner } from './large-values.js';
import { describeError } from './remote-errors.js';
import type { Method } from './service.js';
import { type Buffering, discard, isStream, OVERFLOWS } from './source.js';
import { DEFAULT_WINDOW, StreamReceiver } from './stream-receiver.js';
import { type StreamOwner, StreamSender } from './stream-sender.js';
import { HANDLERS, isTraced, trace, type Trace } from './tracing.js';
import type { CallContext } from './types.js';
import { OutgoingValue } from './values.js';
import { addCredit, Flag, Kind, protocolError, setHeader } from './wire.js';

const enum State {
  arriving,
  queued,
  running,
  answering,
  ended,
}

/** What a call needs from its server. */
export interface CallServer {
  readonly loopRef: LoopRef;
  readonly buffering: Buffering;
  readonly sendStacks: boolean;
  readonly queue: CallQueue;
}

/** What a call needs from its connection. */
export interface CallConnection extends Connection {
  readonly server: CallServer;
  /** Fetches a large input once the inputs that wait for a handler leave room. */
  fetchInput(call: ServerCall, offer: Offer): void;
  /** A large input is no longer waiting. */
  releaseInput(call: ServerCall): void;
  onCallEnd(call: ServerCall): void;
}

/** An `AbortController` costs as much as a whole call, so one is made only for a handler that asks. */
class Context implements CallContext {
  readonly #call: ServerCall;

  constructor(
    call: ServerCall,
    readonly peer: SocketAddress,
  ) {
    this.#call = call;
  }

  get signal(): AbortSignal {
    return this.#call.signal;
  }
}

export class ServerCall implements ValueSink, ValueOwner, StreamOwner {
  readonly hasStream: boolean;
  /** For a streamed input and a streamed result. */
  receiver: StreamReceiver | undefined = undefined;
  sender: StreamSender | undefined = undefined;
  private state = State.arriving;
  private input: unknown = undefined;
  private hasLargeInput = false;
  private heldResult: { pump(): void } | undefined = undefined;
  private controller: AbortController | undefined = undefined;
  /** Why the caller no longer wants an answer, if so. */
  private cancellation: DatError | undefined = undefined;
  private trace: Trace | undefined = undefined;

  constructor(
    private readonly connection: CallConnection,
    readonly id: number,
    private readonly method: Method,
    private readonly flags: number,
    private window: number,
  ) {
    this.hasStream = (flags & (Flag.streamsInput | Flag.streamsOutput)) !== 0;
  }

  get signal(): AbortSignal {
    this.controller ??= new AbortController();
    if (this.cancellation !== undefined) this.controller.abort(this.cancellation);
    return this.controller.signal;
  }

  /** Starts a call whose input is a stream. The handler gets an Observable that can be iterated too. */
  openInput(): void {
    const { connection, id } = this;
    const onBadItem = (error: DatError): void => this.cancel(error);
    const receiver = new StreamReceiver(connection.server.loopRef, DEFAULT_WINDOW, onBadItem);
    const open = (): Feed => ({ queue: receiver.queue, cancel: () => undefined });
    const items$: Observable<unknown> = observeFeed(open);
    this.receiver = receiver;
    receiver.open(connection.writer, id);
    connection.writer.sendControl(Kind.credit, id, DEFAULT_WINDOW);
    this.onValue(Object.assign(items$, { [Symbol.asyncIterator]: () => iterateFeed(open) }));
  }

  onInputEnd(): void {
    if (this.connection.isReceiving(this.id)) throw protocolError('an end before its value');
    this.receiver?.close();
    this.receiver?.queue.end();
    this.receiver = undefined;
  }

  /** Credit may come before the handler has returned its stream. */
  onCredit(items: number): void {
    if (this.sender === undefined) this.window = addCredit(this.window, items);
    else this.sender.onCredit(items);
  }

  onOffer(offer: Offer): void {
    this.hasLargeInput = true;
    this.connection.fetchInput(this, offer);
  }

  onValue(input: unknown): void {
    this.input = input;
    this.state = State.queued;
    if (this.hasStream) this.run();
    else this.connection.server.queue.add(this);
  }

  onBadValue(error: DatError): void {
    this.fail(error);
  }

  run(): void {
    const { input, connection } = this;
    this.state = State.running;
    this.input = undefined;
    if (this.hasLargeInput) connection.releaseInput(this);
    if (isTraced(HANDLERS)) this.runTraced(input);
    else this.invoke(input);
  }

  /** Tells the handler, if it has started, and ends the call as soon as that has settled. */
  cancel(reason: DatError): void {
    if (this.state === State.ended || this.cancellation !== undefined) return;
    this.cancellation = markPeerError(reason);
    if (this.state === State.queued) this.connection.server.queue.remove(this);
    if (this.state === State.running) this.stopStreams(reason);
    else this.fail(reason);
    this.controller?.abort(reason);
  }

  /** Sends the last frame. */
  fail(error: unknown, flags = 0): void {
    const { connection } = this;
    const record = describeError(error, connection.server.sendStacks);
    if (this.state === State.ended) return;
    const { frame } = new OutgoingValue(record);
    setHeader(frame, Kind.error, flags, this.id, 0);
    connection.writer.send(frame);
    this.trace?.reject(error);
    this.end();
  }

  /** The large result has left. */
  onSent(error?: DatError): void {
    if (error === undefined) this.onStreamEnd();
    else this.fail(error);
  }

  onStreamEnd(): void {
    this.connection.writer.sendControl(Kind.end, this.id);
    this.trace?.resolve(undefined);
    this.end();
  }

  onStreamError(error: unknown): void {
    this.fail(error);
  }

  private runTraced(input: unknown): void {
    const message = { method: this.method.name, input, peer: this.connection.channel.remote };
    trace(HANDLERS, message, (started) => {
      this.trace = started;
      this.invoke(input);
    });
  }

  private invoke(input: unknown): void {
    let result: unknown;
    try {
      result = this.method.handler(input, new Context(this, this.connection.channel.remote));
      if (isPromise(result)) {
        this.awaitResult(result);
        return;
      }
    } catch (error) {
      this.onRejected(error);
      return;
    }
    this.onFulfilled(result);
  }

  private awaitResult(result: Promise<unknown>): void {
    Promise.resolve(result).then(
      (value) => this.onFulfilled(value),
      (error: unknown) => this.onRejected(error),
    );
  }

  private onFulfilled(result: unknown): void {
    this.state = State.answering;
    try {
      if (this.cancellation !== undefined) {
        discard(result);
        this.fail(this.cancellation);
      } else if ((this.flags & Flag.streamsOutput) !== 0) this.sendItems(result);
      else this.sendResult(result);
    } catch (error) {
      this.fail(error);
    }
    if (!this.hasStream) this.connection.server.queue.onSettled();
  }

  private onRejected(error: unknown): void {
    this.state = State.answering;
    this.fail(error);
    if (!this.hasStream) this.connection.server.queue.onSettled();
  }

  private sendResult(result: unknown): void {
    if (isStream(result)) {
      const message = `'${this.method.name}' returns a stream; use stream or stream$, and not call`;
      discard(result);
      throw new DatError('DAT_INVALID_PARAMETER', message);
    }
    const value = new OutgoingValue(result);
    // A getter in the result may have closed the server.
    if (this.state === State.ended) return;
    // Each handle takes a frame, so a result that has some could overfill the writer's backlog.
    if (value.handles === undefined || !this.connection.writer.isBlocked)
      this.sendEncoded(value, result);
    else this.sendWhenDrained(value.keep(), result);
  }

  private sendEncoded(value: OutgoingValue, result: unknown): void {
    this.connection.sendValue(Kind.result, 0, 0, value, this);
    this.trace?.resolve(result);
    if (!value.isLarge) this.end();
  }

  private sendWhenDrained(value: OutgoingValue, result: unknown): void {
    const pump = (): void => {
      try {
        this.sendEncoded(value, result);
      } catch (error) {
        this.fail(error);
      }
    };
    this.connection.blockedSenders.add((this.heldResult = { pump }));
  }

  /** A result that is not a stream is its only item. */
  private sendItems(result: unknown): void {
    const { connection } = this;
    const { buffering } = connection.server;
    const choice = (this.flags >> Flag.overflowShift) & 3;
    const overflow = choice === 0 ? buffering.overflow : OVERFLOWS[choice - 1];
    this.sender = new StreamSender(this, this.window, { ...buffering, overflow });
    this.sender.open(connection);
    this.sender.source.start(isStream(result) ? result : [result]);
  }

  private stopStreams(inputError: DatError): void {
    const { receiver } = this;
    this.receiver = undefined;
    this.connection.dropValues(this.id);
    receiver?.close();
    if (this.cancellation === undefined) receiver?.queue.fail(inputError);
    else receiver?.queue.abort(inputError);
    this.sender?.stop();
  }

  private end(): void {
    this.state = State.ended;
    if (this.hasLargeInput) this.connection.releaseInput(this);
    if (this.heldResult !== undefined) this.connection.blockedSenders.delete(this.heldResult);
    this.connection.onCallEnd(this);
    if (this.hasStream) this.stopStreams(this.cancellation ?? endedError);
    else this.connection.dropValues(this.id);
  }
}

const endedError = markPeerError(new DatError('DAT_ABORT', 'The call has ended before its input'));
