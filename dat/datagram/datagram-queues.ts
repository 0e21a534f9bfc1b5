import {
  type DatagramDomain,
  type DatagramEvents,
  type DatagramPeer,
  type DatagramQueuePair,
  DEFAULT_QKEY,
} from '../../provider/datagrams.js';
import { checkInteger, readOptions } from '../../support/arguments.js';
import type { ConnectionEnd } from '../../support/connection-end.js';
import { checkLocalAddress } from '../../support/connection-options.js';
import { type CompletionStatus, DatError } from '../../support/errors.js';
import { checkResource } from '../adapter/resource.js';
import { datagramLimits } from '../connection/port-space.js';
import { DEFAULT_DEPTH, DEFAULT_SEGMENTS } from '../endpoint/endpoint-setup.js';
import { noDispatcher } from '../endpoint/failures.js';
import { WorkQueue, type WorkQueueOwner } from '../endpoint/work-queue.js';
import { Form, type Work } from '../endpoint/work.js';
import type { EventDispatcher } from '../events/event-dispatcher.js';
import type { ProtectionZone } from '../memory/protection-zone.js';
import { MAX_QKEY } from './address-handle.js';
import type { DatagramEndpoint } from './datagram-endpoint.js';
import { type DatagramSlot, DatagramWork } from './datagram-work.js';

export interface DatagramEndpointLimits {
  /** How many sends can be outstanding; 64 by default. */
  readonly maxRequests: number;
  /** How many receives can be outstanding; 64 by default. */
  readonly maxReceives: number;
  /** The most segments in one operation; 4 by default. */
  readonly maxSegments: number;
}

export interface DatagramEndpointOptions extends Partial<DatagramEndpointLimits> {
  /**
   * Where `postSend` completes, as `'datagram'` events. `send`, which returns a promise, needs no
   * dispatcher.
   */
  readonly requests?: EventDispatcher;
  /** Where `postReceive` completes. */
  readonly receives?: EventDispatcher;
  /** Datagrams with another qkey are dropped. The default is rdma_cm's, 0x01234567. */
  readonly qkey?: number;
  /**
   * The local IP address, which must be one of the adapter's. The default is the adapter's
   * `attributes.address`, which on `soft` is loopback.
   */
  readonly localAddress?: string;
}

const LIMITS = ['maxRequests', 'maxReceives', 'maxSegments'] as const;
const DISPATCHERS = ['requests', 'receives'] as const;

export function readDatagramOptions(options: DatagramEndpointOptions): DatagramEndpointOptions {
  const known = [...DISPATCHERS, ...LIMITS, 'qkey', 'localAddress'] as const;
  return readOptions('a datagram endpoint', options, known);
}

function checkLimits(
  { adapter }: ProtectionZone,
  options: DatagramEndpointOptions,
): DatagramEndpointLimits {
  for (const name of DISPATCHERS) {
    const dispatcher = options[name];
    if (dispatcher === undefined) continue;
    checkResource(name, dispatcher, 'event-dispatcher', adapter);
    dispatcher.checkCarries('datagram', `The ${name}`);
    if (dispatcher.notify === 'all') continue;
    const message = `No datagram is solicited, so the ${name} dispatcher must notify of 'all'`;
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }
  const { maxQueueDepth, maxReceiveQueueDepth = maxQueueDepth } = adapter.attributes;
  const { maxSegments } = datagramLimits(adapter);
  const limit = (name: (typeof LIMITS)[number], usual: number, min: number, max: number): number =>
    checkInteger(name, options[name] ?? Math.min(usual, max), min, max);
  return {
    maxRequests: limit('maxRequests', DEFAULT_DEPTH, 0, maxQueueDepth),
    maxReceives: limit('maxReceives', DEFAULT_DEPTH, 0, maxReceiveQueueDepth),
    maxSegments: limit('maxSegments', DEFAULT_SEGMENTS, 1, maxSegments),
  };
}

/**
 * A datagram endpoint's data path. It posts the work requests of the send queue (`requests`) and
 * the receive queue to the provider's queue pair, and handles their completions.
 */
