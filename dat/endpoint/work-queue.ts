import {
  hasSucceeded,
  type ReplySource,
  SlotState,
  Tail,
  WorkRing,
} from '../../provider/work-ring.js';
import type { Operation } from '../../provider/work.js';
import { engine, type ReplyWaiter } from '../../runtime/engine.js';
import {
  checkWait,
  createResolvers,
  Pending,
  rejection,
  type WaitOptions,
} from '../../runtime/pending.js';
import { DatError } from '../../support/errors.js';
import { WaitQueue } from '../../support/wait-queue.js';
import type { EventDispatcher } from '../events/event-dispatcher.js';
import type { LocalMemoryRegion } from '../memory/local-memory-region.js';
import type { ProtectionZone } from '../memory/protection-zone.js';
import { type LocalMemory, readMemory } from '../memory/segment.js';
import type { Endpoint } from './endpoint.js';
import { type FailedStatus, workError } from './failures.js';
import { type PromiseCall, readPromiseOptions, type WorkOptions } from './operations.js';
import { noteTimeout } from './timeouts.js';
import { Form, Mode, NO_SLOT, Report, Tally, Work, type WritableCompletion } from './work.js';

/** Checks a promise call's arguments, and returns the slot that it has filled in. */
export type Prepare = (
  queue: WorkQueue,
  form: Form,
  memory: LocalMemory,
  options: WorkOptions | undefined,
) => Work;

/** What a `WorkQueue` needs from the endpoint or shared queue that it belongs to. */
export interface WorkQueueOwner {
  /** The name of the option that sets the depth, for error messages. */
  readonly limitName: string;
  readonly endpoint: Endpoint | undefined;
  /** Creates a slot, if the queue's slots are a subclass of `Work`. */
  readonly createWork?: (queue: WorkQueue, id: number) => Work;
  maxSegments(): number;
  /**
   * Throws unless the owner takes this form of call now. Once it has passed, it is not called again
   * until `WorkQueue.recheck` or `flush`.
   */
  checkCanPost(form: Form): void;
  /** Posts the work request of a promise call to the provider. */
  start(work: Work): void;
  /** Called just before a slot that `needsCleanup`, as each of an SRQ does, becomes vacant. */
  readonly onFreed?: (work: Work) => void;
}

/**
 * A send queue or a receive queue of up to `depth` work requests. A slot is in use from the post
 * until its completion has been taken, by a promise or from a dispatcher. Each operation completes
 * exactly once. A slot's index is the `wr_id` that the provider sees, and its life is a cycle:
 *
 *                prepare, claim           complete, succeed, fail
 *     vacant -----------------> in flight ------------> completed, on a dispatcher
 *        ^                      |<---------------- used ---------------->|   |
 *        +--------------------------------- free ----------------------------+
 *
 * Slots become vacant out of order, since a promise or a suppressed completion needs no taking, and
 * an SRQ's receives complete on many endpoints. So if posts come round to a slot that is in use, it
 * leaves the ring, and becomes a spare once it is vacant. Promise calls that find the queue full wait
 * in `blocked`.
 */
export class WorkQueue extends WorkRing<Work> implements ReplyWaiter {
  zone: ProtectionZone;
  readonly maxLength: number;
  depth: number;
  /** Where successes are queued. For an SRQ, the endpoint that took the receive sets it. */
  dispatcher: EventDispatcher;
  /** While this is set, `complete` does nothing: the connection is not established yet. */
  isHeld = false;
  /** If set, it is called whenever nothing is `outstanding` any more. */
  onIdle: (() => void) | undefined = undefined;
  /** Whether it is an SRQ's. */
  readonly isShared: boolean;
  /**
   * The connection's error, once it has ended. Whatever is posted after that is flushed at once.
   */
  end: DatError | undefined = undefined;
  readonly tallies: Readonly<Record<Operation, Tally>> = {
    send: new Tally(),
    receive: new Tally(),
    write: new Tally(),
    read: new Tally(),
    'fetch-add': new Tally(),
    'compare-swap': new Tally(),
    bind: new Tally(),
  };

  /**
   * The slots, indexed by id. They are created on demand, so that a deep queue costs nothing
   * while idle.
   */
  readonly slots: Work[] = [];
  /** Vacant slots that are out of the ring. */
  private readonly spares: Work[] = [];
  /** How many slots have become vacant again. It wraps like `posted`. */
  private freed = 0;
  /**
   * While `used` is below this, the owner takes a post, and no call is blocked. `next` raises it,
   * and `recheck` zeroes it.
   */
  private postLimit = 0;
  /** The same for promise calls. */
  private promiseLimit = 0;
  private readonly blocked = new WaitQueue<Work>();
  private admissionDue = false;

