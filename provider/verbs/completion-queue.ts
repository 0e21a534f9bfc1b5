/**
 * A completion queue of any capacity, made of one or more `ibv_cq`s. A queue pair cannot change its
 * `ibv_cq`, so when `ibv_resize_cq` cannot grow one, another is added for later queue pairs.
 */
import { Errno, SystemError } from '../../support/system-error.js';
import type { CompletionQueue, CompletionQueueOptions } from '../contract.js';
import type { WorkRing } from '../work-ring.js';
import type { CompletionRouter } from './completion-router.js';
import type { Context } from './context.js';
import { NativeCompletionQueue } from './native-completion-queue.js';
import { attemptPinning, pinningError } from './pinning.js';
import { emptyReadEntries } from './profile.js';

export class VerbsCompletionQueue implements CompletionQueue {
  private readonly natives: NativeCompletionQueue[] = [];
  /** The one entry of `natives`, while there is just one. */
  private only: NativeCompletionQueue | undefined = undefined;
  private capacity: number;
  private readonly router: CompletionRouter;

  constructor(
    private readonly context: Context,
    private readonly options: CompletionQueueOptions,
  ) {
    this.capacity = options.capacity;
    this.router = context.router;
    // A queue that one queue pair fills exactly must not need a second `ibv_cq`.
    this.addNative(options.capacity + emptyReadEntries(context.profile));
  }

  poll(): void {
    this.finishPoll(this.only?.poll() ?? 0);
  }

  pollForOne(): WorkRing | undefined {
    const { only } = this;
    const count = only === undefined ? 0 : only.poll();
    const ring = count === 1 ? this.router.ringOfOnly() : undefined;
    if (ring === undefined) this.finishPoll(count);
    return ring;
  }

  private finishPoll(count: number): void {
    const { only } = this;
    if (!(only === undefined ? this.drainAll() : only.route(count))) this.context.checkEvents();
  }

  resize(capacity: number): void {
    const last = this.natives[this.natives.length - 1];
    const before = last.size;
    const share = Math.max(capacity - (this.totalSize() - before), last.reserved, 1);
    const size = Math.min(share, this.context.profile.maxCompletions);
    const failure = size === before ? 0 : last.resize(size);
    // A failure to shrink is harmless. If the device cannot resize at all, `reserve` adds a CQ.
    if (
      failure !== 0 &&
      size > before &&
      failure !== Errno.EOPNOTSUPP &&
      failure !== Errno.ENOSYS
    ) {
      const cause = new SystemError('ibv_resize_cq', failure);
      throw pinningError(`grow a completion queue to ${capacity} entries`, cause);
    }
    this.capacity = capacity;
  }

  /**
   * Reserves `count` entries in one `ibv_cq`, and returns that CQ. The caller releases them by
   * lowering the CQ's `reserved`.
   */
  reserve(count: number): NativeCompletionQueue {
    const total = this.totalSize();
    const native =
      this.natives.find((candidate) => candidate.ensureCapacity(count)) ??
      // At least doubling keeps the number of queues to poll small.
      this.addNative(Math.max(count, total, this.capacity - total));
    native.reserved += count;
    return native;
  }

  close(): void {
    this.only = undefined;
    for (const native of this.natives.splice(0)) native.close();
  }

  private drainAll(): boolean {
    const { natives } = this;
    let found = false;
    for (let index = 0; index < natives.length; index++) found = natives[index].drain() || found;
    return found;
  }

  private totalSize(): number {
    return this.natives.reduce((sum, native) => sum + native.size, 0);
  }

  private addNative(size: number): NativeCompletionQueue {
    const allowed = Math.min(Math.max(size, 1), this.context.profile.maxCompletions);
    const native = attemptPinning(
      `create a completion queue of ${allowed} entries`,
      () => new NativeCompletionQueue(this.context, allowed, this.options),
    );
    this.only = this.natives.push(native) === 1 ? native : undefined;
    return native;
  }
}
