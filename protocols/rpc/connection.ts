/**
 * What the two ends of a connection have in common: the hello, and the frames that carry values and
 * handles. A subclass keeps the calls.
 */
import { markPeerError } from '../../runtime/peer-errors.js';
import { handled } from '../../runtime/pending.js';
import { setElements } from '../../support/buffer-views.js';
import { disconnectedError, toDatError } from '../../support/errors.js';
import { type Channel, DatError, type Message } from '../channel/index.js';
import { FrameWriter, type WriterOwner } from './frame-writer.js';
import { checkHeap } from './heap-guard.js';
import {
  LargeReceiver,
  LargeSender,
  type Offer,
  OFFER_SIZE,
  type ValueOwner,
  type Recipient,
} from './large-values.js';
import { GrantLayout, GrantTable } from './memory-handle.js';
import type { ConnectionLimits } from './options.js';
import { HeldHandles, RELEASE_SIZE } from './remote-memory.js';
import { IncomingValue, NONE, OutgoingValue } from './values.js';
import {
  checkGreeting,
  Flag,
  type Greeting,
  HEADER_SIZE,
  Kind,
  MAGIC,
  MAX_INLINE,
  protocolError,
  setHeader,
  VERSION,
} from './wire.js';

/** How long a peer has to take the last frames of an orderly close. */
const CLOSE_TIMEOUT_MS = 10_000;

/** Each frame is copied here, since a `DataView` of it would cost more. Decoding runs no user code. */
const frame = new Uint8Array(HEADER_SIZE + MAX_INLINE);
const frameView = new DataView(frame.buffer);
const PLAIN_VALUE = new IncomingValue(NONE, 0);

/** The receiver of a value that may be large. */
export interface ValueSink extends Recipient {
  /** The sink must fetch the value in time, or drop it. */
  onOffer(offer: Offer): void;
}

/** Returns the frame of a Hello. Throws if the greeting does not fit. */
export function helloFrame(greeting: Greeting): Uint8Array {
  const hello = new OutgoingValue(greeting).keep();
  if (hello.isLarge) {
    const message = `The names of a service's methods may take about ${MAX_INLINE} bytes in all`;
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }
  setHeader(hello.frame, Kind.hello, VERSION, 0, MAGIC);
  return hello.frame;
}

export abstract class Connection implements WriterOwner {
  readonly writer: FrameWriter;
  /** Why the connection has ended, if it has. */
  error: DatError | undefined = undefined;
  /** The streams and results that wait because the writer is blocked. */
  readonly blockedSenders = new Set<{ pump(): void }>();
  readonly largeSender: LargeSender;
  private readonly largeReceiver: LargeReceiver;
  private readonly grants: GrantTable;
  private readonly heldHandles: HeldHandles;
  /** This side's, until the peer's hello may lower it. */
  private maxMessageSize: number;
  private hasHello = false;

  constructor(
    readonly channel: Channel,
    { maxMessageSize, maxBufferedAmount }: ConnectionLimits,
  ) {
    this.maxMessageSize = maxMessageSize;
    const writer = (this.writer = new FrameWriter(channel, maxBufferedAmount, this));
    this.largeSender = new LargeSender(writer);
    this.largeReceiver = new LargeReceiver(writer, maxMessageSize);
    this.grants = new GrantTable(channel, writer);
    this.heldHandles = new HeldHandles(channel, writer);
  }

  /** Sends our hello, and starts to read. The client or server keeps the process alive for it. */
  start(hello: Uint8Array): void {
    const { channel, largeReceiver } = this;
    this.writer.send(hello);
    channel
      .unref()
      .consume(this.onMessage, { borrow: true, into: () => largeReceiver.target })
      .subscribe({
        error: (error: unknown) => this.abort(brokenBy(channel.error ?? error)),
        complete: () => void this.close(disconnectedError('The peer has closed the connection')),
      });
  }

