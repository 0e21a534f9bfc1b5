import { EPOLLIN } from '../../ffi/epoll.js';
import { acceptSocket, WOULD_BLOCK } from '../../ffi/socket.js';
import { Errno } from '../../ffi/system-error.js';
import type { Alarm, DescriptorSet, Watched } from './descriptor-set.js';

/** How many peers may be yet to send their request, and for how long. */
export const MAX_HANDSHAKES = 128;
export const HANDSHAKE_MILLISECONDS = 10_000;
/** The kernel lowers this to its own limit. */
export const KERNEL_BACKLOG = 4096;
const ACCEPTS_PER_TURN = 16;
const REST_MILLISECONDS = 100;

/** Reads what has come of a request. It gives nothing until that is whole, and throws if it is bad. */
export type RequestReader<Request> = () => Request | undefined;

interface Handshake<Request> {
  readonly read: RequestReader<Request>;
  readonly deadline: Alarm;
}

/** Accepts connections on a listening socket, and reports those that send a good request in time. */
export class Acceptor<Request> implements Watched {
  /** By socket, oldest first. */
  private readonly handshakes = new Map<number, Handshake<Request>>();
  /** Set while the process has no descriptor to spare. */
  private rest: Alarm | undefined = undefined;

  constructor(
    private readonly descriptors: DescriptorSet,
    private readonly socket: number,
    private readonly readerFor: (socket: number) => RequestReader<Request>,
    private readonly onRequest: (request: Request) => void,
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
        if (count === 0 && !this.evictOldest()) this.takeRest();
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

  private takeRest(): void {
    this.rest ??= this.descriptors.after(REST_MILLISECONDS, () => {
      this.rest = undefined;
      this.watch();
    });
    this.watch();
  }

  private greet(socket: number): void {
    const deadline = this.descriptors.after(HANDSHAKE_MILLISECONDS, () => this.evict(socket));
    this.handshakes.set(socket, { read: this.readerFor(socket), deadline });
    try {
      this.descriptors.watch(socket, EPOLLIN, { ready: () => this.listenTo(socket) });
    } catch {
      this.drop(socket);
    }
    this.listenTo(socket);
    if (this.handshakes.size > MAX_HANDSHAKES) this.evictOldest();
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
    this.onRequest(request);
  }

  private evictOldest(): boolean {
    const oldest = this.handshakes.keys().next();
    if (!oldest.done) this.evict(oldest.value);
    return !oldest.done;
  }

  /** Looks once more first: it may be we who were slow. */
  private evict(socket: number): void {
    this.listenTo(socket);
    this.drop(socket);
  }

  private drop(socket: number): void {
    if (this.forget(socket)) this.descriptors.release(socket);
  }

  private forget(socket: number): boolean {
    this.handshakes.get(socket)?.deadline.cancel();
    return this.handshakes.delete(socket);
  }
}
