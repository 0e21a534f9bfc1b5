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
 * later reports the ticket up to which the peer has placed the data. The queue is linked through
 * the requests themselves.
 *
 *     started, not completed        waiting to start
 *     oldest -> next -> next  ->    waiting -> next -> newest
 *
 * A send or write completes when its ticket is placed, a read or atomic when its response has
 * arrived, and a bind when it reaches the head.
 */
export class RequestQueue {
  maxReadsOut = 0;
  /** The ticket up to which the link has reported the data placed. */
  placedTicket = 0;
  /** The oldest request that has not completed. */
  oldest: WorkRequest | undefined = undefined;
  /** The oldest request that has not started. */
  waiting: WorkRequest | undefined = undefined;
  private newest: WorkRequest | undefined = undefined;
  /** The started reads and atomics whose responses have not arrived. */
  readonly pendingReads = new Fifo<WorkRequest>();
  /** The `Binding` of each bind request that has not completed, in order. */
  private readonly bindings = new Fifo<Binding>();
  private appliedBindings = 0;
  /** How many reads and atomics have their response, but wait for earlier requests to complete. */
  private responseCount = 0;
  private lastTicket = 0;

  constructor(private readonly events: QueuePairEvents) {}

  get hasWaiting(): boolean {
    return this.waiting !== undefined;
  }

  /** Whether the memory of a request that has started has been detached. */
  get hasDetached(): boolean {
    return this.findStarted((request) => !isAttached(request)) !== undefined;
  }

  /** The oldest read or atomic whose response has not arrived. */
  get awaitingResponse(): WorkRequest | undefined {
    return this.pendingReads.length > 0 ? this.pendingReads.at(0) : undefined;
  }

  post(request: WorkRequest): void {
    this.append(request);
    if (this.waiting === undefined) this.waiting = request;
  }

  /** Adds a send that already has its ticket. No request may be waiting. */
  postStarted(request: WorkRequest): void {
    this.append(request);
    this.lastTicket = request.ticket;
  }

  private append(request: WorkRequest): void {
    request.next = undefined;
    if (this.oldest === undefined) this.oldest = request;
    else (this.newest as WorkRequest).next = request;
    this.newest = request;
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
    return this.pendingReads.length === 0 && this.bindings.length === 0
      ? this.waiting
      : this.nextAfterChecks();
  }

  /** The slow path of `next`: enforces fences and the read depth (ORD), and executes binds. */
  private nextAfterChecks(): WorkRequest | undefined {
    for (let request; (request = this.waiting) !== undefined;) {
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
    request.ticket = ticket;
    this.startThrough(request);
    if (isReadOrAtomic(request)) this.pendingReads.push(request);
  }

  /**
   * Marks the waiting requests up to `last` as started. The link has set their tickets. A send with
   * no fence can start this way without `next`, since nothing holds it back.
   */
  startThrough(last: WorkRequest): void {
    this.waiting = last.next;
    this.lastTicket = last.ticket;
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
    this.oldest = this.waiting = this.newest = undefined;
    this.pendingReads.clear();
    this.appliedBindings = this.responseCount = 0;
  }

  /** Fails the first running request that matches, flushes those before it, and drops the rest. */
  private failFirst(status: CompletionStatus, hasFailed: (request: WorkRequest) => boolean): void {
    const failed = this.findStarted(hasFailed);
    if (failed === undefined) return;
    for (let request = this.oldest; request !== failed;) {
      const { id, next } = request as WorkRequest;
      this.events.requestCompleted(id, 'flushed');
      request = next;
    }
    this.events.requestCompleted(failed.id, status);
    this.clear();
  }

  /** Returns the oldest running request that matches. */
  private findStarted(matches: (request: WorkRequest) => boolean): WorkRequest | undefined {
    const { waiting } = this;
    for (let request = this.oldest; request && request !== waiting; request = request.next) {
      if (matches(request)) return request;
    }
    return undefined;
  }

  private retire(): void {
    const { waiting, placedTicket, events } = this;
    let request = this.oldest;
    while (request !== undefined && (waiting === undefined || request !== waiting)) {
      const { id, next, operation } = request;
      if (operation === 'send' || operation === 'write') {
        if (((request.ticket - placedTicket) | 0) > 0) break;
      } else if (!this.retireBindOrRead(request)) break;
      events.requestCompleted(id, 'success');
      request = next;
    }
    this.oldest = request;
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
