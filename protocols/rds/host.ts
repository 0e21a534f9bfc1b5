/** One local address and service port: its sockets, its connections, and the device under them. */
import { randomInt } from 'node:crypto';
import { isIPv4 } from 'node:net';
import { noop } from 'rxjs';
import { type ConnectionRequest, DatError } from '../../dat/index.js';
import { engine } from '../../runtime/engine.js';
import { peerError } from '../../runtime/peer-errors.js';
import { Timer } from '../../runtime/timers.js';
import { checkInteger, NO_BYTES } from '../../support/arguments.js';
import { canonical } from '../../support/ip.js';
import { checkAddress, describeService, type Peer, standardServicePort } from './address.js';
import { CongestionMap } from './congestion-map.js';
import { Connection, rejectAsFull, type Station } from './connection.js';
import { counters, reportUnhandled, Violation } from './counters.js';
import { Device, type DeviceOwner, type DeviceSettings } from './device.js';
import { chooseEviction } from './eviction.js';
import { decodeGreeting, INCOMPATIBLE } from './handshake.js';
import type { Outbox } from './outbox.js';
import type { Region } from './region.js';
import { type Router, Sender } from './sender.js';
import { tunables } from './tunables.js';
import { DISCARD_PORT, type Envelope, PING_PORT } from './wire.js';

/** What is bound to a port. */
export interface Recipient {
  /** It throws a `Violation` if there is no room. */
  take(peer: Peer, header: Envelope, payload: Uint8Array): void;
  /** Closes the socket, and fails its waits with the error. */
  abort(error: DatError): void;
}

const FIRST_PORT = DISCARD_PORT + 1;
const PORTS = 65536 - FIRST_PORT;
/** Unacknowledged answers on one connection, past which pings are ignored. */
const MAX_PONGS = 4096;

export class Host implements Station, Router, DeviceOwner {
  readonly address: string;
  readonly scope: string;
  readonly servicePort: number;
  readonly congestion = new CongestionMap();
  readonly recipients = new Map<number, Recipient>();
  /** Those that are open to peers, by key. */
  readonly regions = new Map<number, Region>();
  /** In the order of their making. */
  readonly connections = new Set<Connection>();
  readonly settings: DeviceSettings;
  device: Device | undefined;
  /** The name of the adapter that it has, or last had. */
  adapterName: string;

  private readonly byAddress = new Map<string, Connection[]>();
  /** Forgotten connections whose links are still acknowledging what they took in. */
  private readonly leaving = new Map<Connection, Promise<void>>();
  /** Where a peer listens, unless we are told otherwise. */
  private readonly peerServicePort: number;
  /** One each, so that a peer which never acknowledges its answers costs no other peer theirs. */
  private readonly pongers = new WeakMap<Outbox, Sender>();
  private returnTimer: Timer | undefined = undefined;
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

  /** Gives the port if it is free, or a free one for 0. */
  freePort(wanted: number): number {
    const start = wanted === 0 ? randomInt(PORTS) : wanted - FIRST_PORT;
    for (let step = 0; step < (wanted === 0 ? PORTS : 1); step++) {
      const port = FIRST_PORT + ((start + step) % PORTS);
      if (!this.recipients.has(port)) return port;
    }
    const subject = wanted === 0 ? 'every RDS port' : `the RDS port ${wanted}`;
    const message = `Another socket is bound to ${subject} of ${this.address}`;
    throw new DatError('DAT_CONN_QUAL_IN_USE', message);
  }

  setCongested(port: number, congested: boolean): void {
    this.congestion.set(port, congested);
    for (const connection of this.connections) connection.congestionChanged();
  }

  outboxes(): Outbox[] {
    return [...this.connections].map(({ outbox }) => outbox);
  }

  outboxFor(given: unknown, port: unknown, typeOfService: number): Outbox {
    const peer = this.peerAt(given, port, typeOfService);
    const known = this.find(peer, false);
    if (known !== undefined) return known.outbox;
    if (this.makeRoom(peer)) return this.add(peer, false).outbox;
    const message =
      `${this.connections.size} connections are in use, and maxConnections allows no more; ` +
      'raise it, or cancel dead peers';
    // Peers can fill the table, and a reply may need a connection other than its request's.
    throw peerError(new DatError('DAT_INSUFFICIENT_RESOURCES', message), (error) =>
      reportUnhandled(error, describeService(peer)),
    );
  }

