import type { CompletionStatus } from '../../support/errors.js';
import { Fifo } from '../../support/fifo.js';
import type { QueuePairEvents } from '../contract.js';
import { isReadOrAtomic } from '../read-or-atomic.js';
import { WorkFlag, type WorkRequest } from '../work.js';
import { isAttached } from './cursor.js';
import { serialDiff } from './serial.js';
import type { Binding } from './window.js';

/**
 * A queue pair's send queue. It decides when each work request may start, and completes them in
 * order.
 *
 * The link gives each request that it starts a *ticket*: a 32-bit sequence number that wraps. It
 * later reports the ticket up to which the peer has placed the data.
 *
 *     posted:  | started, not completed | waiting to start |
 *              0                        running            length
 *
 * A send or write completes when its ticket is placed, a read or atomic when its response has
 * arrived, and a bind when it reaches the head.
 */
export class RequestQueue {
  maxReadsOut = 0;
  /** The uncompleted requests, in posting order. The first `running` of them have started. */
  private readonly posted = new Fifo<WorkRequest>();
  private running = 0;
  /** The ticket of each started request, indexed by the request's id. */
  private readonly tickets: number[] = [];
  /** The started reads and atomics whose responses have not arrived. */
  private readonly pendingReads = new Fifo<WorkRequest>();
  /** The `Binding` of each bind request in `posted`, in order. */
  private readonly bindings = new Fifo<Binding>();
  private appliedBindings = 0;
  /** How many reads and atomics have their response, but wait for earlier requests to complete. */
  private responseCount = 0;
  private lastTicket = 0;
  private placedTicket = 0;

  constructor(private readonly events: QueuePairEvents) {}

  get hasWaiting(): boolean {
    return this.posted.length > this.running;
  }

  /** Whether the memory of a request that has started has been detached. */
  get hasDetached(): boolean {
    for (let index = 0; index < this.running; index++) {
      if (!isAttached(this.posted.at(index))) return true;
    }
    return false;
  }

  /** The oldest read or atomic whose response has not arrived. */
  get awaitingResponse(): WorkRequest | undefined {
    return this.pendingReads.length > 0 ? this.pendingReads.at(0) : undefined;
  }

  post(request: WorkRequest, binding?: Binding): void {
    this.posted.push(request);
    while (this.tickets.length <= request.id) this.tickets.push(0);
    if (binding !== undefined) this.bindings.push(binding);
  }

  /**
   * Returns the request that may start now, if any. As a side effect, this executes any window
   * binds ahead of it, which need no link.
   */
  next(): WorkRequest | undefined {
    if (!this.hasWaiting) return undefined;
    const request = this.posted.at(this.running);
    return this.pendingReads.length === 0 && this.bindings.length === 0
      ? request
      : this.nextAfterChecks();
  }

  /** The slow path of `next`: enforces fences and the read depth (ORD), and executes binds. */
  private nextAfterChecks(): WorkRequest | undefined {
    while (this.hasWaiting) {
      const request = this.posted.at(this.running);
      const reads = this.pendingReads.length;
      if (reads > 0) {
        if ((request.flags & WorkFlag.fence) !== 0) return undefined;
        if (reads >= this.maxReadsOut && isReadOrAtomic(request)) return undefined;
      }
      if (request.operation !== 'bind') return request;
      this.bindings.at(this.appliedBindings++).apply();
      this.start(request, this.lastTicket);
      this.retire();
    }
    return undefined;
  }

  /** Marks the request that `next` returned as started. */
  start(request: WorkRequest, ticket: number): void {
    this.running++;
    this.tickets[request.id] = this.lastTicket = ticket;
    if (request.operation !== 'send' && isReadOrAtomic(request)) this.pendingReads.push(request);
  }

  /** Completes the sends and writes up to this ticket. The link must no longer use their memory. */
  placed(ticket: number): void {
    this.placedTicket = ticket;
    this.retire();
  }

  /** Called when the whole response to `awaitingResponse` has been placed. */
  responseArrived(): void {
    this.pendingReads.shift();
    this.responseCount++;
    this.retire();
  }

  /** Fails the oldest running request whose ticket is not below this one. */
  failTicket(ticket: number, status: CompletionStatus): void {
    this.failFirst(status, ({ id }) => serialDiff(this.tickets[id], ticket) >= 0);
  }

  failAwaitingResponse(status: CompletionStatus): void {
    this.failFirst(status, (request) => request === this.awaitingResponse);
  }

  /** Fails the oldest running request whose memory has been detached. */
  failDetached(): void {
    this.failFirst('local-protection', (request) => !isAttached(request));
  }

  /**
   * Drops every request without a completion, and revokes the keys of binds that did not complete.
   */
  clear(): void {
    while (this.bindings.length > 0) this.bindings.shift().cancel();
    this.posted.clear();
    this.pendingReads.clear();
    this.running = this.appliedBindings = this.responseCount = 0;
  }

  /** Fails the first running request that matches, flushes those before it, and drops the rest. */
  private failFirst(status: CompletionStatus, hasFailed: (request: WorkRequest) => boolean): void {
    const { posted, running, events } = this;
    let failed = 0;
    while (failed < running && !hasFailed(posted.at(failed))) failed++;
    if (failed === running) return;
    for (let index = 0; index <= failed; index++) {
      events.requestCompleted(posted.at(index).id, index < failed ? 'flushed' : status);
    }
    this.clear();
  }

  private retire(): void {
    const { posted } = this;
    while (this.running > 0) {
      const request = posted.at(0);
      if (request.operation === 'send' || request.operation === 'write') {
        if (((this.tickets[request.id] - this.placedTicket) | 0) > 0) return;
      } else if (!this.retireBindOrRead(request)) return;
      posted.shift();
      this.running--;
      this.events.requestCompleted(request.id, 'success');
    }
  }

  private retireBindOrRead({ operation }: WorkRequest): boolean {
    if (operation === 'bind') {
      this.bindings.shift();
      this.appliedBindings--;
    } else if (this.responseCount === 0) return false;
    else this.responseCount--;
    return true;
  }
}
