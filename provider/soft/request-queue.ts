import type { CompletionStatus } from '../../support/errors.js';
import { Fifo } from '../../support/fifo.js';
import type { QueuePairEvents } from '../contract.js';
import { isReadOrAtomic } from '../read-or-atomic.js';
import { WorkFlag, type WorkRequest } from '../work.js';
import { isAttached } from './cursor.js';
import { serialDiff } from './serial.js';
import type { Binding } from './window.js';
import { WorkRing } from './work-ring.js';

/**
 * A queue pair's send queue. It decides when each work request may start, and completes them in
 * order.
 *
 * The link gives each request that it starts a *ticket*: a 32-bit sequence number that wraps. It
 * later reports the ticket up to which the peer has placed the data.
 *
 *     | started, not completed | waiting to start |
 *     retired                  started            posted
 *
 * A send or write completes when its ticket is placed, a read or atomic when its response has
 * arrived, and a bind when it reaches the head.
 */
export class RequestQueue extends WorkRing {
  maxReadsOut = 0;
  /** The ticket up to which the link has reported the data placed. */
  placedTicket = 0;
  private started = 0;
  /** The started reads and atomics whose responses have not arrived. */
  private readonly pendingReads = new Fifo<WorkRequest>();
  /** The `Binding` of each bind request that has not completed, in order. */
  private readonly bindings = new Fifo<Binding>();
  private appliedBindings = 0;
  /** How many reads and atomics have their response, but wait for earlier requests to complete. */
  private responseCount = 0;
  private lastTicket = 0;

  constructor(private readonly events: QueuePairEvents) {
    super();
  }

  get hasWaiting(): boolean {
    return this.started !== this.posted;
  }

  /** Whether the memory of a request that has started has been detached. */
  get hasDetached(): boolean {
    return this.findStarted((request) => !isAttached(request)) !== this.started;
  }

  /** The oldest read or atomic whose response has not arrived. */
  get awaitingResponse(): WorkRequest | undefined {
    return this.pendingReads.length > 0 ? this.pendingReads.at(0) : undefined;
  }

  postBind(request: WorkRequest, binding: Binding): void {
    this.post(request);
    this.bindings.push(binding);
  }

  /**
   * Returns the request that may start now, if any. As a side effect, this executes any window
   * binds ahead of it, which need no link.
   */
  next(): WorkRequest | undefined {
    if (this.started === this.posted) return undefined;
    return this.pendingReads.length === 0 && this.bindings.length === 0
      ? this.at(this.started)
      : this.nextAfterChecks();
  }

  /** The slow path of `next`: enforces fences and the read depth (ORD), and executes binds. */
  private nextAfterChecks(): WorkRequest | undefined {
    while (this.hasWaiting) {
      const request = this.at(this.started);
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
    this.started = (this.started + 1) | 0;
    request.ticket = this.lastTicket = ticket;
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
    this.failFirst(status, (request) => serialDiff(request.ticket, ticket) >= 0);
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
    this.retired = this.started = this.posted;
    this.pendingReads.clear();
    this.appliedBindings = this.responseCount = 0;
  }

  /** Fails the first running request that matches, flushes those before it, and drops the rest. */
  private failFirst(status: CompletionStatus, hasFailed: (request: WorkRequest) => boolean): void {
    const failed = this.findStarted(hasFailed);
    if (failed === this.started) return;
    for (let index = this.retired; index !== failed; index = (index + 1) | 0) {
      this.events.requestCompleted(this.at(index).id, 'flushed');
    }
    this.events.requestCompleted(this.at(failed).id, status);
    this.clear();
  }

  /** Returns the index of the oldest running request that matches, or else `started`. */
  private findStarted(matches: (request: WorkRequest) => boolean): number {
    let index = this.retired;
    while (index !== this.started && !matches(this.at(index))) index = (index + 1) | 0;
    return index;
  }

  private retire(): void {
    while (this.retired !== this.started) {
      const request = this.at(this.retired);
      if (request.operation === 'send' || request.operation === 'write') {
        if (((request.ticket - this.placedTicket) | 0) > 0) return;
      } else if (!this.retireBindOrRead(request)) return;
      this.retired = (this.retired + 1) | 0;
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
