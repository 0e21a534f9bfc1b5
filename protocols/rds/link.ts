/** One endpoint under a connection: its rings of fragments, its credits, and its acknowledgements. */
import { noop } from 'rxjs';
import type { CompletionEvent, DatError, Endpoint } from '../../dat/index.js';
import { Deadline } from '../../runtime/deadline.js';
import { engine } from '../../runtime/engine.js';
import type { CongestionMap } from './congestion-map.js';
import { Violation } from './counters.js';
import type { Device, EventHandler, LinkEvent } from './device.js';
import type { Block } from './fragment-pool.js';
import type { Outbox } from './outbox.js';
import { Reassembler } from './reassembler.js';
import { ReceiveRing } from './receive-ring.js';
import { Transmitter } from './transmitter.js';
import { tunables } from './tunables.js';
import { ACK_REQUIRED, CONGESTION_MAP, type Envelope } from './wire.js';

/** The connection's side of a link. */
export interface LinkOwner {
  readonly outbox: Outbox;
  /** This address's congested ports. */
  readonly congestion: CongestionMap;
  established(privateData: Uint8Array): void;
  acknowledged(sequence: number): void;
  /** A payload of one fragment is valid only during the call. */
  received(header: Envelope, payload: Uint8Array): void;
  violated(violation: Violation): void;
  ended(error: DatError | undefined): void;
}

const MAX_READS = 16;
const LINGER_MS = 1000;

export class Link implements EventHandler {
  isInBatch = false;
  readonly endpoint: Endpoint;
  readonly receives: ReceiveRing;
  readonly transmitter: Transmitter;
  /** While `settling` it takes no more messages, and only waits for room to acknowledge the last. */
  private state: 'connecting' | 'up' | 'settling' | 'leaving' | 'closed' = 'connecting';
  private onSettled: () => void = noop;
  private readonly block: Block;
  private readonly reassembler = new Reassembler();
  private awaitsReply = false;

  constructor(
    private readonly device: Device,
    private readonly owner: LinkOwner,
  ) {
    const { maxQueueDepth, maxReadsIn, maxReadsOut } = device.adapter.attributes;
    const maxRequests = Math.min(tunables.sendRing, maxQueueDepth);
    const maxReceives = Math.min(tunables.receiveRing, maxQueueDepth);
    const { events, fragments, registrations } = device;
    this.block = registrations.makingRoom(() => fragments.take(maxRequests + maxReceives));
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
      fragments.give(this.block);
      throw error;
    }
    const ring = this.block.fragments.slice(0, maxRequests);
    this.transmitter = new Transmitter(this.endpoint, ring, this.receives, registrations, owner);
  }

  get isUp(): boolean {
    return this.state === 'up';
  }

  /** `credits` is what the peer has granted, or 0 for no flow control. */
  start(credits: number, acksUnasked: boolean): void {
    this.state = 'up';
    this.transmitter.start(credits, acksUnasked);
  }

  handle(event: LinkEvent): void {
    if (this.state === 'closed' || !this.endpoint.isOpen) return;
    try {
      if (event.type === 'established') this.owner.established(event.privateData);
      else if (event.type !== 'completion') {
        if (this.isLeaving) this.onSettled();
        else this.owner.ended(event.error);
      } else if (event.operation !== 'receive') this.transmitter.completed(event);
      else if (event.status === 'success') this.receive(event);
      else if (event.status === 'local-length') {
        throw new Violation('badLengths', 'a frame was longer than a header and a fragment');
      }
    } catch (error) {
      if (!(error instanceof Violation)) throw error;
      if (this.isLeaving) this.close();
      else this.owner.violated(error);
    }
  }

  transmit(): void {
    // If the adapter has been closed, a post would throw before the device has heard of that.
    if (!this.endpoint.isOpen) return;
    if (this.state === 'up') this.transmitter.transmit();
    else if (this.state === 'settling') {
      this.transmitter.transmit();
      if (!this.transmitter.owesAck) this.onSettled();
    }
  }

  private get isLeaving(): boolean {
    return this.state === 'settling' || this.state === 'leaving';
  }

  private receive({ length, written }: CompletionEvent): void {
    if (this.state !== 'up' && this.state !== 'settling') return;
    // Such a completion has a length, but the fragment still holds an older frame.
    if (written) throw new Violation('badFragments', 'a write with immediate data took a receive');
    const { reassembler, owner, transmitter } = this;
    const payload = reassembler.push(this.receives.take(), length);
    const { latest, first } = reassembler;
    transmitter.credits += latest.credits;
    owner.acknowledged(latest.ack);
    if (payload === undefined || this.state !== 'up') return;
    if (first.flags === CONGESTION_MAP) {
      owner.outbox.setCongestion(payload);
      return;
    }
    owner.received(first, payload);
    const isUrgent = transmitter.owe(first.sequence, (first.flags & ACK_REQUIRED) !== 0);
    if (isUrgent || this.awaitsReply) return;
    this.awaitsReply = true;
    engine.afterEventLoop(this.acknowledgeLate);
  }

  /** Sends the acknowledgement by itself, if no reply has carried it by now. */
  private readonly acknowledgeLate = (): void => {
    this.awaitsReply = false;
    if (!this.transmitter.owesAck) return;
    this.transmitter.hurry();
    this.transmit();
  };

  /** Tells the peer what has arrived, and closes in good order unless that takes too long. */
  async leave(): Promise<void> {
    if (this.state === 'up' && this.endpoint.isOpen) {
      this.state = 'settling';
      this.transmitter.hurry();
      this.transmitter.transmit();
      if (this.transmitter.owesAck) await this.settled();
    }
    if (this.state === 'settling') {
      this.state = 'leaving';
      await this.endpoint.disconnect({ timeout: LINGER_MS }).catch(noop);
    }
    this.close();
  }

  private settled(): Promise<void> {
    return new Promise((resolve) => {
      const deadline = Deadline.after(LINGER_MS, resolve);
      this.onSettled = () => {
        deadline.cancel();
        resolve();
      };
    });
  }

  close(): void {
    if (this.state === 'closed') return;
    this.state = 'closed';
    this.onSettled();
    this.endpoint.close();
    this.transmitter.abandon();
    this.device.fragments.give(this.block);
  }
}