  existingOutbox(given: unknown, port: unknown, typeOfService: number): Outbox | undefined {
    return this.find(this.peerAt(given, port, typeOfService), false)?.outbox;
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

  /** At the limit, forgets connections in favour of `newcomer`. Returns whether there is room. */
  private makeRoom(newcomer: Peer): boolean {
    const countOf = ({ address }: Peer): number => this.byAddress.get(address)?.length ?? 0;
    while (this.connections.size >= tunables.maxConnections) {
      const connection = chooseEviction(this.connections, newcomer, countOf);
      if (connection === undefined) return false;
      this.forget(connection);
    }
    return true;
  }

  private forget(connection: Connection): void {
    const { outbox, peer } = connection;
    outbox.forgotten = true;
    const left = connection.close().finally(() => this.leaving.delete(connection));
    this.leaving.set(connection, left);
    this.connections.delete(connection);
    const others = this.byAddress.get(peer.address)?.filter((each) => each !== connection) ?? [];
    if (others.length > 0) this.byAddress.set(peer.address, others);
    else this.byAddress.delete(peer.address);
    if (!outbox.servesSockets) return;
    const message = 'Unacknowledged messages were given up, to make room under maxConnections';
    const error = new DatError('DAT_INSUFFICIENT_RESOURCES', message);
    if (outbox.abandon(error) > 0) reportUnhandled(error, describeService(peer));
  }

  answer(request: ConnectionRequest): void {
    const { device, address: destination } = this;
    if (device === undefined || !request.isOpen) return;
    const source = canonical(request.remote.address);
    let greeting;
    try {
      greeting = decodeGreeting('request', request.privateData, { source, destination });
    } catch (error) {
      if (!(error instanceof Violation)) throw error;
      counters[error.counter]++;
      request.reject(error.counter === 'badVersions' ? { privateData: INCOMPATIBLE } : {});
      return;
    }
    const servicePort = greeting.extras?.servicePort ?? this.peerServicePort;
    const peer = { address: source, servicePort, typeOfService: greeting.typeOfService };
    const isSelf = source === destination && servicePort === this.servicePort;
    const connection = this.find(peer, isSelf) ?? (this.makeRoom(peer) && this.add(peer, isSelf));
    if (connection === false) rejectAsFull(request, greeting);
    else connection.answer(device, request, greeting);
  }

  deliver(connection: Connection, header: Envelope, payload: Uint8Array): void {
    if (header.usedKey !== undefined) this.used(header.usedKey);
    const recipient = this.recipients.get(header.destinationPort);
    if (recipient !== undefined) recipient.take(connection.peer, header, payload);
    else if (header.destinationPort === PING_PORT) this.pong(connection, header.sourcePort);
    else if (header.destinationPort !== DISCARD_PORT) counters.unbound++;
  }

  private used(key: number): void {
    const region = this.regions.get(key);
    if (region?.useOnce) region.close();
  }

  private pong({ outbox }: Connection, port: number): void {
    if (port === PING_PORT || !tunables.answerPings) return;
    const ponger = this.pongers.get(outbox) ?? new Sender(this, PING_PORT, Infinity, 0, noop);
    this.pongers.set(outbox, ponger);
    const flow = ponger.use(outbox, port);
    if (ponger.outstanding >= MAX_PONGS || outbox.obstacle(flow) !== undefined) return;
    ponger.trySend(flow, NO_BYTES);
  }

  /** The connections keep their queues and their sequence numbers until there is a device again. */
  deviceLost(): void {
    const { device } = this;
    if (device === undefined || this.closed) return;
    counters.deviceRemovals++;
    this.device = undefined;
    for (const connection of [...this.connections, ...this.leaving.keys()]) {
      connection.dropLink('The device has gone');
    }
    for (const region of this.regions.values()) region.close();
    device.close();
    if (this.hasBorrowedAdapter) this.abortSockets();
    else this.awaitDevice(tunables.reconnectMinDelay);
  }

  private abortSockets(): void {
    const message = `The socket was closed, since its adapter ${this.adapterName} has closed or gone`;
    for (const socket of this.recipients.values()) socket.abort(new DatError('DAT_ABORT', message));
  }

  private awaitDevice(delay: number): void {
    this.returnTimer = Timer.after(delay, () => {
      try {
        this.device = new Device(this.settings, this);
      } catch (error) {
        if (!(error instanceof DatError)) throw error;
        this.awaitDevice(Math.min(2 * delay, tunables.reconnectMaxDelay));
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
    this.returnTimer?.cancel();
    this.device?.listener.close();
    const closing = [...this.connections].map((connection) => connection.close());
    engine.hold();
    await Promise.all([...closing, ...this.leaving.values()]).finally(() => engine.release());
    this.device?.close();
  }
}
