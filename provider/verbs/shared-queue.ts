/** A shared receive queue: an `ibv_srq`. */
import { Scratch } from '../../ffi/memory/memory.js';
import { destroy } from '../../ffi/ownership.js';
import { ibvSrqAttr, ibvSrqInitAttr } from '../../ffi/rdma/verbs-structs.js';
import { Ibv, operation, verbs } from '../../ffi/rdma/verbs.js';
import { attempt, DatError } from '../../support/errors.js';
import { SystemError } from '../../support/system-error.js';
import type { SharedQueue, SharedQueueOptions } from '../contract.js';
import type { Span, WorkRequest } from '../work.js';
import { created, succeeded } from './calls.js';
import type { VerbsCompletionQueue } from './completion-queue.js';
import { tagOf, WorkKind } from './completion-router.js';
import type { Context } from './context.js';
import type { Dependent, NativeCompletionQueue } from './native-completion-queue.js';
import { ReceiveChain } from './work-chain.js';

export class VerbsSharedQueue implements SharedQueue {
  readonly handle: number;
  readonly dependents = new Set<Dependent>();
  private depth: number;
  private nativeDepth: number;
  private failed = false;
  private readonly chain: ReceiveChain;
  /**
   * The CQ entries reserved for this SRQ's receives. Its depth is reserved once in each completion
   * queue, however many queue pairs use both.
   */
  private readonly reservations = new Map<
    VerbsCompletionQueue,
    { native: NativeCompletionQueue; userCount: number }
  >();

  constructor(
    private readonly context: Context,
    domain: number,
    emptySpan: Span | undefined,
    private readonly options: SharedQueueOptions,
  ) {
    const { depth, maxSegments } = options;
    const { address, view } = new Scratch(ibvSrqInitAttr.size);
    view.setUint32(ibvSrqInitAttr.at.attr + ibvSrqAttr.at.max_wr, depth, true);
    view.setUint32(ibvSrqInitAttr.at.attr + ibvSrqAttr.at.max_sge, maxSegments, true);
    this.handle = created(
      'shared-queue',
      'ibv_create_srq',
      verbs().ibv_create_srq(domain, address),
    );
    this.depth = this.nativeDepth = depth;
    this.chain = new ReceiveChain({
      post: operation(context.handle, 'post_srq_recv'),
      queue: this.handle,
      tag: tagOf(0, WorkKind.sharedReceive),
      depth: 1,
      maxSegments,
      emptySpan,
      onFailure: (errno) => this.fail(new SystemError('ibv_post_srq_recv', errno).message),
    });
    context.asyncEvents.handlers.set(this.handle, (event) => {
      if (event.type === 'failed') this.fail(event.detail);
    });
  }

  post(receive: WorkRequest): void {
    if (this.failed) return;
    this.chain.add(receive);
    this.chain.submit();
  }

  resize(depth: number): void {
    const growth = depth - this.depth;
    const natives = [...this.reservations.values()].map(({ native }) => native);
    if (!natives.every((native) => native.ensureCapacity(growth))) {
      const message = `A dispatcher of this shared receive queue cannot hold ${depth} receives`;
      throw new DatError('DAT_INSUFFICIENT_RESOURCES', message);
    }
    // Shrinking leaves the `ibv_srq` as it is, so it works on devices that cannot resize one.
    if (depth > this.nativeDepth) {
      attempt(`grow a shared receive queue to ${depth} entries`, () => {
        const { address, view } = new Scratch(ibvSrqAttr.size);
        view.setUint32(ibvSrqAttr.at.max_wr, depth, true);
        const result = verbs().ibv_modify_srq(this.handle, address, Ibv.IBV_SRQ_MAX_WR);
        succeeded('ibv_modify_srq', result);
      });
      this.nativeDepth = depth;
    }
    for (const native of natives) native.reserved += growth;
    this.depth = depth;
  }

  /** Returns the `ibv_cq` on which a new queue pair's receives are to complete. */
  attach(queue: VerbsCompletionQueue): NativeCompletionQueue {
    const reservation = this.reservations.get(queue) ?? {
      native: queue.reserve(this.depth),
      userCount: 0,
    };
    reservation.userCount++;
    this.reservations.set(queue, reservation);
    return reservation.native;
  }

  detach(queue: VerbsCompletionQueue): void {
    const reservation = this.reservations.get(queue);
    if (reservation === undefined || --reservation.userCount > 0) return;
    reservation.native.reserved -= this.depth;
    this.reservations.delete(queue);
  }

  close(): void {
    this.context.asyncEvents.handlers.delete(this.handle);
    this.context.reaper.whenSafe(() => destroy('shared-queue', this.handle));
  }

  private fail(detail: string): void {
    if (this.failed) return;
    this.failed = true;
    this.options.onFailure();
    for (const dependent of this.dependents) dependent.break(detail);
  }
}
