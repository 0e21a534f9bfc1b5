import type { Observable } from 'rxjs';
import type { CompletionQueue } from '../../provider/contract.js';
import { engine } from '../../runtime/engine.js';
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
import { Fifo } from '../../support/fifo.js';
import type { InterfaceAdapter } from '../adapter/interface-adapter.js';
import { AdapterResource, checkResource } from '../adapter/resource.js';
import { blankCompletion, Report, Work } from '../endpoint/work.js';
import type { DatEvent, EventStream } from './events.js';
import type { NotificationObject } from './notification-object.js';
import { Room } from './room.js';

export interface EventDispatcherOptions<Stream extends EventStream = EventStream> {
  /** The kinds of event that it may carry. By default, all but `'async'`. */
  readonly streams?: readonly Stream[];
  /** How many events it holds; 256 by default. It grows to fit the endpoints that use it. */
  readonly capacity?: number;
  /** With `'solicited'`, a receive wakes nobody unless it failed or was sent as `solicited`. */
  readonly notify?: 'all' | 'solicited';
  readonly notificationObject?: NotificationObject;
}

export interface DispatcherWaitOptions extends WaitOptions {
  /** How many events must be queued before the wait takes one of them; 1 by default. */
  readonly threshold?: number;
}

export interface DispatcherCounters {
  /** Events that were queued, and that were dropped for want of room. */
  readonly events: number;
  readonly overflows: number;
  /** Calls to `wait`, and those that found too few events. */
  readonly waits: number;
  readonly blockedWaits: number;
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

/** A queue of events: DAT's EVD, over a verbs completion queue. */
export class EventDispatcher<Event extends DatEvent = DatEvent> extends AdapterResource {
  readonly streams: readonly EventStream[];
  /**
   * The events, to every subscriber. They queue while there is none; a failed operation is an
   * event like any other; and the stream completes when the dispatcher has closed and is empty.
   */
  readonly events$: Observable<Event>;

  readonly notify: 'all' | 'solicited';

  /** @internal */
  readonly room: Room;
  /** @internal Whether the notification object has it among those that have events. */
  listed = false;
  private readonly queue = new Fifo<Work | DatEvent>();
  private readonly loopRef = new LoopRef(this.adapter.loopRef);
  /** @internal */
  readonly stream: QueueStream<DatEvent>;
  private readonly solicitedOnly: boolean;
  private readonly borrowed = blankCompletion();
  private waiter: { pending: Pending<DatEvent>; threshold: number } | undefined = undefined;
  private cno: NotificationObject | undefined = undefined;
  private isEnabled = true;
  private isWaitable = true;
  private draining = false;
  /** Whether it may hold other events than completions. It spares `drain` a slow `instanceof`. */
  private mixed = false;
  private overflowing = false;
  /** Whether anyone is to be told of arrivals, and whether someone else is taking them. */
  private watched = false;
  private spokenFor = false;
  private readonly counts = { events: 0, overflows: 0, waits: 0, blockedWaits: 0 };

  /** @internal One that the library makes for itself is not `visible` among the resources. */
  constructor(adapter: InterfaceAdapter, options: EventDispatcherOptions, visible = true) {
    super('event-dispatcher', adapter);
    const { streams = DEFAULT_STREAMS, capacity = DEFAULT_CAPACITY, notify = 'all' } = options;
    this.streams = Object.freeze(checkChoices('streams', streams, [...DEFAULT_STREAMS, 'async']));
    if (streams.length === 0) throw invalidParameter('streams', 'at least one stream', streams);
    this.notify = checkChoice('notify', notify, ['all', 'solicited']);
    this.solicitedOnly = notify === 'solicited';
    if (this.solicitedOnly && !adapter.attributes.solicitedNotification) {
      throw unsupported(adapter.name, 'solicited notification', 'solicitedNotification');
    }
    this.room = new Room(adapter, capacity, this.queue, {
      onSolicited: this.solicitedOnly ? () => this.alert() : undefined,
      onOverflow: () => adapter.report({ type: 'dispatcher-overflow', dispatcher: this }),
    });
    this.stream = new QueueStream(
      {
        next: () => (this.isDue() ? this.take() : undefined),
        isEmpty: () => this.queue.length === 0,
        readersChanged: () => this.recount(),
      },
      this.loopRef,
    );
    this.events$ = this.stream.observable as Observable<Event>;
    this.notificationObject = options.notificationObject;
    if (visible) this.announce();
  }

