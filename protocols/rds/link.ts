/**
 * Linux's `rds_ib_connection`: the endpoint (RC queue pair) that carries a connection until it
 * fails, with its send ring and its receive ring.
 */
import { noop } from 'rxjs';
import type { CompletionEvent, DatError, Endpoint } from '../../dat/index.js';
import { Deadline } from '../../runtime/deadline.js';
import { engine } from '../../runtime/engine.js';
import type { CongestionMap } from './congestion-map.js';
import { Violation } from './counters.js';
import type { Device, EventHandler, LinkEvent } from './device.js';
import type { Block } from './fragment-pool.js';
import { Reassembler } from './reassembler.js';
import { ReceiveRing } from './receive-ring.js';
import type { SendQueue } from './send-queue.js';
import { Transmitter } from './transmitter.js';
import { tunables } from './tunables.js';
import { ACK_REQUIRED, CONG_BITMAP, type MessageHeader } from './wire.js';

/** What a link needs of its connection. */
export interface LinkOwner {
  readonly sendQueue: SendQueue;
  /** The local host's congested ports. */
  readonly congestion: CongestionMap;
  established(privateData: Uint8Array): void;
  acknowledged(sequence: number): void;
  /** A message is complete. A payload of one fragment is valid only during the call. */
  received(header: MessageHeader, payload: Uint8Array): void;
  violated(violation: Violation): void;
  ended(error: DatError | undefined): void;
}

const MAX_READS = 16;
/** How long a shutdown waits to send its last acknowledgement, and then again for the disconnect. */
const LINGER_MS = 1000;

export class Link implements EventHandler {
  isInBatch = false;
  readonly endpoint: Endpoint;
  readonly receives: ReceiveRing;
  readonly transmitter: Transmitter;
  /**
   * `'flushing-ack'` is the first step of `shutDown`: the link discards incoming messages, and
   * waits for a credit or a send slot for its last acknowledgement.
   */
  private state: 'connecting' | 'up' | 'flushing-ack' | 'disconnecting' | 'closed' = 'connecting';
  private onAckFlushed: () => void = noop;
  private readonly block: Block;
  private readonly reassembler = new Reassembler();
  /** Whether `sendDelayedAck` is due to run after the next pass of the event loop. */
  private isDelayedAckScheduled = false;

  constructor(
    private readonly device: Device,
    private readonly owner: LinkOwner,
  ) {
    const { maxQueueDepth, maxReadsIn, maxReadsOut } = device.adapter.attributes;
    const maxRequests = Math.min(tunables.sendRing, maxQueueDepth);
    const maxReceives = Math.min(tunables.receiveRing, maxQueueDepth);
    const { events, fragments, registrations } = device;
    this.block = registrations.evictingIfNeeded(() => fragments.acquire(maxRequests + maxReceives));
    let endpoint;
    try {
      endpoint = device.zone.createEndpoint({
        requests: events,
        receives: events,
        connection: events,
        maxRequests,
        maxReceives,
        maxSegments: 1,
        maxReadsIn: Math.min(MAX_READS, maxReadsIn),
        maxReadsOut: Math.min(MAX_READS, maxReadsOut),
      });
      endpoint.context = this;
      this.endpoint = endpoint;
      this.receives = new ReceiveRing(endpoint, this.block.fragments.slice(maxRequests));
    } catch (error) {
      endpoint?.close();
      fragments.release(this.block);
      throw error;
    }
    const ring = this.block.fragments.slice(0, maxRequests);
    this.transmitter = new Transmitter(this.endpoint, ring, this.receives, registrations, owner);
  }

  get isUp(): boolean {
    return this.state === 'up';
  }

  /**
   * Marks the link as up. `credits` is the peer's initial grant, or 0 if the link uses none.
   * `peerAcksUnasked` means that the peer acknowledges even without `ACK_REQUIRED`.
   */
  start(credits: number, peerAcksUnasked: boolean): void {
    this.state = 'up';
    this.transmitter.start(credits, peerAcksUnasked);
  }

  handle(event: LinkEvent): void {
    if (this.state === 'closed' || !this.endpoint.isOpen) return;
    try {
      if (event.type === 'established') this.owner.established(event.privateData);
      else if (event.type !== 'completion') {
        if (this.isShuttingDown) this.onAckFlushed();
        else this.owner.ended(event.error);
      } else if (event.operation !== 'receive') this.transmitter.completed(event);
      else if (event.status === 'success') this.receive(event);
      else if (event.status === 'local-length') {
        throw new Violation('badLengths', 'a frame was longer than a header and a fragment');
      }
    } catch (error) {
      if (!(error instanceof Violation)) throw error;
      if (this.isShuttingDown) this.close();
      else this.owner.violated(error);
    }
  }

  transmit(): void {
    // Closing the adapter closes the endpoint before the host is told, and a post would throw.
    if (!this.endpoint.isOpen) return;
    if (this.state === 'up') this.transmitter.transmit();
    else if (this.state === 'flushing-ack') {
      this.transmitter.transmit();
      if (!this.transmitter.isAckPending) this.onAckFlushed();
    }
  }

  private get isShuttingDown(): boolean {
    return this.state === 'flushing-ack' || this.state === 'disconnecting';
  }

  private receive({ length, written }: CompletionEvent): void {
    if (this.state !== 'up' && this.state !== 'flushing-ack') return;
    // An RDMA write with immediate data consumes a receive without filling its buffer, so the stale
    // frame there would be parsed again.
    if (written) throw new Violation('badFragments', 'a write with immediate data took a receive');
    const { reassembler, owner, transmitter } = this;
    const payload = reassembler.push(this.receives.take(), length);
    const { latest, first } = reassembler;
    transmitter.addCredits(latest.credits);
    owner.acknowledged(latest.ack);
    if (payload === undefined || this.state !== 'up') return;
    if (first.flags === CONG_BITMAP) {
      owner.sendQueue.setCongestion(payload);
      return;
    }
    owner.received(first, payload);
    const isAckRequired = (first.flags & ACK_REQUIRED) !== 0;
    const isUrgent = transmitter.messageReceived(first.sequence, isAckRequired);
    if (isUrgent || this.isDelayedAckScheduled) return;
    this.isDelayedAckScheduled = true;
    engine.afterEventLoop(this.sendDelayedAck);
  }

  /** Sends an ack-only frame, unless a reply has carried the acknowledgement by now. */
  private readonly sendDelayedAck = (): void => {
    this.isDelayedAckScheduled = false;
    if (!this.transmitter.isAckPending) return;
    this.transmitter.expediteAck();
    this.transmit();
  };

  /** Acknowledges what has arrived, disconnects and closes. Each wait lasts `LINGER_MS` at most. */
  async shutDown(): Promise<void> {
    if (this.state === 'up' && this.endpoint.isOpen) {
      this.state = 'flushing-ack';
      this.transmitter.expediteAck();
      this.transmitter.transmit();
      if (this.transmitter.isAckPending) await this.ackFlushed();
    }
    if (this.state === 'flushing-ack') {
      this.state = 'disconnecting';
      await this.endpoint.disconnect({ timeout: LINGER_MS }).catch(noop);
    }
    this.close();
  }

  private ackFlushed(): Promise<void> {
    return new Promise((resolve) => {
      const deadline = Deadline.after(LINGER_MS, resolve);
      this.onAckFlushed = () => {
        deadline.cancel();
        resolve();
      };
    });
  }

  close(): void {
    if (this.state === 'closed') return;
    this.state = 'closed';
    this.onAckFlushed();
    this.endpoint.close();
    this.transmitter.abandon();
    this.device.fragments.release(this.block);
  }
}
