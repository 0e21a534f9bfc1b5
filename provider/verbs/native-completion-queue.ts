/** One `ibv_cq`, and the room that work queues have claimed in it. */
import { destroy } from '../../ffi/ledger.js';
import { viewAt } from '../../ffi/memory/memory.js';
import type { NativeFunction } from '../../ffi/native.js';
import { ibvCq } from '../../ffi/rdma/verbs-structs.js';
import { operation, verbs } from '../../ffi/rdma/verbs.js';
import type { CompletionQueueOptions } from '../contract.js';
import { created, bindArguments } from './calls.js';
import { BATCH, type CompletionRouter } from './completion-router.js';
import type { Context } from './context.js';

/** V8 folds a module's own constants, but loads an imported one each time. */
const FULL_BATCH = BATCH;

/** Something that can fail because a queue that it uses has failed. */
export interface Dependent {
  break(detail: string): void;
}

export class NativeCompletionQueue {
  readonly handle: number;
  /** How many completions can be outstanding from the work queues that use it. */
  reserved = 0;
  readonly dependents = new Set<Dependent>();
  /** These two belong to the completion channel. */
  isPolled = false;
  idlePolls = 0;

  private armed = false;
  private closed = false;
  private readonly key: number;
  private readonly router: CompletionRouter;
  private readonly poll: () => number;
  private readonly notify: NativeFunction;

  constructor(
    private readonly context: Context,
    size: number,
    private readonly options: CompletionQueueOptions,
  ) {
    const { handle, channel, router } = context;
    this.key = channel.add(this);
    try {
      const queue = verbs().ibv_create_cq(handle, size, this.key, channel.handle, 0);
      this.handle = created('completion-queue', 'ibv_create_cq', queue);
    } catch (error) {
      channel.remove(this.key);
      throw error;
    }
    this.router = router;
    this.poll = bindArguments(
      operation(handle, 'poll_cq'),
      this.handle,
      BATCH,
      router.batch.address,
    );
    this.notify = operation(handle, 'req_notify_cq');
    context.asyncEvents.handlers.set(this.handle, (event) => {
      if (event.type === 'failed') this.fail(event.detail);
    });
    this.arm();
  }

  /** Devices round sizes up. */
  get size(): number {
    return viewAt(this.handle, ibvCq.size).getInt32(ibvCq.at.cqe, true);
  }

  /** Returns 0, or an errno if nothing has changed. */
  resize(size: number): number {
    return Math.abs(verbs().ibv_resize_cq(this.handle, size));
  }

  /** Whether `count` more completions fit, if need be by growing. */
  ensureCapacity(count: number): boolean {
    const needed = this.reserved + count;
    if (needed <= this.size) return true;
    return needed <= this.context.profile.maxCompletions && this.resize(needed) === 0;
  }

  /** Reports all that has completed, and says whether there was any. */
  drain(): boolean {
    const count = this.poll();
    if (count <= 0) return false;
    this.router.route(count);
    if (count === FULL_BATCH) this.drainRest();
    return true;
  }

  drainIfOpen(): void {
    if (!this.closed) this.drain();
  }

  /** Completions are likely soon. */
  startPolling(): void {
    if (!this.isPolled) this.context.channel.startPolling(this);
  }

  arm(): void {
    if (this.armed) return;
    this.armed = true;
    this.notify(this.handle, this.options.onSolicited === undefined ? 0 : 1);
  }

  /** The device has sent the event that `arm` asked for. */
  onCqEvent(): void {
    this.armed = false;
    const { onSolicited } = this.options;
    if (onSolicited !== undefined) {
      // A completion does not say that it was solicited. Only this event does, so none may be missed.
      this.arm();
      this.drain();
      onSolicited();
    }
    this.startPolling();
  }

  close(): void {
    this.closed = true;
    this.context.channel.remove(this.key);
    this.context.asyncEvents.handlers.delete(this.handle);
    this.context.reaper.whenSafe(() => destroy('completion-queue', this.handle));
  }

  private drainRest(): void {
    for (let count = this.poll(); count > 0; count = this.poll()) this.router.route(count);
  }

  private fail(detail: string): void {
    // Some devices send an event for each lost completion.
    this.context.asyncEvents.handlers.delete(this.handle);
    this.options.onOverflow();
    for (const dependent of this.dependents) dependent.break(detail);
  }
}