export class DatagramQueues implements DatagramEvents {
  readonly limits: DatagramEndpointLimits;
  readonly qkey: number;
  readonly requests: WorkQueue;
  readonly receives: WorkQueue;
  /** `undefined` once the endpoint has closed or broken. */
  queuePair: DatagramQueuePair | undefined;
  /** The nesting depth of `cork()`. While it is above 0, posts are not submitted to the device. */
  corks = 0;
  failures = 0;
  /** Where sends complete: the application's dispatcher, or the adapter's `promiseDispatcher`. */
  private readonly requestDispatcher: EventDispatcher;
  /** Where receives complete, with the same default. */
  private readonly receiveDispatcher: EventDispatcher;
  private readonly cleanups: (() => void)[] = [];

  constructor(
    endpoint: DatagramEndpoint,
    zone: ProtectionZone,
    options: DatagramEndpointOptions,
    readonly ended: (end: ConnectionEnd) => void,
  ) {
    const { maxRequests, maxReceives } = (this.limits = checkLimits(zone, options));
    const localAddress = checkLocalAddress('localAddress', options.localAddress);
    this.qkey = checkInteger('qkey', options.qkey ?? DEFAULT_QKEY, 0, MAX_QKEY);
    this.requestDispatcher = options.requests ?? zone.adapter.promiseDispatcher;
    this.receiveDispatcher = options.receives ?? zone.adapter.promiseDispatcher;
    const ownerOf = (option: 'requests' | 'receives', limitName: string): WorkQueueOwner => ({
      limitName,
      endpoint: undefined,
      maxSegments: () => this.limits.maxSegments,
      createWork: (queue, id) => new DatagramWork(queue, id, endpoint),
      checkCanPost: (form) => {
        endpoint.checkOpen();
        if (form === Form.post && options[option] === undefined) throw noDispatcher(option);
      },
      start: (work) => this.start(work),
    });
    this.requests = new WorkQueue(
      ownerOf('requests', 'maxRequests'),
      zone,
      maxRequests,
      this.requestDispatcher,
    );
    this.receives = new WorkQueue(
      ownerOf('receives', 'maxReceives'),
      zone,
      maxReceives,
      this.receiveDispatcher,
    );
    try {
      this.cleanups.push(this.requestDispatcher.reservations.hold(maxRequests));
      this.cleanups.push(this.receiveDispatcher.reservations.hold(maxReceives));
      const requestQueue = this.requestDispatcher.completionQueue;
      const receiveQueue = this.receiveDispatcher.completionQueue;
      const settings = { ...this.limits, requestQueue, receiveQueue, localAddress };
      const domain = zone.domain.datagrams as DatagramDomain;
      this.queuePair = domain.createQueuePair({ ...settings, qkey: this.qkey }, this);
    } catch (error) {
      this.release();
      throw error;
    }
  }

  start(work: Work): void {
    const { queuePair } = this;
    const sends = work.queue === this.requests;
    if (queuePair === undefined) {
      work.queue.fail(work, 'flushed', sends ? this.requestDispatcher : this.receiveDispatcher);
      return;
    }
    if (sends) queuePair.postRequest(work);
    else queuePair.postReceive(work);
    if (this.corks === 0) queuePair.submit();
  }

  requestCompleted(id: number, status: CompletionStatus): void {
    const work = this.requests.slots[id];
    if (status === 'success') this.requests.succeed(work);
    else {
      this.failures++;
      this.requests.fail(work, status, this.requestDispatcher);
    }
  }

  received(id: number, length: number, sender: DatagramPeer, immediate: number | undefined): void {
    const work: DatagramSlot = this.receives.slots[id];
    work.sender = sender;
    if (length > work.length) {
      this.failures++;
      this.receives.fail(work, 'local-length', this.receiveDispatcher);
      return;
    }
    work.transferred = length;
    work.arrival = immediate === undefined ? undefined : 'send-immediate';
    work.arrivalValue = immediate ?? 0;
    this.receives.succeed(work);
  }

  /** Destroys the queue pair, and flushes all work that has not completed. */
  close(end: DatError): void {
    this.queuePair?.close();
    this.queuePair = undefined;
    this.requests.flush(end);
    this.receives.flush(end);
  }

  /** Releases the capacity reservations on the dispatchers. */
  release(): void {
    for (const release of this.cleanups.splice(0)) release();
  }
}
