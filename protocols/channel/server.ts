import { Observable, share, type Subscriber } from 'rxjs';
import type { ConnectionRequest, ServicePoint } from '../../dat/index.js';
import { checkInteger, checkOptions, handled } from '../../dat/support.js';
import { Fifo } from '../../support/fifo.js';
import { Channel } from './channel.js';
import { type Greeting, greet, hello, readGreeting, writeRefusal } from './greeting.js';
import { Hub } from './hub.js';
import { Session } from './session.js';
import { CHANNEL_OPTIONS, type ChannelOptions, type Settings, settingsOf } from './settings.js';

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

const KNOWN = [...CHANNEL_OPTIONS, 'host', 'port', 'backlog', 'handshakeTimeout'] as const;

/** Accepts channels. It keeps the process alive until it is closed. */
export class ChannelServer implements Disposable {
  readonly address: string;
  readonly port: number;
  /** New channels, to every subscriber. They queue while there is none. */
  readonly channels$: Observable<Channel>;

  private readonly settings: Settings;
  private readonly backlog: number;
  private readonly handshakeTimeout: number;
  private readonly hub: Hub;
  private readonly point: ServicePoint;
  /** Oldest first, each with its deadline. */
  private readonly halfOpen = new Map<Session, NodeJS.Timeout>();
  private readonly unclaimed = new Fifo<Channel>();
  private subscriber: Subscriber<Channel> | undefined = undefined;
  private isOpen = true;

  /** @internal */
  constructor(options: ListenOptions) {
    checkOptions('listen', options, KNOWN);
    const { host, port, backlog = 128, handshakeTimeout = 30_000 } = options;
    this.settings = settingsOf(options);
    this.backlog = checkInteger('backlog', backlog, 1, 65535);
    this.handshakeTimeout = checkInteger('handshakeTimeout', handshakeTimeout, 1, 2 ** 31 - 1);
    this.hub = Hub.acquire(this.settings);
    try {
      this.point = this.hub.adapter.listen({ host, port });
    } catch (error) {
      this.hub.release();
      throw error;
    }
    this.address = this.point.address;
    this.port = this.point.port;
    this.point.requests$.subscribe({
      next: (request) => this.answer(request),
      complete: () => this.close(),
    });
    this.channels$ = new Observable<Channel>((subscriber) => {
      this.subscriber = subscriber;
      this.deliverSoon();
      return () => (this.subscriber = undefined);
    }).pipe(share());
  }

  /** Stops listening, and completes `channels$`. The channels that it has emitted live on. */
  close(): void {
    if (!this.isOpen) return;
    this.isOpen = false;
    this.point.close();
    for (const session of this.halfOpen.keys()) this.drop(session);
    while (this.unclaimed.length > 0) this.unclaimed.shift().abort();
    this.hub.release();
    this.deliverSoon();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  private answer(request: ConnectionRequest): void {
    const full = this.subscriber === undefined && this.unclaimed.length >= this.backlog;
    const peer = full ? 'busy' : readGreeting(request.privateData, this.settings.token);
    try {
      if (typeof peer === 'string') request.reject({ privateData: writeRefusal(peer) });
      else this.accept(request, peer);
    } catch {
      // Memory or descriptors have run out, which must not end the server.
      request.reject({ privateData: writeRefusal('busy') });
    }
  }

  private accept(request: ConnectionRequest, peer: Greeting): void {
    const { settings, halfOpen } = this;
    // The oldest makes way, so that clients which stall cannot keep others out.
    const [oldest] = halfOpen.keys();
    if (halfOpen.size >= this.backlog) this.drop(oldest);
    const session = new Session(this.hub, settings);
    const privateData = greet(settings, this.hub.adapter, peer.bytes);
    // Our own thread may have been the slow one, so what has come meanwhile is read first.
    const expire = (): unknown => setImmediate(() => setImmediate(() => this.drop(session)));
    halfOpen.set(session, setTimeout(expire, this.handshakeTimeout));
    void session.over.promise.then(() => this.forget(session));
    session.openAsServer(peer, hello(settings.token, peer.bytes, privateData), () => {
      this.forget(session);
      this.unclaimed.push(new Channel(session));
      this.deliverSoon();
    });
    void handled(request.accept(session.endpoint, { privateData, timeout: Infinity }));
  }

  /** Says whether it was half open. */
  private forget(session: Session): boolean {
    clearTimeout(this.halfOpen.get(session));
    return this.halfOpen.delete(session);
  }

  private drop(session: Session): void {
    if (this.forget(session)) session.fail('its handshake did not finish');
  }

  private deliverSoon(): void {
    queueMicrotask(() => {
      while (this.subscriber && this.unclaimed.length > 0) {
        this.subscriber.next(this.unclaimed.shift());
      }
      if (!this.isOpen) this.subscriber?.complete();
    });
  }
}

/** Starts a server. */
export function listen(options: ListenOptions = {}): Promise<ChannelServer> {
  return new Promise((resolve) => resolve(new ChannelServer(options)));
}
