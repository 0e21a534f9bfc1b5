import { markPeerError } from '../../runtime/peer-errors.js';
import { show } from '../../support/arguments.js';
import { disconnectedError } from '../../support/errors.js';
import { type Channel, DatError } from '../channel/index.js';
import { type ClientCall, Failure } from './client-call.js';
import { Connection, notRpcError } from './connection.js';
import type { ConnectionLimits } from './options.js';
import { errorFrom } from './remote-errors.js';
import { Flag, type Greeting, Kind, protocolError } from './wire.js';

export interface ConnectionOwner {
  /** The server's hello has come. */
  onReady(connection: ClientConnection): void;
  /** The connection may take more calls. */
  onRoom(): void;
  /** The connection will take no more calls. This is called once. */
  onRetired(error: DatError): void;
}

/** The client's end of a connection: it numbers the calls, and keeps within the server's limits. */
export class ClientConnection extends Connection {
  /** How many calls the server has not ended. */
  load = 0;
  /** By id. */
  private readonly calls: (ClientCall | undefined)[] = [];
  private readonly freeIds: number[] = [];
  /** How many of those have a stream. */
  private streams = 0;
  private methods = new Map<string, number>();
  private concurrency = 0;
  private maxStreams = 0;
  private isRetired = false;
  private isServerClosing = false;

  constructor(
    channel: Channel,
    limits: ConnectionLimits,
    private readonly owner: ConnectionOwner,
  ) {
    super(channel, limits);
  }

  hasRoomFor({ hasStream }: ClientCall): boolean {
    if (this.writer.isBlocked) return false;
    return hasStream ? this.streams < this.maxStreams : this.load - this.streams < this.concurrency;
  }

  /** Returns an error if only the application could make room for a stream, by ending another. */
  checkStreams(): DatError | undefined {
    const { streams, maxStreams, calls } = this;
    if (streams < maxStreams || calls.some((call) => call?.hasStream && call.isSettled)) return;
    const message = `The server allows a client ${maxStreams} streams; end one, or raise its maxStreams`;
    return new DatError('DAT_INSUFFICIENT_RESOURCES', message);
  }

  /** The caller guarantees that there is room. */
  send(call: ClientCall): void {
    if (call.isSettled) return;
    const index = this.methods.get(call.method);
    const id = this.freeIds.pop() ?? this.calls.push(undefined) - 1;
    try {
      if (index === undefined) throw noSuchMethod(call.method);
      call.send(this, id, index);
    } catch (error) {
      this.freeIds.push(id);
      call.fail(markPeerError(error as DatError), Failure.final);
      return;
    }
    this.calls[id] = call;
    this.load++;
    if (call.hasStream) this.streams++;
  }

  /** Takes no more calls, and closes once the server has ended those that it has. */
  drain(reason: DatError): void {
    this.retire(reason);
    if (this.load === 0) void this.close(reason);
  }

  protected onHello({ methods, concurrency, maxStreams }: Greeting): void {
    // An echo of our own hello has no methods.
    if (methods.length === 0 || concurrency === 0) throw notRpcError();
    this.methods = new Map(methods.map((name, index) => [name, index]));
    this.concurrency = concurrency;
    this.maxStreams = maxStreams;
    this.owner.onReady(this);
  }

  protected onFrame(
    kind: number,
    flags: number,
    id: number,
    argument: number,
    length: number,
  ): void {
    const call = id < this.calls.length ? this.calls[id] : undefined;
    const open = call?.isSettled === false ? call : undefined;
    if (kind === Kind.item) this.readValue(flags, id, length, open?.receiver);
    else if (kind === Kind.result) {
      if (call?.receiver !== undefined) throw protocolError('a result in place of items');
      const isLast = (flags & Flag.large) === 0;
      if (isLast) this.forget(call);
      this.readValue(flags, id, length, open);
      if (isLast) this.onCallEnd();
    } else if (kind === Kind.credit) open?.sender?.onCredit(argument);
    else if (kind === Kind.end) this.onEndFrame(call);
    else if (kind === Kind.error) this.onErrorFrame(call, flags, length);
    else if (kind === Kind.closing) this.onClosing();
    else throw protocolError(`a frame of kind ${kind}`);
  }

  override onDrain(): void {
    super.onDrain();
    this.owner.onRoom();
  }

  protected onEnd(cause: DatError): void {
    // At the timeout of its close, a server aborts the connection.
    const isCutShort = this.isServerClosing && cause.code === 'DAT_CONNECTION_EVENT_BROKEN';
    const error = isCutShort
      ? markPeerError(disconnectedError('The server closed before this call had ended'))
      : cause;
    this.retire(error);
    for (const call of this.calls) {
      this.forget(call);
      call?.fail(error, Failure.lost);
    }
  }

  private onClosing(): void {
    this.isServerClosing = true;
    this.drain(disconnectedError('The server is closing'));
  }

  private onEndFrame(call: ClientCall | undefined): void {
    if (call?.isSettled === false && (call.receiver === undefined || this.isReceiving(call.id))) {
      throw protocolError('an end before its value');
    }
    this.forget(call);
    call?.onValue(undefined);
    this.onCallEnd();
  }

  private onErrorFrame(call: ClientCall | undefined, flags: number, length: number): void {
    const record = this.plainValue(length);
    const failure = (flags & Flag.notStarted) === 0 ? Failure.final : Failure.notStarted;
    if (failure === Failure.notStarted && !this.isRetired)
      throw protocolError('a refusal while open');
    this.forget(call);
    if (call?.isSettled === false) call.fail(markPeerError(errorFrom(record)), failure);
    this.onCallEnd();
  }

  /** Frees a call's id, after which nothing more may be sent for that call. */
  private forget(call: ClientCall | undefined): void {
    if (call?.connection === undefined) return;
    if (call.hasStream) this.streams--;
    this.dropValues(call.id);
    call.connection = this.calls[call.id] = undefined;
    this.freeIds.push(call.id);
    this.load--;
  }

  private onCallEnd(): void {
    if (!this.isRetired) this.owner.onRoom();
    else if (this.load === 0) void this.close(disconnectedError('The connection has closed'));
  }

  private retire(error: DatError): void {
    if (this.isRetired) return;
    this.isRetired = true;
    this.owner.onRetired(error);
  }
}

const noSuchMethod = (name: string): DatError =>
  new DatError('DAT_INVALID_PARAMETER', `The service has no method ${show(name)}`);