  /** Fails the calls that are left with `error`, and resolves when the channel has closed. */
  async close(error: DatError): Promise<void> {
    if (this.end(error)) void handled(this.channel.close({ timeout: CLOSE_TIMEOUT_MS }));
    await this.channel.closed;
  }

  abort(error: DatError): void {
    this.channel.abort();
    this.end(error);
  }

  /**
   * Sends a value, or offers a large one, of which `owner` then learns. If it throws, it has sent
   * nothing.
   */
  sendValue(
    kind: Kind,
    flags: number,
    argument: number,
    value: OutgoingValue,
    owner: ValueOwner,
  ): void {
    if (value.size > this.maxMessageSize) throw this.tooLong(value);
    if (value.handles !== undefined) this.grant(value);
    const { isLarge } = value;
    const bytes = isLarge ? this.largeSender.offer(owner, value) : value.frame;
    setHeader(bytes, kind, isLarge ? flags | Flag.large : flags, owner.id, argument);
    this.writer.send(bytes);
  }

  /** Stops a call's large values, in both directions. */
  dropValues(id: number): void {
    this.largeSender.withdraw(id);
    this.largeReceiver.drop(id);
  }

  /** Whether a large value of this call has been offered, and has not arrived. */
  isReceiving(id: number): boolean {
    return this.largeReceiver.has(id);
  }

  onDrain(): void {
    this.largeSender.pump();
    for (const sender of this.blockedSenders) {
      if (this.writer.isBlocked) return;
      this.blockedSenders.delete(sender);
      sender.pump();
    }
  }

  onWriteError(error: unknown): void {
    this.abort(brokenBy(error));
  }

  protected abstract onHello(greeting: Greeting): void;
  /** Handles a frame about a call. For one with a value, it must call `readValue` first of all. */
  protected abstract onFrame(
    kind: number,
    flags: number,
    id: number,
    argument: number,
    length: number,
  ): void;
  /** The connection has ended, so every call must fail. */
  protected abstract onEnd(error: DatError): void;

  /** Passes the present frame's value to `sink`. Without a sink it is dropped. */
  protected readValue(
    flags: number,
    id: number,
    length: number,
    sink: ValueSink | undefined,
  ): void {
    const handles = this.heldHandles.takeGranted();
    if (sink !== undefined && (flags & Flag.large) !== 0) {
      checkLength(length, OFFER_SIZE);
      sink.onOffer(this.largeReceiver.onOffer(id, frameView, handles ?? NONE));
      return;
    }
    const size = length - HEADER_SIZE;
    let value;
    try {
      if (sink === undefined) return;
      const incoming = handles === undefined ? PLAIN_VALUE : new IncomingValue(handles, 0);
      value = incoming.decode(frameView, HEADER_SIZE, size);
    } catch (error) {
      sink?.onBadValue(toDatError('read a value', error));
      return;
    } finally {
      if (handles !== undefined) for (const held of handles) held.release();
    }
    sink.onValue(value, size);
  }

  /** Returns the value of a Hello or an Error, which is never large and has no handles. */
  protected plainValue(length: number): unknown {
    return PLAIN_VALUE.decode(frameView, HEADER_SIZE, length - HEADER_SIZE);
  }

  private readonly onMessage = ({ data }: Message): void => {
    const { length } = data;
    this.heldHandles.messagesHandled++;
    if (this.error !== undefined) return;
    if (this.largeReceiver.chunkLength > 0) {
      this.largeReceiver.onChunk(length);
      return;
    }
    if (length < HEADER_SIZE || length > frame.length) throw this.badFrame(length);
    setElements(frame, data, 0);
    const kind = frame[0];
    const id = frameView.getUint16(2, true);
    const argument = frameView.getInt32(4, true);
    if (!this.hasHello) {
      this.readHello(kind, argument, length);
      return;
    }
    if (kind >= Kind.call && kind <= Kind.item) this.admitValue(frame[1], id, length - HEADER_SIZE);
    if (kind < Kind.fetch || kind > Kind.release)
      this.onFrame(kind, frame[1], id, argument, length);
    else this.onTransferFrame(kind, id, argument, length);
  };

