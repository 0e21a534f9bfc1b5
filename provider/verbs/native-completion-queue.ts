/**
 * One `ibv_cq`, with a count of the entries that work queues have reserved, so that it cannot
 * overflow.
 */
import type { NativeFunction } from '../../ffi/native.js';
import { destroy } from '../../ffi/ownership.js';
import { operation, verbs } from '../../ffi/rdma/verbs.js';
import { Errno } from '../../support/system-error.js';
import type { CompletionQueueOptions } from '../contract.js';
import { created, bindArguments } from './calls.js';
import { BATCH, type CompletionRouter } from './completion-router.js';
import type { Context } from './context.js';

/** A queue pair, which must be broken when a CQ or an SRQ that it uses fails. */
export interface Dependent {
  break(detail: string): void;
}

export class NativeCompletionQueue {
  readonly handle: number;
  /** How many completions can be outstanding from the work queues that use this CQ. */
  reserved = 0;
  readonly dependents = new Set<Dependent>();
  /**
   * Whether the CQ is off the poll list of `CompletionChannel`, which maintains this flag. Each post
   * tests it, and V8 tests a false field faster than a true one.
   */
  isIdle = true;
  /** Empty polls in a row, as counted by `CompletionChannel`. */
  idlePolls = 0;
  /** One `ibv_poll_cq` into the router's batch. Its result must be given to `route`. */
  readonly poll: () => number;

  private armed = false;
  private closed = false;
  private readonly key: number;
  private readonly router: CompletionRouter;
  private readonly notify: NativeFunction;

  constructor(
    private readonly context: Context,
    /** The entries that were asked for. `ibv_cq.cqe` can be more, but bnxt_re needs half of that for itself. */
    public size: number,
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

  /** `ibv_resize_cq`. Returns 0, or an errno if the size is unchanged. */
  resize(size: number): number {
    if (this.context.profile.avoidsResize) return Errno.EOPNOTSUPP;
    const failure = Math.abs(verbs().ibv_resize_cq(this.handle, size));
    if (failure === 0) this.size = size;
    return failure;
  }

  /** Grows the CQ if `count` more reservations would not fit. Returns whether they fit now. */
  ensureCapacity(count: number): boolean {
    const needed = this.reserved + count;
    if (needed <= this.size) return true;
    const limit = this.context.profile.maxCompletions;
    // irdma keeps each old ring pinned until the next completion, so growth doubles.
    return needed <= limit && this.resize(Math.min(Math.max(needed, 2 * this.size), limit)) === 0;
  }

  /** Polls until the CQ is empty, and routes the completions. Returns whether there were any. */
  drain(): boolean {
    return this.route(this.poll());
  }

  /** The rest of `drain`, after a `poll` that returned `count`. */
  route(count: number): boolean {
    if (count === 0) return false;
    const found = count > 0;
    for (; count > 0; count = count === BATCH ? this.poll() : 0) this.router.route(count);
    // mlx5 drops the completions that it had taken before one that it cannot parse.
    if (count < 0) this.fail('polling its completion queue failed');
    return found;
  }

  drainIfOpen(): void {
    if (!this.closed) this.drain();
  }

  /** Puts the CQ on the channel's list to poll, since completions are likely soon. */
  startPolling(): void {
    if (this.isIdle) this.context.channel.startPolling(this);
  }

  /** `ibv_req_notify_cq`, for solicited completions only if there is an `onSolicited`. */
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
      // An `ibv_wc` has no solicited flag. Only this event shows it, so the CQ is armed again at
      // once.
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

  private fail(detail: string): void {
    // Some devices send an event for each lost completion.
    if (!this.context.asyncEvents.handlers.delete(this.handle)) return;
    this.options.onOverflow();
    for (const dependent of this.dependents) dependent.break(detail);
  }
}
