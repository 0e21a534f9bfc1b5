/** What two addresses share for one type of service. It makes links, and outlives them. */
import { randomInt } from 'node:crypto';
import { noop } from 'rxjs';
import { type AcceptOptions, type ConnectionRequest, DatError } from '../../dat/index.js';
import { MAX_TIMEOUT } from '../../runtime/pending.js';
import { epochNow, now, Timer } from '../../runtime/timers.js';
import { rejectionAsFull } from '../../support/server-full.js';
import type { Peer } from './address.js';
import { type CongestionMap, MAP_SIZE } from './congestion-map.js';
import { counters, Violation } from './counters.js';
import type { Device } from './device.js';
import { decodeGreeting, encodeGreeting, type Greeting, PROPOSED_VERSION } from './handshake.js';
import { Link, type LinkOwner } from './link.js';
import { Outbox } from './outbox.js';
import { tunables } from './tunables.js';
import { type Envelope, PING_PORT, RETRANSMITTED } from './wire.js';

/** The local address's side of a connection. */
export interface Station {
  readonly address: string;
  /** `%` and an interface for a link-local address, and otherwise empty. */
  readonly scope: string;
  readonly servicePort: number;
  readonly congestion: CongestionMap;
  readonly device: Device | undefined;
  /** It throws a `Violation` if there is no room. */
  deliver(connection: Connection, header: Envelope, payload: Uint8Array): void;
}

/** `'waiting'` is between two attempts to connect. */
export type ConnectionState = 'idle' | 'waiting' | 'connecting' | 'connected' | 'no-device';

const PROBE_INTERVAL_MS = 1000;
/** A dial costs about a millisecond, so dead peers past this many are each given a longer wait. */
const PROMPT_REDIALS = 50;
const REDIAL_SPACING_MS = 10;

/** This thread's connections that are waiting to dial an unreachable peer again. */
const redialling = new Set<Connection>();

/** Linux retries only after a rejection that is empty or about versions, so it is told no cause. */
export function rejectAsFull(request: ConnectionRequest, { extras }: Greeting): void {
  counters.refusedConnects++;
  request.reject(extras === undefined ? {} : { privateData: rejectionAsFull('resources') });
}

export class Connection implements LinkOwner {
  readonly outbox: Outbox;
  readonly congestion: CongestionMap;
  link: Link | undefined = undefined;
  nextExpected = 1;
  /** Why the last link, or the last attempt at one, ended. */
  lastError: string | undefined = undefined;
  /** Whether the last attempt at a link failed. */
  isUnreachable = false;

  private readonly generation = randomInt(1, 2 ** 32);
  private peerGeneration: number | undefined = undefined;
  /** What the peer asked with, if the link is of its making. */
  private request: Greeting | undefined = undefined;
  private upSince = 0;
  /** The ceiling of the next wait to reconnect. It is reset by progress, not by a mere link. */
  private ceiling = 0;
  private retryTimer: Timer | undefined = undefined;
  private probeTimer: Timer | undefined = undefined;
  private closed = false;

  /** One that is `passive` never dials: it is the far end of an address's connection to itself. */
  constructor(
    private readonly station: Station,
    readonly peer: Peer,
    readonly passive: boolean,
  ) {
    this.outbox = new Outbox(peer, () => this.wake());
    this.congestion = station.congestion;
  }

  get state(): ConnectionState {
    if (this.link !== undefined) return this.link.isUp ? 'connected' : 'connecting';
    if (this.station.device === undefined) return 'no-device';
    return this.retryTimer === undefined ? 'idle' : 'waiting';
  }

  /** Transmits what it can, connecting first if need be. */
  wake(): void {
    if (this.link !== undefined) {
      this.link.transmit();
      if (this.probeTimer === undefined) this.watch();
    } else if (this.retryTimer === undefined && this.wantsLink) this.dial();
  }

  /** While a port of the peer's is congested, only a link can bring the news that it has cleared. */
  private get wantsLink(): boolean {
    return !this.passive && !this.closed && this.outbox.needsLink;
  }

  congestionChanged(): void {
    if (this.link === undefined) return;
    this.link.transmitter.mapDue = true;
    this.link.transmit();
  }

  private dial(): void {
    const { device, address, scope } = this.station;
    if (device === undefined) return;
    const link = this.open(device, undefined);
    if (link === undefined) return;
    // iWARP, on a device or in software, may have a peer that does not repeat an early send.
    const { transport } = device.adapter.attributes;
    const credits = transport === 'iwarp' || transport === 'software' ? link.receives.size : 0;
    const connected = link.endpoint.connect({
      host: this.peer.address + scope,
      port: this.peer.servicePort,
      localAddress: address + scope,
      ...this.terms(PROPOSED_VERSION, credits),
    });
    this.follow(link, connected);
  }

  /** Answers the peer's request. A link that is up must be dead, or the peer would not ask. */
  answer(device: Device, request: ConnectionRequest, greeting: Greeting): void {
    if (this.link?.isUp === false && this.request === undefined) {
      counters.races++;
      // Linux has no rule for a race but to refuse, so against it we always give way.
      if (greeting.extras !== undefined && this.outranksPeer) {
        request.reject();
        return;
      }
    }
    this.dropLink('the peer connected anew');
    const link = this.open(device, greeting);
    if (link === undefined) {
      rejectAsFull(request, greeting);
      return;
    }
    const terms = this.terms(greeting.version, greeting.credits > 0 ? link.receives.size : 0);
    this.follow(link, request.accept(link.endpoint, terms));
    request.close();
  }

  private get outranksPeer(): boolean {
    const { station, peer } = this;
    if (station.address === peer.address) return station.servicePort < peer.servicePort;
    return station.address < peer.address;
  }