  /** What can break the connection is checked before the frame changes any call. */
  private admitValue(flags: number, id: number, size: number): void {
    if (this.isReceiving(id)) throw protocolError('a value inside another');
    if (size > this.maxMessageSize && (flags & Flag.large) === 0) {
      throw protocolError(`a value over maxMessageSize, which is ${this.maxMessageSize}`);
    }
    checkHeap(size);
  }

  private onTransferFrame(kind: number, id: number, argument: number, length: number): void {
    if (kind === Kind.fetch) this.largeSender.onFetch(id);
    else if (kind === Kind.chunk) this.largeReceiver.onChunkFrame(id, argument);
    else if (kind === Kind.revoke) this.heldHandles.onRevoke(argument);
    else if (kind === Kind.grant) {
      checkLength(length, GrantLayout.size);
      this.heldHandles.onGrant(argument, frame[1], frameView);
    } else {
      checkLength(length, RELEASE_SIZE);
      this.grants.onRelease(argument, frameView);
    }
  }

  private readHello(kind: number, argument: number, length: number): void {
    if (kind !== Kind.hello || argument !== MAGIC) throw notRpcError();
    if (frame[1] !== VERSION) {
      const versions = `version ${frame[1]} of the protocol, and this is version ${VERSION}`;
      throw rejectedError(`the peer speaks ${versions}; upgrade the older side`);
    }
    const greeting = checkGreeting(this.plainValue(length));
    this.hasHello = true;
    this.maxMessageSize = Math.min(this.maxMessageSize, greeting.maxMessageSize);
    this.onHello(greeting);
  }

  private badFrame(length: number): DatError {
    return this.hasHello ? protocolError(`a frame of ${length} bytes`) : notRpcError();
  }

  /**
   * Keeps the encoding first: registering memory runs `diagnostics_channel` subscribers, which may
   * encode another value over it.
   */
  private grant(value: OutgoingValue): void {
    this.grants.send(value.keep().handles ?? NONE);
  }

  private tooLong({ size }: OutgoingValue): DatError {
    const message = `A value of ${size} bytes is over the connection's limit of ${this.maxMessageSize}`;
    return new DatError('DAT_LENGTH_ERROR', `${message}; raise maxMessageSize on both sides`);
  }

  /** Returns whether the connection was open. */
  private end(error: DatError): boolean {
    if (this.error !== undefined) return false;
    this.error = markPeerError(error);
    this.writer.close();
    this.blockedSenders.clear();
    this.largeSender.close();
    this.largeReceiver.close();
    // The peer may access our memory until it sees the close, and a refusal would lose our last frames.
    void this.channel.closed.then(() => this.grants.close());
    this.heldHandles.close();
    this.onEnd(error);
    return true;
  }
}

function checkLength(length: number, expected: number): void {
  if (length !== expected) throw protocolError(`a frame of ${length} bytes, not ${expected}`);
}

const rejectedError = (detail: string): DatError =>
  new DatError('DAT_CONNECTION_EVENT_PEER_REJECTED', `The connection was refused: ${detail}`, {
    reason: 'peer-rejected',
  });

export const notRpcError = (): DatError =>
  rejectedError('what listens there is a channel server, but not one from udapl/rpc');

/**
 * Returns the error for the calls of a broken connection. It always has a connection's code, since any
 * other, such as that for `maxBufferedAmount`, would tell a caller that its call was not sent.
 */
function brokenBy(cause: unknown): DatError {
  if (cause instanceof DatError && cause.code.startsWith('DAT_CONNECTION_EVENT_')) return cause;
  const message = `The connection broke: ${(cause as Error).message}`;
  return new DatError('DAT_CONNECTION_EVENT_BROKEN', message, { reason: 'broken', cause });
}
