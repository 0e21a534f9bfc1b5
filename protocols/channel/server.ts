import { Observable, type Subscriber } from 'rxjs';
import type { ConnectionRequest, DatError, ServicePoint } from '../../dat/index.js';
import { MAX_TIMEOUT } from '../../runtime/pending.js';
import { absorbingPeerErrors, inSubscriberContext, shareInContext } from '../../runtime/streams.js';
import { nextMicrotask } from '../../runtime/timers.js';
import { checkInteger, invalidState, readOptions } from '../../support/arguments.js';
import { BySource } from '../../support/by-source.js';
import { MAX_BACKLOG } from '../../support/connection-options.js';
import { Fifo } from '../../support/fifo.js';
import { Channel } from './channel.js';
import {
  greet,
  type Greeting,
  hello,
  readGreeting,
  type Refusal,
  writeRefusal,
} from './greeting.js';
import { Handshakes } from './handshakes.js';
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

const MAX_WAITING = 1024;

interface Waiting {
  readonly request: ConnectionRequest;
  readonly peer: Greeting;
}

/** Accepts channels. It keeps the process alive until it is closed. */
export class ChannelServer implements Disposable {
  readonly address: string;
  readonly port: number;
  /** New channels, to every subscriber; they queue while there is none. It fails with the device. */
  readonly channels$: Observable<Channel>;

  private readonly settings: Settings;
  private readonly backlog: number;
  private readonly hub: Hub;
  private readonly point: ServicePoint;
  /** Requests that wait for room among the handshakes. */
  private readonly waiting = new BySource<Waiting>();
  private readonly handshakes: Handshakes;
  private readonly unclaimed = new Fifo<Channel>();
  private subscriber: Subscriber<Channel> | undefined = undefined;
  private open = true;
  private error: DatError | undefined = undefined;

  /** @internal */
  constructor(options: ListenOptions) {
    options = readOptions('listen', options, KNOWN);
    const { host, port, backlog = 128, handshakeTimeout = 30_000 } = options;
    this.settings = settingsOf(options);
    this.backlog = checkInteger('backlog', backlog, 1, MAX_BACKLOG);
    checkInteger('handshakeTimeout', handshakeTimeout, 1, MAX_TIMEOUT);
    this.handshakes = new Handshakes(backlog, handshakeTimeout);
    this.hub = Hub.acquire(this.settings);
    try {
      // Our own limit must come first, since it chooses whom to refuse.
      this.point = this.hub.adapter.listen({ host, port, backlog: 2 * MAX_WAITING });
    } catch (error) {
      this.hub.release();
      throw error;
    }
    this.address = this.point.address;
    this.port = this.point.port;
    this.point.requests$.subscribe({
      next: (request) => this.consider(request),
      complete: () => this.lost(),
    });
    this.channels$ = new Observable<Channel>((subscriber) => {
      this.subscriber = subscriber;
      this.deliverSoon();
      return () => (this.subscriber = undefined);
    }).pipe(inSubscriberContext, shareInContext, absorbingPeerErrors);
  }

  get isOpen(): boolean {
    return this.open;
  }

  /** Stops listening, and completes `channels$`. The channels that it has emitted live on. */
  close(): void {
    if (!this.open) return;
    this.open = false;
    this.point.close();
    for (const entry of this.waiting) this.turnAway(entry);
    this.handshakes.close();
    while (this.unclaimed.length > 0) this.unclaimed.shift().abort();
    this.hub.release();
    this.deliverSoon();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** Those that cannot succeed are refused before they cost any memory. */
  private consider(request: ConnectionRequest): void {
    const peer = readGreeting(request.privateData, this.settings.token);
    if (typeof peer === 'string') refuse(request, peer);
    else this.enqueue({ request, peer });
    this.admit();
  }

  /** When too many wait, one is refused from the source that has the most. */
  private enqueue(entry: Waiting): void {
    const { waiting } = this;
    const source = entry.request.remote.address;
    waiting.add(source, entry);
    if (waiting.size <= MAX_WAITING) return;
    this.turnAway(waiting.oldestOfLargest(waiting.count(source)) ?? entry);
  }

  private turnAway(entry: Waiting): void {
    this.waiting.delete(entry);
    refuse(entry.request, 'busy');
  }

  private admit(): void {
    const { waiting, handshakes } = this;
    for (let entry; (entry = waiting.oldestOfBest((source) => -handshakes.count(source)));) {
      const { request, peer } = entry;
      if (!handshakes.hasRoomFor(request.remote.address)) break;
      waiting.delete(entry);
      const isFull = this.subscriber === undefined && this.unclaimed.length >= this.backlog;
      try {
        if (isFull) refuse(request, 'busy');
        else this.accept(request, peer);
      } catch {
        // Memory or descriptors have run out, which must not end the server.
        refuse(request, 'busy');
      }
    }
    handshakes.watch(waiting.size > 0);
  }

  private accept(request: ConnectionRequest, peer: Greeting): void {
    const { settings, handshakes } = this;
    const privateData = greet(settings, this.hub.adapter, peer.bytes);
    const session = new Session(this.hub, settings);
    const makeWay = (): void => {
      if (handshakes.delete(session)) this.admit();
    };
    handshakes.add(request.remote.address, session);
    void session.over.promise.then(makeWay);
    session.openAsServer(peer, hello(settings.token, peer.bytes, privateData), () => {
      this.unclaimed.push(new Channel(session));
      this.deliverSoon();
      makeWay();
    });
    request
      .accept(session.endpoint, { privateData, timeout: Infinity, keepAlive: settings.keepAlive })
      .catch((error: unknown) => session.fail(error));
  }

  /** The service point has closed under us. */
  private lost(): void {
    const { adapter } = this.hub;
    if (this.open && adapter.isOpen) {
      this.error = invalidState(`The server has stopped, because ${adapter.name} has gone`);
    }
    this.close();
  }

  private deliverSoon(): void {
    nextMicrotask(() => {
      while (this.subscriber && this.unclaimed.length > 0) {
        this.subscriber.next(this.unclaimed.shift());
      }
      if (this.error !== undefined) this.subscriber?.error(this.error);
      else if (!this.open) this.subscriber?.complete();
    });
  }
}

function refuse(request: ConnectionRequest, refusal: Refusal): void {
  request.reject({ privateData: writeRefusal(refusal) });
}

/** Starts a server. */
export function listen(options: ListenOptions = {}): Promise<ChannelServer> {
  return new Promise((resolve) => resolve(new ChannelServer(options)));
}
