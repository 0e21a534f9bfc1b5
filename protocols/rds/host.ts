/** One local address and service port: its sockets, its connections, and the device under them. */
import { randomInt } from 'node:crypto';
import { isIPv4 } from 'node:net';
import { noop } from 'rxjs';
import { type ConnectionRequest, DatError } from '../../dat/index.js';
import { engine } from '../../runtime/engine.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { Timer } from '../../runtime/timers.js';
import { checkInteger, NO_BYTES } from '../../support/arguments.js';
import { canonical } from '../../support/ip.js';
import { checkAddress, describeService, type Peer, standardServicePort } from './address.js';
import { CongestionMap } from './congestion-map.js';
import { Connection, rejectAsFull, type ConnectionOwner } from './connection.js';
import { counters, reportUnhandled, Violation } from './counters.js';
import { Device, type DeviceOwner, type DeviceSettings } from './device.js';
import { chooseEviction } from './eviction.js';
import { decodeConnectPrivate, INCOMPATIBLE } from './handshake.js';
import type { Region } from './region.js';
import type { SendQueue } from './send-queue.js';
import { type ConnectionTable, Sender } from './sender.js';
import { tunables } from './tunables.js';
import { DISCARD_PORT, type MessageHeader, PING_PORT } from './wire.js';

/** What a host needs of a socket that is bound to one of its ports. */
export interface BoundSocket {
  /** Queues a message. Throws a `Violation` if the peer has sent past the congestion allowance. */
  deliver(peer: Peer, header: MessageHeader, payload: Uint8Array): void;
  /** Closes the socket, and fails its waits with the error. */
  abort(error: DatError): void;
}

const FIRST_PORT = DISCARD_PORT + 1;
const PORTS = 65536 - FIRST_PORT;
/** Unacknowledged pongs (answers to pings) on one connection, past which pings are ignored. */
const MAX_PONGS = 4096;

export class Host implements ConnectionOwner, ConnectionTable, DeviceOwner {
  readonly address: string;
  readonly scope: string;
  readonly servicePort: number;
  readonly congestion = new CongestionMap();
  /** The bound sockets, keyed by RDS port. */
  readonly sockets = new Map<number, BoundSocket>();
  /** The regions that are open to peers, keyed by rkey. */
  readonly regions = new Map<number, Region>();
  /** The host's connections, oldest first. */
  readonly connections = new Set<Connection>();
  readonly settings: DeviceSettings;
  /** `undefined` from the loss of the device until it has been opened again. */
  device: Device | undefined;
  /** The name of the current adapter, or of the last one while there is no device. */
  adapterName: string;

  private readonly byAddress = new Map<string, Connection[]>();
  /** Evicted connections whose links are still acknowledging what they received. */
  private readonly evicted = new Map<Connection, Promise<void>>();
  /** The service port of a peer whose address or private data names none. */
  private readonly peerServicePort: number;
  /**
   * The sender of pongs for each connection. They are separate so that a peer which never
   * acknowledges cannot use up another peer's `MAX_PONGS`.
   */
  private readonly pongSenders = new WeakMap<SendQueue, Sender>();
  private reopenTimer: Timer | undefined = undefined;
  private closed = false;

  constructor(settings: DeviceSettings) {
    this.address = canonical(settings.address);
    this.scope = /%.*/.exec(settings.address)?.[0] ?? '';
    this.device = new Device(settings, this);
    this.adapterName = this.device.adapter.name;
    this.servicePort = this.device.listener.port;
    this.peerServicePort = settings.servicePort || standardServicePort(this.address);
    this.settings = { ...settings, servicePort: this.servicePort };
  }

  /** Whether the application opened the adapter, so that the host can neither close nor reopen it. */
  get hasBorrowedAdapter(): boolean {
    return typeof this.settings.adapter === 'object';
  }

