import type { Duplex } from 'node:stream';
import { catchError, EMPTY, identity, Observable, type Subscriber, throwError } from 'rxjs';
import { DatError, type Link, type SocketAddress, type WaitOptions } from '../../dat/index.js';
import { markReported, peerError } from '../../runtime/peer-errors.js';
import { checkWaitOnly, Pending, rejection } from '../../runtime/pending.js';
import { absorbingPeerErrors, hasHandler, shareInContext } from '../../runtime/streams.js';
import { invalidParameter, readOptions } from '../../support/arguments.js';
import { consume, type ConsumeOptions } from './consumer.js';
import { type Payload, readPayload } from './copy.js';
import { drain } from './drain.js';
import { ChannelDuplex } from './duplex.js';
import type { Registration } from './memory.js';
import type { Outgoing } from './offers.js';
import { FLUSH } from './outbox.js';
import { RawChannel } from './raw.js';
import type { Message } from './reader.js';
import { ended, nextStep, receive, type ReceiveOptions } from './receives.js';
import type { Session } from './session.js';
import { Kind } from './wire.js';

/** A reliable, ordered, two-way stream of messages. It keeps the process alive until it is closed. */
export class Channel implements AsyncIterable<Message> {
  /**
   * The messages, to every subscriber; they queue while there is none. Credit is returned as each
   * is emitted, so a slow operator further on does not slow the sender: use `consume` for that.
   * It completes when the channel breaks too: `error` tells that from an orderly end.
   */
  readonly messages$: Observable<Message>;
  /** Resolves when the channel is over: `'disconnected'` after an orderly close by either side. */
  readonly closed: Promise<'disconnected' | 'broken'>;
  readonly link: Link;
  readonly local: SocketAddress;
  readonly remote: SocketAddress;
  /** @internal */
  readonly raw: RawChannel;
  /** @internal */
  readonly session: Session;
  private ending: Pending<void> | undefined = undefined;
  private stream: Duplex | undefined = undefined;

  /** @internal */
  constructor(session: Session) {
    const { endpoint } = session;
    this.session = session;
    const messages$ = (consume(session.inbox, identity, {}) as Observable<Message>).pipe(
      // A peer that dies must not be able to end a server through a plain subscription.
      catchError((error: unknown) => (error === session.error ? EMPTY : throwError(() => error))),
      shareInContext,
    );
    this.messages$ = this.publish(messages$, false);
    this.closed = session.closed;
    this.link = endpoint.link as Link;
    this.local = endpoint.local as SocketAddress;
    this.remote = endpoint.remote as SocketAddress;
    this.raw = new RawChannel(session);
  }

  /**
   * False once the channel is over, or its close has failed a send. Messages may still be waiting
   * to be read.
   */
  get isOpen(): boolean {
    const { isOpen, outbox } = this.session;
    if (!isOpen) outbox.revealRefusal();
    return isOpen;
  }

  /** What broke the channel, if anything has. */
  get error(): DatError | undefined {
    markReported(this.session.error);
    return this.session.error;
  }

  /** The longest message that both sides allow. */
  get maxMessageSize(): number {
    return this.session.outbox.maxMessageSize;
  }

  /** Bytes that were given to `send` or `trySend`, and have not left yet. */
  get bufferedAmount(): number {
    return this.session.outbox.bufferedAmount;
  }

  /**
   * Sends one message, waiting for as long as the peer's window is full. Leave the memory alone
   * until this resolves, which does not mean that it has arrived. Sends keep their call order.
   * A timeout or an abort withdraws a message that has not begun; else the error has `completion`.
   */
  send(payload: Payload, options?: WaitOptions): Promise<void> {
    try {
      payload = readPayload(payload);
      if (options !== undefined) options = checkWaitOnly('send', options);
      return this.session.outbox.send(payload, options);
    } catch (error) {
      return rejection(error);
    }
  }

  /**
   * Sends a copy, unless it would have to wait. After `false`, use `send` or await `flush()`. Once
   * the channel has closed it returns `false` too, and throws when you have been told of that.
   */
  trySend(payload: Payload): boolean {
    return this.session.outbox.trySend(readPayload(payload));
  }

  /** Resolves when all that was sent so far has left, and a refused `trySend` would succeed. */
  flush(options?: WaitOptions): Promise<void> {
    return this.awaitQueue('flush', options);
  }

  /** The next message. After the last it fails with `DAT_CONNECTION_EVENT_DISCONNECTED`. */
  receive(options?: ReceiveOptions): Promise<Message> {
    try {
      return receive(this.session, options);
    } catch (error) {
      return rejection(error);
    }
  }

  /** Leaving the loop leaves the channel open, and the other messages queued. */
  [Symbol.asyncIterator](): AsyncIterator<Message, undefined> {
    const { session } = this;
    return {
      next() {
        try {
          return nextStep(session);
        } catch (error) {
          return rejection(error);
        }
      },
    };
  }

  /**
   * On subscription, calls `handler` with each message and emits the results as they come. Credit
   * is returned when a call has finished, so a slow handler slows the sender. It fails if the
   * channel breaks.
   */
  consume<R>(
    handler: (messages: Message[]) => R,
    options: ConsumeOptions & { readonly batch: number },
  ): Observable<Awaited<R>>;
  consume<R>(
    handler: (message: Message) => R,
    options?: ConsumeOptions & { readonly batch?: undefined },
  ): Observable<Awaited<R>>;
  consume(handler: (input: never) => unknown, options: ConsumeOptions = {}): Observable<unknown> {
    return this.publish(consume(this.session.inbox, handler, options), true);
  }

