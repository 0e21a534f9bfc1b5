/**
 * An RC queue pair's send queue: it posts the waiting slots of a `WorkRing`, and completes them.
 *
 * A request's *ticket* is its sequence number, and the low word of its `wr_id`. A successful CQE
 * confirms every request up to its own, so a suppressed one that has a successor in its list is posted unsignalled.
 * The last of a list is always signalled, so nothing waits for a later post.
 *
 *     list:   suppressed   suppressed   plain   suppressed   suppressed
 *     CQEs:        -            -         x          -            x
 */
import type { CompletionStatus } from '../../support/errors.js';
import { Fifo } from '../../support/fifo.js';
import type { QueuePairEvents } from '../contract.js';
import { PrivateRing } from '../private-ring.js';
import { isReadOrAtomic } from '../read-or-atomic.js';
import { type RingSlot, SlotState, type WorkRing } from '../work-ring.js';
import { WorkFlag, type WorkRequest } from '../work.js';
import type { Profile } from './profile.js';
import type { RequestChain } from './work-chain.js';

const isSendOrWrite = ({ contiguous, request }: RingSlot): boolean =>
  contiguous !== 0 || request.operation === 'write' || request.operation === 'send';

const isFenced = ({ flags }: RingSlot): boolean => (flags & WorkFlag.fence) !== 0;

/** No peer checks the key of an empty read. It is not 0, which some adapters treat specially. */
const EMPTY_READ = {
  operation: 'read',
  flags: 0,
  spanCount: 0,
  remoteAddressHigh: 0,
  remoteAddressLow: 0,
  remoteKey: 1,
} as WorkRequest;

export interface SendQueueOwner {
  /** Posts the oldest bind that waits, or throws. */
  postBind(ticket: number): void;
  /** A request could not be posted. The owner must `stop` the queue. */
  onFailure(error: Error): void;
}

export class SendQueue {
  private readonly ring: WorkRing;
  /** `ring`, unless that is the DAT layer's. */
  private readonly privateRing: PrivateRing | undefined = undefined;
  /** The ticket of the newest request that has started. */
  private ticket = 0;
  /** The highest ticket that a CQE has confirmed. It is kept only while `isOrdering`. */
  private confirmed = 0;
  /** The started reads and atomics. Only its own CQE completes one: see `reordersRequests`. */
  private readonly pendingReads = new Fifo<RingSlot>();
  /** Whether `mayStart` has refused the request that waits. Others that wait have been corked. */
  private isHeld = false;
  /** Whether there are `pendingReads`, or a request `isHeld`. */
  isOrdering = false;
  private hasFailed = false;
  private isStopped = false;

  constructor(
    private readonly chain: RequestChain,
    private readonly profile: Pick<
      Profile,
      'reordersRequests' | 'failsMixedReads' | 'fencesInSoftware' | 'confirmsOnError'
    >,
    private readonly events: Pick<QueuePairEvents, 'rings' | 'requestCompleted'>,
    private readonly owner: SendQueueOwner,
  ) {
    this.ring =
      events.rings?.requests ??
      (this.privateRing = new PrivateRing((id) => events.requestCompleted(id, 'success')));
  }

  get hasWaiting(): boolean {
    return this.ring.waiting.state === SlotState.posted;
  }

  /** Adds a request, unless the DAT layer has put it in the ring. */
  post(request: WorkRequest): void {
    this.privateRing?.post(request);
  }

  /**
   * Makes the peer send a response. The caller guarantees that no request has been posted, so the
   * read's ticket, 0, matches no slot. It is unsignalled, and takes a CQ entry only if it fails. siw
   * vacates its send queue entry within the post.
   */
  postEmptyRead(): void {
    this.chain.add(EMPTY_READ, this.ticket, false);
    this.chain.submit();
  }

  /** Posts the requests that may start now. The caller guarantees that one waits. */
  submit(): void {
    const { ring, chain } = this;
    const slot = ring.waiting;
    const { next } = slot;
    const ticket = (this.ticket + 1) | 0;
    const isLone = next.state !== SlotState.posted || next === slot;
    if (isLone && chain.repeatLoneSend(slot, ticket)) {
      slot.state = SlotState.started;
      slot.ticket = this.ticket = ticket;
      ring.waiting = next;
      chain.postList();
    } else this.submitList();
  }

