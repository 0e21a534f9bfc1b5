import type { DatagramPeer, DatagramQueuePair } from '../../provider/datagrams.js';
import { WorkFlag } from '../../provider/work.js';
import { engine } from '../../runtime/engine.js';
import { rejection, type WaitOptions } from '../../runtime/pending.js';
import { checkInteger, invalidState } from '../../support/arguments.js';
import type { ConnectionEnd } from '../../support/connection-end.js';
import { checkGroup } from '../../support/connection-options.js';
import { DatError } from '../../support/errors.js';
import { AdapterResource } from '../adapter/resource.js';
import { datagramLimits } from '../connection/port-space.js';
import type { EndpointCounters } from '../endpoint/endpoint-queues.js';
import { noDispatcher } from '../endpoint/failures.js';
import {
  type CookieOptions,
  describeReceive,
  describeRequest,
  readWorkOptions,
  type ReportOptions,
} from '../endpoint/operations.js';
import type { EventDispatcher } from '../events/event-dispatcher.js';
import type { DatagramEvent } from '../events/events.js';
import type { ProtectionZone } from '../memory/protection-zone.js';
import { type LocalMemory, readMemory } from '../memory/segment.js';
import { type AddressHandle, readPeer } from './address-handle.js';
import {
  type DatagramEndpointLimits,
  type DatagramEndpointOptions,
  DatagramQueues,
} from './datagram-queues.js';
import type { DatagramSlot } from './datagram-work.js';
import { Destinations } from './destinations.js';
import { type JoinOptions, Memberships, readJoinOptions } from './memberships.js';

export interface DatagramSendOptions extends CookieOptions {
  /** 32 bits that arrive beside the payload. */
  readonly immediate?: number;
}

export interface DatagramEndpointAttributes extends DatagramEndpointLimits {
  /** The longest payload in bytes. */
  readonly maxSize: number;
}

export interface DatagramCounters extends Pick<
  EndpointCounters,
  'sends' | 'bytesSent' | 'receives' | 'bytesReceived' | 'failures'
> {
  /** Datagrams that came, and found no receive, no room or another qkey. Only `soft` can tell. */
  readonly drops: number | undefined;
}

export interface ReceivedDatagram extends DatagramEvent {
  readonly sender: DatagramPeer;
}

/**
 * Sends single packets to anyone, which may be lost or overtake each other: a verbs UD queue pair.
 * It is ready when made. Each call has a post form and a promise form, as on an `Endpoint`.
 */
export class DatagramEndpoint extends AdapterResource {
  readonly zone: ProtectionZone;
  readonly attributes: DatagramEndpointAttributes;
  /** What others need in order to send to it. */
  readonly local: DatagramPeer;
  /** @internal */
  readonly queues: DatagramQueues;
  private readonly destinations: Destinations;
  private readonly memberships = new Memberships(this);
  private failure: DatError | undefined = undefined;
  private drops: number | undefined = undefined;

  /** @internal */
  constructor(zone: ProtectionZone, options: DatagramEndpointOptions) {
    super('datagram-endpoint', zone.adapter);
    const { maxSize } = datagramLimits(zone.adapter);
    this.zone = zone;
    this.destinations = new Destinations(zone);
    this.queues = new DatagramQueues(this, zone, options, (end) => {
      engine.defer(() => this.break(end));
    });
    const { address, number } = this.queues.queuePair as DatagramQueuePair;
    this.local = Object.freeze({ address, queuePair: number, qkey: this.queues.qkey });
    this.attributes = Object.freeze({ ...this.queues.limits, maxSize });
    zone.members++;
    this.announce();
  }

  /** Why the device stopped it, if it has. All work is flushed from then on. */
  get error(): DatError | undefined {
    return this.failure;
  }

  /** How many sends can be posted now. */
  get requestsAvailable(): number {
    return this.queues.requests.available;
  }

  /** How many receives can be posted now. */
  get receivesAvailable(): number {
    return this.queues.receives.available;
  }

  counters(): DatagramCounters {
    return { ...this.queues.counts, drops: this.queues.queuePair?.drops() ?? this.drops };
  }

  /** Holds back what is posted until the matching `uncork()`. */
  cork(): void {
    this.queues.corks++;
  }

  uncork(): void {
    const { queues } = this;
    if (queues.corks > 0 && --queues.corks === 0) queues.queuePair?.submit();
  }

  /** Offers memory for the payload of one datagram. A longer one fails only this receive. */
  postReceive(sink: LocalMemory, options?: CookieOptions & { unsignalled?: boolean }): void {
    sink = readMemory(sink);
    options = readWorkOptions(options);
    const { receives, receivesEnd } = this.queues;
    this.checkPost('receives', receivesEnd);
    const work = receives.next();
    describeReceive(work, sink, options);
    receives.claim(work);
    this.queues.start(work);
  }

