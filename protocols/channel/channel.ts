import type { Duplex } from 'node:stream';
import { inspect, type InspectOptions } from 'node:util';
import { catchError, EMPTY, identity, Observable, type Subscriber, throwError } from 'rxjs';
import {
  DatError,
  type Link,
  type RemoteSegment,
  type SocketAddress,
  type WaitOptions,
} from '../../dat/index.js';
import { markReported } from '../../runtime/peer-errors.js';
import { checkWaitOnly, Pending, rejection } from '../../runtime/pending.js';
import { handlingPeerErrors, hasHandler, shareInContext } from '../../runtime/streams.js';
import { checkBoolean, readOptions } from '../../support/arguments.js';
import { disconnectedError } from '../../support/errors.js';
import { printState } from '../../support/print-state.js';
import { checkAccess, type ExposeOptions } from '../common/memory-access.js';
import {
  type ExposedMemory,
  FLUSH,
  FrameKind,
  type Outgoing,
  type Payload,
  type Registration,
  type Session,
  snapshotPayload,
} from '../messaging/index.js';
import { finishUnlessStalled } from './async-dispose.js';
import { consume, type ConsumeOptions } from './consumer.js';
import { ChannelDuplex } from './duplex.js';
import { Inbox } from './inbox.js';
import { read, type ReadOptions, write, type WriteOptions } from './one-sided.js';
import type { Message } from './reader.js';
import { receive, receiveNext, type ReceiveOptions } from './receives.js';

/** What a channel has carried. */
export interface ChannelCounters {
  /** The messages that have begun to leave. */
  readonly messagesSent: number;
  readonly bytesSent: number;
  /** The messages that have begun to arrive, whether or not they have been taken. */
  readonly messagesReceived: number;
  readonly bytesReceived: number;
  /** The bytes that this side's `read` and `write` have moved. */
  readonly bytesRead: number;
  readonly bytesWritten: number;
}

/**
 * A reliable, ordered, two-way stream of messages over one endpoint, like a `SOCK_SEQPACKET`
 * socket. It keeps the process alive until it is closed, unless `unref()` is called.
 */
export class Channel implements AsyncIterable<Message> {
  /**
   * Emits each message to every subscriber; messages queue while there is none. Credit is returned
   * as each is emitted, so a slow downstream operator does not slow the sender: use `consume` for
   * that. The stream also completes when the channel breaks: `error` distinguishes a break from an
   * orderly end.
   */
  readonly messages$: Observable<Message>;
  /**
   * Resolves when the connection has ended: `'disconnected'` after an orderly close by either side.
   */
  readonly closed: Promise<'disconnected' | 'broken'>;
  /** What carries the connection. */
  readonly link: Link;
  /** As from `getsockname` or `rdma_get_local_addr`. */
  readonly local: SocketAddress;
  /** As from `getpeername` or `rdma_get_peer_addr`. */
  readonly remote: SocketAddress;
  /** @internal */
  readonly inbox: Inbox;
  /** @internal */
  readonly session: Session;
  /** The result of the first `end()`, which later calls share. */
  private pendingEnd: Pending<void> | undefined = undefined;
  private stream: Duplex | undefined = undefined;

  /** @internal */
  constructor(session: Session) {
    const { endpoint } = session;
    this.session = session;
    this.inbox = session.handler = new Inbox(session);
    const messages$ = (consume(this.inbox, identity, {}) as Observable<Message>).pipe(
      // A peer that dies must not be able to end a server through a plain subscription.
      catchError((error: unknown) => (error === session.error ? EMPTY : throwError(() => error))),
      shareInContext,
    );
    this.messages$ = this.publicStream(messages$, false);
    this.closed = session.closed;
    this.link = endpoint.link as Link;
    this.local = endpoint.local as SocketAddress;
    this.remote = endpoint.remote as SocketAddress;
  }

  /**
   * False once the connection has ended, or a send has failed because the channel is closing.
   * Messages may still be waiting to be read.
   */
  get isOpen(): boolean {
    const { isOpen, sendQueue } = this.session;
    if (!isOpen) sendQueue.markSendErrorReported();
    return isOpen;
  }

  /** What broke the channel, if anything has. */
  get error(): DatError | undefined {
    markReported(this.session.error);
    return this.session.error;
  }

  /** The longest message that both sides allow. */
  get maxMessageSize(): number {
    return this.session.sendQueue.maxMessageSize;
  }

  /** Bytes that were given to `send` or `trySend`, and have not left yet. */
  get bufferedAmount(): number {
    return this.session.sendQueue.bufferedAmount;
  }

  /**
   * Sends one message, like a blocking `sendmsg`: it waits for as long as the peer's window is
   * full. Do not modify the payload until the promise resolves, which does not mean that the
   * message has arrived. Sends keep their call order. A timeout or an abort withdraws a message
   * whose transfer has not begun. Otherwise the message is still sent, and `error.completion`
   * settles when the payload may be reused. A string is sent as UTF-8.
   */
  send(payload: Payload | string, options?: WaitOptions): Promise<void> {
    try {
      const message = snapshotPayload(payload);
      if (options !== undefined) options = checkWaitOnly('send', options);
      return this.session.sendQueue.send(message, options);
    } catch (error) {
      return rejection(error);
    }
  }

