import type { Observable } from 'rxjs';
import type { CompletionQueue } from '../../provider/contract.js';
import type { ReplySource } from '../../provider/work-ring.js';
import { type Dispatchable, engine } from '../../runtime/engine.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { checkWait, Pending, rejection, type WaitOptions } from '../../runtime/pending.js';
import { QueueStream } from '../../runtime/queue-stream.js';
import { warnOfUnhandled } from '../../runtime/unhandled.js';
import {
  checkBoolean,
  checkChoice,
  checkChoices,
  checkInteger,
  invalidParameter,
  invalidState,
  readOptions,
  unsupported,
} from '../../support/arguments.js';
import { DatError } from '../../support/errors.js';
import type { InterfaceAdapter } from '../adapter/interface-adapter.js';
import { AdapterResource, checkResource } from '../adapter/resource.js';
import type { WorkQueue } from '../endpoint/work-queue.js';
import { blankCompletion, Report, type Work, type WritableCompletion } from '../endpoint/work.js';
import { CapacityReservations } from './capacity-reservations.js';
import { consume, EventList, OtherEvent } from './event-list.js';
import type { DatEvent, EventStream } from './events.js';
import type { NotificationObject, ReadyLink } from './notification-object.js';

export interface EventDispatcherOptions<Stream extends EventStream = EventStream> {
  /** The kinds of event that the dispatcher may carry. By default, all but `'async'`. */
  readonly streams?: readonly Stream[];
  /** How many events the dispatcher holds; 256 by default. It grows to fit its endpoints. */
  readonly capacity?: number;
  /**
   * With `'solicited'`, a receive's completion wakes no consumer unless it failed or was sent as
   * `solicited`: the `solicited_only` of `ibv_req_notify_cq`.
   */
  readonly notify?: 'all' | 'solicited';
  readonly notificationObject?: NotificationObject;
}

export interface DispatcherWaitOptions extends WaitOptions {
  /** How many events must be queued before the wait takes one of them; 1 by default. */
  readonly threshold?: number;
}

export interface DispatcherCounters {
  /** Events that were queued. */
  readonly events: number;
  /** Events that were dropped because the queue was full. */
  readonly overflows: number;
  /** Calls to `wait`. */
  readonly waits: number;
  /** Calls to `wait` that found too few events, and had to wait. */
  readonly blockedWaits: number;
}

/** The consumer that `takeEvents` installs. */
interface EventCallback extends Dispatchable {
  isScheduled: boolean;
  isStopped: boolean;
}

const DEFAULT_STREAMS: readonly EventStream[] = [
  'dto',
  'rmr-bind',
  'datagram',
  'connection',
  'connection-request',
  'software',
];
const DEFAULT_CAPACITY = 256;
/** A local copy of an import, which V8 can fold into optimised code as a constant. */
const ENGINE = engine;

/**
 * A queue of events: DAT's EVD. It is a verbs completion queue (`ibv_cq`) that can also carry
 * connection and asynchronous events. Its properties are those of `dat_evd_query`, and `close()` is
 * `dat_evd_free` or `ibv_destroy_cq`.
 */
export class EventDispatcher<Event extends DatEvent = DatEvent> extends AdapterResource {
  readonly streams: readonly EventStream[];
  /**
   * Emits each event to every subscriber. Events queue while there is no subscriber. A failed
   * operation is an event like any other. The stream completes when the dispatcher has closed and
   * is empty.
   */
  readonly events$: Observable<Event>;

  readonly notify: 'all' | 'solicited';

  /** @internal */
  readonly reservations: CapacityReservations;
  /** @internal */
  readonly readyLink: ReadyLink = { dispatcher: this, next: undefined, previous: undefined };
  /** The queued events. A completion is queued as its `Work`, and becomes an event when taken. */
  private readonly queue = new EventList();
  private readonly loopRef = new LoopRef(this.adapter.loopRef);
  /** @internal */
  readonly stream: QueueStream<DatEvent>;
  private readonly solicitedOnly: boolean;
  /** The event object that `drain` passes to its handler for every completion. */
  private readonly reusedCompletion = blankCompletion();
  private waiter: { pending: Pending<DatEvent>; threshold: number } | undefined = undefined;
  private callback: EventCallback | undefined = undefined;
  private cno: NotificationObject | undefined = undefined;
  private isEnabled = true;
  private isWaitable = true;
  /** How many calls of `deliver` are on the stack. */
  private deliveryDepth = 0;
  private isOverflowing = false;
  /**
   * Whether there is a wait, a reader of the stream or a notification object to notify of events.
   */
  private shouldNotify = false;
  /** Whether a wait or a subscriber, here or on the notification object, takes the events. */
  private hasConsumer = false;
  private readonly counts = { events: 0, overflows: 0, waits: 0, blockedWaits: 0 };