  private open(device: Device, request: Greeting | undefined): Link | undefined {
    this.stopWaiting();
    this.request = request;
    try {
      return (this.link = new Link(device, this));
    } catch (error) {
      this.lastError = (error as Error).message;
      counters.failedConnects++;
      this.abandonPongs();
      this.retryLater();
      return undefined;
    }
  }

  private terms(version: number, credits: number): AcceptOptions {
    const { address: source, servicePort } = this.station;
    const { address: destination, typeOfService } = this.peer;
    const extras = { servicePort, generation: this.generation };
    return {
      privateData: encodeGreeting({ source, destination, version, typeOfService, credits, extras }),
      timeout: tunables.connectTimeout,
      retryCount: tunables.retryCount,
      ...(typeOfService === 0 ? {} : { typeOfService }),
    };
  }

  /** The outcome comes as an event, unless the call itself was refused. */
  private follow(link: Link, attempt: Promise<unknown>): void {
    attempt.catch(
      link.endpoint.state === 'unconnected'
        ? (error: unknown) => this.link === link && this.ended(error as DatError)
        : noop,
    );
  }

  established(privateData: Uint8Array): void {
    const { station, outbox } = this;
    const link = this.link as Link;
    const addresses = { source: this.peer.address, destination: station.address };
    const { credits, extras } = this.request ?? decodeGreeting('answer', privateData, addresses);
    if (credits === 0 && !link.endpoint.attributes.sendWaitsForReceive) {
      throw new Violation('badHandshakes', 'it granted no credits, which this adapter needs');
    }
    if (extras?.generation !== this.peerGeneration) this.meetAnew(extras?.generation);
    if (extras !== undefined) {
      // Not for Linux: nothing tells us whether it has restarted, which would make our count a lie.
      link.transmitter.ack = this.nextExpected - 1;
      outbox.awaitMap();
    } else if (outbox.nextSequence === 1) {
      // Linux would take our resends for those of an earlier process, unless we count on from its.
      outbox.nextSequence = Math.floor(epochNow() * 1000);
    }
    link.start(credits, extras !== undefined);
    counters.connects++;
    this.isUnreachable = false;
    this.upSince = now();
    this.wake();
  }

  /** What the peer's predecessor sent says nothing about this one. */
  private meetAnew(generation: number | undefined): void {
    if (this.upSince !== 0) counters.peerRestarts++;
    this.peerGeneration = generation;
    this.nextExpected = 1;
    this.outbox.setCongestion(new Uint8Array(MAP_SIZE));
  }

  acknowledged(sequence: number): void {
    if (this.outbox.acknowledge(sequence)) this.ceiling = 0;
  }

  /** A first transmission is taken whatever its sequence, which is how Linux restarts. */
  received(header: Envelope, payload: Uint8Array): void {
    const { sequence } = header;
    if (sequence < this.nextExpected && (header.flags & RETRANSMITTED) !== 0) {
      counters.duplicates++;
      return;
    }
    this.station.deliver(this, header, payload);
    this.nextExpected = sequence + 1;
  }

  violated({ counter, message }: Violation): void {
    counters[counter]++;
    this.lose(`The peer's link was dropped because ${message}`);
  }

  ended(error: DatError | undefined): void {
    this.lose(error?.message ?? 'The peer disconnected');
  }

  private lose(reason: string): void {
    const wasUp = this.link?.isUp;
    this.isUnreachable = !wasUp;
    this.dropLink(reason);
    if (!wasUp) this.abandonPongs();
    this.retryLater();
  }

  /** Nobody can cancel answers to pings, so alone they would have a dead peer dialled for ever. */
  private abandonPongs(): void {
    if (this.outbox.servesSockets) return;
    const error = new DatError('DAT_ABORT', 'The sender of the ping cannot be reached');
    this.outbox.cancel(({ owner }) => owner.port === PING_PORT, error);
  }

  dropLink(reason: string): void {
    const { link } = this;
    if (link === undefined) return;
    counters[link.isUp ? 'disconnects' : 'failedConnects']++;
    if (link.isUp && now() - this.upSince > tunables.reconnectMaxDelay) this.ceiling = 0;
    this.lastError = reason;
    this.link = undefined;
    link.close();
    this.outbox.rewind();
  }

  private retryLater(): void {
    const { reconnectMinDelay, reconnectMaxDelay } = tunables;
    this.ceiling = Math.min(Math.max(2 * this.ceiling, reconnectMinDelay), reconnectMaxDelay);
    if (!this.wantsLink) return;
    let delay = randomInt(reconnectMinDelay, this.ceiling + 1);
    if (this.isUnreachable) {
      const excess = Math.max(redialling.add(this).size - PROMPT_REDIALS, 0);
      delay = Math.min(delay + excess * REDIAL_SPACING_MS, MAX_TIMEOUT);
    }
    this.retryTimer = Timer.after(delay, () => {
      this.stopWaiting();
      this.wake();
    }).unref();
  }

  private stopWaiting(): void {
    this.retryTimer?.cancel();
    this.retryTimer = undefined;
    redialling.delete(this);
  }

  /** A host that restarts says nothing, so a link on which we only wait must be tried now and then. */
  private watch(): void {
    const { outbox } = this;
    if (!outbox.needsLink || this.closed) return;
    const { oldest } = outbox;
    this.probeTimer = Timer.after(PROBE_INTERVAL_MS, () => {
      this.probeTimer = undefined;
      if (this.link === undefined) return;
      if (outbox.needsLink && outbox.oldest === oldest) this.link.transmitter.probe();
      this.wake();
    }).unref();
  }

  /** Resolves when the link has gone. */
  async close(): Promise<void> {
    this.closed = true;
    this.stopWaiting();
    this.probeTimer?.cancel();
    await this.link?.leave();
  }
}