  constructor(
    private readonly owner: WorkQueueOwner,
    zone: ProtectionZone,
    depth: number,
    dispatcher: EventDispatcher | undefined,
  ) {
    super();
    this.zone = zone;
    this.maxLength = zone.adapter.attributes.maxMessageSize;
    this.depth = depth;
    this.dispatcher = dispatcher as EventDispatcher;
    this.isShared = dispatcher === undefined;
    this.begin(this.addSlot());
  }

  /** How many slots are in flight, or hold a completion that has not been taken. */
  get used(): number {
    return (this.posted - this.freed) | 0;
  }

  get maxSegments(): number {
    return this.owner.maxSegments();
  }

  get available(): number {
    return Math.max(0, this.depth - this.used - this.blocked.length);
  }

  /** Operations that have not completed, whether posted or blocked. */
  get outstanding(): number {
    return ((this.posted - this.completed) | 0) + this.blocked.length;
  }

  /**
   * Returns the slot for the next post, with its operation and local memory checked and set. If the
   * slot last had the same ones, all that can have changed is that the region is closed or detached.
   */
  prepare(form: Form, operation: Operation, memory: LocalMemory, maxSegments?: number): Work {
    const limit = form === Form.post ? this.postLimit : this.promiseLimit;
    const work = this.tail.newest.next;
    const isReady =
      this.used < limit &&
      work.state === SlotState.vacant &&
      memory === work.checked &&
      operation === work.operation &&
      (work.region as LocalMemoryRegion).view.length > 0;
    return isReady ? work : this.prepareAnew(form, operation, memory, maxSegments);
  }

  /**
   * `prepare`, `setMode` and `claim` in one step, if the next slot last had the same send or receive.
   * Otherwise it does nothing, and returns `undefined`.
   */
  repost(form: Form, memory: LocalMemory, mode: number, cookie: unknown): Work | undefined {
    const { posted, tail } = this;
    const work = tail.newest.next;
    const limit = form === Form.post ? this.postLimit : this.promiseLimit;
    if (((posted - this.freed) | 0) >= limit || work.state !== SlotState.vacant) return;
    if (memory !== work.checked || work.contiguous === 0) return;
    const region = work.region as LocalMemoryRegion;
    if (region.view.length === 0) return;
    region.operations++;
    work.flags = mode & Mode.flags;
    work.report = mode >> Mode.reportShift;
    // A vacant slot has no cookie, and storing even `undefined` costs a write barrier.
    if (cookie !== undefined) work.cookie = cookie;
    work.arrival = undefined;
    work.sequence = posted;
    work.state = SlotState.posted;
    tail.newest = work;
    this.posted = (posted + 1) | 0;
    return work;
  }

  private prepareAnew(form: Form, operation: Operation, given: LocalMemory, max?: number): Work {
    const memory = readMemory(given);
    const limit = form === Form.post ? this.postLimit : this.promiseLimit;
    const work = this.used < limit ? this.vacantSlot() : this.next(form);
    work.setLocal(operation, memory, max);
    return work;
  }

  /**
   * Returns the slot for the next post. It stays vacant until `claim`, so a failed check needs no
   * undo. If the queue is full, a promise call gets a work request that has no slot yet.
   */
  next(form: Form): Work {
    this.owner.checkCanPost(form);
    this.admit();
    if (this.used >= this.depth) {
      if (form === Form.post) throw this.full();
      return this.newWork(NO_SLOT);
    }
    const work = this.vacantSlot();
    const limit = this.end === undefined ? this.depth : 0;
    if (form === Form.post) this.postLimit = limit;
    else this.promiseLimit = limit;
    return work;
  }

  /** Makes the next post check the owner's state and the depth again. */
  recheck(): void {
    this.postLimit = this.promiseLimit = 0;
  }

  reconfigure(zone: ProtectionZone, depth: number, dispatcher: EventDispatcher): void {
    this.dispatcher = dispatcher;
    this.zone = zone;
    this.depth = depth;
    this.recheck();
    for (const work of this.slots) work.uncheck();
  }

  /** Makes the slot after `newest` a vacant one, and returns it. The queue must not be full. */
  private vacantSlot(): Work {
    for (;;) {
      const work = this.tail.newest.next;
      if (work.state === SlotState.vacant) return work;
      if (this.spares.length > 0) this.insert(this.spares.pop() as Work);
      else if (this.used === this.slots.length) this.grow();
      else {
        work.isUnlinked = work.needsCleanup = true;
        this.unlink();
      }
    }
  }

