import type { QueuePair, QueuePairEvents } from '../../provider/contract.js';
import { checkInteger, readOptions } from '../../support/arguments.js';
import { DatError } from '../../support/errors.js';
import { checkResource } from '../adapter/resource.js';
import type { EventDispatcher } from '../events/event-dispatcher.js';
import type { EventStream } from '../events/events.js';
import type { ProtectionZone } from '../memory/protection-zone.js';
import type { SharedReceiveQueue } from './shared-receive-queue.js';

export interface EndpointLimits {
  /**
   * How many sends, writes, reads, atomics and binds can be outstanding (`max_send_wr`); 64 by
   * default.
   */
  readonly maxRequests: number;
  /** How many receives can be outstanding (`max_recv_wr`); 64 by default. */
  readonly maxReceives: number;
  /** The most segments in one operation (`max_send_sge`, `max_recv_sge`); 4 by default. */
  readonly maxSegments: number;
  /**
   * How many of the peer's reads and atomics the endpoint serves at once (`responder_resources`);
   * 16 by default.
   */
  readonly maxReadsIn: number;
  /**
   * How many of the endpoint's own reads and atomics can be in flight (`initiator_depth`); 16 by
   * default. Further ones wait in the send queue.
   */
  readonly maxReadsOut: number;
}

export interface EndpointOptions extends Partial<EndpointLimits> {
  /**
   * Where `postSend` and the other posted requests complete (`send_cq`). Calls that return a
   * promise, such as `send`, need no dispatcher.
   */
  readonly requests?: EventDispatcher;
  /** Where posted receives complete (`recv_cq`). */
  readonly receives?: EventDispatcher;
  /** Where the endpoint reports that its connection has been established, or has ended. */
  readonly connection?: EventDispatcher;
  /**
   * A shared receive queue to use instead of the endpoint's own (`srq`). It requires `receives`.
   */
  readonly sharedQueue?: SharedReceiveQueue;
}

export const DEFAULT_DEPTH = 64;
export const DEFAULT_SEGMENTS = 4;
const DEFAULT_READS = 16;
/** A connection queues two events at most: that it is established, and that it has ended. */
const CONNECTION_EVENTS = 2;

const OPTIONS = [
  'requests',
  'receives',
  'connection',
  'sharedQueue',
  'maxRequests',
  'maxReceives',
  'maxSegments',
  'maxReadsIn',
  'maxReadsOut',
] as const;

export function readEndpointOptions(options: EndpointOptions): EndpointOptions {
  return readOptions('an endpoint', options, OPTIONS);
}

export function readZoneAndOptions<T extends EndpointOptions & { readonly zone?: ProtectionZone }>(
  call: string,
  options: T,
): T {
  return readOptions(call, options, ['zone', ...OPTIONS]);
}

/** Throws unless an endpoint could be made in this zone with these options. */
export function checkEndpointOptions(
  zone: ProtectionZone,
  options: EndpointOptions,
): EndpointLimits {
  const { adapter } = zone;
  const streams = { requests: 'dto', receives: 'dto', connection: 'connection' } as const;
  for (const [name, stream] of Object.entries(streams) as [keyof typeof streams, EventStream][]) {
    const dispatcher = options[name];
    if (dispatcher === undefined) continue;
    checkResource(name, dispatcher, 'event-dispatcher', adapter).checkCarries(
      stream,
      `The ${name}`,
    );
  }
  if (options.sharedQueue !== undefined) checkSharedQueue(zone, options.sharedQueue, options);

  const limit = (name: keyof EndpointLimits, preferred: number, min: number, max: number): number =>
    checkInteger(name, options[name] ?? Math.min(preferred, max), min, max);
  const { maxQueueDepth, maxSegments, maxReadsIn, maxReadsOut } = adapter.attributes;
  const maxReceives = adapter.attributes.maxReceiveQueueDepth ?? maxQueueDepth;
  return {
    maxRequests: limit('maxRequests', DEFAULT_DEPTH, 0, maxQueueDepth),
    maxReceives: limit('maxReceives', DEFAULT_DEPTH, 0, options.sharedQueue ? 0 : maxReceives),
    maxSegments: limit('maxSegments', DEFAULT_SEGMENTS, 1, maxSegments),
    maxReadsIn: limit('maxReadsIn', DEFAULT_READS, 0, maxReadsIn),
    maxReadsOut: limit('maxReadsOut', DEFAULT_READS, 0, maxReadsOut),
  };
}

function checkSharedQueue(
  zone: ProtectionZone,
  queue: SharedReceiveQueue,
  { receives }: EndpointOptions,
): void {
  checkResource('sharedQueue', queue, 'shared-receive-queue', zone.adapter);
  if (queue.zone !== zone) {
    throw new DatError('DAT_PROTECTION_VIOLATION', 'sharedQueue is in another protection zone');
  }
  if (receives === undefined) {
    const message = 'An endpoint with a sharedQueue needs a receives dispatcher to complete on';
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }
}

/**
 * An endpoint's checked options. Until `release`, it keeps the zone and the shared queue open, and
 * holds the capacity reservations on the dispatchers. `modify` replaces it as a whole.
 */
export class EndpointSetup {
  readonly options: EndpointOptions;
  readonly limits: EndpointLimits;
  /**
   * Where requests complete: the application's dispatcher, or the adapter's `promiseDispatcher`.
   */
  readonly requests: EventDispatcher;
  /** Where receives complete, with the same default. */
  readonly receives: EventDispatcher;
  private readonly cleanups: (() => void)[] = [];

  constructor(
    readonly zone: ProtectionZone,
    options: EndpointOptions,
  ) {
    this.limits = checkEndpointOptions(zone, options);
    this.options = { ...options };
    this.requests = options.requests ?? zone.adapter.promiseDispatcher;
    this.receives = options.receives ?? zone.adapter.promiseDispatcher;
    zone.useCount++;
    this.cleanups.push(() => zone.useCount--);
    try {
      this.cleanups.push(this.requests.reservations.hold(this.limits.maxRequests));
      this.cleanups.push(this.receives.reservations.hold(this.limits.maxReceives));
      if (options.connection) {
        this.cleanups.push(options.connection.reservations.hold(CONNECTION_EVENTS));
      }
      if (options.sharedQueue) this.cleanups.push(options.sharedQueue.addEndpoint(this.receives));
    } catch (error) {
      this.release();
      throw error;
    }
  }

  createQueuePair(events: QueuePairEvents): QueuePair {
    return this.zone.domain.createQueuePair(
      {
        ...this.limits,
        requestQueue: this.requests.completionQueue,
        receiveQueue: this.receives.completionQueue,
        sharedQueue: this.options.sharedQueue?.native,
      },
      events,
    );
  }

  /**
   * Before a reset, makes room on the `connection` dispatcher for the next connection's events. The
   * previous connection's events may still be queued.
   */
  renewConnectionReservation(): void {
    const reservations = this.options.connection?.reservations;
    // Not a no-op: `reserve` grows the capacity if needed, and `release` does not shrink it.
    reservations?.reserve(CONNECTION_EVENTS);
    reservations?.release(CONNECTION_EVENTS);
  }

  release(): void {
    for (const release of this.cleanups.splice(0)) release();
  }
}
