import type { SharedQueue } from '../../provider/contract.js';
import { checkInteger, invalidState, unsupported } from '../../support/arguments.js';
import { AdapterResource } from '../adapter/resource.js';
import type { EventDispatcher } from '../events/event-dispatcher.js';
import type { ProtectionZone } from '../memory/protection-zone.js';
import type { LocalMemory } from '../memory/segment.js';
import { type CookieOptions, prepareReceive } from './operations.js';
import { WorkQueue } from './work-queue.js';
import { Form, type Work } from './work.js';

export interface SharedReceiveQueueOptions {
  /** How many receives can be outstanding; 256 by default. */
  readonly maxReceives?: number;
  /** The most segments in a receive; 1 by default. */
  readonly maxSegments?: number;
  /** Asks for one `'low-watermark'` event, when a message leaves fewer receives than this. */
  readonly lowWatermark?: number;
}

const DEFAULT_DEPTH = 256;

/**
 * A receive queue that many endpoints share: DAT's SRQ, `ibv_srq`. Its properties are those of
 * `dat_srq_query`, and `close()` is `dat_srq_free` or `ibv_destroy_srq`.
 */
export class SharedReceiveQueue extends AdapterResource {
  readonly zone: ProtectionZone;
  readonly maxSegments: number;
  /** @internal */
  readonly native: SharedQueue;
  private readonly queue: WorkQueue;
  /**
   * How many endpoints complete on each dispatcher. The queue's whole depth is reserved on each.
   */
  private readonly endpointCounts = new Map<EventDispatcher, number>();
  private postedCount = 0;
  private watermark = 0;
  private isAttached = true;

  /** @internal */
  constructor(zone: ProtectionZone, options: SharedReceiveQueueOptions) {
    super('shared-receive-queue', zone.adapter);
    const { maxSharedQueueDepth, maxSegments, name } = this.adapter.attributes;
    if (maxSharedQueueDepth === 0 || zone.domain.createSharedQueue === undefined) {
      throw unsupported(name, 'shared queues', 'maxSharedQueueDepth');
    }
    const depth = this.checkDepth(
      options.maxReceives ?? Math.min(DEFAULT_DEPTH, maxSharedQueueDepth),
    );
    this.zone = zone;
    this.maxSegments = checkInteger('maxSegments', options.maxSegments ?? 1, 1, maxSegments);
    const owner = {
      limitName: 'maxReceives',
      endpoint: undefined,
      checkCanPost: () => this.checkUsable(),
      start: (work: Work) => this.native.post(work),
      maxSegments: () => this.maxSegments,
      onFreed: (work: Work) => {
        work.endpoint.queues.held--;
        work.endpoint = undefined as never;
      },
    };
    this.queue = new WorkQueue(owner, zone, depth, undefined);
    this.watermark = checkInteger('lowWatermark', options.lowWatermark ?? 0, 0, depth);
    this.native = zone.domain.createSharedQueue({
      depth,
      maxSegments: this.maxSegments,
      onFailure: () => this.adapter.reportAsyncEvent({ type: 'shared-queue-failed', queue: this }),
    });
    zone.useCount++;
    this.finishOpening();
  }

  get maxReceives(): number {
    return this.queue.depth;
  }

  /** How many receives can be posted now. A slot is free again once its event has been taken. */
  get receivesAvailable(): number {
    return this.queue.available;
  }

  /** How many receives are waiting for a message. */
  get length(): number {
    return this.postedCount;
  }

  /**
   * Posts a receive for whichever endpoint gets the next message: `dat_srq_post_recv`,
   * `ibv_post_srq_recv`. It completes on that endpoint's dispatcher.
   */
  postReceive(sink: LocalMemory, options?: CookieOptions): void {
    const work = prepareReceive(this.queue, Form.post, sink, options);
    this.queue.claim(work);
    this.postedCount++;
    this.native.post(work);
  }

  /**
   * Asks for one `'low-watermark'` event as soon as `length` is below `mark`, which may be at once:
   * `dat_srq_set_lw`, `ibv_modify_srq` with `IBV_SRQ_LIMIT`.
   */
  setLowWatermark(mark: number): void {
    this.checkOpen();
    this.watermark = checkInteger('The low watermark', mark, 0, this.maxReceives);
    if (this.postedCount < mark) this.reportLowWatermark();
  }

  /** The watermark that is set. It returns to 0 when its event is queued. */
  get lowWatermark(): number {
    return this.watermark;
  }

  private reportLowWatermark(): void {
    this.watermark = 0;
    this.adapter.reportAsyncEvent({ type: 'low-watermark', queue: this });
  }

  /**
   * Changes `maxReceives`: `dat_srq_resize`, `ibv_modify_srq` with `IBV_SRQ_MAX_WR`. Posted
   * receives are kept, and on failure the old size stays.
   */
  resize(maxReceives: number): void {
    this.checkUsable();
    this.checkDepth(maxReceives);
    const floor = Math.max(this.queue.used, this.watermark);
    if (maxReceives < floor) {
      throw invalidState(
        `The queue cannot shrink to ${maxReceives}: its receives or its watermark need ${floor}`,
      );
    }
    const old = this.maxReceives;
    const growth = Math.max(0, maxReceives - old);
    // Temporary reservations grow every dispatcher first, so that a failure changes no depth.
    const grown = [];
    try {
      for (const { reservations } of this.endpointCounts.keys()) {
        reservations.reserve(growth);
        grown.push(reservations);
      }
      this.native.resize(maxReceives);
    } finally {
      for (const reservations of grown) reservations.release(growth);
    }
    this.queue.depth = maxReceives;
    this.queue.recheck();
    for (const { reservations } of this.endpointCounts.keys()) {
      reservations.adjust(maxReceives - old);
    }
  }

  /**
   * @internal Counts an endpoint that completes on `dispatcher`. Returns the function that undoes
   * it.
   */
  addEndpoint(dispatcher: EventDispatcher): () => void {
    const count = (): number => this.endpointCounts.get(dispatcher) ?? 0;
    if (count() === 0) dispatcher.reservations.reserve(this.maxReceives);
    this.endpointCounts.set(dispatcher, count() + 1);
    return () => {
      this.endpointCounts.set(dispatcher, count() - 1);
      if (count() > 0) return;
      this.endpointCounts.delete(dispatcher);
      dispatcher.reservations.release(this.maxReceives);
    };
  }

  /** @internal Returns the work request of a receive that an endpoint has consumed. */
  take(id: number): Work {
    if (--this.postedCount < this.watermark) this.reportLowWatermark();
    return this.queue.slots[id];
  }

  private checkDepth(depth: number): number {
    return checkInteger('maxReceives', depth, 1, this.adapter.attributes.maxSharedQueueDepth);
  }

  private checkUsable(): void {
    this.checkOpen();
    this.adapter.checkUsable();
  }

  /** @internal */
  protected override usedBy(): string | undefined {
    return this.endpointCounts.size > 0 ? 'an endpoint; close that first' : undefined;
  }

  /**
   * @internal Destroys the provider's queue. Receives that no endpoint consumed have no dispatcher,
   * so they are dropped without an event.
   */
  override detach(): void {
    if (!this.isAttached) return;
    this.native.close();
    this.isAttached = false;
    this.queue.recheck();
    this.postedCount = 0;
    for (const work of this.queue.inFlight()) work.pin(-1);
  }

  /** @internal */
  protected override release(): void {
    this.zone.useCount--;
    super.release();
  }
}
