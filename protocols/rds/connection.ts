/**
 * Linux's `rds_connection`: the state that two hosts share for one type of service. It makes a link
 * (an RC QP with its rings) when there is something to send, and keeps its queue and sequence
 * numbers when a link fails. To "dial" is to send a connection request.
 *
 *               something to send,
 *               or a peer's request                 established
 *     idle --------------------------> connecting --------------> connected
 *                                        ^    |                       |
 *                        back-off ends   |    | attempt fails         | link fails
 *                                        |    v                       |
 *                                        waiting <--------------------+
 *
 * After a failure with nothing to send, the connection is idle instead of waiting.
 */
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
import {
  decodeConnectPrivate,
  encodeConnectPrivate,
  type ConnectPrivate,
  PROPOSED_VERSION,
} from './handshake.js';
import { Link, type LinkOwner } from './link.js';
import { SendQueue } from './send-queue.js';
import { tunables } from './tunables.js';
import { type MessageHeader, PING_PORT, RETRANSMITTED } from './wire.js';

/** What a connection needs of its host. */
export interface ConnectionOwner {
  readonly address: string;
  /** `%` and an interface for a link-local address, and otherwise empty. */
  readonly scope: string;
  readonly servicePort: number;
  readonly congestion: CongestionMap;
  readonly device: Device | undefined;
  /** Passes a message to its socket. Throws a `Violation` if that socket's buffer is overrun. */
  deliver(connection: Connection, header: MessageHeader, payload: Uint8Array): void;
}

/** `'waiting'` is between two attempts to connect. */
export type ConnectionState = 'idle' | 'waiting' | 'connecting' | 'connected' | 'no-device';

const PROBE_INTERVAL_MS = 1000;
/**
 * A dial costs about 1 ms of CPU. Each unreachable peer past this many adds `REDIAL_SPACING_MS` to
 * the back-off, which keeps redialling to about a tenth of a core.
 */
const MAX_REDIALS_AT_FULL_RATE = 50;
const REDIAL_SPACING_MS = 10;

/** This thread's connections that are waiting to dial an unreachable peer again. */
const redialling = new Set<Connection>();

/**
 * Rejects a request for lack of resources. Only a udapl peer is told the reason: Linux retries only
 * after a reject whose private data is empty or reports a version mismatch.
 */
export function rejectAsFull(request: ConnectionRequest, { additions }: ConnectPrivate): void {
  counters.refusedConnects++;
  request.reject(additions === undefined ? {} : { privateData: rejectionAsFull('resources') });
}

export class Connection implements LinkOwner {
  readonly sendQueue: SendQueue;
  readonly congestion: CongestionMap;
  link: Link | undefined = undefined;
  nextReceiveSequence = 1;
  /** Why the last link, or the last attempt at one, ended. */
  lastError: string | undefined = undefined;
  /** Whether the last attempt at a link failed. */
  isUnreachable = false;

  /** Sent in the handshake, so that the peer can tell a restart from a reconnect. */
  private readonly generation = randomInt(1, 2 ** 32);
  private peerGeneration: number | undefined = undefined;
  /** The private data of the peer's request; `undefined` if this side dialled the current link. */
  private peerProposal: ConnectPrivate | undefined = undefined;
  private upSince = 0;
  /**
   * The upper bound of the next back-off, in milliseconds. An acknowledgement resets it, and so
   * does a link that stayed up longer than `reconnectMaxDelay`. Merely connecting does not.
   */
  private backoffCeiling = 0;
  private retryTimer: Timer | undefined = undefined;
  private probeTimer: Timer | undefined = undefined;
  private closed = false;

  /** A `passive` connection never dials: it is the accepting end of a host's connection to itself. */
  constructor(
    private readonly host: ConnectionOwner,
    readonly peer: Peer,
    readonly passive: boolean,
  ) {
    this.sendQueue = new SendQueue(peer, () => this.wake());
    this.congestion = host.congestion;
  }

  get state(): ConnectionState {
    if (this.link !== undefined) return this.link.isUp ? 'connected' : 'connecting';
    if (this.host.device === undefined) return 'no-device';
    return this.retryTimer === undefined ? 'idle' : 'waiting';
  }

  /** Transmits what the link allows, or dials if a link is needed and no back-off is running. */
  wake(): void {
    if (this.link !== undefined) {
      this.link.transmit();
      if (this.probeTimer === undefined) this.scheduleProbe();
    } else if (this.retryTimer === undefined && this.wantsLink) this.dial();
  }