  /** Doubles the slots, so that V8 sees this path as rare and does not inline it in a post. */
  private grow(): void {
    const count = Math.min(this.slots.length, this.depth - this.slots.length);
    // They are linked in the order of their addresses, which the processor prefetches.
    const added = Array.from({ length: count }, () => this.addSlot());
    for (const work of added.reverse()) this.insert(work);
    this.tail = new Tail(this.tail.newest);
  }

  private addSlot(): Work {
    const work = this.newWork(this.slots.length);
    this.slots.push(work);
    return work;
  }

  private newWork(id: number): Work {
    const { createWork, endpoint } = this.owner;
    return createWork?.(this, id) ?? new Work(this, id, endpoint as Endpoint);
  }

  private full(): DatError {
    return new DatError(
      'DAT_INSUFFICIENT_RESOURCES',
      `The queue is full: ${this.owner.limitName} is ${this.depth}. ` +
        'Take its completions first, or raise that limit',
    );
  }

  /** Takes the slot that `prepare` or `next` returned, and keeps its regions open. */
  claim(work: Work): Work {
    work.pin(1);
    work.sequence = this.posted;
    this.advance(work);
    return work;
  }

  /** The promise form of a post. */
  promise<T>(
    call: PromiseCall,
    given: WaitOptions | undefined,
    prepare: Prepare,
    memory: LocalMemory,
  ): Promise<T> {
    let options, work;
    try {
      if (given !== undefined) {
        options = readPromiseOptions(call, given);
        checkWait('The operation', options);
      }
      work = prepare(this, Form.promise, memory, options);
    } catch (error) {
      return rejection(error);
    }
    const isLimited = options?.timeout !== undefined || options?.signal !== undefined;
    work.report |= Report.hooked;
    if (!isLimited && work.id !== NO_SLOT) {
      work.report |= Report.promiseDue;
      this.owner.start(this.claim(work));
      return this.promiseOf(work);
    }
    const pending = (work.pending = new Pending(true, options?.timeout !== undefined));
    if (isLimited) this.limit(work, pending, options as WaitOptions);
    if (work.id === NO_SLOT) this.waitForSlot(work);
    else this.owner.start(this.claim(work));
    return pending.promise as Promise<T>;
  }

  /** Like `promise`, for a coroutine, which waits with no microtask. `work` has `Form.promise`. */
  pendingOf<T>(work: Work): Pending<T> {
    work.report |= Report.hooked;
    const pending = (work.pending = new Pending());
    if (work.id === NO_SLOT) this.waitForSlot(work);
    else this.owner.start(this.claim(work));
    return pending as Pending<T>;
  }

  /**
   * Returns the promise of a work request that has been started with `Report.promiseDue`. Making it
   * only now overlaps that with the message's flight.
   */
  promiseOf<T>(work: Work): Promise<T> {
    work.report &= ~Report.promiseDue;
    if (work.state === SlotState.completed) return this.settleAtOnce(work) as Promise<T>;
    return (work.resolvers = createResolvers()).promise as Promise<T>;
  }

  private settleAtOnce(work: Work): Promise<unknown> {
    const pending = (work.pending = new Pending());
    this.settle(work, this.dispatcher);
    return pending.promise;
  }

  private waitForSlot(work: Work): void {
    work.pin(1);
    this.recheck();
    if (this.depth === 0) this.abandon(work, this.full());
    else if (this.end === undefined) this.blocked.push(work);
    else this.abandon(work, workError(work.operation, 'flushed', this.end));
  }

  private limit(work: Work, pending: Pending<unknown>, limits: WaitOptions): void {
    pending.limit(`The ${work.operation}`, limits, (error) => this.expire(work, error));
  }

  private expire(work: Work, error: DatError): void {
    if (error.code === 'DAT_TIMEOUT_EXPIRED') noteTimeout(work, this.owner.endpoint, error);
    if (work.id === NO_SLOT) {
      this.blocked.remove(work);
      this.abandon(work, error);
      this.checkIdle();
      return;
    }
    // A posted operation cannot be cancelled, so its real outcome becomes `error.completion`.
    work.pending = work.pending?.rejectInFlight(error);
  }

  /** Rejects a promise call that never had a slot. */
  private abandon(work: Work, error: DatError): void {
    work.pin(-1);
    work.fail('flushed');
    work.finish?.(work);
    if (error.status === undefined) work.pending?.reject(error);
    else work.pending?.rejectHandled(error);
  }