  /** Returns the wanted port, or a random free one for 0. Throws if that is not possible. */
  freePort(wanted: number): number {
    const start = wanted === 0 ? randomInt(PORTS) : wanted - FIRST_PORT;
    for (let step = 0; step < (wanted === 0 ? PORTS : 1); step++) {
      const port = FIRST_PORT + ((start + step) % PORTS);
      if (!this.sockets.has(port)) return port;
    }
    const subject = wanted === 0 ? 'every RDS port' : `the RDS port ${wanted}`;
    const message = `Another socket is bound to ${subject} of ${this.address}`;
    throw new DatError('DAT_CONN_QUAL_IN_USE', message);
  }

  setCongested(port: number, congested: boolean): void {
    this.congestion.set(port, congested);
    for (const connection of this.connections) connection.congestionChanged();
  }

  sendQueues(): SendQueue[] {
    return [...this.connections].map(({ sendQueue }) => sendQueue);
  }

  sendQueueFor(given: unknown, port: unknown, typeOfService: number): SendQueue {
    const peer = this.peerAt(given, port, typeOfService);
    const known = this.find(peer, false);
    if (known !== undefined) return known.sendQueue;
    if (this.evictFor(peer)) return this.add(peer, false).sendQueue;
    const message =
      `${this.connections.size} connections are in use, and maxConnections allows no more; ` +
      'raise it, or cancel dead peers';
    // This counts as a peer error: peers can fill the connection table, and even a reply may need a
    // new connection.
    throw markPeerError(new DatError('DAT_INSUFFICIENT_RESOURCES', message), (error) =>
      reportUnhandled(error, describeService(peer)),
    );
  }

  existingSendQueue(given: unknown, port: unknown, typeOfService: number): SendQueue | undefined {
    return this.find(this.peerAt(given, port, typeOfService), false)?.sendQueue;
  }

  private peerAt(given: unknown, port: unknown, typeOfService: number): Peer {
    const servicePort = checkInteger('servicePort', port ?? this.peerServicePort, 1, 65535);
    const address = this.byAddress.has(given as string) ? (given as string) : this.checkPeer(given);
    return { address, servicePort, typeOfService };
  }

  private checkPeer(given: unknown): string {
    const address = checkAddress(given);
    if (isIPv4(address) === isIPv4(this.address)) return address;
    const message = `A socket bound to ${this.address} cannot reach ${address}: IPv4 and IPv6 differ`;
    throw new DatError('DAT_INVALID_ADDRESS', message);
  }

  private find(
    { address, servicePort, typeOfService }: Peer,
    passive: boolean,
  ): Connection | undefined {
    return this.byAddress
      .get(address)
      ?.find(
        (each) =>
          each.peer.servicePort === servicePort &&
          each.peer.typeOfService === typeOfService &&
          each.passive === passive,
      );
  }

  private add(peer: Peer, passive: boolean): Connection {
    const connection = new Connection(this, peer, passive);
    this.connections.add(connection);
    this.byAddress.set(peer.address, [...(this.byAddress.get(peer.address) ?? []), connection]);
    return connection;
  }

  /** Evicts connections until `newcomer` fits under `maxConnections`. Returns whether it fits. */
  private evictFor(newcomer: Peer): boolean {
    const countOf = ({ address }: Peer): number => this.byAddress.get(address)?.length ?? 0;
    while (this.connections.size >= tunables.maxConnections) {
      const connection = chooseEviction(this.connections, newcomer, countOf);
      if (connection === undefined) return false;
      this.evict(connection);
    }
    return true;
  }

  private evict(connection: Connection): void {
    const { sendQueue, peer } = connection;
    sendQueue.isEvicted = true;
    const closed = connection.close().finally(() => this.evicted.delete(connection));
    this.evicted.set(connection, closed);
    this.connections.delete(connection);
    const others = this.byAddress.get(peer.address)?.filter((each) => each !== connection) ?? [];
    if (others.length > 0) this.byAddress.set(peer.address, others);
    else this.byAddress.delete(peer.address);
    if (!sendQueue.servesSockets) return;
    const message = 'Unacknowledged messages were given up, to make room under maxConnections';
    const error = new DatError('DAT_INSUFFICIENT_RESOURCES', message);
    if (sendQueue.abandon(error) > 0) reportUnhandled(error, describeService(peer));
  }