  /**
   * Whether to dial. Sends that wait for a congested port also need a link, since the peer's next
   * congestion map can arrive only over one.
   */
  private get wantsLink(): boolean {
    return !this.passive && !this.closed && this.sendQueue.needsLink;
  }

  congestionChanged(): void {
    if (this.link === undefined) return;
    this.link.transmitter.queueMap();
    this.link.transmit();
  }

  private dial(): void {
    const { device, address, scope } = this.host;
    if (device === undefined) return;
    const link = this.createLink(device, undefined);
    if (link === undefined) return;
    // Credits are used on iWARP, in hardware or software, where a send that finds no receive posted
    // may not be retried.
    const { transport } = device.adapter.attributes;
    const credits = transport === 'iwarp' || transport === 'software' ? link.receives.size : 0;
    const connected = link.endpoint.connect({
      host: this.peer.address + scope,
      port: this.peer.servicePort,
      localAddress: address + scope,
      ...this.connectParameters(PROPOSED_VERSION, credits),
    });
    this.catchRefusedCall(link, connected);
  }

  /**
   * Accepts or rejects the peer's connection request. An established link is dropped, since a peer
   * dials only after losing its end of that link.
   */
  answer(device: Device, request: ConnectionRequest, proposal: ConnectPrivate): void {
    if (this.link?.isUp === false && this.peerProposal === undefined) {
      counters.races++;
      // Both sides are dialling. Linux then always rejects our request, so we must accept its
      // request. Between udapl hosts, `winsRace` decides.
      if (proposal.additions !== undefined && this.winsRace) {
        request.reject();
        return;
      }
    }
    this.dropLink('the peer connected anew');
    const link = this.createLink(device, proposal);
    if (link === undefined) {
      rejectAsFull(request, proposal);
      return;
    }
    const credits = proposal.credits > 0 ? link.receives.size : 0;
    const parameters = this.connectParameters(proposal.version, credits);
    this.catchRefusedCall(link, request.accept(link.endpoint, parameters));
    request.close();
  }

  /** When two udapl hosts dial each other at once, the attempt of the lower address survives. */
  private get winsRace(): boolean {
    const { host, peer } = this;
    if (host.address === peer.address) return host.servicePort < peer.servicePort;
    return host.address < peer.address;
  }

  private createLink(device: Device, proposal: ConnectPrivate | undefined): Link | undefined {
    this.cancelRetry();
    this.peerProposal = proposal;
    try {
      return (this.link = new Link(device, this));
    } catch (error) {
      this.lastError = (error as Error).message;
      counters.failedConnects++;
      this.cancelPongs();
      this.retryLater();
      return undefined;
    }
  }

  private connectParameters(version: number, credits: number): AcceptOptions {
    const { address: source, servicePort } = this.host;
    const { address: destination, typeOfService } = this.peer;
    const additions = { servicePort, generation: this.generation };
    return {
      privateData: encodeConnectPrivate({
        source,
        destination,
        version,
        typeOfService,
        credits,
        additions,
      }),
      timeout: tunables.connectTimeout,
      retryCount: tunables.retryCount,
      ...(typeOfService === 0 ? {} : { typeOfService }),
    };
  }

  /**
   * Handles a `connect` or `accept` that failed before starting the handshake, for which no
   * connection event will come. Any later failure is handled through its event.
   */
  private catchRefusedCall(link: Link, attempt: Promise<unknown>): void {
    attempt.catch(
      link.endpoint.state === 'unconnected'
        ? (error: unknown) => this.link === link && this.ended(error as DatError)
        : noop,
    );
  }

  established(privateData: Uint8Array): void {
    const { host, sendQueue } = this;
    const link = this.link as Link;
    const addresses = { source: this.peer.address, destination: host.address };
    const { credits, additions } =
      this.peerProposal ?? decodeConnectPrivate('answer', privateData, addresses);
    if (credits === 0 && !link.endpoint.attributes.sendWaitsForReceive) {
      throw new Violation('badHandshakes', 'it granted no credits, which this adapter needs');
    }
    if (additions?.generation !== this.peerGeneration) this.peerRestarted(additions?.generation);
    if (additions !== undefined) {
      // Acknowledge what earlier links delivered, but only to a udapl peer. A Linux peer sends no
      // generation and may have restarted, so the old sequence could acknowledge its new messages.
      link.transmitter.resumeAcksAt(this.nextReceiveSequence - 1);
      sendQueue.awaitMap();
    } else if (sendQueue.nextSendSequence === 1) {
      // Linux remembers the sequence of an earlier process at this address, and would discard our
      // retransmissions as duplicates. Starting from the time in microseconds puts ours above it.
      sendQueue.nextSendSequence = Math.floor(epochNow() * 1000);
    }
    link.start(credits, additions !== undefined);
    counters.connects++;
    this.isUnreachable = false;
    this.upSince = now();
    this.wake();
  }

