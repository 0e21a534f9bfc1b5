import type { Cluster } from 'node:cluster';
import { inspect, type InspectOptions } from 'node:util';
import type { Observable } from 'rxjs';
import type { SocketAddress } from '../../dat/index.js';
import { EventQueue } from '../../runtime/event-queue.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { MAX_TIMEOUT } from '../../runtime/pending.js';
import { checkBoolean, checkInteger, invalidState, readOptions } from '../../support/arguments.js';
import { MAX_BACKLOG } from '../../support/connection-options.js';
import { requireLazily } from '../../support/own-files.js';
import { printState } from '../../support/print-state.js';
import {
  CHANNEL_OPTIONS,
  type ChannelOptions,
  checkSettings,
  Listener,
  type Registration,
} from '../messaging/index.js';
import { Channel } from './channel.js';

export interface ListenOptions extends ChannelOptions {
  /** A local IP address. By default the adapter's own, which on `soft` is loopback. */
  readonly host?: string;
  /** 0, the default, picks a free one. */
  readonly port?: number;
  /**
   * Shares the port with this user's other servers that set it, and spreads clients over them. By
   * default it is set in a worker of `node:cluster`, if the adapter has `attributes.sharesPorts`.
   */
  readonly reusePort?: boolean;
  /** How many channels may be half open, and how many may await a subscriber; 128 by default. */
  readonly backlog?: number;
  /** Milliseconds that a client has to finish its handshake; 30000 by default. */
  readonly handshakeTimeout?: number;
  /**
   * Lets the channels use a shared receive queue on InfiniBand and RoCE. They are then in one
   * protection zone, where a client that guesses a key can read large messages to the others.
   */
  readonly sharedQueue?: boolean;
}

const LISTEN_OPTIONS = [
  ...CHANNEL_OPTIONS,
  'host',
  'port',
  'reusePort',
  'backlog',
  'handshakeTimeout',
  'sharedQueue',
] as const;

/** Loads `node:cluster` only when asked, since importing it would slow every program's start. */
function isClusterWorker(): boolean {
  return (requireLazily('node:cluster') as Cluster).isWorker;
}

function checkReusePort(value: boolean | undefined): boolean | 'if-supported' {
  if (value !== undefined) return checkBoolean('reusePort', value);
  return isClusterWorker() ? 'if-supported' : false;
}

/**
 * Accepts channels, like a `net.Server` or an `rdma_cm_id` after `rdma_listen`. It keeps the
 * process alive until it is closed, unless `unref()` is called.
 */
export class ChannelServer implements AsyncIterable<Channel>, Disposable {
  readonly address: string;
  readonly port: number;
  /**
   * Emits each new channel to every subscriber; channels queue while there is none. It fails if the
   * device is lost.
   */
  readonly channels$: Observable<Channel>;

  private readonly listener: Listener;
  private readonly loopRef: LoopRef;
  /** Open channels that the application has not taken yet. */
  private readonly acceptQueue: EventQueue<Channel>;

  /** @internal */
  constructor(options: ListenOptions) {
    options = readOptions('listen', options, LISTEN_OPTIONS);
    const { host, port, backlog = 128, handshakeTimeout = 30_000 } = options;
    this.listener = new Listener(checkSettings(options), {
      host,
      port,
      reusePort: checkReusePort(options.reusePort),
      backlog: checkInteger('backlog', backlog, 1, MAX_BACKLOG),
      handshakeTimeout: checkInteger('handshakeTimeout', handshakeTimeout, 1, MAX_TIMEOUT),
      sharedQueue: checkBoolean('sharedQueue', options.sharedQueue ?? false),
      isFull: () => !this.acceptQueue.hasReader && this.acceptQueue.length >= backlog,
      onSession: (session) => {
        const channel = new Channel(session);
        const isQueued = this.acceptQueue.push(channel);
        if (!isQueued) channel.ref();
      },
      onClosed: (isDeviceLost) => this.endChannels(isDeviceLost),
    });
    const { servicePoint, adapter } = this.listener;
    this.address = servicePoint.address;
    this.port = servicePoint.port;
    this.loopRef = new LoopRef(adapter.loopRef);
    this.acceptQueue = new EventQueue(this.loopRef, 'channels', (channel) => channel.ref());
    this.channels$ = this.acceptQueue.observable;
  }

  get isOpen(): boolean {
    return this.listener.isOpen;
  }

  /** `address` and `port` together, as from `getsockname` or `rdma_get_local_addr`. */
  get local(): SocketAddress {
    return this.listener.servicePoint.local;
  }

  /**
   * Yields new channels until the server closes, like a loop of `accept`. Leaving the loop closes
   * nothing. It fails if the device is lost, or if `channels$` has a subscriber.
   */
  [Symbol.asyncIterator](): AsyncIterator<Channel, undefined> {
    return this.acceptQueue.iterate();
  }

  /**
   * Allocates zeroed memory for any of the server's channels to `expose`. A peer on this host reads
   * and writes it fastest. It is freed only by the registration's `close()`.
   */
  allocate(size: number): Registration {
    return this.listener.allocate(size);
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    this.listener.servicePoint.ref();
    return this;
  }

  /**
   * Lets the process end while the server listens, even if a subscriber or a loop waits for
   * channels. As with a `net.Server`, the channels that it has handed out are not affected.
   */
  unref(): this {
    this.loopRef.unref();
    this.listener.servicePoint.unref();
    return this;
  }

  /** Stops listening, and completes `channels$`. The channels that it has emitted live on. */
  close(): void {
    if (!this.isOpen) return;
    this.listener.close();
    this.endChannels(false);
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { address, port, isOpen } = this;
    return printState(this, { address, port, isOpen }, options);
  }

  /** Aborts the channels that nobody has taken, and ends `channels$`. */
  private endChannels(isDeviceLost: boolean): void {
    const { acceptQueue, listener } = this;
    for (const channel of acceptQueue.clear()) channel.abort();
    if (!isDeviceLost) acceptQueue.end();
    else
      acceptQueue.fail(
        invalidState(`The server has stopped, because ${listener.adapter.name} has gone`),
      );
  }
}

/** Starts a server, like `rdma_bind_addr` and `rdma_listen`, or `dat_psp_create`. */
export function listen(options: ListenOptions = {}): Promise<ChannelServer> {
  return new Promise((resolve) => resolve(new ChannelServer(options)));
}
