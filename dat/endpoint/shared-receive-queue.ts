import type { SharedQueue } from '../../provider/contract.js';
import { checkInteger, invalidState, unsupported } from '../../support/arguments.js';
import { AdapterResource } from '../adapter/resource.js';
import type { EventDispatcher } from '../events/event-dispatcher.js';
import type { ProtectionZone } from '../memory/protection-zone.js';
import { type LocalMemory, readMemory } from '../memory/segment.js';
import { type CookieOptions, describeReceive, readWorkOptions } from './operations.js';
import { WorkQueue } from './work-queue.js';
import type { Work } from './work.js';

export interface SharedReceiveQueueOptions {
  /** How many receives can be outstanding; 256 by default. */
  readonly maxReceives?: number;
  /** The most segments in a receive; 1 by default. */
  readonly maxSegments?: number;
  /** Asks for one `'low-watermark'` event, when a message leaves fewer receives than this. */
  readonly lowWatermark?: number;
}

const DEFAULT_DEPTH = 256;

/** Receives that many endpoints draw on: DAT's and verbs' SRQ. */
export class SharedReceiveQueue extends AdapterResource {
  readonly zone: ProtectionZone;
  readonly maxSegments: number;
  /** @internal */
  readonly native: SharedQueue;
  private readonly queue: WorkQueue;
  /** How many endpoints complete on each dispatcher. Each dispatcher has room for the whole queue. */
  private readonly dispatchers = new Map<EventDispatcher, number>();
  private unfilled = 0;
  private mark = 0;
  private attached = true;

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
      start: (work: Work) => this.native.post(work),
      maxSegments: () => this.maxSegments,
      onFreed: (work: Work) => {
        work.endpoint.queues.held--;
        work.endpoint = undefined as never;
      },
    };
    this.queue = new WorkQueue(owner, zone, depth);
    this.mark = checkInteger('lowWatermark', options.lowWatermark ?? 0, 0, depth);
    this.native = zone.domain.createSharedQueue({
      depth,
      maxSegments: this.maxSegments,
      onFailure: () => this.adapter.report({ type: 'shared-queue-failed', queue: this }),
    });
    zone.members++;
    this.announce();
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
    return this.unfilled;
  }

  /** Offers memory to whichever endpoint needs it next. It completes on that one's dispatcher. */
  postReceive(sink: LocalMemory, options?: CookieOptions): void {
    sink = readMemory(sink);
    options = readWorkOptions(options);
    if (!this.attached) this.checkUsable();
    const work = this.queue.next();
    describeReceive(work, sink, options);
    this.queue.claim(work);
    this.unfilled++;
    this.native.post(work);
  }

  /** Asks for one `'low-watermark'` event, as soon as `length` is below `mark`: at once if it is now. */
  setLowWatermark(mark: number): void {
    this.checkOpen();
    this.mark = checkInteger('The low watermark', mark, 0, this.maxReceives);
    if (this.unfilled < mark) this.reportLow();
  }

  /** The mark that is set; 0 once its event has been given. */
  get lowWatermark(): number {
    return this.mark;
  }

  private reportLow(): void {
    this.mark = 0;
    this.adapter.report({ type: 'low-watermark', queue: this });
  }

  /** Changes `maxReceives`, keeping what is posted. On failure the old size stays. */
  resize(maxReceives: number): void {
    this.checkUsable();
    this.checkDepth(maxReceives);
    const floor = Math.max(this.queue.used, this.mark);
    if (maxReceives < floor) {
      throw invalidState(
        `The queue cannot shrink to ${maxReceives}: its receives or its watermark need ${floor}`,
      );
    }
    const old = this.maxReceives;
    const growth = Math.max(0, maxReceives - old);
    const grown = [];
    try {
      for (const { room } of this.dispatchers.keys()) {
        room.reserve(growth);
        grown.push(room);
      }
      this.native.resize(maxReceives);
    } finally {
      for (const room of grown) room.release(growth);
    }
    this.queue.depth = maxReceives;
    for (const { room } of this.dispatchers.keys()) room.adjust(maxReceives - old);
  }

  /** @internal Adds an endpoint that completes on `dispatcher`, and returns how to remove it. */
  join(dispatcher: EventDispatcher): () => void {
    const count = (): number => this.dispatchers.get(dispatcher) ?? 0;
    if (count() === 0) dispatcher.room.reserve(this.maxReceives);
    this.dispatchers.set(dispatcher, count() + 1);
    return () => {
      this.dispatchers.set(dispatcher, count() - 1);
      if (count() > 0) return;
      this.dispatchers.delete(dispatcher);
      dispatcher.room.release(this.maxReceives);
    };
  }

  /** @internal An endpoint has used this receive. */
  take(id: number): Work {
    if (--this.unfilled < this.mark) this.reportLow();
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
    return this.dispatchers.size > 0 ? 'an endpoint; close that first' : undefined;
  }

  /** @internal Receives that no endpoint took have no dispatcher, so they end without an event. */
  override detach(): void {
    if (!this.attached) return;
    this.native.close();
    this.attached = false;
    this.unfilled = 0;
    for (const work of this.queue.posted()) work.pin(-1);
  }

  /** @internal */
  protected override release(): void {
    this.zone.members--;
    super.release();
  }
}