  /**
   * @internal With `isPublic` false, the dispatcher is left out of the adapter's children and of
   * diagnostics.
   */
  constructor(adapter: InterfaceAdapter, options: EventDispatcherOptions, isPublic = true) {
    super('event-dispatcher', adapter);
    const { streams = DEFAULT_STREAMS, capacity = DEFAULT_CAPACITY, notify = 'all' } = options;
    this.streams = Object.freeze(checkChoices('streams', streams, [...DEFAULT_STREAMS, 'async']));
    if (streams.length === 0) throw invalidParameter('streams', 'at least one stream', streams);
    this.notify = checkChoice('notify', notify, ['all', 'solicited']);
    this.solicitedOnly = notify === 'solicited';
    if (this.solicitedOnly && !adapter.attributes.solicitedNotification) {
      throw unsupported(adapter.name, 'solicited notification', 'solicitedNotification');
    }
    this.reservations = new CapacityReservations(adapter, capacity, this.queue, {
      onSolicited: this.solicitedOnly ? () => this.notifyConsumer() : undefined,
      onOverflow: () => adapter.reportAsyncEvent({ type: 'dispatcher-overflow', dispatcher: this }),
    });
    this.stream = new QueueStream(
      {
        next: () => (this.hasEventForStream() ? this.take() : undefined),
        awaitNext: () => this.awaitEventForStream(),
        isEmpty: () => this.queue.length === 0,
        readersChanged: () => this.consumersChanged(),
      },
      this.loopRef,
    );
    this.events$ = this.stream.observable as Observable<Event>;
    this.notificationObject = options.notificationObject;
    if (isPublic) this.finishOpening();
  }

  /** How many events are queued: the `nmore` of `dat_evd_wait`. */
  get length(): number {
    return this.queue.length;
  }

  get capacity(): number {
    return this.reservations.capacity;
  }

  /**
   * Takes the next event, if there is one: `dat_evd_dequeue`, `ibv_poll_cq`. It polls the device
   * itself, so it needs no event loop.
   */
  dequeue(): Event | undefined {
    if (this.hasConsumer) this.checkNoConsumer();
    if (this.queue.length === 0) this.poll();
    return this.queue.length > 0 ? (this.take() as Event) : undefined;
  }

  /**
   * Polls the device, calls `handler` for each queued event, and returns how many there were: a
   * batched `ibv_poll_cq`. It allocates nothing, so a completion is valid only during the call of
   * `handler` that it is passed to.
   */
  drain(handler: (event: Event) => void): number {
    if (this.hasConsumer) this.checkNoConsumer();
    if (typeof handler !== 'function') throw invalidParameter('handler', 'a function', handler);
    const { reservations, reusedCompletion: event } = this;
    if (this.queue.length + this.deliveryDepth > 0) reservations.poll();
    else {
      // A single plain completion goes into `event` without being queued.
      const source = reservations.replySource();
      if (source !== undefined && this.takeReply(source, event))
        return this.deliverOne(handler, event);
      const ring = reservations.pollForOne();
      if (ring !== undefined) return this.deliverOldest(ring, handler);
    }
    return this.deliverQueued(handler);
  }

  private deliverQueued(handler: (event: Event) => void): number {
    const { queue } = this;
    ENGINE.runDeferredTasks();
    if (queue.length === 1 && this.deliveryDepth === 0) {
      return this.deliverOne(handler, consume(queue.takeOnly(), this.reusedCompletion));
    }
    return queue.length === 0 ? 0 : this.deliver(handler, undefined);
  }

  private deliverOldest(ring: WorkQueue, handler: (event: Event) => void): number {
    const event = this.reusedCompletion;
    const work = ring.oldest;
    if (!ring.isPlain(work)) {
      ring.succeed(work);
      return this.deliverQueued(handler);
    }
    work.describe(event);
    ring.retire(work);
    this.counts.events++;
    ENGINE.runDeferredTasks();
    return this.deliverOne(handler, event);
  }

