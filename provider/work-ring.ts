import type { Span, WorkRequest } from './work.js';

export const enum SlotState {
  vacant = 0,
  /** Its completion is queued on a dispatcher. */
  completed = 1,
  posted = 2,
  /** It has started, but no ticket completes it: a read or an atomic, or a receive reported by id. */
  unfinished = 3,
  /** It completes once the slots before it have, and `WorkRing.complete` is given its ticket. */
  started = 4,
}

/** One slot of a `WorkRing`: a request, with copies of the fields that short messages need. */
export interface RingSlot {
  next: this;
  state: SlotState;
  /** A sequence number of the link's, which wraps at 32 bits. That of a receive stays 0. */
  ticket: number;
  /** The `byte_len` of its completion. The provider sets that of a receive. */
  transferred: number;
  readonly request: WorkRequest;
  /** The length of a send or a receive that has exactly one span, and otherwise 0. */
  readonly contiguous: number;
  readonly firstSpan: Span;
  readonly flags: number;
  /** Whether a promise call is starting it, so that a turn of the engine is sure to follow. */
  readonly isAwaited: boolean;
  /** Whether its success is reported to nobody. */
  readonly isSuppressed: boolean;
}

/** Whether a slot can complete, now that the tickets up to this one have been placed. */
export const hasSucceeded = (slot: RingSlot, ticket: number): boolean =>
  slot.state === SlotState.started && ((slot.ticket - ticket) | 0) <= 0;

/** A queue pair that shares its rings, and expects a reply to its only request. */
export interface ReplySource<Ring extends WorkRing = WorkRing> {
  readonly requests: Ring;
  readonly receives: Ring;
  /** Whether `awaitReply` may be called. It stops being so after a few calls that find nothing. */
  readonly isDue: boolean;
  /**
   * Spins briefly. If it returns `true`, the oldest slots of both rings have succeeded, and the caller
   * must complete them. Otherwise a poll finds whatever has come.
   */
  awaitReply(): boolean;
}

/**
 * Points at the slot that was posted last. A ring makes a new `Tail` when it adds slots, so that the
 * `Tail` is never older than a slot: V8's write barrier records each store of a young object in an
 * old one, which would cost 5% of a post.
 */
export class Tail<Slot> {
  constructor(public newest: Slot) {}
}

/**
 * A work queue: a ring of slots in the order of posting. The DAT layer shares its rings with a
 * provider that can use them, so a post and a completion only move a pointer.
 *
 *         .--------------------------------------------------------------.
 *         '-> vacant -> started -> started -> posted -> posted -> vacant -'
 *                       oldest                waiting   newest
 *
 * `oldest` and `waiting` stop at the slot after `newest`, so the state of their slot tells whether
 * any work is left. The two pointers are valid only while a provider shares the ring, and a failure
 * invalidates them until `rewind`. The ring grows only when it is full, so a shallow use of a deep
 * queue stays in the cache.
 */
export abstract class WorkRing<Slot extends RingSlot = RingSlot> {
  /** The next slot to complete. */
  oldest!: Slot;
  /** The next request to start, or the next receive to fill. The provider moves it. */
  waiting!: Slot;
  protected tail!: Tail<Slot>;
  /** How many slots have been posted. Like `completed`, it wraps at 32 bits. */
  posted = 0;
  completed = 0;

  /** Completes the oldest slots, while they have `started` with a ticket of at most `ticket`. */
  abstract complete(ticket: number): void;

  /** Makes a ring of one slot. A subclass's constructor must call it. */
  protected begin(slot: Slot): void {
    this.oldest = this.waiting = slot.next = slot;
    this.tail = new Tail(slot);
  }

  /** Posts the slot that follows `newest`. */
  protected advance(slot: Slot): void {
    slot.state = SlotState.posted;
    this.tail.newest = slot;
    this.posted = (this.posted + 1) | 0;
  }

  /** Links a vacant slot in, as the next to be posted. */
  protected insert(slot: Slot): void {
    slot.next = this.tail.newest.next;
    this.tail.newest.next = slot;
    if (this.posted === this.completed) this.oldest = slot;
    if (this.waiting.state !== SlotState.posted) this.waiting = slot;
  }

  /** Unlinks the slot that follows `newest`. */
  protected unlink(): void {
    const slot = this.tail.newest.next;
    const next = (this.tail.newest.next = slot.next);
    if (this.oldest === slot) this.oldest = next;
    if (this.waiting === slot) this.waiting = next;
  }

  /** Moves the provider's pointers to the next post. Nothing may be in flight. */
  rewind(): void {
    this.oldest = this.waiting = this.tail.newest.next;
  }
}
