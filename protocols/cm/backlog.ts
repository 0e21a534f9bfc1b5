/** A listener's requests, from their arrival until they are answered or their time is up. */
import { Timer } from '../../runtime/timers.js';
import { BySource } from '../../support/by-source.js';
import type { CmEvent, EventQueue } from './events.js';

export interface Request {
  close(): unknown;
  /** Closes it, which rejects the peer, and tells a late answer why. */
  expire(why: string): void;
  /** Tells the peer that the server is full. The request stays open, and an answer to it fails. */
  displace(): void;
}

export const DISPLACED = 'the backlog was full, and its request made way for another source';

export class Backlog<Id extends Request> {
  private readonly entries = new Map<Id, { event: CmEvent<Id>; timer?: Timer }>();
  /** The entries that count towards the limit. */
  private readonly waiting = new BySource<Id>();
  /**
   * The other entries. Their peers have been rejected, but closing an id that the application holds
   * would let a peer make `id.zone` and `id.endpoint` throw.
   */
  private readonly displaced = new Set<Id>();

  constructor(
    readonly limit: number,
    private readonly answerTimeout: number,
    private readonly events: EventQueue<Id>,
  ) {}

  hasRoomFor(source: string): boolean {
    return this.waiting.size < this.limit || this.victimOf(source) !== undefined;
  }

  add(source: string, request: Id): void {
    const { answerTimeout, events, waiting } = this;
    if (waiting.size >= this.limit) this.displace(this.victimOf(source) as Id);
    const event = { type: 'connect-request', request } as const;
    const expire = (): void =>
      this.expire(request, `its request was not answered within ${answerTimeout} ms`);
    const timer =
      answerTimeout === Infinity ? undefined : Timer.after(answerTimeout, expire).unref();
    this.entries.set(request, { event, timer });
    waiting.add(source, request);
    events.push(event);
  }

  /** The request has been answered, or closed. */
  remove(request: Id): void {
    const entry = this.entries.get(request);
    if (entry === undefined) return;
    this.entries.delete(request);
    this.waiting.delete(request);
    this.displaced.delete(request);
    entry.timer?.cancel();
    this.events.withdraw(entry.event);
  }

  /** Rejects the requests that nobody has seen. The others can still be answered. */
  close(): void {
    for (const request of this.entries.keys()) this.closeIfUnseen(request);
  }

  /** The oldest request of the source that has the most, if that leaves it no fewer than `source`. */
  private victimOf(source: string): Id | undefined {
    return this.waiting.oldestOfLargest(this.waiting.count(source) + 1);
  }

  private displace(request: Id): void {
    request.displace();
    this.waiting.delete(request);
    this.displaced.add(request);
    this.closeIfUnseen(request);
    const [oldest] = this.displaced;
    if (this.displaced.size > this.limit) this.expire(oldest, DISPLACED);
  }

  private closeIfUnseen(request: Id): void {
    const entry = this.entries.get(request);
    if (entry !== undefined && this.events.withdraw(entry.event)) request.close();
  }

  private expire(request: Id, why: string): void {
    request.expire(why);
    this.events.push({ type: 'request-expired', request });
  }
}
