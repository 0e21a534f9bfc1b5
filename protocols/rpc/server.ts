import { inspect, type InspectOptions } from 'node:util';
import type { SocketAddress } from '../../dat/index.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { checkWait, Pending, rejection } from '../../runtime/pending.js';
import { checkBoolean, checkChoice, checkInteger, readOptions } from '../../support/arguments.js';
import { printState } from '../../support/print-state.js';
import {
  type Channel,
  type ChannelOptions,
  type ChannelServer,
  DatError,
  listen,
  type ListenOptions,
  type Registration,
} from '../channel/index.js';
import { CallQueue } from './call-queue.js';
import { helloFrame } from './connection.js';
import { CHANNEL_OPTIONS, namesOf, splitOptions } from './options.js';
import { type ServerState, ServerConnection } from './server-connection.js';
import { methodsOf } from './service.js';
import { type Overflow, OVERFLOWS } from './source.js';
import type { Handler } from './types.js';
import { MAX_CALLS } from './wire.js';

export interface ServeOptions extends ListenOptions {
  /**
   * How many handlers may run at once; 256 by default. Each client may have as many calls open, and its
   * further calls wait on its own side. Calls with a stream do not count.
   */
  readonly concurrency?: number;
  /** How many calls with a stream each client may have open; 256 by default. */
  readonly maxStreams?: number;
  /** How many items of an Observable may wait for a slow subscriber; 1024 by default. */
  readonly buffer?: number;
  /** What happens past that, unless the subscriber chooses; `'error'` by default. */
  readonly overflow?: Overflow;
  /** Whether a thrown error's stack is sent to the caller. */
  readonly sendStacks?: boolean;
}

const SERVE_OPTIONS = [
  ...CHANNEL_OPTIONS,
  ...namesOf<Omit<ServeOptions, keyof ChannelOptions>>({
    host: true,
    port: true,
    reusePort: true,
    backlog: true,
    handshakeTimeout: true,
    sharedQueue: true,
    concurrency: true,
    maxStreams: true,
    buffer: true,
    overflow: true,
    sendStacks: true,
  }),
];
const BUFFER_BYTES = 1 << 24;
const CLOSE_TIMEOUT_MS = 10_000;

type Settings = Omit<ServerState, 'loopRef' | 'queue' | 'onConnectionEnd'>;

/** Serves one service. It keeps the process alive until it is closed, unless `unref()` is called. */
export class Server implements AsyncDisposable {
  readonly address: string;
  readonly port: number;
  private readonly state: ServerState;
  private readonly connections = new Set<ServerConnection>();
  private readonly closed = new Pending<void>(false);
  private isClosing = false;

  /** @internal */
  constructor(
    private readonly listener: ChannelServer,
    settings: Settings,
    private readonly hello: Uint8Array,
  ) {
    this.address = listener.address;
    this.port = listener.port;
    this.state = {
      ...settings,
      loopRef: new LoopRef(),
      queue: new CallQueue(settings.greeting.concurrency),
      onConnectionEnd: (connection) => {
        this.connections.delete(connection);
        this.finishIfDrained();
      },
    };
    this.state.loopRef.hold();
    const stop = (): void => void (this.isClosing || this.close());
    listener.unref().channels$.subscribe({
      next: (channel) => this.accept(channel),
      error: stop,
      complete: stop,
    });
  }

  /** False once the server is closing, which it also does if its device is lost. */
  get isOpen(): boolean {
    return !this.isClosing;
  }

  get local(): SocketAddress {
    return this.listener.local;
  }

  /**
   * Allocates zeroed memory to `expose`, which a client on this host reads and writes fastest. It is
   * freed by the registration's `close()`, once its handles have been revoked.
   */
  allocate(size: number): Registration {
    return this.listener.allocate(size);
  }

  /**
   * Stops accepting connections and calls, lets the open calls and streams finish, and then closes. Those
   * that are left after `timeout`, 10 s by default, are aborted.
   */
  close(options: { readonly timeout?: number } = {}): Promise<void> {
    try {
      const { timeout = CLOSE_TIMEOUT_MS } = readOptions('close', options, ['timeout']);
      checkWait('The close', { timeout });
      const limit = new Pending<void>(false);
      limit.limit('The close', { timeout }, () => this.abortConnections());
      void this.closed.wanted().then(() => limit.resolve());
    } catch (error) {
      return rejection(error);
    }
    if (!this.isClosing) {
      this.isClosing = true;
      this.listener.close();
      this.state.loopRef.release();
      for (const connection of this.connections) connection.drain();
      this.finishIfDrained();
    }
    return this.closed.promise;
  }

  /** Calls `close()`. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.state.loopRef.ref();
    return this;
  }

  /** Lets the process end although the server listens, and has clients. */
  unref(): this {
    this.state.loopRef.unref();
    return this;
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { address, port, isOpen } = this;
    return printState(this, { address, port, isOpen }, options);
  }

  private accept(channel: Channel): void {
    const connection = new ServerConnection(channel, this.state);
    this.connections.add(connection);
    connection.start(this.hello);
  }

  private abortConnections(): void {
    const error = new DatError('DAT_ABORT', 'The server has closed');
    for (const connection of this.connections) connection.abort(error);
  }

  private finishIfDrained(): void {
    if (this.isClosing && this.connections.size === 0) this.closed.resolve();
  }
}

/**
 * Serves the methods of `service`. Each takes one input and a `CallContext`, and returns a value, a
 * promise, an Observable or an async iterable.
 */
export async function serve(
  service: Record<string, Handler> | object,
  options: ServeOptions = {},
): Promise<Server> {
  const methods = methodsOf(service);
  const {
    concurrency = 256,
    maxStreams = 256,
    buffer = 1024,
    overflow = 'error',
    sendStacks = false,
    ...listenOptions
  } = readOptions('serve', options, SERVE_OPTIONS);
  checkInteger('concurrency', concurrency, 1, MAX_CALLS);
  checkInteger('maxStreams', maxStreams, 0, MAX_CALLS);
  const { limits, channelOptions } = splitOptions(listenOptions, concurrency + maxStreams);
  const { maxMessageSize } = limits;
  const settings = {
    methods,
    limits,
    greeting: { methods: methods.map(({ name }) => name), concurrency, maxStreams, maxMessageSize },
    buffering: {
      items: checkInteger('buffer', buffer, 1, 2 ** 24),
      bytes: BUFFER_BYTES,
      overflow: checkChoice('overflow', overflow, OVERFLOWS),
    },
    sendStacks: checkBoolean('sendStacks', sendStacks),
  };
  const hello = helloFrame(settings.greeting);
  return new Server(await listen(channelOptions), settings, hello);
}
