/** The TCP link: iWARP over non-blocking sockets. */
import { disableNagle, maxSegmentSize, stopPacing } from '../../../ffi/libc/socket-options.js';
import { localAddressOf, remoteAddressOf } from '../../../ffi/libc/socket.js';
import type { DialParameters } from '../../../support/connection-options.js';
import { Fifo } from '../../../support/fifo.js';
import { isLoopback } from '../../../support/ip.js';
import type { SocketAddress } from '../../attributes.js';
import type { IwarpOptions, Listener } from '../../contract.js';
import type { Grant } from '../keys.js';
import type { Connection, LinkDriver, LinkHost, LinkRequest } from '../link.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { Batch } from './batch.js';
import { TcpConnection } from './connection.js';
import { Staging } from './deframer.js';
import { Dialer } from './dialer.js';
import { Lingering } from './linger.js';
import { listenForMpa } from './listener.js';
import type { Terms } from './mpa.js';
import { CRC_SIZE, MAX_LONG_PAYLOAD, MAX_PAYLOAD, MIN_PAYLOAD, UNTAGGED_HEADER } from './wire.js';

/** While one connection has all the traffic, the others are looked at once in this many turns. */
const HOT_PATIENCE = 16;
/** For how many turns every descriptor is looked at, after traffic on a second connection. */
const CROWDED_TURNS = 256;
const SPARE_BATCHES = 4;

export class TcpLink implements LinkDriver {
  patience = 0;
  readonly options: IwarpOptions;
  readonly staging = new Staging();
  readonly lingering: Lingering;
  /** The connection that had input last. Reading it directly saves a system call a message. */
  private hot: TcpConnection | undefined = undefined;
  private crowdedTurns = 0;
  private connections = 0;
  private readonly debtors = new Fifo<TcpConnection>();
  private readonly congested = new Set<TcpConnection>();
  private readonly spareBatches = new Fifo<Batch>();
  /** The last to be borrowed: the only one that a connection which is not congested can hold. */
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

  listen(local: SocketAddress, onRequest: (request: LinkRequest) => void): Listener {
    return listenForMpa(this, local, onRequest);
  }

  /** All else checks the key before each access, but a batch cannot leave a frame unfinished. */
  revoking(grant: Grant): void {
    for (const connection of this.congested) connection.giveBack(grant);
    // A bind takes effect while a batch is being filled, before its socket can prove congested.
    this.newestBatch?.giveBack(grant);
  }

  progress(): boolean {
    if (this.debtors.length > 0) this.collectDebts(false);
    const { hot } = this;
    if (this.crowdedTurns > 0) this.crowdedTurns--;
    if (hot === undefined || this.crowdedTurns > 0 || this.congested.size > 0) {
      this.patience = this.connections > 0 ? 1 : 0;
      return false;
    }
    this.patience = HOT_PATIENCE;
    return hot.receive();
  }

  arm(): boolean {
    this.collectDebts(true);
    return this.debtors.length > 0;
  }

  close(): void {
    this.lingering.hurry();
  }

  // The rest is for the link's own parts.

  configure(socket: number): void {
    disableNagle(socket);
  }

  createConnection(
    queuePair: SoftQueuePair,
    socket: number,
    terms: Terms,
    privateData: Uint8Array,
  ): TcpConnection {
    const route = {
      socket,
      local: localAddressOf(socket),
      remote: remoteAddressOf(socket),
      privateData,
      maxPayload: this.options.maxFrameSize ?? this.payloadSize(socket, terms),
    };
    // Within a host nothing congests, and BBR would hold bursts to the rate that it has last seen.
    const { local, remote } = route;
    if (isLoopback(remote.address) || remote.address === local.address) stopPacing(socket);
    this.connections++;
    return new TcpConnection(this, queuePair, route, terms);
  }

  forget(connection: TcpConnection): void {
    this.connections--;
    this.congested.delete(connection);
    if (this.hot === connection) this.hot = undefined;
  }

  noteActive(connection: TcpConnection): void {
    if (connection === this.hot) return;
    if (this.hot !== undefined) this.crowdedTurns = CROWDED_TURNS;
    this.hot = connection;
  }

  noteDebtor(connection: TcpConnection): void {
    this.debtors.push(connection);
    this.host.wake();
  }

  noteCongestion(connection: TcpConnection, congested: boolean): void {
    if (congested) this.congested.add(connection);
    else this.congested.delete(connection);
  }

  /** A connection keeps a batch only while its socket is full, so an idle one holds none. */
  borrowBatch(crc: boolean): Batch {
    const batch = this.spareBatches.length > 0 ? this.spareBatches.shift() : new Batch();
    batch.crc = crc;
    this.newestBatch = batch;
    return batch;
  }

  returnBatch(batch: Batch): void {
    if (this.spareBatches.length < SPARE_BATCHES) this.spareBatches.push(batch);
  }

  private collectDebts(now: boolean): void {
    const { debtors } = this;
    for (let count = debtors.length; count > 0; count--) {
      const debtor = debtors.shift();
      if (!debtor.payDebt(now)) debtors.push(debtor);
    }
  }

  private payloadSize(socket: number, { extended, crc }: Terms): number {
    if (extended) return crc ? MAX_PAYLOAD : MAX_LONG_PAYLOAD;
    // Adapters may want each frame in one TCP segment, and siw wants no padding before its CRC.
    const fitting = (maxSegmentSize(socket) - UNTAGGED_HEADER - CRC_SIZE) & ~7;
    return Math.min(Math.max(fitting, MIN_PAYLOAD), MAX_PAYLOAD);
  }
}
