/**
 * A listener's requests, from their arrival until they are answered or expire.
 *
 *     add ---> waiting ------------------------------+---> remove: answered, or closed
 *                 | the backlog is full, and another |
 *                 | source has fewer requests        +---> expire: `answerTimeout` has passed,
 *                 v                                  |             or too many are evicted
 *              evicted ------------------------------+
 */
import { Deadline } from '../../runtime/deadline.js';
import { BySource } from '../../support/by-source.js';
import type { CmEvent, IdEventQueue } from './events.js';

export interface BacklogLimits {
  /** The most requests that may wait for an answer. As many again may stay open after eviction. */
  readonly maxRequests: number;
  /** Milliseconds, or `Infinity`. */
  readonly answerTimeout: number;
}

/** What the backlog needs of a request's id. */
export interface PendingRequest {
  close(): unknown;
  /** Closes the id, which rejects the peer. A late answer fails with `detail` in its message. */
  expire(detail: string): void;
  /** Rejects the peer because the server is full. The id stays open, and an answer to it fails. */
  evict(): void;
}

export const EVICTED = 'the backlog was full, and its request made way for another source';

export class Backlog<Id extends PendingRequest> {
  private readonly entries = new Map<Id, { event: CmEvent<Id>; deadline?: Deadline }>();
  /** The entries that count towards the limit, by the peer's address. */
  private readonly waiting = new BySource<Id>();
  /**
   * Entries that were rejected to make room. Their ids stay open: closing one that the application
   * holds would let a peer make `id.zone` and `id.endpoint` throw.
   */
  private readonly evicted = new Set<Id>();

  constructor(
    private readonly limits: BacklogLimits,
    private readonly events: IdEventQueue<Id>,
  ) {}

  hasRoomFor(source: string): boolean {
    return this.waiting.size < this.limits.maxRequests || this.victimFor(source) !== undefined;
  }

  /** Queues the request's event. The caller has checked `hasRoomFor`. */
  add(source: string, request: Id): void {
    const { maxRequests, answerTimeout } = this.limits;
    if (this.waiting.size >= maxRequests) this.evict(this.victimFor(source) as Id);
    const event = { type: 'connect-request', request } as const;
    const expire = (): void =>
      this.expire(request, `its request was not answered within ${answerTimeout} ms`);
    const deadline =
      answerTimeout === Infinity ? undefined : Deadline.after(answerTimeout, expire).unref();
    this.entries.set(request, { event, deadline });
    this.waiting.add(source, request);
    this.events.push(event);
  }

  /** Forgets a request that has been answered or closed. */
  remove(request: Id): void {
    const entry = this.entries.get(request);
    if (entry === undefined) return;
    this.entries.delete(request);
    this.waiting.delete(request);
    this.evicted.delete(request);
    entry.deadline?.cancel();
    this.events.remove(entry.event);
  }

  /** Rejects the requests whose events are still queued. The others can still be answered. */
  close(): void {
    for (const request of this.entries.keys()) this.closeIfUndelivered(request);
  }

  /**
   * The request to evict for a new one from `source`: the oldest of the source that has the most,
   * provided that it has at least two more than `source`.
   */
  private victimFor(source: string): Id | undefined {
    return this.waiting.oldestOfLargest(this.waiting.count(source) + 1);
  }

  private evict(request: Id): void {
    request.evict();
    this.waiting.delete(request);
    this.evicted.add(request);
    this.closeIfUndelivered(request);
    const [oldest] = this.evicted;
    if (this.evicted.size > this.limits.maxRequests) this.expire(oldest, EVICTED);
  }

  private closeIfUndelivered(request: Id): void {
    const entry = this.entries.get(request);
    if (entry !== undefined && this.events.remove(entry.event)) request.close();
  }

  private expire(request: Id, detail: string): void {
    request.expire(detail);
    this.events.push({ type: 'request-expired', request });
  }
}