  /** How many events are queued. */
  get length(): number {
    return this.queue.length;
  }

  get capacity(): number {
    return this.room.capacity;
  }

  /** Takes the next event, if there is one. It makes progress by itself, with no event loop. */
  dequeue(): Event | undefined {
    if (this.spokenFor) this.checkNoTaker();
    if (this.queue.length === 0) this.poll();
    return this.queue.length > 0 ? (this.take() as Event) : undefined;
  }

  /**
   * Makes progress, then calls `handler` for each event that is queued, and returns how many there
   * were. It allocates nothing: a completion is valid only during the call that it is passed to.
   */
  drain(handler: (event: Event) => void): number {
    if (this.spokenFor) this.checkNoTaker();
    if (typeof handler !== 'function') throw invalidParameter('handler', 'a function', handler);
    this.poll();
    const due = this.queue.length;
    if (due === 0) return 0;
    // A handler that drains again must not overwrite the event that it is still looking at.
    const nested = this.draining;
    const event = nested ? blankCompletion() : this.borrowed;
    let count = 0;
    this.draining = true;
    try {
      for (; count < due && this.queue.length > 0; count++) {
        const item = this.queue.shift();
        if (this.mixed && !(item instanceof Work)) handler(item as Event);
        else {
          const work = item as Work;
          const lent = work.describe(event);
          work.queue.free(work);
          handler(lent as Event);
        }
      }
      if (this.queue.length === 0) this.mixed = false;
    } finally {
      this.draining = nested;
      event.cookie = undefined;
    }
    return count;
  }

  /** Takes one event, once `threshold` are queued. Only one wait can be pending at a time. */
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
    if (this.spokenFor) this.checkNoTaker();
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
    this.recount();
    pending.limit('The wait', options, (error) =>
      this.endWait()?.rejectExpired(error, warnOfUnhandled),
    );
    return pending.promise;
  }

  /** Queues a software event. */
  post(data?: unknown): void {
    this.checkOpen();
    this.checkCarries('software', 'This');
    if (this.queue.length >= this.capacity) {
      const message = `The dispatcher is full at ${this.capacity} events; take some, or resize it`;
      throw new DatError('DAT_QUEUE_FULL', message);
    }
    this.push({ type: 'software', data });
  }

  /** Changes the capacity, losing and reordering nothing. On failure the old size stays. */
  resize(capacity: number): void {
    this.checkOpen();
    this.adapter.checkUsable();
    if (this.waiter !== undefined && capacity < this.waiter.threshold) {
      throw invalidState(`A wait needs room for ${this.waiter.threshold} events`);
    }
    this.room.resize(capacity);
  }

