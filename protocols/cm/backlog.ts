/** A listener's requests, from their arrival until they are answered or their time is up. */
import type { CmEvent, EventQueue } from './events.js';

export interface Request {
  close(): unknown;
  /** Rejects the peer, and tells a late answer why. */
  expire(after: number): void;
}

export class Backlog<Id extends Request> {
  private readonly waiting = new Map<Id, { event: CmEvent<Id>; timer?: NodeJS.Timeout }>();

  constructor(
    readonly limit: number,
    private readonly answerTimeout: number,
    private readonly events: EventQueue<Id>,
  ) {}

  get isFull(): boolean {
    return this.waiting.size >= this.limit;
  }

  add(request: Id): void {
    const { answerTimeout, events } = this;
    const event = { type: 'connect-request', request } as const;
    const expire = (): void => {
      request.expire(answerTimeout);
      events.push({ type: 'request-expired', request });
    };
    const timer =
      answerTimeout === Infinity ? undefined : setTimeout(expire, answerTimeout).unref();
    this.waiting.set(request, { event, timer });
    events.push(event);
  }

  /** The request has been answered, or closed. */
  remove(request: Id): void {
    const entry = this.waiting.get(request);
    if (entry === undefined) return;
    this.waiting.delete(request);
    clearTimeout(entry.timer);
    this.events.withdraw(entry.event);
  }

  /** Rejects the requests that nobody has seen. The others can still be answered. */
  close(): void {
    for (const [request, { event }] of this.waiting) {
      if (this.events.withdraw(event)) request.close();
    }
  }
}
