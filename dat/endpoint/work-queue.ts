import type { Operation } from '../../provider/work.js';
import { engine } from '../../runtime/engine.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { checkWait, Pending, rejection, type WaitOptions } from '../../runtime/pending.js';
import { DatError } from '../../support/errors.js';
import { WaitQueue } from '../../support/wait-queue.js';
import type { EventDispatcher } from '../events/event-dispatcher.js';
import type { LocalMemoryRegion } from '../memory/local-memory-region.js';
import type { ProtectionZone } from '../memory/protection-zone.js';
import type { LocalMemory } from '../memory/segment.js';
import type { Endpoint } from './endpoint.js';
import { type FailedStatus, workError } from './failures.js';
import { type PromiseCall, readPromiseOptions, type WorkOptions } from './operations.js';
import { Form, Report, Unset, Work } from './work.js';

/** Sequence numbers wrap at 30 bits, so that V8 keeps them as small integers. */
const SEQUENCE_MASK = 2 ** 30 - 1;

/** Checks a promise call's arguments, and returns the slot that it has filled in. */
export type Prepare = (options: WorkOptions | undefined) => Work;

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
  /** Called when a completion has been taken, just before its slot becomes vacant. */
  readonly onFreed?: (work: Work) => void;
  /** Called when a timeout or an abort has ended a promise call that was waiting for a slot. */
  readonly onCancelled?: () => void;
}

/** If `work` is in flight, records the timeout on each of its regions. See `noteTimeout`. */
function recordTimeout(work: Work, error: DatError): void {
  const { sequence, spans, spanCount } = work;
  if (sequence === Unset.sequence) return;
  for (let i = 0; i < spanCount; i++) spans[i].region.timeout = { error, work, sequence };
}

/**
 * A send queue or a receive queue of up to `depth` work requests. A slot is in use from the post
 * until its completion has been taken, by a promise or from a dispatcher. Each operation completes
 * exactly once. A slot's index is the `wr_id` that the provider sees, and its life is a cycle:
 *
 *                 prepare, claim             complete
 *     vacant -----------------> in flight ------------> completed, on a dispatcher
 *        ^                      |<---------------- used ---------------->|   |
 *        +--------------------------------- free ----------------------------+
 *
 * Slots are not reused in ring order. The vacant ones form a stack, and `Work.sequence` records the
 * order of posting. Promise calls that find no vacant slot queue in `waiting`.
 *
 *     id            0           1           2           3        4 (not yet made)
 *     slots   | in flight |  vacant   | completed |  vacant   |
 *     nextVacant                4                       1        `vacant` is 3
 */
export class WorkQueue {
  zone: ProtectionZone;
  readonly maxLength: number;
  depth: number;
  /** How many slots are in flight, or hold a completion that has not been taken. */
  used = 0;
  /**
   * The connection's error, once it has ended. Whatever is posted after that is flushed at once.
   */
  end: DatError | undefined = undefined;

  /**
   * The slots, indexed by id. They are created on demand, so that a deep queue costs nothing
   * while idle.
   */
  readonly slots: Work[] = [];
  /**
   * The id at the top of the stack of vacant slots. The bottom of the stack is `slots.length`, the
   * id of the next slot to be created.
   */
  private vacant = 0;
  /**
   * While `used` is below this, a post needs no other check: the owner takes it, a vacant slot
   * exists, and no call is waiting for one. `next` raises it, and `recheck` zeroes it.
   */
  private postLimit = 0;
  /** The same for promise calls. */
  private promiseLimit = 0;
  private readonly onFreed: WorkQueueOwner['onFreed'];
  private readonly waiting = new WaitQueue<Work>();
  private admissionDue = false;
  private nextSequence = 0;
  /** How many work requests have completed. It wraps like `nextSequence`. */
  private completed = 0;
  /** `nextSequence` at the last timeout. Until more is posted, timeouts need not scan `slots`. */
  private sequenceAtTimeout: number = Unset.sequence;

  constructor(
    private readonly owner: WorkQueueOwner,
    zone: ProtectionZone,
    depth: number,
  ) {
    this.zone = zone;
    this.maxLength = zone.adapter.attributes.maxMessageSize;
    this.depth = depth;
    this.onFreed = owner.onFreed;
  }