  /**
   * Lets large messages leave from this memory, and arrive `into` it, with no extra copy. The peer
   * can read all of it until the registration or the channel closes. It cannot be transferred again.
   */
  register(memory: ArrayBufferView | ArrayBufferLike): Registration {
    return this.session.memory.register(memory, true);
  }

  /**
   * Like `register`, with new zeroed memory, which a peer on this host reads fastest of all. It
   * outlives the channel, and is freed only by its own `close()`.
   */
  allocate(size: number): Registration {
    return this.session.memory.allocate(size);
  }

  /**
   * Tells the peer that no more will be sent, once all earlier messages have. Receiving goes on.
   * A timeout or an abort ends only the wait.
   */
  end(options?: WaitOptions): Promise<void> {
    // Unlike a chain on the first call's promise, this wait is freed when it is given up.
    if (this.ending?.isSettled === false) return this.awaitQueue('end', options);
    return this.limited('end', options, () => {
      const { outbox } = this.session;
      if (this.ending !== undefined) return this.ending.promise;
      outbox.isRefusalKnown = true;
      if (outbox.refusal !== undefined) return rejection(outbox.refusal);
      outbox.refusal = peerError(ended('The channel has been ended, so it sends no more'));
      this.ending = Pending.watched();
      outbox.mark(Kind.end, this.ending);
      return this.ending.promise;
    });
  }

  /**
   * Drops unread messages, waits until the peer has all that was sent, and disconnects. It fails
   * if the channel breaks first; a timeout or an abort breaks it.
   */
  close(options?: WaitOptions): Promise<void> {
    const { session } = this;
    const start = (): Promise<void> => {
      session.close();
      return session.over.promise.then((error) => error && Promise.reject(error));
    };
    return this.limited('close', options === undefined ? {} : options, start, (error) => {
      if (error.code === 'DAT_ABORT' && !session.isClosing) this.abort();
      else session.fail(error);
      markReported(session.error);
    });
  }

  /** Breaks the channel at once. Messages that have not been read, by either side, may be lost. */
  abort(): void {
    const { session } = this;
    const error = new DatError('DAT_ABORT', 'The channel was aborted', { reason: 'broken' });
    session.finish(error);
    session.inbox.stop(session.error);
    session.outbox.isRefusalKnown = true;
    markReported(session.error);
  }

  /** @internal Resolves when nothing is subscribed to the messages. */
  consumed(): Promise<void> {
    return new Promise((resolve) => this.session.inbox.whenDetached(resolve));
  }

  [Symbol.dispose](): void {
    this.abort();
  }

  /**
   * Closes, but gives up after 10 s in which the peer has taken nothing. It throws only if messages
   * were lost, and you have not been told of the break.
   */
  [Symbol.asyncDispose](): Promise<void> {
    return drain(this.session);
  }

  /**
   * The channel as a stream of bytes, for `stream.pipeline`; always the same one. As on a socket,
   * writing ends when reading has, unless `allowHalfOpen`. Destroying it early aborts the channel.
   */
  duplex(options: { readonly allowHalfOpen?: boolean } = {}): Duplex {
    const { allowHalfOpen } = readOptions('duplex', options, ['allowHalfOpen']);
    if (allowHalfOpen !== undefined && typeof allowHalfOpen !== 'boolean') {
      throw invalidParameter('allowHalfOpen', 'true or false', allowHalfOpen);
    }
    const stream = (this.stream ??= new ChannelDuplex(this));
    stream.allowHalfOpen = allowHalfOpen ?? stream.allowHalfOpen;
    return stream;
  }

  /** Makes a stream of the messages public, and notes when its end tells the application of ours. */
  private publish<T>(source: Observable<T>, failsOnBreak: boolean): Observable<T> {
    const { session } = this;
    const noteEnd = (subscriber: Subscriber<T>): void => {
      if (!session.inbox.isExhausted) return;
      if (failsOnBreak && session.error !== undefined) {
        if (hasHandler(subscriber, 'error')) markReported(session.error);
      } else if (hasHandler(subscriber, 'complete') && !session.closed.isObserved) {
        session.outbox.revealRefusal();
      }
    };
    return new Observable<T>((subscriber) => {
      subscriber.add(() => noteEnd(subscriber));
      return source.subscribe(subscriber);
    }).pipe(absorbingPeerErrors);
  }

  /** Waits behind all that is queued. */
  private awaitQueue(call: string, options: WaitOptions | undefined): Promise<void> {
    const { outbox } = this.session;
    let mark: Outgoing | undefined;
    const start = (): Promise<void> => {
      const { isOver, error } = this.session;
      // Otherwise a loop of `trySend` and `flush` would never end.
      outbox.revealRefusal();
      if (error !== undefined) return rejection(error);
      const pending: Pending<void> = Pending.watched();
      if (isOver) pending.resolve();
      else mark = outbox.mark(FLUSH, pending);
      return pending.promise;
    };
    return this.limited(call, options, start, () => mark && outbox.withdrawFlush(mark));
  }

  /** Starts something, and stops waiting for it when the caller's timeout or signal says so. */
  private limited(
    call: string,
    options: WaitOptions | undefined,
    start: () => Promise<void>,
    onGivingUp?: (error: DatError) => void,
  ): Promise<void> {
    if (options === undefined) return start();
    try {
      options = checkWaitOnly(call, options);
    } catch (error) {
      if (error instanceof DatError && error.code === 'DAT_ABORT') onGivingUp?.(error);
      return rejection(error);
    }
    const done: Pending<void> = Pending.watched();
    done.limit(`The ${call}`, options, (error) => {
      done.rejectExpired(error, this.session.breakWith);
      onGivingUp?.(error);
    });
    start().then(
      () => done.resolve(),
      (error: unknown) => done.rejectHandled(error as DatError),
    );
    return done.promise;
  }
}
