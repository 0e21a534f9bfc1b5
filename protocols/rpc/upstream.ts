import { Deadline } from '../../runtime/deadline.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { Pending } from '../../runtime/pending.js';
import { now, Timer } from '../../runtime/timers.js';
import { disconnectedError } from '../../support/errors.js';
import { connect, type ConnectOptions, DatError } from '../channel/index.js';
import { ClientConnection, type ConnectionOwner } from './client-connection.js';
import { helloFrame } from './connection.js';
import type { ConnectionLimits } from './options.js';

export interface ServerAddress {
  /** An IP address or a name; this host by default. */
  readonly host?: string;
  readonly port: number;
}

/** How a client or a pool connects, after checking. */
export interface DialSettings {
  readonly channelOptions: Omit<ConnectOptions, keyof ServerAddress | 'signal'>;
  readonly limits: ConnectionLimits;
  readonly timeout: number;
}

const FIRST_DELAY_MS = 20;
const MAX_DELAY_MS = 2000;

/** One server of a client or a pool. It connects, and connects again with back-off, until it is closed. */
export class Upstream implements ConnectionOwner {
  /** The connection that takes calls, if there is one. */
  connection: ClientConnection | undefined = undefined;
  /** Why the last attempt or connection ended. */
  lastError: DatError | undefined = undefined;
  /** Resolves when the first attempt has ended, with its error if it failed. */
  readonly firstAttempt = new Pending<DatError | undefined>(false);
  /** All that are open, with those that are finishing their calls or awaiting their hello. */
  private readonly connections = new Set<ClientConnection>();
  private readonly stopper = new AbortController();
  private attempt: Promise<void> | undefined = undefined;
  private timer: Timer | Deadline | undefined = undefined;
  private delayMs = FIRST_DELAY_MS;
  private readyAt = Infinity;

  /** `onRoom` is also called when a connection has opened or retired. */
  constructor(
    readonly address: ServerAddress,
    private readonly settings: DialSettings,
    readonly onRoom: () => void,
  ) {
    this.attempt = this.dial();
  }

  /** Stops connecting. With `error` the open calls fail, and otherwise they finish first. */
  async close(error?: DatError): Promise<void> {
    this.stopper.abort();
    this.timer?.cancel();
    for (const connection of this.connections) {
      if (error === undefined) connection.drain(disconnectedError('The server has been removed'));
      else void connection.close(error);
    }
    await this.attempt;
    await Promise.all([...this.connections].map(({ channel }) => channel.closed));
  }

  onReady(connection: ClientConnection): void {
    if (this.stopper.signal.aborted) return;
    this.timer?.cancel();
    this.connection = connection;
    this.readyAt = now();
    this.firstAttempt.resolve(undefined);
    this.onRoom();
  }

  onRetired(error: DatError): void {
    this.connection = undefined;
    this.retry(error);
    this.onRoom();
  }

  private async dial(): Promise<void> {
    const { channelOptions, limits, timeout } = this.settings;
    const { maxMessageSize } = limits;
    const { signal } = this.stopper;
    let channel;
    try {
      channel = await connect({ ...channelOptions, ...this.address, signal });
    } catch (error) {
      this.retry(error as DatError);
      return;
    }
    const connection = new ClientConnection(channel, limits, this);
    this.connections.add(connection);
    void channel.closed.then(() => this.connections.delete(connection));
    connection.start(helloFrame({ methods: [], concurrency: 0, maxStreams: 0, maxMessageSize }));
    if (signal.aborted) connection.abort(disconnectedError('The client has been closed'));
    else if (timeout < Infinity) {
      this.timer = Deadline.after(timeout, () => connection.abort(silentError(timeout))).unref();
    }
  }

  private retry(error: DatError): void {
    this.timer?.cancel();
    this.lastError = markPeerError(error);
    this.firstAttempt.resolve(error);
    if (this.stopper.signal.aborted) return;
    // A server that accepts and then dies must not reset the back-off.
    if (now() - this.readyAt > this.delayMs) this.delayMs = FIRST_DELAY_MS;
    this.readyAt = Infinity;
    // The jitter keeps the clients of a restarted server from arriving together.
    const delayMs = this.delayMs * (0.5 + Math.random() / 2);
    this.delayMs = Math.min(2 * this.delayMs, MAX_DELAY_MS);
    this.timer = Timer.after(delayMs, () => void (this.attempt = this.dial())).unref();
  }
}

function silentError(timeout: number): DatError {
  const message = `The server sent no hello within ${timeout} ms; is it a server from udapl/rpc?`;
  return new DatError('DAT_TIMEOUT_EXPIRED', message, { reason: 'timed-out' });
}