  /**
   * Sends a copy, or returns `false` if it would have to wait, as with `MSG_DONTWAIT`. After
   * `false`, use `send` or await `flush()`. On a closed channel it returns `false` until the close
   * has been reported to you, as by `closed` or `isOpen`, and then throws.
   */
  trySend(payload: Payload | string): boolean {
    return this.session.sendQueue.trySend(snapshotPayload(payload));
  }

  /** Resolves when all that was sent so far has left, and `trySend` would succeed again. */
  flush(options?: WaitOptions): Promise<void> {
    return this.awaitQueue('flush', options);
  }

  /**
   * Receives the next message, like `recvmsg`. After the last message of an orderly end, it fails
   * with `DAT_CONNECTION_EVENT_DISCONNECTED`.
   */
  receive(options?: ReceiveOptions): Promise<Message> {
    try {
      return receive(this.inbox, options);
    } catch (error) {
      return rejection(error);
    }
  }

  /** Iterates over the messages. Leaving the loop keeps the channel open, and the rest queued. */
  [Symbol.asyncIterator](): AsyncIterator<Message, undefined> {
    const { inbox } = this;
    return {
      next() {
        try {
          return receiveNext(inbox);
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
    return this.publicStream(consume(this.inbox, handler, options), true);
  }

  /**
   * Registers memory, like `ibv_reg_mr`, so that large messages are sent from it and received
   * `into` it with no extra copy. The peer can read all of it until the registration or the channel
   * closes. Its `ArrayBuffer` can never again be transferred, as by `postMessage`.
   */
  register(memory: ArrayBufferView | ArrayBufferLike): Registration {
    return this.session.memory.register(memory);
  }

  /**
   * Like `register`, but allocates zeroed memory, which is the fastest kind for a peer on this host
   * to read. The memory outlives the channel, and is freed only by the registration's `close()`.
   */
  allocate(size: number): Registration {
    return this.session.memory.allocate(size);
  }

  /**
   * Opens memory to the peer's `read` or `write`, until the result or the channel closes. Its
   * `ArrayBuffer` can never again be transferred.
   */
  expose(memory: ArrayBufferView | ArrayBufferLike, options: ExposeOptions = {}): ExposedMemory {
    return this.session.memory.expose(memory, checkAccess(options));
  }

  /**
   * Reads memory that the peer has exposed, by RDMA, and resolves with the bytes. As on an endpoint, an
   * access that the peer does not allow breaks the channel.
   */
  read(source: RemoteSegment, options: ReadOptions = {}): Promise<Uint8Array> {
    try {
      return read(this.session, source, options);
    } catch (error) {
      return rejection(error);
    }
  }

  /**
   * Writes to memory that the peer has exposed, by RDMA, and fails as `read` does. A message that is
   * sent once this has resolved arrives after the bytes.
   */
  write(data: ArrayBufferView, target: RemoteSegment, options: WriteOptions = {}): Promise<void> {
    try {
      return write(this.session, data, target, options);
    } catch (error) {
      return rejection(error);
    }
  }

  counters(): ChannelCounters {
    const { sendQueue, received, remoteAccess } = this.session;
    return {
      messagesSent: sendQueue.sent.messages,
      bytesSent: sendQueue.sent.bytes,
      messagesReceived: received.messages,
      bytesReceived: received.bytes,
      bytesRead: remoteAccess?.bytesRead ?? 0,
      bytesWritten: remoteAccess?.bytesWritten ?? 0,
    };
  }

  /**
   * Ends sending, after all earlier messages, like `shutdown(SHUT_WR)`. Receiving goes on. A
   * timeout or an abort ends only the wait.
   */
  end(options?: WaitOptions): Promise<void> {
    // A repeated call queues its own flush, which a timeout can remove. A handler chained on the
    // first call's promise would stay in memory until that promise settled.
    if (this.pendingEnd?.isSettled === false) return this.awaitQueue('end', options);
    return this.withWaitOptions('end', options, () => {
      const { sendQueue } = this.session;
      if (this.pendingEnd !== undefined) return this.pendingEnd.promise;
      sendQueue.markSendErrorReported();
      if (sendQueue.sendError !== undefined) return rejection(sendQueue.sendError);
      sendQueue.stopSending(disconnectedError('The channel has been ended, so it sends no more'));
      this.pendingEnd = Pending.watched();
      sendQueue.mark(FrameKind.end, this.pendingEnd);
      return this.pendingEnd.promise;
    });
  }

  /**
   * Drops unread messages, waits until the peer has all that was sent, and disconnects, like
   * `close` with `SO_LINGER`. It fails if the channel breaks first; a timeout or an abort breaks
   * the channel.
   */
  close(options?: WaitOptions): Promise<void> {
    const { session } = this;
    const start = (): Promise<void> => {
      this.inbox.close();
      return session.finished.promise.then((error) => error && Promise.reject(error));
    };
    return this.withWaitOptions('close', options === undefined ? {} : options, start, (error) => {
      if (error.code === 'DAT_ABORT' && !session.isClosing) this.abort();
      else session.fail(error);
      markReported(session.error);
    });
  }

  /** Breaks the channel at once, like a TCP reset. Either side's unread messages may be lost. */
  abort(): void {
    const { session } = this;
    const error = new DatError('DAT_ABORT', 'The channel was aborted', { reason: 'broken' });
    session.finish(error);
    this.inbox.stop(session.error);
    session.sendQueue.markSendErrorReported();
    markReported(session.error);
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.session.loopRef.ref();
    return this;
  }

  /**
   * Lets the process end while the channel is open, like `socket.unref()`, even if a subscriber, a
   * `for await` loop or `closed` is waiting. A pending call, such as `receive()`, still keeps the
   * process alive.
   */
  unref(): this {
    this.session.loopRef.unref();
    return this;
  }

  /** Calls `abort()`. */
  [Symbol.dispose](): void {
    this.abort();
  }

  /**
   * Like `close()`, but breaks the channel after 10 s in which the peer has accepted no data.
   * Throws only if messages were lost, and the break has not been reported to you.
   */
  [Symbol.asyncDispose](): Promise<void> {
    this.inbox.close();
    return finishUnlessStalled(this.session);
  }

  /**
   * Returns the channel as a byte stream, for `stream.pipeline`; every call returns the same
   * stream. As on a socket, the writable side ends when the readable side has, unless
   * `allowHalfOpen` is set. Destroying the stream early aborts the channel.
   */
  duplex(options: { readonly allowHalfOpen?: boolean } = {}): Duplex {
    const { allowHalfOpen } = readOptions('duplex', options, ['allowHalfOpen']);
    if (allowHalfOpen !== undefined) checkBoolean('allowHalfOpen', allowHalfOpen);
    const stream = (this.stream ??= new ChannelDuplex(this));
    stream.allowHalfOpen = allowHalfOpen ?? stream.allowHalfOpen;
    return stream;
  }

  /** @internal Unlike `isOpen`, it does not count as reporting an end. */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { link, local, remote, session } = this;
    return printState(this, { link, local, remote, isOpen: session.isOpen }, options);
  }

  /**
   * Wraps a stream of the messages for the application. If the subscriber has a handler for the
   * stream's error or completion, the end of the channel then counts as reported.
   */
  private publicStream<T>(source: Observable<T>, failsOnBreak: boolean): Observable<T> {
    const { session } = this;
    const markEndReported = (subscriber: Subscriber<T>): void => {
      if (!this.inbox.isExhausted) return;
      if (failsOnBreak && session.error !== undefined) {
        if (hasHandler(subscriber, 'error')) markReported(session.error);
      } else if (hasHandler(subscriber, 'complete') && !session.closed.isObserved) {
        session.sendQueue.markSendErrorReported();
      }
    };
    return new Observable<T>((subscriber) => {
      subscriber.add(() => markEndReported(subscriber));
      return source.subscribe(subscriber);
    }).pipe(handlingPeerErrors);
  }

  /** Resolves when all the sends that are queued have left. */
  private awaitQueue(call: string, options: WaitOptions | undefined): Promise<void> {
    const { sendQueue } = this.session;
    let mark: Outgoing | undefined;
    const start = (): Promise<void> => {
      const { isFinished, error } = this.session;
      // On a closed channel `trySend` must now throw, or a loop of it and `flush` would never end.
      sendQueue.markSendErrorReported();
      if (error !== undefined) return rejection(error);
      const pending: Pending<void> = Pending.watched();
      if (isFinished) pending.resolve();
      else mark = sendQueue.mark(FLUSH, pending);
      return pending.promise;
    };
    return this.withWaitOptions(call, options, start, () => mark && sendQueue.withdrawFlush(mark));
  }

  /** Calls `start`, and waits for its promise until the timeout passes or the signal fires. */
  private withWaitOptions(
    call: string,
    options: WaitOptions | undefined,
    start: () => Promise<void>,
    onExpiry?: (error: DatError) => void,
  ): Promise<void> {
    if (options === undefined) return start();
    try {
      options = checkWaitOnly(call, options);
    } catch (error) {
      if (error instanceof DatError && error.code === 'DAT_ABORT') onExpiry?.(error);
      return rejection(error);
    }
    const done: Pending<void> = Pending.watched();
    done.limit(`The ${call}`, options, (error) => {
      done.rejectExpired(error, this.session.breakWith);
      onExpiry?.(error);
    });
    start().then(
      () => done.resolve(),
      (error: unknown) => done.rejectHandled(error as DatError),
    );
    return done.promise;
  }
}
