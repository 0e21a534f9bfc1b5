/** The TCP link: iWARP over non-blocking sockets. */
import { maxSegmentSize, stopPacing } from '../../../ffi/libc/socket-options.js';
import { localAddressOf, remoteAddressOf } from '../../../ffi/libc/socket.js';
import { Timer } from '../../../runtime/timers.js';
import type { DialParameters } from '../../../support/connection-options.js';
import { Fifo } from '../../../support/fifo.js';
import { isLoopback } from '../../../support/ip.js';
import type { SocketAddress } from '../../attributes.js';
import type { IwarpOptions, Listener } from '../../contract.js';
import { Lingering } from '../../sockets/linger.js';
import type { Grant } from '../keys.js';
import type { Connection, LinkDriver, LinkHost, LinkRequest } from '../link.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { Batch } from './batch.js';
import { TcpConnection } from './connection.js';
import { Staging } from './deframer.js';
import { Dialer } from './dialer.js';
import { listenForMpa } from './listener.js';
import type { Negotiated } from './mpa.js';
import { CRC_SIZE, MAX_LONG_PAYLOAD, MAX_PAYLOAD, MIN_PAYLOAD, UNTAGGED_HEADER } from './wire.js';

/**
 * While one connection has all the traffic it is read directly, and epoll is called only once in
 * this many turns.
 */
const DIRECT_READ_POLL_INTERVAL = 16;
/** After input on a second connection, epoll is called on every turn for this many turns. */
const POLL_ALL_TURNS = 256;
const SPARE_BATCHES = 4;
/** How long a Status may wait on a connection that acknowledges lazily. */
const LAZY_ACK_MS = 100;

export class TcpLink implements LinkDriver {
  pollInterval = 0;
  readonly options: IwarpOptions;
  readonly staging = new Staging();
  readonly lingering: Lingering;
  /**
   * The connection that had input last. Reading it without epoll saves one system call for each
   * message.
   */
  private lastActive: TcpConnection | undefined = undefined;
  private pollAllTurns = 0;
  private connections = 0;
  /** The connections whose Status waits for `lazyAckTimer`. */
  private readonly lazyAcks = new Set<TcpConnection>();
  private lazyAckTimer: Timer | undefined = undefined;
  /** The connections that have a Status frame (an ACK and credit update) to send. */
  private readonly pendingAcks = new Fifo<TcpConnection>();
  private readonly sendBlocked = new Set<TcpConnection>();
  private readonly spareBatches = new Fifo<Batch>();
  /**
   * The batch that was borrowed last. Any other batch in use belongs to a connection in
   * `sendBlocked`.
   */
  private newestBatch: Batch | undefined = undefined;

  constructor(readonly host: LinkHost) {
    this.options = { ...host.options.iwarp };
    this.lingering = new Lingering(host.descriptors);
  }

  connect(
    queuePair: SoftQueuePair,
    remote: SocketAddress,
    privateData: Uint8Array,
    parameters: DialParameters,
  ): Connection {
    return new Dialer(this, queuePair, remote, privateData, parameters);
  }

  listen(
    local: SocketAddress,
    reusePort: boolean,
    onRequest: (request: LinkRequest) => void,
  ): Listener {
    return listenForMpa(this, local, reusePort, onRequest);
  }

  /**
   * Copies the unsent bytes that any batch references under this key, since a frame that has been
   * begun cannot be abandoned. Every other access checks the key first, and needs nothing here.
   */
  revoking(grant: Grant): void {
    for (const connection of this.sendBlocked) connection.copyUnsent(grant);
    // A bind can revoke a key while a batch is being filled, before that connection is in
    // `sendBlocked`.
    this.newestBatch?.copyUnsent(grant);
  }

  progress(): boolean {
    if (this.pendingAcks.length > 0) this.flushAcks(false);
    const { lastActive } = this;
    if (this.pollAllTurns > 0) this.pollAllTurns--;
    if (lastActive === undefined || this.pollAllTurns > 0 || this.sendBlocked.size > 0) {
      this.pollInterval = this.connections > 0 ? 1 : 0;
      return false;
    }
    this.pollInterval = DIRECT_READ_POLL_INTERVAL;
    return lastActive.receive();
  }

  arm(): boolean {
    this.flushAcks(true);
    return this.pendingAcks.length > 0;
  }

  close(): void {
    this.lazyAckTimer?.cancel();
    this.lingering.closeFlushed();
  }

  // The methods below are called by the link's dialers, listeners and connections.

  createConnection(
    queuePair: SoftQueuePair,
    socket: number,
    negotiated: Negotiated,
    privateData: Uint8Array,
  ): TcpConnection {
    const route = {
      socket,
      local: localAddressOf(socket),
      remote: remoteAddressOf(socket),
      privateData,
      maxPayload: this.options.maxFrameSize ?? this.payloadSize(socket, negotiated),
    };
    // There is no congestion within a host, and BBR's pacing would limit a burst to the rate that
    // it last measured.
    const { local, remote } = route;
    if (isLoopback(remote.address) || remote.address === local.address) stopPacing(socket);
    this.connections++;
    this.host.wake();
    return new TcpConnection(this, queuePair, route, negotiated);
  }

  forget(connection: TcpConnection): void {
    this.connections--;
    this.sendBlocked.delete(connection);
    this.lazyAcks.delete(connection);
    if (this.lastActive === connection) this.lastActive = undefined;
  }

  noteActive(connection: TcpConnection): void {
    if (connection === this.lastActive) return;
    if (this.lastActive !== undefined) this.pollAllTurns = POLL_ALL_TURNS;
    this.lastActive = connection;
  }

  addPendingAck(connection: TcpConnection): void {
    this.pendingAcks.push(connection);
    this.host.wake();
  }

  addLazyAck(connection: TcpConnection): void {
    this.lazyAcks.add(connection);
    this.lazyAckTimer ??= Timer.after(LAZY_ACK_MS, () => this.flush()).unref();
  }

  flush(): void {
    this.lazyAckTimer?.cancel();
    this.lazyAckTimer = undefined;
    for (const connection of this.lazyAcks) connection.sendAck();
    this.lazyAcks.clear();
  }

  noteSendBlocked(connection: TcpConnection, sendBlocked: boolean): void {
    if (sendBlocked) this.sendBlocked.add(connection);
    else this.sendBlocked.delete(connection);
  }

  /**
   * Lends an empty batch. A connection keeps it only while sending is blocked, so an idle
   * connection holds none.
   */
  borrowBatch(crc: boolean): Batch {
    const batch = this.spareBatches.length > 0 ? this.spareBatches.shift() : new Batch();
    batch.crc = crc;
    this.newestBatch = batch;
    return batch;
  }

  returnBatch(batch: Batch): void {
    if (this.spareBatches.length < SPARE_BATCHES) this.spareBatches.push(batch);
  }

  private flushAcks(force: boolean): void {
    const { pendingAcks } = this;
    for (let count = pendingAcks.length; count > 0; count--) {
      const connection = pendingAcks.shift();
      if (!connection.flushAck(force)) pendingAcks.push(connection);
    }
  }

  private payloadSize(socket: number, { extended, crc }: Negotiated): number {
    if (extended) return crc ? MAX_PAYLOAD : MAX_LONG_PAYLOAD;
    // Hardware adapters may need each frame to fit one TCP segment, and siw needs a payload size
    // that requires no padding before the CRC.
    const fitting = (maxSegmentSize(socket) - UNTAGGED_HEADER - CRC_SIZE) & ~7;
    return Math.min(Math.max(fitting, MIN_PAYLOAD), MAX_PAYLOAD);
  }
}