  /** Where arrivals are announced when nobody waits on, or subscribes to, the dispatcher itself. */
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
    this.recount();
  }

  /** Whether arrivals reach the notification object. Events are queued either way. */
  get enabled(): boolean {
    return this.isEnabled;
  }

  set enabled(enabled: boolean) {
    this.isEnabled = checkBoolean('enabled', enabled);
    this.recount();
  }

  /** Setting this to `false` fails a pending wait, and later ones, with `DAT_INVALID_STATE`. */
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

  /** Lets the process end although `events$` has subscribers. A pending `wait` still keeps it alive. */
  unref(): this {
    this.loopRef.unref();
    return this;
  }

  counters(): DispatcherCounters {
    return { ...this.counts };
  }

  /** @internal */
  get completionQueue(): CompletionQueue {
    return this.room.completionQueue();
  }

  /** @internal Whether the notification object should hand it out now. */
  get wantsAttention(): boolean {
    const free = this.waiter === undefined && !this.stream.hasReader;
    return this.queue.length > 0 && this.isEnabled && free;
  }

  /** @internal */
  checkCarries(stream: EventStream, name: string): void {
    if (this.streams.includes(stream)) return;
    const message = `${name} dispatcher does not carry '${stream}' events; add that to its streams`;
    throw new DatError('DAT_INVALID_PARAMETER', message);
  }

  /** @internal Its room was reserved when its endpoint was made. */
  pushCompletion(work: Work): void {
    this.queue.push(work);
    this.counts.events++;
    if (!this.watched || work.report === Report.unsignalled) return;
    if (!this.solicitedOnly || work.operation !== 'receive' || work.status !== 'success') {
      this.alert();
    }
  }

  /** @internal For an event whose room was reserved: others cannot have taken that. */
  pushReserved(event: DatEvent): void {
    this.mixed = true;
    this.queue.push(event);
    this.counts.events++;
    this.alert();
  }

  /** @internal Says whether it was queued. A run of lost events is reported once. */
  push(event: DatEvent): boolean {
    const full = this.queue.length >= this.capacity;
    const first = full && !this.overflowing;
    this.overflowing = full;
    if (full) this.counts.overflows++;
    if (first) this.adapter.report({ type: 'dispatcher-overflow', dispatcher: this });
    if (full) {
      // Of async events the newest matter most: that the device has gone is the last of them.
      if (this.streams.some((stream) => stream !== 'async')) return false;
      this.queue.shift();
    }
    this.pushReserved(event);
    return true;
  }

  /**
   * @internal Drops the events about an endpoint that has closed, unless someone is about to be
   * given them. Most programs take no async events, and each would keep its endpoint in memory.
   */
  dropUnwatched(endpoint: unknown): void {
    if (this.watched) return;
    for (let left = this.queue.length; left > 0; left--) {
      const event = this.queue.shift();
      if (!('endpoint' in event) || event.endpoint !== endpoint) this.queue.push(event);
    }
  }

  /** @internal The caller guarantees that there is an event. */
  take(): DatEvent {
    const item = this.queue.shift();
    if (this.mixed && !(item instanceof Work)) return item;
    const work = item as Work;
    const event = work.toEvent();
    work.queue.free(work);
    return event;
  }

  /** @internal Called whenever who is listening may have changed. */
  recount(): void {
    const own = this.waiter !== undefined || this.stream.hasReader;
    const cno = this.isEnabled ? this.cno : undefined;
    this.watched = own || cno !== undefined;
    this.spokenFor = own || cno?.subscribed === true;
    if (this.wantsAttention) cno?.trigger(this);
  }

  private isDue(): boolean {
    return this.queue.length > 0 && this.waiter === undefined;
  }

  private poll(): void {
    this.room.poll();
    engine.runDeferredTasks();
  }

  private alert(): void {
    if (this.waiter !== undefined) {
      if (this.queue.length < this.waiter.threshold) return;
      const event = this.take();
      this.endWait()?.resolve(event);
    } else if (this.stream.hasReader) this.stream.signal();
    else if (this.wantsAttention) this.cno?.trigger(this);
  }

  private endWait(): Pending<DatEvent> | undefined {
    const pending = this.waiter?.pending;
    this.waiter = undefined;
    this.recount();
    if (this.queue.length > 0) this.stream.signal();
    return pending;
  }

  /** A closed dispatcher is not told when its notification object loses its last subscriber. */
  private checkNoTaker(): void {
    this.recount();
    if (!this.spokenFor) return;
    const taker = this.waiter === undefined ? 'a subscriber' : 'a pending wait';
    throw invalidState(`The dispatcher's events go to ${taker}; end that before taking them here`);
  }

  /** @internal */
  protected override usedBy(): string | undefined {
    return this.room.users > 0 ? 'an endpoint or a service point; close that first' : undefined;
  }

  /** @internal */
  override detach(): void {
    this.room.detach();
  }

  /** @internal What is queued can still be taken, so that a close loses no completion. */
  protected override release(): void {
    const error = new DatError('DAT_ABORT', 'The dispatcher was closed during the wait');
    this.endWait()?.rejectHandled(error);
    this.cno?.retire(this);
    this.stream.end();
    super.release();
  }
}

function unwaitable(): DatError {
  return invalidState('The dispatcher is unwaitable; set waitable to true first');
}