  get maxSegments(): number {
    return this.owner.maxSegments();
  }

  get available(): number {
    return Math.max(0, this.depth - this.used - this.waiting.length);
  }

  /** Operations that have not completed, whether posted or waiting for a slot. */
  get outstanding(): number {
    return ((this.nextSequence - this.completed) & SEQUENCE_MASK) + this.waiting.length;
  }

  /**
   * Returns the slot for the next post, with its operation and local memory checked and set. If the
   * slot last had the same ones, all that can have changed is that the region is closed or detached.
   */
  prepare(form: Form, operation: Operation, memory: LocalMemory, maxSegments?: number): Work {
    const limit = form === Form.post ? this.postLimit : this.promiseLimit;
    const work = this.used < limit ? this.slots[this.vacant] : this.next(form);
    const isSame = memory === work.checked && operation === work.operation;
    if (isSame && (work.region as LocalMemoryRegion).view.length > 0) {
      work.length = work.firstSpan.length;
    } else work.setLocal(operation, memory, maxSegments);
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
      return this.newWork(Unset.id);
    }
    const work = this.vacantSlot();
    const limit = this.end === undefined ? Math.min(this.depth, this.slots.length) : 0;
    if (form === Form.post) this.postLimit = limit;
    else this.promiseLimit = limit;
    return work;
  }

  /** Makes the next post check the owner's state and the depth again. */
  recheck(): void {
    this.postLimit = this.promiseLimit = 0;
  }

  reconfigure(zone: ProtectionZone, depth: number): void {
    this.zone = zone;
    this.depth = depth;
    this.recheck();
    for (const work of this.slots) work.uncheck();
  }

  private vacantSlot(): Work {
    if (this.vacant === this.slots.length) this.addSlots();
    return this.slots[this.vacant];
  }

  /** Doubles the slots, so that V8 sees this path as rare and does not inline it in a post. */
  private addSlots(): void {
    const { slots } = this;
    const size = Math.min(2 * slots.length + 1, this.depth);
    while (slots.length < size) {
      const work = this.newWork(slots.length);
      work.nextVacant = slots.push(work);
    }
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
  claim(work: Work): void {
    work.pin(1);
    this.vacant = work.nextVacant;
    this.used++;
    work.sequence = this.nextSequence;
    this.nextSequence = (this.nextSequence + 1) & SEQUENCE_MASK;
  }

  /** The promise form of a post. */
  promise<T>(call: PromiseCall, given: WaitOptions | undefined, prepare: Prepare): Promise<T> {
    let options, work;
    try {
      if (given !== undefined) {
        options = readPromiseOptions(call, given);
        checkWait('The operation', options);
      }
      work = prepare(options);
    } catch (error) {
      return rejection(error);
    }
    const pending = (work.pending = new Pending(true, options?.timeout !== undefined));
    if (options?.timeout !== undefined || options?.signal !== undefined) {
      this.limit(work, pending, options);
    }
    if (work.id === Unset.id) this.waitForSlot(work);
    else {
      this.claim(work);
      this.owner.start(work);
    }
    return pending.promise as Promise<T>;
  }

  private waitForSlot(work: Work): void {
    work.pin(1);
    this.recheck();
    if (this.depth === 0) this.abandon(work, this.full());
    else if (this.end === undefined) this.waiting.push(work);
    else this.abandon(work, workError(work.operation, 'flushed', this.end));
  }

  private limit(work: Work, pending: Pending<unknown>, limits: WaitOptions): void {
    pending.limit(`The ${work.operation}`, limits, (error) => this.expire(work, error));
  }

  private expire(work: Work, error: DatError): void {
    if (error.code === 'DAT_TIMEOUT_EXPIRED') this.noteTimeout(work, error);
    if (work.id === Unset.id) {
      this.waiting.remove(work);
      this.abandon(work, error);
      this.owner.onCancelled?.();
      return;
    }
    // A posted operation cannot be cancelled, so its real outcome becomes `error.completion`.
    work.pending = work.pending?.rejectInFlight(error);
  }

  /**
   * Marks a timeout as a peer error, and records it on every region that the endpoint's posted work
   * uses. That work keeps the regions in use, so closing one in a `finally` block throws. The
   * record lets `LocalMemoryRegion.close` mark that second error as a peer error too.
   */
  private noteTimeout(expired: Work, error: DatError): void {
    const { endpoint } = this.owner;
    markPeerError(error, endpoint?.connection.breakOnUnhandled());
    for (const queue of endpoint ? [endpoint.queues.requests, endpoint.queues.receives] : [this]) {
      if (queue.sequenceAtTimeout === queue.nextSequence) continue;
      queue.sequenceAtTimeout = queue.nextSequence;
      for (const work of queue.slots) recordTimeout(work, error);
    }
    // A region keeps only its last record. The expired work comes last, since it is the likeliest
    // to be still in flight when the region is closed.
    recordTimeout(expired, error);
  }

  /** Rejects a promise call that never had a slot. */
  private abandon(work: Work, error: DatError): void {
    work.pin(-1);
    work.fail('flushed');
    work.finish?.(work);
    if (error.status === undefined) work.pending?.reject(error);
    else work.pending?.rejectHandled(error);
  }

  /** Posts the waiting promise calls, oldest first, while there are vacant slots. */
  admit(): void {
    while (this.waiting.length > 0 && this.used < this.depth) {
      const work = this.waiting.shift();
      ({ id: work.id, nextVacant: work.nextVacant } = this.vacantSlot());
      this.slots[work.id] = work;
      this.claim(work);
      // The call has kept its regions open since it began to wait.
      work.pin(-1);
      this.owner.start(work);
    }
  }

  /**
   * Records a completion, and settles its promise or queues it on the dispatcher. It runs no user
   * code, and calls no provider.
   */
  complete(work: Work, dispatcher: EventDispatcher): void {
    work.sequence = Unset.sequence;
    work.pin(-1);
    this.completed = (this.completed + 1) & SEQUENCE_MASK;
    if (work.pending !== undefined || work.finish !== undefined) this.settle(work, dispatcher);
    else if (work.report === Report.suppressed) this.free(work);
    else dispatcher.pushCompletion(work);
  }

  /** Like `complete`, for a work request that did not succeed. */
  fail(work: Work, status: FailedStatus, dispatcher: EventDispatcher): void {
    work.fail(status);
    work.length = 0;
    work.arrival = undefined;
    work.report = Report.signalled;
    this.complete(work, dispatcher);
  }

  /** Completes a promise call, or work with a `finish` hook. */
  private settle(work: Work, dispatcher: EventDispatcher): void {
    const { status, pending, finish } = work;
    const value = finish?.(work);
    work.pending = work.finish = undefined;
    if (pending === undefined && work.report !== Report.suppressed) {
      dispatcher.pushCompletion(work);
      return;
    }
    if (status === 'success') pending?.resolve(finish === undefined ? work.toEvent() : value);
    else pending?.rejectHandled(workError(work.operation, status, this.end));
    this.free(work);
  }

  /**
   * Makes a slot vacant. Calls that wait for a slot are posted from a deferred task, since this may
   * run inside a provider's callback.
   */
  free(work: Work): void {
    this.onFreed?.(work);
    work.cookie = undefined;
    if (work.mustForget) work.forgetMemory();
    work.nextVacant = this.vacant;
    this.vacant = work.id;
    this.used--;
    if (this.waiting.length > 0 && !this.admissionDue) this.admitSoon();
  }

  private admitSoon(): void {
    this.admissionDue = true;
    engine.defer(() => {
      this.admissionDue = false;
      this.admit();
    });
  }

  /** Returns the work requests that the provider has not completed, oldest first. */
  posted(): Work[] {
    const age = (work: Work): number => (this.nextSequence - work.sequence) & SEQUENCE_MASK;
    const posted = this.slots.filter((work) => work.sequence !== Unset.sequence);
    return posted.sort((a, b) => age(b) - age(a));
  }

  /**
   * Completes all work, in order. The caller guarantees that the provider no longer uses any of it.
   */
  flush(end: DatError, dispatcher: EventDispatcher): void {
    this.end = end;
    this.recheck();
    for (const work of this.posted()) {
      this.fail(work, work.status === 'success' ? 'flushed' : work.status, dispatcher);
    }
    while (this.waiting.length > 0) {
      const work = this.waiting.shift();
      this.abandon(work, workError(work.operation, 'flushed', end));
    }
  }
}