  /** Checks a connection request's private data, and passes the request to its connection. */
  answer(request: ConnectionRequest): void {
    const { device, address: destination } = this;
    if (device === undefined || !request.isOpen) return;
    const source = canonical(request.remote.address);
    let proposal;
    try {
      proposal = decodeConnectPrivate('request', request.privateData, { source, destination });
    } catch (error) {
      if (!(error instanceof Violation)) throw error;
      counters[error.counter]++;
      request.reject(error.counter === 'badVersions' ? { privateData: INCOMPATIBLE } : {});
      return;
    }
    const servicePort = proposal.additions?.servicePort ?? this.peerServicePort;
    const peer = { address: source, servicePort, typeOfService: proposal.typeOfService };
    const isSelf = source === destination && servicePort === this.servicePort;
    const connection = this.find(peer, isSelf) ?? (this.evictFor(peer) && this.add(peer, isSelf));
    if (connection === false) rejectAsFull(request, proposal);
    else connection.answer(device, request, proposal);
  }

  deliver(connection: Connection, header: MessageHeader, payload: Uint8Array): void {
    if (header.rdmaKey !== undefined) this.rdmaKeyUsed(header.rdmaKey);
    const socket = this.sockets.get(header.destinationPort);
    if (socket !== undefined) socket.deliver(connection.peer, header, payload);
    else if (header.destinationPort === PING_PORT) this.pong(connection, header.sourcePort);
    else if (header.destinationPort !== DISCARD_PORT) counters.unbound++;
  }

  private rdmaKeyUsed(key: number): void {
    const region = this.regions.get(key);
    if (region?.useOnce) region.close();
  }

  private pong({ sendQueue }: Connection, port: number): void {
    if (port === PING_PORT || !tunables.answerPings) return;
    const sender =
      this.pongSenders.get(sendQueue) ?? new Sender(this, PING_PORT, Infinity, 0, noop);
    this.pongSenders.set(sendQueue, sender);
    const flow = sender.use(sendQueue, port);
    if (sender.outstanding >= MAX_PONGS || sendQueue.blockReason(flow) !== undefined) return;
    sender.trySend(flow, NO_BYTES);
  }

  /**
   * Drops all links and regions, and starts trying to reopen the device. Connections keep their
   * queues and sequence numbers. An adapter that the application opened cannot be reopened, so then
   * the sockets are closed instead.
   */
  deviceLost(): void {
    const { device } = this;
    if (device === undefined || this.closed) return;
    counters.deviceRemovals++;
    this.device = undefined;
    for (const connection of [...this.connections, ...this.evicted.keys()]) {
      connection.dropLink('The device has gone');
    }
    for (const region of this.regions.values()) region.close();
    device.close();
    if (this.hasBorrowedAdapter) this.abortSockets();
    else this.reopenDeviceAfter(tunables.reconnectMinDelay);
  }

  private abortSockets(): void {
    const message = `The socket was closed, since its adapter ${this.adapterName} has closed or gone`;
    for (const socket of this.sockets.values()) socket.abort(new DatError('DAT_ABORT', message));
  }

  private reopenDeviceAfter(delay: number): void {
    this.reopenTimer = Timer.after(delay, () => {
      try {
        this.device = new Device(this.settings, this);
      } catch (error) {
        if (!(error instanceof DatError)) throw error;
        this.reopenDeviceAfter(Math.min(2 * delay, tunables.reconnectMaxDelay));
        return;
      }
      this.adapterName = this.device.adapter.name;
      counters.deviceReturns++;
      for (const connection of this.connections) connection.wake();
    }).unref();
  }

  /** Resolves when the links have closed and the service port is free. */
  async close(): Promise<void> {
    this.closed = true;
    this.reopenTimer?.cancel();
    this.device?.listener.close();
    const closing = [...this.connections].map((connection) => connection.close());
    // No socket is left to keep the process alive while the last acknowledgements go out.
    engine.hold();
    await Promise.all([...closing, ...this.evicted.values()]).finally(() => engine.release());
    this.device?.close();
  }
}
