/** The reader behind `consume` and `messages$`. */
import { Observable, type Subscriber } from 'rxjs';
import type { DatError } from '../../dat/index.js';
import { captureContext } from '../../runtime/streams.js';
import { nextMicrotask, nextTurn } from '../../runtime/timers.js';
import { checkInteger, invalidParameter, readOptions } from '../../support/arguments.js';
import type { Inbox } from './inbox.js';
import type { Loan } from './packet-reader.js';
import { type Message, type PlacementOptions, Reader, type SmallHandler } from './reader.js';

export interface ConsumeOptions extends PlacementOptions {
  /** How many calls of the handler may be unfinished at once; 1 by default. */
  readonly concurrency?: number;
  /** Gives the handler an array of the messages that are there, up to this many. */
  readonly batch?: number;
}

type Handler = (input: never) => unknown;

const KNOWN = ['concurrency', 'batch', 'into', 'headSize', 'borrow'] as const;
/** More than any window holds. */
const UNLIMITED = 2 ** 29;

const isThenable = (value: unknown): value is PromiseLike<unknown> =>
  typeof (value as PromiseLike<unknown> | undefined)?.then === 'function';

class Consumer extends Reader {
  subscriber!: Subscriber<unknown>;
  private readonly concurrency: number;
  private readonly batchSize: number | undefined;
  private active = 0;
  /** The batch that is being gathered. */
  private messages: Message[] = [];
  private loans: Loan[] = [];
  private cost = 0;

  constructor(
    private readonly inbox: Inbox,
    private readonly handler: Handler,
    options: ConsumeOptions,
    onSmall: SmallHandler | undefined,
  ) {
    super(options);
    const { concurrency = 1, batch, into } = options;
    if (typeof handler !== 'function') throw invalidParameter('handler', 'a function', handler);
    if (typeof into === 'object') throw invalidParameter('into', 'a function here', into);
    this.concurrency =
      concurrency === Infinity ? UNLIMITED : checkInteger('concurrency', concurrency, 1, UNLIMITED);
    this.batchSize = batch === undefined ? batch : checkInteger('batch', batch, 1, UNLIMITED);
    this.onSmall = onSmall && this.guard(onSmall);
    this.measureRoom();
  }

  take(message: Message, cost: number, loan: Loan | undefined): void {
    if (this.batchSize === undefined) {
      this.call(message, cost, loan);
      return;
    }
    this.messages.push(message);
    this.cost += cost;
    if (loan !== undefined) this.loans.push(loan);
    if (this.messages.length === this.batchSize) this.pause();
    else this.measureRoom();
  }

  override pause(): void {
    if (this.messages.length === 0) return;
    const { messages, cost, loans } = this;
    this.messages = [];
    this.loans = [];
    this.cost = 0;
    this.call(messages, cost, { release: () => loans.forEach((loan) => loan.release()) });
    this.measureRoom();
  }

  /** The results of handlers that are still running come first. */
  end(error: DatError | undefined): void {
    if (this.active > 0) return;
    this.inbox.detach(this);
    if (error === undefined) this.subscriber.complete();
    else this.subscriber.error(error);
  }

  fail(error: unknown): void {
    this.pause();
    this.subscriber.error(error);
  }

  /** Detaches first, so that the error handler can subscribe again. */
  private handlerFailed(error: unknown): void {
    this.inbox.detach(this);
    this.subscriber.error(error);
  }

  private measureRoom(): void {
    const room = (this.concurrency - this.active) * (this.batchSize ?? 1) - this.messages.length;
    this.room = Math.min(room, UNLIMITED);
  }

  private call(input: Message | Message[], cost: number, loan: Loan | undefined): void {
    try {
      const result = this.handler(input as never);
      if (isThenable(result)) {
        this.await(result, cost, loan);
        return;
      }
      this.subscriber.next(result);
    } catch (error) {
      this.handlerFailed(error);
    }
    loan?.release();
    this.inbox.credit.give(cost);
  }

  private await(result: PromiseLike<unknown>, cost: number, loan: Loan | undefined): void {
    const finish = (): void => {
      this.active--;
      this.measureRoom();
      loan?.release();
      this.inbox.credit.give(cost);
      this.inbox.pump();
    };
    this.active++;
    this.measureRoom();
    Promise.resolve(result).then(
      (value) => {
        this.subscriber.next(value);
        finish();
      },
      (error: unknown) => {
        this.handlerFailed(error);
        finish();
      },
    );
  }

  private guard(onSmall: SmallHandler): SmallHandler {
    return (view, at, length) => {
      try {
        onSmall(view, at, length);
      } catch (error) {
        this.handlerFailed(error);
      }
    };
  }
}

export function consume(
  inbox: Inbox,
  handler: Handler,
  given: ConsumeOptions,
  onSmall?: SmallHandler,
): Observable<unknown> {
  const options = readOptions('consume', given, KNOWN);
  // Bad arguments are reported now, not to each subscriber.
  new Consumer(inbox, handler, options, onSmall);
  return new Observable((subscriber) => {
    const consumer = new Consumer(inbox, handler, options, onSmall);
    consumer.subscriber = subscriber;
    if (onSmall === undefined) consumer.context = captureContext();
    inbox.attach(consumer);
    // Otherwise `retry()` or `repeat()` on an ended channel would starve the event loop.
    const later = inbox.hasEndedStream ? nextTurn : nextMicrotask;
    later(() => inbox.pump());
    return () => inbox.detach(consumer);
  });
}