  /** Posts the blocked promise calls, oldest first, while there are vacant slots. */
  admit(): void {
    while (this.blocked.length > 0 && this.used < this.depth) {
      const work = this.blocked.shift();
      // It takes the place of a vacant slot.
      work.id = this.vacantSlot().id;
      this.slots[work.id] = work;
      this.insert(work);
      this.claim(work);
      this.unlink();
      // The call has kept its regions open since it began to wait.
      work.pin(-1);
      this.owner.start(work);
    }
  }

  /** See `WorkRing.complete`. Like every way to complete work, it calls no user code or provider. */
  complete(ticket: number): void {
    if (this.isHeld) return;
    for (let work = this.oldest; hasSucceeded(work, ticket); work = this.oldest) {
      const isPlain = work.report === Report.signalled || work.report === Report.suppressed;
      if (isPlain && !work.needsCleanup) this.succeedRun(work, ticket);
      else this.succeed(work);
    }
  }

  /** `succeed` for `first` and those that follow it with the same report, operation and region. */
  private succeedRun(first: Work, ticket: number): void {
    const { report, tally } = first;
    const region = first.region as LocalMemoryRegion;
    const isSuppressed = report === Report.suppressed;
    const state = isSuppressed ? SlotState.vacant : SlotState.completed;
    let work = first;
    let last;
    let count = 0;
    let bytes = 0;
    do {
      count = (count + 1) | 0;
      bytes += work.transferred;
      work.state = state;
      if (isSuppressed) work.cookie = undefined;
      last = work;
      work = work.next;
    } while (
      hasSucceeded(work, ticket) &&
      work.report === report &&
      work.tally === tally &&
      !work.needsCleanup &&
      work.region === region
    );
    tally.operations += count;
    tally.bytes += bytes;
    region.operations -= count;
    this.oldest = work;
    this.completed = (this.completed + count) | 0;
    if (isSuppressed) this.countFreed(count);
    else this.dispatcher.pushCompletions(first, last, count);
    if (this.onIdle !== undefined) this.checkIdle();
  }

  /** Completes the oldest work request, or any of an SRQ's. */
  succeed(work: Work): void {
    const { tally, report } = work;
    tally.operations++;
    tally.bytes += work.transferred;
    work.state = SlotState.completed;
    work.pin(-1);
    this.oldest = work.next;
    this.completed = (this.completed + 1) | 0;
    if (report === Report.signalled) this.dispatcher.pushCompletions(work, work, 1);
    else if (report === Report.suppressed) this.free(work);
    else this.settle(work, this.dispatcher);
    if (this.onIdle !== undefined) this.checkIdle();
  }

  /** Whether a success would do nothing but queue its event, so that `retire` can be used. */
  isPlain(work: Work): boolean {
    return work.report === Report.signalled && !work.needsCleanup && this.onIdle === undefined;
  }

  /** `succeed` and `free` for the oldest work request, if it `isPlain`. The caller has its event. */
  retire(work: Work): void {
    work.tally.operations++;
    work.tally.bytes += work.transferred;
    (work.region as LocalMemoryRegion).operations--;
    work.cookie = undefined;
    work.state = SlotState.vacant;
    this.oldest = work.next;
    this.completed = (this.completed + 1) | 0;
    this.countFreed(1);
  }

  /**
   * For a receive queue: awaits a reply, and completes it and its request. If the request is
   * suppressed and the receive is for `dispatcher`, which is empty, this takes its event at once,
   * into `event`, and returns `true`.
   */
  takeReply(
    source: ReplySource<WorkQueue>,
    dispatcher: EventDispatcher,
    event: WritableCompletion,
  ): boolean {
    const { requests } = source;
    const request = requests.oldest;
    const receive = this.oldest;
    if (this.isHeld) return false;
    const isPlain =
      request.report === Report.suppressed &&
      receive.report === Report.signalled &&
      this.dispatcher === dispatcher &&
      !(request.needsCleanup || receive.needsCleanup) &&
      requests.blocked.length + this.blocked.length === 0 &&
      requests.onIdle === undefined;
    if (!isPlain) {
      if (!source.awaitReply()) return false;
      requests.succeed(request);
      this.succeed(receive);
      return false;
    }
    receive.describe(event);
    if (!source.awaitReply()) return false;

    event.length = receive.transferred;
    this.retireExchange(requests);
    return true;
  }

  /** For a send queue: `takeReply` for promise calls. */
  settleReply(): void {
    const source = this.dispatcher.reservations.replySource();
    if (source?.requests === this && engine.mayBusyPoll(this)) this.resolveOnReply(source);
  }

