import { EPOLLIN } from '../../ffi/libc/epoll.js';
import { acceptSocket, WOULD_BLOCK } from '../../ffi/libc/socket.js';
import type { Alarm } from '../../runtime/alarms.js';
import { BySource } from '../../support/by-source.js';
import { rejectionAsFull, type Shortage } from '../../support/server-full.js';
import { Errno } from '../../support/system-error.js';
import type { DescriptorSet, Watched } from './descriptor-set.js';

/** How many peers may be yet to send their request, and for how long. */
export const MAX_HANDSHAKES = 128;
export const HANDSHAKE_MILLISECONDS = 10_000;
/** The kernel lowers this to its own limit. */
export const KERNEL_BACKLOG = 4096;
const ACCEPTS_PER_TURN = 16;
const REST_MILLISECONDS = 100;

/** Reads what has come of a request. It gives nothing until that is whole, and throws if it is bad. */
export type RequestReader<Request> = () => Request | undefined;

/** What differs between links. */
export interface AcceptorLink<Request> {
  /** Who a socket is from, as far as fairness goes. It may throw if the peer has gone. */
  sourceOf(socket: number): string;
  readerFor(socket: number): RequestReader<Request>;
  /** Sends a rejection at once, however much of the request has come. It never throws. */
  reject(socket: number, privateData: Uint8Array): void;
  onRequest(request: Request): void;
}

interface Handshake<Request> {
  readonly read: RequestReader<Request>;
  readonly deadline: Alarm;
}

/** Accepts connections on a listening socket, and reports those that send a good request in time. */
export class Acceptor<Request> implements Watched {
  /** By socket. */
  private readonly handshakes = new Map<number, Handshake<Request>>();
  private readonly sources = new BySource<number>();
  /** Set while not even the spare descriptor lets us accept. */
  private rest: Alarm | undefined = undefined;

  constructor(
    private readonly descriptors: DescriptorSet,
    private readonly socket: number,
    private readonly link: AcceptorLink<Request>,
  ) {
    try {
      this.watch();
    } catch (error) {
      this.close();
      throw error;
    }
  }

  ready(): void {
    for (let count = 0; count < ACCEPTS_PER_TURN; count++) {
      const socket = acceptSocket(this.socket);
      if (socket === WOULD_BLOCK) return;
      if (socket >= 0) {
        this.greet(socket);
      } else if (socket !== -Errno.ECONNABORTED) {
        // Descriptors run out before the queue is looked at, so only the first try means a peer.
        if (count === 0 && !this.evictOne('resources')) this.refuseWaiting();
        return;
      }
    }
  }

  close(): void {
    this.rest?.cancel();
    for (const socket of this.handshakes.keys()) this.drop(socket);
    this.descriptors.release(this.socket);
  }

  private watch(): void {
    this.descriptors.watch(this.socket, this.rest ? 0 : EPOLLIN, this);
  }

  /** Tells the peers in the kernel's queue that we are full, so that they need not time out. */
  private refuseWaiting(): void {
    for (let count = 0; count < ACCEPTS_PER_TURN; count++) {
      const result = this.descriptors.withSpare(() => {
        const socket = acceptSocket(this.socket);
        if (socket < 0) return socket;
        this.link.reject(socket, rejectionAsFull('resources'));
        this.descriptors.release(socket);
        return socket;
      });
      if (result === WOULD_BLOCK) return;
      if (result >= 0 || result === -Errno.ECONNABORTED) continue;
      this.takeRest();
      return;
    }
  }

  private takeRest(): void {
    this.rest ??= this.descriptors.after(REST_MILLISECONDS, () => {
      this.rest = undefined;
      this.watch();
    });
    this.watch();
  }

  private greet(socket: number): void {
    const deadline = this.descriptors.after(HANDSHAKE_MILLISECONDS, () => this.evict(socket));
    this.handshakes.set(socket, { read: this.link.readerFor(socket), deadline });
    try {
      this.sources.add(this.link.sourceOf(socket), socket);
      this.descriptors.watch(socket, EPOLLIN, { ready: () => this.listenTo(socket) });
    } catch {
      this.drop(socket);
    }
    this.listenTo(socket);
    if (this.handshakes.size > MAX_HANDSHAKES) this.evictOne('backlog');
  }

  private listenTo(socket: number): void {
    let request;
    try {
      request = this.handshakes.get(socket)?.read();
    } catch {
      // Whoever it is, it does not speak our protocol, and there is nobody to tell.
      this.drop(socket);
    }
    if (request === undefined) return;
    this.forget(socket);
    this.link.onRequest(request);
  }

  /** The source that has the most handshakes loses its oldest, so that it cannot lock others out. */
  private evictOne(shortage: Shortage): boolean {
    const socket = this.sources.oldestOfLargest();
    if (socket !== undefined) this.evict(socket, shortage);
    return socket !== undefined;
  }

  /** Looks once more first: it may be we who were slow. */
  private evict(socket: number, shortage?: Shortage): void {
    this.listenTo(socket);
    if (shortage !== undefined && this.handshakes.has(socket)) {
      this.link.reject(socket, rejectionAsFull(shortage));
    }
    this.drop(socket);
  }

  private drop(socket: number): void {
    if (this.forget(socket)) this.descriptors.release(socket);
  }

  private forget(socket: number): boolean {
    this.handshakes.get(socket)?.deadline.cancel();
    this.sources.delete(socket);
    return this.handshakes.delete(socket);
  }
}
