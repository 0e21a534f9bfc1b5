import type { CompletionStatus } from '../../support/errors.js';
import { Fifo } from '../../support/fifo.js';
import { isAnswered } from '../answers.js';
import type { QueuePairEvents } from '../contract.js';
import { WorkFlag, type WorkRequest } from '../work.js';
import { isAttached } from './cursor.js';
import { lead } from './serial.js';
import type { Binding } from './window.js';

/**
 * Decides when each request may start, and completes them in order. The link numbers the requests
 * that it starts with rising 32-bit tickets, and later says how far the peer has got.
 */
export class RequestQueue {
  maxReadsOut = 0;
  /** The first `running` of these have started, and the rest wait. */
  private readonly posted = new Fifo<WorkRequest>();
  private running = 0;
  /** By id, for those that have started. */
  private readonly tickets: number[] = [];
  private readonly unanswered = new Fifo<WorkRequest>();
  /** One for each bind in `posted`. */
  private readonly bindings = new Fifo<Binding>();
  private appliedBindings = 0;
  /** How many of the running reads and atomics have had their answer. */
  private answers = 0;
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

  /** The oldest read or atomic that is yet to be answered. */
  get awaitedAnswer(): WorkRequest | undefined {
    return this.unanswered.length > 0 ? this.unanswered.at(0) : undefined;
  }

  post(request: WorkRequest, binding?: Binding): void {
    this.posted.push(request);
    while (this.tickets.length <= request.id) this.tickets.push(0);
    if (binding !== undefined) this.bindings.push(binding);
  }

  /** The request that may start now, if any. Binds need no link, and are done on the way. */
  next(): WorkRequest | undefined {
    if (!this.hasWaiting) return undefined;
    const request = this.posted.at(this.running);
    return this.unanswered.length === 0 && this.bindings.length === 0 ? request : this.vet();
  }

  private vet(): WorkRequest | undefined {
    while (this.hasWaiting) {
      const request = this.posted.at(this.running);
      const reads = this.unanswered.length;
      if (reads > 0) {
        if ((request.flags & WorkFlag.fence) !== 0) return undefined;
        if (reads >= this.maxReadsOut && isAnswered(request)) return undefined;
      }
      if (request.operation !== 'bind') return request;
      this.bindings.at(this.appliedBindings++).apply();
      this.start(request, this.lastTicket);
      this.retire();
    }
    return undefined;
  }

  /** Starts the request that `next` gave. */
  start(request: WorkRequest, ticket: number): void {
    this.running++;
    this.tickets[request.id] = this.lastTicket = ticket;
    if (request.operation !== 'send' && isAnswered(request)) this.unanswered.push(request);
  }

  /** Sends and writes up to this ticket are done, and the link has let go of their memory. */
  placed(ticket: number): void {
    this.placedTicket = ticket;
    this.retire();
  }

  /** The answer to `awaitedAnswer` is in place. */
  answered(): void {
    this.unanswered.shift();
    this.answers++;
    this.retire();
  }

  /** Fails the oldest running request whose ticket is not below this one. */
  failTicket(ticket: number, status: CompletionStatus): void {
    this.failFirst(status, ({ id }) => lead(this.tickets[id], ticket) >= 0);
  }

  failAwaited(status: CompletionStatus): void {
    this.failFirst(status, (request) => request === this.awaitedAnswer);
  }

  /** Fails the oldest running request whose memory has been detached. */
  failDetached(): void {
    this.failFirst('local-protection', (request) => !isAttached(request));
  }

  /** Forgets every request, and takes back the keys of binds that did not complete. */
  clear(): void {
    while (this.bindings.length > 0) this.bindings.shift().cancel();
    this.posted.clear();
    this.unanswered.clear();
    this.running = this.appliedBindings = this.answers = 0;
  }

  private failFirst(status: CompletionStatus, isCulprit: (request: WorkRequest) => boolean): void {
    const { posted, running, events } = this;
    let culprit = 0;
    while (culprit < running && !isCulprit(posted.at(culprit))) culprit++;
    if (culprit === running) return;
    for (let index = 0; index <= culprit; index++) {
      events.requestCompleted(posted.at(index).id, index < culprit ? 'flushed' : status);
    }
    this.clear();
  }

  private retire(): void {
    const { posted } = this;
    while (this.running > 0) {
      const request = posted.at(0);
      if (request.operation === 'send' || request.operation === 'write') {
        if (((this.tickets[request.id] - this.placedTicket) | 0) > 0) return;
      } else if (!this.retireOther(request)) return;
      posted.shift();
      this.running--;
      this.events.requestCompleted(request.id, 'success');
    }
  }

  private retireOther({ operation }: WorkRequest): boolean {
    if (operation === 'bind') {
      this.bindings.shift();
      this.appliedBindings--;
    } else if (this.answers === 0) return false;
    else this.answers--;
    return true;
  }
}
