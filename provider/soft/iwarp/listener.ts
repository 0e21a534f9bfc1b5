import { EPOLLIN } from '../../../ffi/epoll.js';
import { familyOf } from '../../../ffi/socket-address.js';
import { acceptSocket, listenOn, localAddressOf, openStreamSocket } from '../../../ffi/socket.js';
import { WOULD_BLOCK } from '../../../ffi/socket.js';
import { Errno } from '../../../ffi/system-error.js';
import type { SocketAddress } from '../../attributes.js';
import type { Listener } from '../../contract.js';
import type { Alarm, DescriptorSet, Watched } from '../descriptor-set.js';
import type { LinkRequest } from '../link.js';
import type { TcpLink } from './link.js';
import { MpaReader } from './mpa.js';
import { TcpRequest } from './request.js';

/** How many peers may be yet to send their request, and for how long. */
export const MAX_HANDSHAKES = 128;
export const HANDSHAKE_MILLISECONDS = 10_000;
const ACCEPTS_PER_TURN = 16;
/** The kernel lowers this to its own limit. */
const KERNEL_BACKLOG = 4096;
const REST_MILLISECONDS = 100;

interface Handshake {
  readonly reader: MpaReader;
  readonly deadline: Alarm;
}

/** Accepts TCP connections, and reports those that send a good MPA request. */
export class TcpListener implements Listener, Watched {
  readonly local: SocketAddress;
  private readonly socket: number;
  private readonly descriptors: DescriptorSet;
  /** By socket, oldest first. */
  private readonly handshakes = new Map<number, Handshake>();
  /** Set while the process has no descriptor to spare. */
  private rest: Alarm | undefined = undefined;

  constructor(
    private readonly link: TcpLink,
    local: SocketAddress,
    private readonly onRequest: (request: LinkRequest) => void,
  ) {
    const family = familyOf(local.address);
    this.descriptors = link.host.descriptors;
    this.socket = openStreamSocket(family, (socket) => {
      // Accepted sockets inherit the settings.
      link.configure(socket);
      listenOn(socket, family, local, KERNEL_BACKLOG);
      this.descriptors.watch(socket, EPOLLIN, this);
    });
    this.local = localAddressOf(this.socket);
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
    this.handshakes.set(socket, { reader: new MpaReader('request'), deadline });
    try {
      this.descriptors.watch(socket, EPOLLIN, { ready: () => this.listenTo(socket) });
    } catch {
      this.drop(socket);
    }
    this.listenTo(socket);
    if (this.handshakes.size > MAX_HANDSHAKES) this.evictOldest();
  }

  private listenTo(socket: number): void {
    let request: TcpRequest;
    try {
      const frame = this.handshakes.get(socket)?.reader.read(socket);
      if (frame === undefined) return;
      request = new TcpRequest(this.link, socket, frame);
    } catch {
      // Whoever it is, it is not an iWARP peer, and there is nobody to tell.
      this.drop(socket);
      return;
    }
    this.forget(socket);
    if (request.frame.markers) request.reject(new Uint8Array(0));
    else this.onRequest(request);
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