  /** Returns whether a reply came, and is in `event`. The dispatcher must be empty. */
  private takeReply(source: ReplySource<WorkQueue>, event: WritableCompletion): boolean {
    if (source.receives.takeReply(source, this, event)) {
      this.counts.events++;
      return true;
    }
    event.cookie = undefined;
    return false;
  }

  /** Like `deliver`, for an event that has been taken already, outside any other delivery. */
  private deliverOne(handler: (event: Event) => void, event: DatEvent): number {
    this.deliveryDepth = 1;
    try {
      handler(event as Event);
    } finally {
      this.deliveryDepth = 0;
      this.reusedCompletion.cookie = undefined;
    }
    return 1;
  }

  /**
   * @internal Makes `handler` the only consumer, until the returned function is called. A turn of
   * the engine calls it as `drain` would, in no particular async context. It does not keep the
   * process alive. Events that are queued when the dispatcher closes are still delivered.
   */
  takeEvents(handler: (event: Event) => void): () => void {
    this.checkNoConsumer();
    const callback: EventCallback = {
      isScheduled: false,
      isStopped: false,
      dispatch: () => {
        callback.isScheduled = false;
        try {
          this.deliver(handler, callback);
        } catch (error) {
          this.scheduleCallback();
          throw error;
        }
      },
    };
    this.callback = callback;
    this.consumersChanged();
    this.scheduleCallback();
    return () => {
      if (this.callback !== callback) return;
      callback.isStopped = true;
      this.callback = undefined;
      this.consumersChanged();
    };
  }

  private scheduleCallback(): void {
    const { callback } = this;
    if (callback === undefined || callback.isScheduled || this.queue.length === 0) return;
    callback.isScheduled = true;
    engine.schedule(callback);
  }

  /** Passes the events that are queued now to `handler`, unless its `callback` is stopped. */
  private deliver(handler: (event: Event) => void, callback: EventCallback | undefined): number {
    // A drain from inside a handler must not overwrite the event that the handler was given.
    const event = this.deliveryDepth++ > 0 ? blankCompletion() : this.reusedCompletion;
    try {
      return this.queue.deliver(handler as (event: DatEvent) => void, event, callback);
    } finally {
      this.deliveryDepth--;
      event.cookie = undefined;
    }
  }

  /**
   * Takes one event, once `threshold` are queued: `dat_evd_wait`, or `ibv_get_cq_event` and then
   * `ibv_poll_cq`. Only one wait can be pending at a time.
   */
  wait(options: DispatcherWaitOptions = {}): Promise<Event> {
    try {
      return this.startWait(options) as Promise<Event>;
    } catch (error) {
      return rejection(error);
    }
  }

  private startWait(options: DispatcherWaitOptions): Promise<DatEvent> {
    options = readOptions('wait', options, ['threshold', 'timeout', 'signal']);
    const threshold = checkInteger('threshold', options.threshold ?? 1, 1, this.capacity);
    checkWait('The wait', options);
    if (this.hasConsumer) this.checkNoConsumer();
    if (!this.isWaitable) throw unwaitable();
    if (this.queue.length < threshold) {
      this.checkOpen();
      this.poll();
    }
    this.counts.waits++;
    const isReady = this.queue.length >= threshold;
    const pending = new Pending<DatEvent>(true, !isReady && options.timeout !== undefined);
    if (isReady) {
      pending.resolve(this.take());
      return pending.promise;
    }
    this.counts.blockedWaits++;
    this.waiter = { pending, threshold };
    this.consumersChanged();
    pending.limit('The wait', options, (error) =>
      this.endWait()?.rejectExpired(error, warnOfUnhandled),
    );
    return pending.promise;
  }

  /** Queues a software event: `dat_evd_post_se`. */
  post(data?: unknown): void {
    this.checkOpen();
    this.checkCarries('software', 'This');
    if (this.queue.length >= this.capacity) {
      const message = `The dispatcher is full at ${this.capacity} events; take some, or resize it`;
      throw new DatError('DAT_QUEUE_FULL', message);
    }
    this.push({ type: 'software', data });
  }

