/** Gives each call to the least loaded connection, and queues it while none has room. */
import { Deadline } from '../../runtime/deadline.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { WaitQueue } from '../../support/wait-queue.js';
import { DatError } from '../channel/index.js';
import { type ClientCall, Failure } from './client-call.js';
import type { ClientConnection } from './client-connection.js';
import { type DialSettings, type ServerAddress, Upstream } from './upstream.js';
import { MAX_CALLS } from './wire.js';

export class Balancer {
  readonly loopRef = new LoopRef();
  upstreams: readonly Upstream[] = [];
  /** The open maps, which fail at a close even if they have no call open. */
  readonly maps = new Set<{ fail(error: DatError): void }>();
  /** Set once it has been closed. */
  error: DatError | undefined = undefined;
  /** Servers limit the two kinds apart, so neither waits behind the other. */
  private readonly calls = new WaitQueue<ClientCall>();
  private readonly streams = new WaitQueue<ClientCall>();
  /** The upstreams that have been removed, and are finishing their calls. */
  private readonly leaving = new Set<Upstream>();
  /** Where the next search starts, so that idle servers take turns. */
  private turn = 0;
  private isSending = false;
  /** Runs while calls wait and there is no connection. */
  private outage: Deadline | undefined = undefined;
  private closing: Promise<void> | undefined = undefined;

  constructor(private readonly settings: DialSettings) {
    this.loopRef.hold();
  }

  add(address: ServerAddress): Upstream {
    const upstream = new Upstream(address, this.settings, this.onRoom);
    this.upstreams = [...this.upstreams, upstream];
    return upstream;
  }

  async remove(upstream: Upstream): Promise<void> {
    this.upstreams = this.upstreams.filter((other) => other !== upstream);
    this.leaving.add(upstream);
    await upstream.close();
    this.leaving.delete(upstream);
  }

  submit(call: ClientCall): void {
    const queue = call.hasStream ? this.streams : this.calls;
    const connection = queue.length === 0 ? this.choose(call) : undefined;
    if (connection !== undefined) connection.send(call);
    else if (this.error !== undefined) call.fail(this.error, Failure.final);
    else {
      call.keepInput();
      queue.push(call);
      this.onRoom();
    }
  }

  /** Takes a call out of the queue, if it is there. */
  withdraw(call: ClientCall): void {
    if (call.connection !== undefined) return;
    if ((call.hasStream ? this.streams : this.calls).remove(call)) this.watchOutage();
  }

  close(): Promise<void> {
    if (this.error !== undefined) return this.closing ?? Promise.resolve();
    const error = markPeerError(new DatError('DAT_ABORT', 'The client has been closed'));
    const upstreams = [...this.upstreams, ...this.leaving];
    this.error = error;
    this.upstreams = [];
    this.loopRef.release();
    for (const map of this.maps) map.fail(error);
    this.failWaiting(error);
    const closed = upstreams.map((upstream) => upstream.close(error));
    return (this.closing = Promise.all(closed).then(() => undefined));
  }

  private choose(call: ClientCall): ClientConnection | undefined {
    const { upstreams } = this;
    const { length } = upstreams;
    let best: ClientConnection | undefined;
    let bestLoad = Infinity;
    let { turn } = this;
    for (let i = 0; i < length; i++) {
      if (++turn >= length) turn = 0;
      const { connection } = upstreams[turn];
      if (connection === undefined || !connection.hasRoomFor(call)) continue;
      const load = connection === call.avoided ? 2 * MAX_CALLS : connection.load;
      if (load >= bestLoad) continue;
      bestLoad = load;
      best = connection;
      this.turn = turn;
    }
    return best;
  }

  private readonly onRoom = (): void => {
    if (this.isSending || this.calls.length + this.streams.length === 0) return;
    this.isSending = true;
    // Sending runs user code, which may queue a call of the other kind.
    while (this.sendFirst(this.calls) || this.sendFirst(this.streams));
    this.isSending = false;
    this.watchOutage();
  };

  /** Returns whether a call has left the queue. */
  private sendFirst(queue: WaitQueue<ClientCall>): boolean {
    if (queue.length === 0) return false;
    const connection = this.choose(queue.at(0));
    const error =
      connection === undefined && queue === this.streams ? this.checkStreams() : undefined;
    if (error !== undefined) queue.shift().fail(markPeerError(error), Failure.final);
    else connection?.send(queue.shift());
    return connection !== undefined || error !== undefined;
  }

  /** Returns an error if every connection is full of streams that may never end. */
  private checkStreams(): DatError | undefined {
    const errors = this.upstreams.flatMap(({ connection }) =>
      connection ? [connection.checkStreams()] : [],
    );
    return errors.includes(undefined) ? undefined : errors[0];
  }

  private watchOutage(): void {
    const { timeout } = this.settings;
    const isWaiting = this.calls.length + this.streams.length > 0;
    if (!isWaiting || this.upstreams.some(({ connection }) => connection !== undefined)) {
      this.outage?.cancel();
      this.outage = undefined;
    } else if (timeout < Infinity) {
      this.outage ??= Deadline.after(timeout, () =>
        this.failWaiting(this.unreachableError()),
      ).unref();
    }
  }

  private failWaiting(error: DatError): void {
    const waiting = [...this.calls, ...this.streams];
    this.calls.clear();
    this.streams.clear();
    this.watchOutage();
    for (const call of waiting) call.fail(error, Failure.final);
  }

  private unreachableError(): DatError {
    const cause = this.upstreams.at(0)?.lastError;
    const message = `No server could be reached for ${this.settings.timeout} ms`;
    const text = `${message}: ${cause?.message ?? 'the pool has none that has answered'}`;
    const details = { reason: 'unreachable', cause } as const;
    return markPeerError(new DatError('DAT_CONNECTION_EVENT_UNREACHABLE', text, details));
  }
}
