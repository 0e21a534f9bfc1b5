import type { Observable } from 'rxjs';
import type { ConnectionRequest, ServicePoint, SocketAddress } from '../../dat/index.js';
import { EventQueue } from '../../runtime/event-queue.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { MAX_TIMEOUT } from '../../runtime/pending.js';
import { checkInteger, invalidState, readOptions } from '../../support/arguments.js';
import { BySource } from '../../support/by-source.js';
import { MAX_BACKLOG } from '../../support/connection-options.js';
import { Channel } from './channel.js';
import { Handshakes } from './handshakes.js';
import {
  decodeGreeting,
  encodeGreeting,
  encodeReject,
  type Greeting,
  helloProof,
  type RejectReason,
} from './private-data.js';
import { Session } from './session.js';
import { CHANNEL_OPTIONS, type ChannelOptions, checkSettings, type Settings } from './settings.js';
import { SharedDispatcher } from './shared-dispatcher.js';

export interface ListenOptions extends ChannelOptions {
  /** A local IP address. By default the adapter's own, which on `soft` is loopback. */
  readonly host?: string;
  /** 0, the default, picks a free one. */
  readonly port?: number;
  /** How many channels may be half open, and how many may await a subscriber; 128 by default. */
  readonly backlog?: number;
  /** Milliseconds that a client has to finish its handshake; 30000 by default. */
  readonly handshakeTimeout?: number;
}

const LISTEN_OPTIONS = [...CHANNEL_OPTIONS, 'host', 'port', 'backlog', 'handshakeTimeout'] as const;

const MAX_WAITING_REQUESTS = 1024;

interface WaitingRequest {
  readonly request: ConnectionRequest;
  readonly peer: Greeting;
}

