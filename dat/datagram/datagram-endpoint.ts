import type { DatagramPeer, DatagramQueuePair } from '../../provider/datagrams.js';
import { engine } from '../../runtime/engine.js';
import { rejection, type WaitOptions } from '../../runtime/pending.js';
import { invalidState } from '../../support/arguments.js';
import type { ConnectionEnd } from '../../support/connection-end.js';
import { checkGroup } from '../../support/connection-options.js';
import { DatError } from '../../support/errors.js';
import { AdapterResource } from '../adapter/resource.js';
import { datagramLimits } from '../connection/port-space.js';
import type { EndpointCounters } from '../endpoint/endpoint-queues.js';
import {
  type CookieOptions,
  modeOf,
  prepareReceive,
  type ReportOptions,
  setImmediateData,
  setMode,
} from '../endpoint/operations.js';
import type { Prepare } from '../endpoint/work-queue.js';
import { Form, type Work } from '../endpoint/work.js';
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
import { DestinationCache } from './destination-cache.js';
import { type JoinOptions, Memberships, readJoinOptions } from './memberships.js';

export interface DatagramSendOptions extends CookieOptions {
  /** 32 bits of immediate data for the receiver's completion: `IBV_WR_SEND_WITH_IMM`. */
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
  /**
   * Datagrams that were dropped on arrival: no receive was posted, a queue was full, or the qkey
   * was wrong. Only `soft` counts them.
   */
  readonly drops: number | undefined;
}

export interface ReceivedDatagram extends DatagramEvent {
  readonly sender: DatagramPeer;
}

/**
 * An unreliable datagram endpoint: DAT's UD endpoint, a verbs UD queue pair. It exchanges single
 * packets, which may be lost or reordered, with any peer, and is ready to send when made. As on an
 * `Endpoint`, `postSend` and `postReceive` complete on a dispatcher, and `send` and `receive`
 * return a promise. It has no `unref()`, because only its pending promises keep the process alive.
 */
export class DatagramEndpoint extends AdapterResource {
  readonly zone: ProtectionZone;
  readonly attributes: DatagramEndpointAttributes;
  /** The address, queue pair number and qkey that peers need in order to send to it. */
  readonly local: DatagramPeer;
  /** @internal */
  readonly queues: DatagramQueues;
  private readonly destinations: DestinationCache;
  private readonly memberships = new Memberships(this);
  private failure: DatError | undefined = undefined;
  /** The queue pair's last count of drops, kept after it has closed. */
  private drops: number | undefined = undefined;

  /** @internal */
  constructor(zone: ProtectionZone, options: DatagramEndpointOptions) {
    super('datagram-endpoint', zone.adapter);
    const { maxSize } = datagramLimits(zone.adapter);
    this.zone = zone;
    this.destinations = new DestinationCache(zone);
    this.queues = new DatagramQueues(this, zone, options, (end) => {
      engine.defer(() => this.break(end));
    });
    const { address, number } = this.queues.queuePair as DatagramQueuePair;
    this.local = Object.freeze({ address, queuePair: number, qkey: this.queues.qkey });
    this.attributes = Object.freeze({ ...this.queues.limits, maxSize });
    zone.useCount++;
    this.finishOpening();
  }

  /** Why the device stopped the endpoint, if it has. All work is flushed from then on. */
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

  /** `dat_ib_query_counters`. */
  counters(): DatagramCounters {
    const { requests, receives, failures, queuePair } = this.queues;
    const { operations: sends, bytes: bytesSent } = requests.tallies.send;
    const { operations, bytes: bytesReceived } = receives.tallies.receive;
    const drops = queuePair?.drops() ?? this.drops;
    return { sends, bytesSent, receives: operations, bytesReceived, failures, drops };
  }

  /** Holds back posts until the matching `uncork()`, which submits them together. */
  cork(): void {
    this.queues.corks++;
  }

  /** Undoes one `cork()`. Undoing the last one submits the posts that were held back. */
  uncork(): void {
    const { queues } = this;
    if (queues.corks > 0 && --queues.corks === 0) queues.queuePair?.submit();
  }