  private submitList(): void {
    const { ring, chain } = this;
    let slot = ring.waiting;
    this.isHeld = false;
    for (; slot.state === SlotState.posted && !this.isStopped; slot = slot.next) {
      const isPlain = isSendOrWrite(slot);
      if ((this.isOrdering || !isPlain) && !this.mayStart(slot)) break;
      const ticket = (slot.ticket = this.ticket = (this.ticket + 1) | 0);
      slot.state = SlotState.started;
      if (isPlain) {
        const isSignalled = !slot.isSuppressed || this.mustSignal(slot);
        if (!chain.repeatSend(slot, ticket, isSignalled))
          chain.add(slot.request, ticket, isSignalled);
      } else this.tryOther(slot);
      if (chain.full) chain.submit();
    }
    ring.waiting = slot;
    if (chain.count !== 0) chain.submit();
  }

  /** Whether a suppressed send or write may be the last of its list. */
  private mustSignal({ next }: RingSlot): boolean {
    if (next.state !== SlotState.posted || !isSendOrWrite(next)) return true;
    return isFenced(next) || this.profile.reordersRequests || this.chain.hasRoomForOne;
  }

  /** Holds back what the device would get wrong: see `fencesInSoftware` and `failsMixedReads`. */
  private mayStart(slot: RingSlot): boolean {
    const { failsMixedReads, fencesInSoftware } = this.profile;
    const isReading = this.pendingReads.length > 0;
    const isMixed = this.ring.oldest !== slot && isReadOrAtomic(slot.request) !== isReading;
    if (!(failsMixedReads && isMixed) && !(fencesInSoftware && isReading && isFenced(slot)))
      return true;
    this.beginOrdering();
    this.isHeld = true;
    return false;
  }

  private beginOrdering(): void {
    if (!this.isOrdering) this.confirmed = (this.ring.oldest.ticket - 1) | 0;
    this.isOrdering = true;
  }

  private tryOther(slot: RingSlot): void {
    try {
      this.startOther(slot);
    } catch (error) {
      this.owner.onFailure(error as Error);
    }
  }

  private startOther(slot: RingSlot): void {
    const { chain } = this;
    if (slot.request.operation === 'bind') {
      // A bind is posted outside the chain, so the requests before it go first.
      if (chain.count !== 0) chain.submit();
      if (!this.isStopped) this.owner.postBind(slot.ticket);
      return;
    }
    this.beginOrdering();
    slot.state = SlotState.unfinished;
    this.pendingReads.push(slot);
    chain.add(slot.request, slot.ticket, true);
  }

  /** Returns the DAT layer's ring, if a successful CQE would only complete its oldest slot. */
  ringIfOldest(ticket: number): WorkRing | undefined {
    const { ring } = this;
    if (this.isOrdering || this.privateRing !== undefined) return undefined;
    return ring.oldest.ticket === ticket ? ring : undefined;
  }

  /** Handles a successful CQE. */
  succeeded(ticket: number): void {
    if (this.isOrdering) this.succeededInOrder(ticket);
    else this.ring.complete(ticket);
  }

  private succeededInOrder(ticket: number): void {
    const { pendingReads, ring } = this;
    if (pendingReads.length > 0 && pendingReads.at(0).ticket === ticket) {
      pendingReads.shift().state = SlotState.started;
    }
    if (((ticket - this.confirmed) | 0) > 0) this.confirmed = ticket;
    ring.complete(this.confirmed);
    if (pendingReads.length > 0) return;
    this.isOrdering = false;
    if (this.isHeld) this.submitList();
  }

  /** Handles a failed CQE. The DAT layer flushes the requests that are left, so a flush is not reported. */
  failed(ticket: number, status: CompletionStatus): void {
    if (this.hasFailed && status === 'flushed') return;
    if (!this.hasFailed && this.profile.confirmsOnError) this.ring.complete((ticket - 1) | 0);
    this.hasFailed = true;
    const { ring } = this;
    let slot = ring.oldest;
    for (let left = (ring.posted - ring.completed) | 0; left > 0; left--, slot = slot.next) {
      if (slot.state === SlotState.posted) return;
      if (slot.ticket !== ticket) continue;
      slot.state = SlotState.unfinished;
      if (status !== 'flushed') this.events.requestCompleted(slot.request.id, status);
      return;
    }
  }

  /** Posts nothing from now on. */
  stop(): void {
    this.isStopped = true;
    this.chain.disable();
  }
}
