/**
 * The reader behind `consume` and `messages$`.
 *
 * It is not a `QueueStream`, which takes finished events from a queue. A consumer chooses a
 * message's buffer before the message has arrived, and stops delivery while `concurrency` handlers
 * are unfinished.
 */
import { Observable, type Subscriber } from 'rxjs';
import type { DatError } from '../../dat/index.js';
import { captureContext } from '../../runtime/streams.js';
import { checkInteger, invalidParameter, readOptions } from '../../support/arguments.js';
import type { BorrowedBuffer } from '../messaging/index.js';
import type { Inbox } from './inbox.js';
import {
  checkPlacement,
  type Message,
  type Placement,
  type PlacementOptions,
  type Subscription,
} from './reader.js';

export interface ConsumeOptions extends PlacementOptions {
  /** How many calls of the handler may be unfinished at once; 1 by default. */
  readonly concurrency?: number;
  /** Calls the handler with an array of the messages that have arrived, up to this many. */
  readonly batch?: number;
}

type Handler = (input: never) => unknown;

const CONSUME_OPTIONS = ['concurrency', 'batch', 'into', 'headSize', 'borrow'] as const;
/** More messages than any window holds, and still a small integer to V8. */
const UNLIMITED = 2 ** 29;

const isThenable = (value: unknown): value is PromiseLike<unknown> =>
  typeof (value as PromiseLike<unknown> | undefined)?.then === 'function';

/** One subscription: calls the handler, and returns credit as each call finishes. */
class Consumer implements Subscription {
  readonly placement: Placement;
  readonly context = captureContext();
  capacity = 0;
  isCancelled = false;
  subscriber!: Subscriber<unknown>;
  private readonly concurrency: number;
  private readonly batchSize: number | undefined;
  /** Calls of the handler that have returned a promise, and not finished. */
  private active = 0;
  /** The messages of the batch that is being gathered. */
  private messages: Message[] = [];
  /** The channel's buffers that those messages lie in, with `borrow`. */
  private borrowedBuffers: BorrowedBuffer[] = [];
  /** The credit to return for those messages. */
  private cost = 0;

  constructor(
    private readonly inbox: Inbox,
    private readonly handler: Handler,
    options: ConsumeOptions,
  ) {
    const { concurrency = 1, batch, into, headSize, borrow } = options;
    this.placement = checkPlacement(into, headSize, borrow);
    if (typeof handler !== 'function') throw invalidParameter('handler', 'a function', handler);
    if (typeof into === 'object') throw invalidParameter('into', 'a function here', into);
    this.concurrency =
      concurrency === Infinity ? UNLIMITED : checkInteger('concurrency', concurrency, 1, UNLIMITED);
    this.batchSize = batch === undefined ? batch : checkInteger('batch', batch, 1, UNLIMITED);
    this.updateCapacity();
  }

  take(message: Message, cost: number, borrowed: BorrowedBuffer | undefined): void {
    if (this.batchSize === undefined) {
      this.call(message, cost, borrowed);
      return;
    }
    this.messages.push(message);
    this.cost += cost;
    if (borrowed !== undefined) this.borrowedBuffers.push(borrowed);
    if (this.messages.length === this.batchSize) this.flushBatch();
    else this.updateCapacity();
  }

  flushBatch(): void {
    if (this.messages.length === 0) return;
    const { messages, cost, borrowedBuffers } = this;
    this.messages = [];
    this.borrowedBuffers = [];
    this.cost = 0;
    this.call(messages, cost, {
      release: () => borrowedBuffers.forEach((borrowed) => borrowed.release()),
    });
    this.updateCapacity();
  }

  /** Ends the subscription, unless handlers are unfinished. The inbox retries as each finishes. */
  end(error: DatError | undefined): void {
    if (this.active > 0) return;
    this.inbox.detach(this);
    if (error === undefined) this.subscriber.complete();
    else this.subscriber.error(error);
  }

  fail(error: unknown): void {
    this.flushBatch();
    this.subscriber.error(error);
  }

  /** Fails the subscription. It leaves the inbox first, so that `error` can subscribe again. */
  private handlerFailed(error: unknown): void {
    this.inbox.detach(this);
    this.subscriber.error(error);
  }

  private updateCapacity(): void {
    const capacity =
      (this.concurrency - this.active) * (this.batchSize ?? 1) - this.messages.length;
    this.capacity = Math.min(capacity, UNLIMITED);
  }

  private call(
    input: Message | Message[],
    cost: number,
    borrowed: BorrowedBuffer | undefined,
  ): void {
    try {
      const result = this.handler(input as never);
      if (isThenable(result)) {
        this.awaitResult(result, cost, borrowed);
        return;
      }
      this.subscriber.next(result);
    } catch (error) {
      this.handlerFailed(error);
    }
    borrowed?.release();
    this.inbox.credit.give(cost);
  }

  private awaitResult(
    result: PromiseLike<unknown>,
    cost: number,
    borrowed: BorrowedBuffer | undefined,
  ): void {
    const finish = (): void => {
      this.active--;
      this.updateCapacity();
      borrowed?.release();
      this.inbox.credit.give(cost);
      this.inbox.deliver();
    };
    this.active++;
    this.updateCapacity();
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
}

export function consume(
  inbox: Inbox,
  handler: Handler,
  given: ConsumeOptions,
): Observable<unknown> {
  const options = readOptions('consume', given, CONSUME_OPTIONS);
  // The constructor checks the arguments, so bad ones throw here and not at each subscription.
  new Consumer(inbox, handler, options);
  return new Observable((subscriber) => {
    const consumer = new Consumer(inbox, handler, options);
    consumer.subscriber = subscriber;
    inbox.attach(consumer);
    return () => inbox.detach(consumer);
  });
}