  receive(sink: LocalMemory, options?: CookieOptions & WaitOptions): Promise<ReceivedDatagram> {
    sink = readMemory(sink);
    return this.queues.receives.promise('receive', options, (work, read) => {
      this.checkOpen();
      describeReceive(work, sink, read);
    });
  }

  /** Sends to an address handle, or to a peer such as a datagram's `sender`. */
  postSend(
    source: LocalMemory,
    to: AddressHandle | DatagramPeer,
    options?: DatagramSendOptions & ReportOptions,
  ): void {
    source = readMemory(source);
    const peer = readPeer(to as DatagramPeer);
    options = readWorkOptions(options);
    const { requests, requestsEnd } = this.queues;
    this.checkPost('requests', requestsEnd);
    const work = requests.next();
    this.describeSend(work, source, to, peer, options);
    requests.claim(work);
    this.queues.start(work);
  }

  /** It resolves when the datagram has left, which says nothing of its arrival. */
  send(
    source: LocalMemory,
    to: AddressHandle | DatagramPeer,
    options?: DatagramSendOptions & WaitOptions,
  ): Promise<DatagramEvent> {
    source = readMemory(source);
    const peer = readPeer(to as DatagramPeer);
    return this.queues.requests.promise('a datagram', options, (work, read) => {
      this.checkOpen();
      this.describeSend(work, source, to, peer, read);
    });
  }

  /** Joins a multicast group, and gives the handle that sends to it. Closing that leaves again. */
  join(group: string, options: JoinOptions = {}): Promise<AddressHandle> {
    try {
      options = readJoinOptions(options);
      return this.memberships.join(this.working(), group, options);
    } catch (error) {
      return rejection(error);
    }
  }

  /** Leaves a group, or gives up joining it. It says whether there was anything to leave. */
  leave(group: string): boolean {
    return this.memberships.leave(checkGroup(group));
  }

  /** @internal */
  working(): DatagramQueuePair {
    this.checkOpen();
    if (this.queues.queuePair !== undefined) return this.queues.queuePair;
    throw invalidState(`${this.failure?.message ?? ''}; make a new one`);
  }

  private checkPost(option: 'requests' | 'receives', dispatcher: EventDispatcher): void {
    this.checkOpen();
    if (dispatcher === this.adapter.promiseDispatcher) throw noDispatcher(option);
  }

  private describeSend(
    work: DatagramSlot,
    source: LocalMemory,
    to: AddressHandle | DatagramPeer,
    peer: DatagramPeer,
    options: DatagramSendOptions | undefined,
  ): void {
    const { maxSize } = this.attributes;
    work.setLocal(source, false);
    if (work.length > maxSize) throw tooLong(work.length, maxSize);
    const immediate = options?.immediate;
    if (immediate !== undefined) {
      work.immediate = checkInteger('immediate', immediate, 0, 0xffff_ffff) | 0;
    }
    // A broken endpoint may have no device left to make a handle on.
    const target = this.failure === undefined ? this.destinations.of(to, peer) : undefined;
    work.target = target;
    work.destination = target?.native;
    work.operation = 'send';
    describeRequest(work, immediate === undefined ? 0 : WorkFlag.immediate, options);
  }

  /** @internal */
  break({ detail, cause }: Pick<ConnectionEnd, 'detail' | 'cause'>): void {
    if (this.queues.queuePair === undefined) return;
    const message = `The datagram endpoint broke: ${detail}`;
    const error = new DatError('DAT_CONNECTION_EVENT_BROKEN', message, { reason: 'broken', cause });
    this.stop((this.failure = error));
    this.adapter.report({ type: 'datagram-endpoint-broken', endpoint: this, error });
  }

  private stop(error: DatError): void {
    this.memberships.leaveAll();
    this.drops = this.queues.queuePair?.drops();
    this.queues.close(error);
    this.destinations.clear();
  }

  /** @internal */
  override detach(): void {
    if (this.queues.queuePair === undefined) return;
    const code = 'DAT_CONNECTION_EVENT_DISCONNECTED';
    this.stop(new DatError(code, 'The datagram endpoint was closed', { reason: 'disconnected' }));
  }

  /** @internal */
  protected override release(): void {
    this.queues.release();
    this.zone.members--;
    super.release();
  }
}

function tooLong(length: number, maxSize: number): DatError {
  const message = `A datagram holds at most ${maxSize} bytes on this adapter, not ${length}`;
  return new DatError('DAT_LENGTH_ERROR', `${message}; split it`);
}