/*
 * A client passes through three bounded stages:
 *
 *     connection    valid      waiting   accept    handshakes    hello    accept    channels$,
 *     request    -> greeting   requests  ------>   (half open)   ---->    queue  -> for await
 */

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

  private readonly settings: Settings;
  private readonly backlog: number;
  private readonly shared: SharedDispatcher;
  private readonly servicePoint: ServicePoint;
  private readonly loopRef: LoopRef;
  /** Requests that wait for room among the handshakes. */
  private readonly waiting = new BySource<WaitingRequest>();
  private readonly handshakes: Handshakes;
  /** Open channels that the application has not taken yet. */
  private readonly acceptQueue: EventQueue<Channel>;
  private open = true;

  /** @internal */
  constructor(options: ListenOptions) {
    options = readOptions('listen', options, LISTEN_OPTIONS);
    const { host, port, backlog = 128, handshakeTimeout = 30_000 } = options;
    this.settings = checkSettings(options);
    this.backlog = checkInteger('backlog', backlog, 1, MAX_BACKLOG);
    checkInteger('handshakeTimeout', handshakeTimeout, 1, MAX_TIMEOUT);
    this.handshakes = new Handshakes(backlog, handshakeTimeout);
    this.shared = SharedDispatcher.acquire(this.settings);
    const { adapter } = this.shared;
    try {
      // A larger backlog than `MAX_WAITING_REQUESTS`, so that our limit applies first: the service
      // point's is not fair between source addresses.
      this.servicePoint = adapter.listen({ host, port, backlog: 2 * MAX_WAITING_REQUESTS });
    } catch (error) {
      this.shared.release();
      throw error;
    }
    this.address = this.servicePoint.address;
    this.port = this.servicePoint.port;
    this.loopRef = new LoopRef(adapter.loopRef);
    this.acceptQueue = new EventQueue(this.loopRef, 'channels', (channel) => channel.ref());
    this.channels$ = this.acceptQueue.observable;
    this.servicePoint.requests$.subscribe({
      next: (request) => this.onRequest(request),
      complete: () => this.onServicePointClosed(),
    });
  }

  get isOpen(): boolean {
    return this.open;
  }

  /** `address` and `port` together, as from `getsockname` or `rdma_get_local_addr`. */
  get local(): SocketAddress {
    return this.servicePoint.local;
  }

  /**
   * Yields new channels until the server closes, like a loop of `accept`. Leaving the loop closes
   * nothing. It fails if the device is lost, or if `channels$` has a subscriber.
   */
  [Symbol.asyncIterator](): AsyncIterator<Channel, undefined> {
    return this.acceptQueue.iterate();
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    this.servicePoint.ref();
    return this;
  }

  /**
   * Lets the process end while the server listens, even if a subscriber or a loop waits for
   * channels. As with a `net.Server`, the channels that it has handed out are not affected.
   */
  unref(): this {
    this.loopRef.unref();
    this.servicePoint.unref();
    return this;
  }

  /** Stops listening, and completes `channels$`. The channels that it has emitted live on. */
  close(): void {
    if (!this.open) return;
    this.open = false;
    this.servicePoint.close();
    for (const entry of this.waiting) this.rejectWaiting(entry);
    this.handshakes.close();
    for (const channel of this.acceptQueue.clear()) channel.abort();
    this.acceptQueue.end();
    this.shared.release();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** Queues a request or, if its greeting is bad, rejects it before any memory is registered. */
  private onRequest(request: ConnectionRequest): void {
    const peer = decodeGreeting(request.privateData, this.settings.token);
    if (typeof peer === 'string') reject(request, peer);
    else this.addWaiting({ request, peer });
    this.acceptWaiting();
  }

  /** Queues a request. On overflow, rejects one from the source address that has the most. */
  private addWaiting(entry: WaitingRequest): void {
    const { waiting } = this;
    const source = entry.request.remote.address;
    waiting.add(source, entry);
    if (waiting.size <= MAX_WAITING_REQUESTS) return;
    this.rejectWaiting(waiting.oldestOfLargest(waiting.count(source)) ?? entry);
  }

  private rejectWaiting(entry: WaitingRequest): void {
    this.waiting.delete(entry);
    reject(entry.request, 'busy');
  }

  /** Starts handshakes while there is room, first for the source address that has the fewest. */
  private acceptWaiting(): void {
    const { waiting, handshakes, acceptQueue } = this;
    for (let entry; (entry = waiting.oldestOfBest((source) => -handshakes.count(source)));) {
      const { request, peer } = entry;
      if (!handshakes.hasRoomFor(request.remote.address)) break;
      waiting.delete(entry);
      const isFull = !acceptQueue.hasReader && acceptQueue.length >= this.backlog;
      try {
        if (isFull) reject(request, 'busy');
        else this.accept(request, peer);
      } catch {
        // Memory or descriptors have run out, which must not end the server.
        reject(request, 'busy');
      }
    }
    handshakes.updateDeadline(waiting.size > 0);
  }

  private accept(request: ConnectionRequest, peer: Greeting): void {
    const { settings, handshakes } = this;
    const privateData = encodeGreeting(settings, this.shared.adapter, peer.bytes);
    const session = new Session(this.shared, settings);
    // The application cannot unreference a channel that it has not seen, so it starts unreferenced.
    session.loopRef.unref();
    const endHandshake = (): void => {
      if (handshakes.delete(session)) this.acceptWaiting();
    };
    handshakes.add(request.remote.address, session);
    void session.finished.promise.then(endHandshake);
    session.openAsServer(peer, helloProof(settings.token, peer.bytes, privateData), () => {
      const channel = new Channel(session);
      const isQueued = this.acceptQueue.push(channel);
      if (!isQueued) channel.ref();
      endHandshake();
    });
    request
      .accept(session.endpoint, { privateData, timeout: Infinity, keepAlive: settings.keepAlive })
      .catch((error: unknown) => session.fail(error));
  }

  /**
   * Closes the server. If neither it nor its adapter was closed on purpose, the device has been
   * lost, and `channels$` fails.
   */
  private onServicePointClosed(): void {
    const { adapter } = this.shared;
    if (this.open && adapter.isOpen) {
      for (const channel of this.acceptQueue.clear()) channel.abort();
      const error = invalidState(`The server has stopped, because ${adapter.name} has gone`);
      this.acceptQueue.fail(error);
    }
    this.close();
  }
}

function reject(request: ConnectionRequest, reason: RejectReason): void {
  request.reject({ privateData: encodeReject(reason) });
}

/** Starts a server, like `rdma_bind_addr` and `rdma_listen`, or `dat_psp_create`. */
export function listen(options: ListenOptions = {}): Promise<ChannelServer> {
  return new Promise((resolve) => resolve(new ChannelServer(options)));
}
