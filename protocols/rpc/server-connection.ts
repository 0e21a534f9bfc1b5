import { disconnectedError } from '../../support/errors.js';
import { DatError, type Channel } from '../channel/index.js';
import { Connection } from './connection.js';
import { type Offer, PREFETCH_BYTES } from './large-values.js';
import type { ConnectionLimits } from './options.js';
import { type CallConnection, type CallServer, ServerCall } from './server-call.js';
import type { Method } from './service.js';
import { Flag, type Greeting, Kind, protocolError } from './wire.js';

export interface ServerState extends CallServer {
  readonly methods: readonly Method[];
  readonly greeting: Greeting;
  readonly limits: ConnectionLimits;
  onConnectionEnd(connection: ServerConnection): void;
}

const closingError = (): DatError => disconnectedError('The server is closing');

/** The server's end of a connection: it keeps one client's calls, and holds that client to its limits. */
export class ServerConnection extends Connection implements CallConnection {
  private readonly calls = new Map<number, ServerCall>();
  /** How many of those have a stream. */
  private streams = 0;
  /** The large inputs that have not been fetched, oldest first. */
  private readonly offeredInputs = new Map<ServerCall, Offer>();
  /** The sizes of those that have, until their handlers start, and the sum. */
  private readonly fetchedInputs = new Map<ServerCall, number>();
  private fetchedBytes = 0;
  private isClosing = false;

  constructor(
    channel: Channel,
    readonly server: ServerState,
  ) {
    super(channel, server.limits);
    void channel.closed.then(() => server.onConnectionEnd(this));
  }

  /** Refuses new calls, and closes once the others have ended. */
  drain(): void {
    this.isClosing = true;
    this.writer.sendControl(Kind.closing, 0);
    if (this.calls.size === 0) void this.close(closingError());
  }

  fetchInput(call: ServerCall, offer: Offer): void {
    this.offeredInputs.set(call, offer);
    this.fetchInputs();
  }

  releaseInput(call: ServerCall): void {
    this.fetchedBytes -= this.fetchedInputs.get(call) ?? 0;
    this.fetchedInputs.delete(call);
    this.offeredInputs.delete(call);
    this.fetchInputs();
  }

  onCallEnd(call: ServerCall): void {
    this.calls.delete(call.id);
    if (call.hasStream) this.streams--;
    if (this.isClosing && this.calls.size === 0) void this.close(closingError());
  }

  protected onHello(): void {
    // A client's greeting has nothing more for the server.
  }

  protected onFrame(
    kind: number,
    flags: number,
    id: number,
    argument: number,
    length: number,
  ): void {
    const call = this.calls.get(id);
    if (kind === Kind.call && call === undefined) this.onCall(flags, id, argument, length);
    else if (kind === Kind.item) this.readValue(flags, id, length, call?.receiver);
    else if (kind === Kind.credit) call?.onCredit(argument);
    else if (kind === Kind.end) call?.onInputEnd();
    else if (kind === Kind.cancel) call?.cancel(cancelError(flags));
    else
      throw protocolError(kind === Kind.call ? 'an id that is in use' : `a frame of kind ${kind}`);
  }

  protected onEnd(error: DatError): void {
    for (const call of this.calls.values()) call.cancel(error);
  }

  private onCall(flags: number, id: number, argument: number, length: number): void {
    const { methods, greeting } = this.server;
    const method = methods.at(argument & 0xffff);
    if (method === undefined) throw protocolError('a call of no method');
    const call = new ServerCall(this, id, method, flags, argument >>> 16);
    const isWithinLimit = call.hasStream
      ? this.streams < greeting.maxStreams
      : this.calls.size - this.streams < greeting.concurrency;
    if (!isWithinLimit) throw protocolError('more calls than it may have open');
    if (call.hasStream) this.streams++;
    this.calls.set(id, call);
    if (this.isClosing) {
      this.readValue(flags, id, length, undefined);
      call.fail(closingError(), Flag.notStarted);
    } else if ((flags & Flag.streamsInput) === 0) this.readValue(flags, id, length, call);
    else call.openInput();
  }

  private fetchInputs(): void {
    for (const [call, offer] of this.offeredInputs) {
      if (this.fetchedBytes >= PREFETCH_BYTES) return;
      this.offeredInputs.delete(call);
      this.fetchedInputs.set(call, offer.size);
      this.fetchedBytes += offer.size;
      offer.fetch(call);
    }
  }
}

const cancelError = (flags: number): DatError =>
  (flags & Flag.timedOut) === 0
    ? new DatError('DAT_ABORT', 'The caller has cancelled the call')
    : new DatError('DAT_TIMEOUT_EXPIRED', 'The call has timed out');