  private resolveOnReply(source: ReplySource<WorkQueue>): void {
    const { receives } = source;
    const request = this.oldest;
    const receive = receives.oldest;
    const { resolvers: sent } = request;
    const { resolvers: received } = receive;
    if (sent === undefined || received === undefined || request.finish !== undefined) return;
    if (request.needsCleanup || receive.needsCleanup || receives.isHeld) return;
    if (this.onIdle !== undefined || this.blocked.length + receives.blocked.length > 0) return;
    sent.result = request.toEvent();
    const event = receive.toEvent() as WritableCompletion;
    engine.lateFulfilment = sent;
    while (!source.awaitReply()) {
      if (source.isDue) continue;
      engine.lateFulfilment = undefined;
      engine.busyPollMissed();
      return;
    }
    event.length = receive.transferred;
    receives.retireExchange(this);
    engine.release(2);
    received.fulfil(event);
  }

  /**
   * `succeed` and `free` for the oldest receive and the oldest of `requests`. It is written out, since
   * calls that V8 did not inline would cost a quarter of a round trip.
   */
  private retireExchange(requests: WorkQueue): void {
    const request = requests.oldest;
    request.tally.operations++;
    request.tally.bytes += request.transferred;
    (request.region as LocalMemoryRegion).operations--;
    request.cookie = request.resolvers = undefined;
    request.state = SlotState.vacant;
    requests.oldest = request.next;
    requests.completed = (requests.completed + 1) | 0;
    requests.freed = (requests.freed + 1) | 0;

    const receive = this.oldest;
    receive.tally.operations++;
    receive.tally.bytes += receive.transferred;
    (receive.region as LocalMemoryRegion).operations--;
    receive.cookie = receive.resolvers = undefined;
    receive.state = SlotState.vacant;
    this.oldest = receive.next;
    this.completed = (this.completed + 1) | 0;
    this.freed = (this.freed + 1) | 0;
  }

  fail(work: Work, status: FailedStatus, dispatcher: EventDispatcher): void {
    work.fail(status);
    work.transferred = 0;
    work.arrival = undefined;
    work.report = Report.signalled | (work.report & Report.promiseDue);
    work.state = SlotState.completed;
    work.pin(-1);
    this.completed = (this.completed + 1) | 0;
    this.settle(work, dispatcher);
  }

  checkIdle(): void {
    if (this.outstanding === 0) this.onIdle?.();
  }

  /** Runs a completed work request's `finish` hook, and settles its promise or queues its event. */
  private settle(work: Work, dispatcher: EventDispatcher): void {
    if (work.isAwaited) return;
    engine.fulfilLate();
    const { status, resolvers, finish } = work;
    const pending = resolvers === undefined ? work.pending : Pending.of(resolvers);
    const value = finish?.(work);
    work.pending = work.resolvers = work.finish = undefined;
    work.report &= ~Report.hooked;
    if (pending === undefined && work.report !== Report.suppressed) {
      dispatcher.pushCompletions(work, work, 1);
      return;
    }
    if (status === 'success') pending?.resolve(finish === undefined ? work.toEvent() : value);
    else pending?.rejectHandled(workError(work.operation, status, this.end));
    this.free(work);
  }

  /**
   * Makes a slot vacant. Blocked calls are posted from a deferred task, since this may
   * run inside a provider's callback.
   */
  free(work: Work): void {
    if (work.needsCleanup) this.cleanUp(work);
    work.cookie = undefined;
    work.state = SlotState.vacant;
    this.countFreed(1);
  }

  private countFreed(count: number): void {
    this.freed = (this.freed + count) | 0;
    if (this.blocked.length > 0) this.admitSoon();
  }

  private cleanUp(work: Work): void {
    this.owner.onFreed?.(work);
    if (work.mustForget) work.forgetMemory();
    if (work.isUnlinked) this.spares.push(work);
    work.isUnlinked = false;
    work.needsCleanup = this.isShared;
  }

  private admitSoon(): void {
    if (this.admissionDue) return;
    this.admissionDue = true;
    engine.defer(() => {
      this.admissionDue = false;
      this.admit();
    });
  }

  /** Returns the work requests that the provider has not completed, oldest first. */
  inFlight(): Work[] {
    const inFlight = this.slots.filter((work) => work.isInFlight);
    return inFlight.sort((a, b) => (a.sequence - b.sequence) | 0);
  }

  /**
   * Completes all work, in order. The caller guarantees that the provider no longer uses any of it.
   */
  flush(end: DatError): void {
    this.end = end;
    this.recheck();
    for (const work of this.inFlight()) {
      this.fail(work, work.status === 'success' ? 'flushed' : work.status, this.dispatcher);
    }
    while (this.blocked.length > 0) {
      const work = this.blocked.shift();
      this.abandon(work, workError(work.operation, 'flushed', end));
    }
  }
}
