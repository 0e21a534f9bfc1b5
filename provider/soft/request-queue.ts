import type { QueuePairEvents } from '../contract.js';
import type { CompletionStatus } from '../errors.js';
import { WorkFlag, type WorkRequest } from '../work.js';
import { isAttached } from './cursor.js';
import { Fifo } from '../../support/fifo.js';
import { lead } from './serial.js';
import type { Binding } from './window.js';

function isAnswered({ operation }: WorkRequest): boolean {
  return operation === 'read' || operation === 'fetch-add' || operation === 'compare-swap';
}

/**
 * Decides when each request may start, and completes them in order. The link numbers the requests
 * that it starts with rising 32-bit tickets, and later says how far the peer has got.
 */
export class RequestQueue {
  maxReadsOut = 0;
  private readonly waiting = new Fifo<WorkRequest>();
  private readonly running = new Fifo<WorkRequest>();
  /** One for each of `running`. */
  private readonly tickets = new Fifo<number>();
  private readonly unanswered = new Fifo<WorkRequest>();
  /** Of the binds in `running`, and then of those in `waiting`. */
  private readonly bindings = new Fifo<Binding>();
  private appliedBindings = 0;
  /** How many of the reads and atomics in `running` have had their answer. */
  private answers = 0;
  private lastTicket = 0;
  private placedTicket = 0;

  constructor(private readonly events: QueuePairEvents) {}

  get hasWaiting(): boolean {
    return this.waiting.length > 0;
  }

  /** The oldest read or atomic that is yet to be answered. */
  get awaitedAnswer(): WorkRequest | undefined {
    return this.unanswered.length > 0 ? this.unanswered.at(0) : undefined;
  }

  post(request: WorkRequest, binding?: Binding): void {
    this.waiting.push(request);
    if (binding !== undefined) this.bindings.push(binding);
  }

  /** The request that may start now, if any. Binds need no link, and are done on the way. */
  next(): WorkRequest | undefined {
    while (this.waiting.length > 0) {
      const request = this.waiting.at(0);
      const reads = this.unanswered.length;
      if (reads > 0) {
        if ((request.flags & WorkFlag.fence) !== 0) return undefined;
        if (reads >= this.maxReadsOut && isAnswered(request)) return undefined;
      }
      if (request.operation !== 'bind') return request;
      this.bindings.at(this.appliedBindings++).apply();
      this.start(this.lastTicket);
      this.retire();
    }
    return undefined;
  }

  /** Starts the request that `next` gave. */
  start(ticket: number): void {
    const request = this.waiting.shift();
    this.running.push(request);
    this.tickets.push((this.lastTicket = ticket));
    if (isAnswered(request)) this.unanswered.push(request);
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
    this.failFirst(status, (_, index) => lead(this.tickets.at(index), ticket) >= 0);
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
    for (const ring of [this.waiting, this.running, this.tickets, this.unanswered]) ring.clear();
    this.appliedBindings = this.answers = 0;
  }

  private failFirst(
    status: CompletionStatus,
    isCulprit: (request: WorkRequest, index: number) => boolean,
  ): void {
    const { running, events } = this;
    let culprit = 0;
    while (culprit < running.length && !isCulprit(running.at(culprit), culprit)) culprit++;
    if (culprit === running.length) return;
    for (let index = 0; index <= culprit; index++) {
      events.requestCompleted(running.at(index).id, index < culprit ? 'flushed' : status);
    }
    this.clear();
  }

  private retire(): void {
    const { running, tickets } = this;
    while (running.length > 0) {
      const request = running.at(0);
      if (isAnswered(request)) {
        if (this.answers === 0) return;
        this.answers--;
      } else if (request.operation === 'bind') {
        this.bindings.shift();
        this.appliedBindings--;
      } else if (lead(tickets.at(0), this.placedTicket) > 0) {
        return;
      }
      running.shift();
      tickets.shift();
      this.events.requestCompleted(request.id, 'success');
    }
  }
}