  /**
   * Changes the capacity: `dat_evd_resize`, `ibv_resize_cq`. No event is lost or reordered, and on
   * failure the old capacity stays.
   */
  resize(capacity: number): void {
    this.checkOpen();
    this.adapter.checkUsable();
    if (this.waiter !== undefined && capacity < this.waiter.threshold) {
      throw invalidState(`A wait needs room for ${this.waiter.threshold} events`);
    }
    this.reservations.resize(capacity);
  }

  /**
   * The notification object that events trigger while the dispatcher has no wait or subscriber of
   * its own: `dat_evd_modify_cno`.
   */
  get notificationObject(): NotificationObject | undefined {
    return this.cno;
  }

  set notificationObject(cno: NotificationObject | undefined) {
    this.checkOpen();
    if (cno !== undefined) {
      checkResource('notificationObject', cno, 'notification-object', this.adapter);
    }
    if (cno === this.cno) return;
    this.cno?.remove(this);
    this.cno = cno;
    cno?.add(this);
    this.consumersChanged();
  }

  /**
   * Whether events trigger the notification object: `dat_evd_enable`, `dat_evd_disable`. Events are
   * queued either way.
   */
  get enabled(): boolean {
    return this.isEnabled;
  }

  set enabled(enabled: boolean) {
    this.isEnabled = checkBoolean('enabled', enabled);
    this.consumersChanged();
  }

  /**
   * Setting this to `false` fails a pending wait, and later ones, with `DAT_INVALID_STATE`:
   * `dat_evd_set_unwaitable`, `dat_evd_clear_unwaitable`.
   */
  get waitable(): boolean {
    return this.isWaitable;
  }

  set waitable(waitable: boolean) {
    this.isWaitable = checkBoolean('waitable', waitable);
    if (!waitable) this.endWait()?.rejectHandled(unwaitable());
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    return this;
  }

  /**
   * Lets the process end although `events$` has subscribers. A pending `wait` still keeps the
   * process alive.
   */
  unref(): this {
    this.loopRef.unref();
    return this;
  }

  /** `dat_ib_query_counters`. */
  counters(): DispatcherCounters {
    return { ...this.counts };
  }

  /** @internal */
  get completionQueue(): CompletionQueue {
    return this.reservations.completionQueue();
  }

  /**
   * @internal Whether the dispatcher is enabled, and has events that no wait or subscriber of its
   * own will take.
   */
  get isReadyForCno(): boolean {
    return this.queue.length > 0 && this.isEnabled && !this.hasOwnConsumer;
  }

  private get hasOwnConsumer(): boolean {
    return this.waiter !== undefined || this.callback !== undefined || this.stream.hasReader;
  }

  /** @internal Throws unless `streams` includes `stream`. `name` starts the error message. */
  checkCarries(stream: EventStream, name: string): void {
    if (this.streams.includes(stream)) return;
    const message = `${name} dispatcher does not carry '${stream}' events; add that to its streams`;
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }

  /**
   * @internal Queues the `count` completions from `first` to `last`, which have the same queue,
   * status and `Report`. Their endpoint has reserved the capacity, so there is no check.
   */
  pushCompletions(first: Work, last: Work, count: number): void {
    this.queue.append(first, last, count);
    this.counts.events += count;
    if (this.shouldNotify) this.notifyOf(last);
  }

  private notifyOf(work: Work): void {
    if (work.report === Report.unsignalled) return;
    if (!this.solicitedOnly || work.operation !== 'receive' || work.status !== 'success') {
      this.notifyConsumer();
    }
  }

  /**
   * @internal Queues an event whose capacity was reserved, even if other events have filled the
   * queue.
   */
  pushReserved(event: DatEvent): void {
    this.queue.push(new OtherEvent(event));
    this.counts.events++;
    this.notifyConsumer();
  }

  /**
   * @internal Queues an event that has no reservation, and returns whether it fitted. Consecutive
   * losses cause one `'dispatcher-overflow'` event.
   */
  push(event: DatEvent): boolean {
    const full = this.queue.length >= this.capacity;
    const first = full && !this.isOverflowing;
    this.isOverflowing = full;
    if (full) this.counts.overflows++;
    if (first) this.adapter.reportAsyncEvent({ type: 'dispatcher-overflow', dispatcher: this });
    if (full) {
      // A dispatcher of only async events drops its oldest event instead of the new one, which may
      // report a lost device.
      if (this.streams.some((stream) => stream !== 'async')) return false;
      this.queue.shift();
    }
    this.pushReserved(event);
    return true;
  }