  /**
   * Posts a buffer for the payload of one datagram: `dat_ib_post_recv_ud`, `ibv_post_recv`. It
   * needs no 40 bytes for a GRH. A longer datagram fails only this receive.
   */
  postReceive(sink: LocalMemory, options?: CookieOptions & { unsignalled?: boolean }): void {
    const { receives } = this.queues;
    const work = prepareReceive(receives, Form.post, sink, options);
    receives.claim(work);
    this.queues.start(work);
  }

  /** The promise form of `postReceive`. */
  receive(sink: LocalMemory, options?: CookieOptions & WaitOptions): Promise<ReceivedDatagram> {
    return this.queues.receives.promise('receive', options, prepareReceive, sink);
  }

  /**
   * Sends to an address handle, or to a peer such as a datagram's `sender`: `dat_ib_post_send_ud`,
   * `ibv_post_send`.
   */
  postSend(
    source: LocalMemory,
    to: AddressHandle | DatagramPeer,
    options?: DatagramSendOptions & ReportOptions,
  ): void {
    source = readMemory(source);
    const peer = readPeer(to as DatagramPeer);
    const work = this.prepareSend(Form.post, source, to, peer, options);
    this.queues.requests.claim(work);
    this.queues.start(work);
  }

  /**
   * The promise form of `postSend`. It resolves when the datagram has left, whether or not it
   * arrives.
   */
  send(
    source: LocalMemory,
    to: AddressHandle | DatagramPeer,
    options?: DatagramSendOptions & WaitOptions,
  ): Promise<DatagramEvent> {
    source = readMemory(source);
    const peer = readPeer(to as DatagramPeer);
    const prepare: Prepare = (_, form, memory, read) =>
      this.prepareSend(form, memory, to, peer, read);
    return this.queues.requests.promise('a datagram', options, prepare, source);
  }

  /**
   * Joins a multicast group: `rdma_join_multicast`, `ibv_attach_mcast`. Resolves with the address
   * handle that sends to the group. Closing that handle leaves the group.
   */
  join(group: string, options: JoinOptions = {}): Promise<AddressHandle> {
    try {
      options = readJoinOptions(options);
      return this.memberships.join(this.usableQueuePair(), group, options);
    } catch (error) {
      return rejection(error);
    }
  }

  /**
   * Leaves a group, or gives up joining it: `rdma_leave_multicast`. Returns whether the endpoint
   * was a member, or joining.
   */
  leave(group: string): boolean {
    return this.memberships.leave(checkGroup(group));
  }

  /** @internal Returns the queue pair, or throws if the endpoint is closed or broken. */
  usableQueuePair(): DatagramQueuePair {
    this.checkOpen();
    if (this.queues.queuePair !== undefined) return this.queues.queuePair;
    throw invalidState(`${this.failure?.message ?? ''}; make a new one`);
  }

  private prepareSend(
    form: Form,
    source: LocalMemory,
    to: AddressHandle | DatagramPeer,
    peer: DatagramPeer,
    options: DatagramSendOptions | undefined,
  ): Work {
    const cookie = options?.cookie;
    const immediate = options?.immediate;
    let mode = options ? modeOf(options) : 0;
    const work: DatagramSlot = this.queues.requests.prepare(form, 'send', source);
    const { maxSize } = this.attributes;
    if (work.length > maxSize) throw tooLong(work.length, maxSize);
    if (immediate !== undefined) mode |= setImmediateData(work, immediate);
    // A broken endpoint flushes the send, and may have no device to create an address handle on.
    const target = this.failure === undefined ? this.destinations.get(to, peer) : undefined;
    work.target = target;
    work.destination = target?.native;
    return setMode(work, mode, cookie);
  }

  /**
   * @internal Flushes all work and reports the failure. The endpoint stays open until it is closed.
   */
  break({ detail, cause }: Pick<ConnectionEnd, 'detail' | 'cause'>): void {
    if (this.queues.queuePair === undefined) return;
    const message = `The datagram endpoint broke: ${detail}`;
    const error = new DatError('DAT_CONNECTION_EVENT_BROKEN', message, { reason: 'broken', cause });
    this.stop((this.failure = error));
    this.adapter.reportAsyncEvent({ type: 'datagram-endpoint-broken', endpoint: this, error });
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
    this.zone.useCount--;
    super.release();
  }
}

function tooLong(length: number, maxSize: number): DatError {
  const message = `A datagram holds at most ${maxSize} bytes on this adapter, not ${length}`;
  return new DatError('DAT_LENGTH_ERROR', `${message}; split it`);
}
