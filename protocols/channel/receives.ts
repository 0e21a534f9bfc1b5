/** The readers behind `receive()` and `for await`, which take one message each. */
import type { DatError, WaitOptions } from '../../dat/index.js';
import { engine } from '../../runtime/engine.js';
import { checkWait, Pending, WAIT_OPTIONS } from '../../runtime/pending.js';
import { captureContext } from '../../runtime/streams.js';
import { checkOptions } from '../../support/arguments.js';
import { disconnectedError } from '../../support/errors.js';
import { type BorrowedBuffer } from '../messaging/index.js';
import type { Inbox } from './inbox.js';
import {
  checkPlacement,
  KEEP,
  type Message,
  type Placement,
  type PlacementOptions,
  type Placer,
  type Reader,
} from './reader.js';

export interface ReceiveOptions extends Omit<PlacementOptions, 'into'>, WaitOptions {
  /** Where to put the message. If it does not fit, the receive fails and the message is kept. */
  readonly into?: ArrayBufferView | Placer;
}

const RECEIVE_OPTIONS = ['into', 'headSize', 'borrow', ...WAIT_OPTIONS] as const;

type Iteration = IteratorResult<Message, undefined>;

/** One call of `receive()` or, with `isIteration`, one step of `for await`. */
class PostedReceive implements Reader {
  readonly capacity = 1;
  isCancelled = false;

  constructor(
    private readonly inbox: Inbox,
    readonly placement: Placement,
    private readonly isIteration: boolean,
    public pending: Pending<Message | Iteration>,
  ) {}

  take(message: Message, cost: number, borrowed: BorrowedBuffer | undefined): void {
    if (borrowed !== undefined) this.inbox.keep(borrowed);
    this.pending.resolve(this.isIteration ? { value: message, done: false } : message);
    this.inbox.credit.give(cost);
  }

  end(error: DatError | undefined): void {
    const { pending } = this;
    // This wakes the engine, whose yields keep a loop of such calls from starving the event loop.
    void pending.wanted();
    pending.beforeHandlers(() => this.inbox.session.sendQueue.markSendErrorReported());
    if (error !== undefined) pending.rejectHandled(error);
    else if (this.isIteration) pending.resolve({ value: undefined, done: true });
    else
      pending.rejectHandled(disconnectedError('No more messages will come: the channel has ended'));
  }

  fail(error: unknown): void {
    this.pending.reject(error as DatError);
  }
}

function inCallerContext(placer: Placer): Placer {
  const context = captureContext();
  return (head, length) => context.runInAsyncScope(placer, undefined, head, length);
}

export function receive(inbox: Inbox, options: ReceiveOptions | undefined): Promise<Message> {
  if (options !== undefined) return receiveWith(inbox, options);
  const data = inbox.takeEager();
  if (data === undefined)
    return post(inbox, new PostedReceive(inbox, KEEP, false, new Pending(false)));
  return engine.countImmediateCall() ? Promise.resolve({ data }) : engine.resolved({ data });
}

function receiveWith(inbox: Inbox, options: ReceiveOptions): Promise<Message> {
  checkOptions('receive', options, RECEIVE_OPTIONS);
  const { into, headSize, borrow, timeout, signal } = options;
  const limits = { timeout, signal };
  checkWait('The receive', limits);
  const placer = typeof into === 'function' ? inCallerContext(into) : into;
  const placement = checkPlacement(placer, headSize, borrow);
  const isLimited = timeout !== undefined || signal !== undefined;
  // With `into`, the peer can fail the receive by sending a message that does not fit. The promise
  // is then watched, so that an unhandled rejection does not end the process.
  const pending = new Pending<Message | Iteration>(false, isLimited || into !== undefined);
  const reader = new PostedReceive(inbox, placement, false, pending);
  inbox.checkNoSubscriber();
  if (isLimited) {
    const { breakWith } = inbox.session;
    pending.limit('The receive', limits, (error) => {
      if (inbox.cancel(reader)) pending.rejectExpired(error, breakWith);
      else reader.pending = pending.rejectInFlight(error, breakWith);
    });
  }
  return post(inbox, reader);
}

function post(inbox: Inbox, reader: PostedReceive): Promise<Message> {
  const { pending } = reader;
  inbox.wait(reader);
  return pending.wanted() as Promise<Message>;
}

/** One step of `for await`. It does not keep the process alive, so that `unref()` works. */
export function receiveNext(inbox: Inbox): Promise<Iteration> {
  const data = inbox.takeEager();
  if (data !== undefined) {
    if (engine.countImmediateCall()) return Promise.resolve({ value: { data }, done: false });
    return engine.resolved({ value: { data }, done: false });
  }
  const pending = new Pending<Message | Iteration>(false);
  inbox.wait(new PostedReceive(inbox, KEEP, true, pending));
  engine.wake();
  return pending.promise as Promise<Iteration>;
}