  /**
   * @internal Drops the queued events about an endpoint that has closed, unless a consumer is
   * waiting for events. Most programs never take async events, and a queued one would keep its
   * endpoint from being garbage-collected.
   */
  dropEventsOf(endpoint: unknown): void {
    if (this.shouldNotify) return;
    for (let left = this.queue.length; left > 0; left--) {
      const entry = this.queue.shift();
      const event = entry.queue === undefined ? entry.event : entry;
      if (!('endpoint' in event) || event.endpoint !== endpoint) this.queue.push(entry);
    }
  }

  /**
   * @internal Removes the oldest event, and frees a completion's work queue slot. The caller
   * guarantees that there is an event.
   */
  take(): DatEvent {
    const entry = this.queue.shift();
    if (entry.queue === undefined) return entry.event;
    const event = entry.toEvent();
    entry.queue.free(entry);
    return event;
  }

  /**
   * @internal Recomputes `shouldNotify` and `hasConsumer`. Call it whenever what they depend on
   * changes.
   */
  consumersChanged(): void {
    const { hasOwnConsumer } = this;
    const cno = this.isEnabled ? this.cno : undefined;
    this.shouldNotify = hasOwnConsumer || cno !== undefined;
    this.hasConsumer = hasOwnConsumer || cno?.hasSubscriber === true;
    if (this.isReadyForCno) cno?.trigger(this);
  }

  private hasEventForStream(): boolean {
    return this.queue.length > 0 && this.waiter === undefined;
  }

  private awaitEventForStream(): DatEvent | undefined {
    if (this.waiter !== undefined || this.solicitedOnly) return undefined;
    const source = this.reservations.replySource();
    if (source === undefined || !notifies(source.requests) || !notifies(source.receives))
      return undefined;
    // The engine reads its clock only between batches, and replies could keep this one going.
    if (engine.isBudgetSpent()) return undefined;
    const event = blankCompletion();
    if (this.takeReply(source, event)) return event;
    return this.queue.length > 0 ? this.take() : undefined;
  }

  private poll(): void {
    this.reservations.poll();
    ENGINE.runDeferredTasks();
  }

  /** Wakes one consumer: the wait, the callback, the stream or the notification object. */
  private notifyConsumer(): void {
    if (this.waiter !== undefined) {
      if (this.queue.length < this.waiter.threshold) return;
      const event = this.take();
      this.endWait()?.resolve(event);
    } else if (this.callback !== undefined) this.scheduleCallback();
    else if (this.stream.hasReader) this.stream.signal();
    else if (this.isReadyForCno) this.cno?.trigger(this);
  }

  private endWait(): Pending<DatEvent> | undefined {
    const pending = this.waiter?.pending;
    this.waiter = undefined;
    this.consumersChanged();
    if (this.queue.length > 0) this.stream.signal();
    return pending;
  }

  /**
   * Throws if a wait or a subscriber takes the events. `hasConsumer` can be stale after a close,
   * because a notification object updates only its open dispatchers.
   */
  private checkNoConsumer(): void {
    this.consumersChanged();
    if (!this.hasConsumer) return;
    const consumer = this.waiter === undefined ? 'a subscriber' : 'a pending wait';
    throw invalidState(
      `The dispatcher's events go to ${consumer}; end that before taking them here`,
    );
  }

  /** @internal */
  protected override usedBy(): string | undefined {
    return this.reservations.count > 0
      ? 'an endpoint or a service point; close that first'
      : undefined;
  }

  /** @internal */
  override detach(): void {
    this.reservations.detach();
  }

  /** @internal Queued events can still be taken after a close, so that no completion is lost. */
  protected override release(): void {
    const error = new DatError('DAT_ABORT', 'The dispatcher was closed during the wait');
    this.endWait()?.rejectHandled(error);
    this.cno?.dispatcherClosed(this);
    this.scheduleCallback();
    this.stream.end();
    super.release();
  }
}

const notifies = (queue: WorkQueue): boolean => queue.oldest.report !== Report.unsignalled;

function unwaitable(): DatError {
  return invalidState('The dispatcher is unwaitable; set waitable to true first');
}