  /**
   * Forgets the sequence and the congestion map of the peer's previous generation, if there was
   * one.
   */
  private peerRestarted(generation: number | undefined): void {
    if (this.upSince !== 0) counters.peerRestarts++;
    this.peerGeneration = generation;
    this.nextReceiveSequence = 1;
    this.sendQueue.setCongestion(new Uint8Array(MAP_SIZE));
  }

  acknowledged(sequence: number): void {
    if (this.sendQueue.acknowledge(sequence)) this.backoffCeiling = 0;
  }

  /**
   * Delivers a message unless it is a duplicate. A low sequence marks a duplicate only together
   * with `RETRANSMITTED`, since Linux starts its sequence anew after a restart.
   */
  received(header: MessageHeader, payload: Uint8Array): void {
    const { sequence } = header;
    if (sequence < this.nextReceiveSequence && (header.flags & RETRANSMITTED) !== 0) {
      counters.duplicates++;
      return;
    }
    this.host.deliver(this, header, payload);
    this.nextReceiveSequence = sequence + 1;
  }

  violated({ counter, message }: Violation): void {
    counters[counter]++;
    this.linkFailed(`The peer's link was dropped because ${message}`);
  }

  ended(error: DatError | undefined): void {
    this.linkFailed(error?.message ?? 'The peer disconnected');
  }

  private linkFailed(reason: string): void {
    const wasUp = this.link?.isUp;
    this.isUnreachable = !wasUp;
    this.dropLink(reason);
    if (!wasUp) this.cancelPongs();
    this.retryLater();
  }

  /**
   * Drops the queued pongs (answers to pings) if nothing else is queued. No socket can cancel them,
   * so they would keep a dead peer being dialled for ever.
   */
  private cancelPongs(): void {
    if (this.sendQueue.servesSockets) return;
    const error = new DatError('DAT_ABORT', 'The sender of the ping cannot be reached');
    this.sendQueue.cancel(({ owner }) => owner.port === PING_PORT, error);
  }

  /** Closes the link, and schedules no new attempt. */
  dropLink(reason: string): void {
    const { link } = this;
    if (link === undefined) return;
    counters[link.isUp ? 'disconnects' : 'failedConnects']++;
    if (link.isUp && now() - this.upSince > tunables.reconnectMaxDelay) this.backoffCeiling = 0;
    this.lastError = reason;
    this.link = undefined;
    link.close();
    this.sendQueue.resetForRetransmit();
  }

  /** Exponential back-off with full jitter. */
  private retryLater(): void {
    const { reconnectMinDelay, reconnectMaxDelay } = tunables;
    this.backoffCeiling = Math.min(
      Math.max(2 * this.backoffCeiling, reconnectMinDelay),
      reconnectMaxDelay,
    );
    if (!this.wantsLink) return;
    let delay = randomInt(reconnectMinDelay, this.backoffCeiling + 1);
    if (this.isUnreachable) {
      const excess = Math.max(redialling.add(this).size - MAX_REDIALS_AT_FULL_RATE, 0);
      delay = Math.min(delay + excess * REDIAL_SPACING_MS, MAX_TIMEOUT);
    }
    this.retryTimer = Timer.after(delay, () => {
      this.cancelRetry();
      this.wake();
    }).unref();
  }

  private cancelRetry(): void {
    this.retryTimer?.cancel();
    this.retryTimer = undefined;
    redialling.delete(this);
  }

  /**
   * A peer that reboots sends no disconnect. So while messages wait and none is acknowledged, a
   * frame is sent each second, which makes the device detect a dead link.
   */
  private scheduleProbe(): void {
    const { sendQueue } = this;
    if (!sendQueue.needsLink || this.closed) return;
    const { oldest } = sendQueue;
    this.probeTimer = Timer.after(PROBE_INTERVAL_MS, () => {
      this.probeTimer = undefined;
      if (this.link === undefined) return;
      if (sendQueue.needsLink && sendQueue.oldest === oldest) this.link.transmitter.probe();
      this.wake();
    }).unref();
  }

  /** Resolves when the link has closed. */
  async close(): Promise<void> {
    this.closed = true;
    this.cancelRetry();
    this.probeTimer?.cancel();
    await this.link?.shutDown();
  }
}
