/** The readers behind `receive()` and `for await`, which take one message each. */
import type { DatError, WaitOptions } from '../../dat/index.js';
import { engine } from '../../runtime/engine.js';
import { checkWait, Pending, WAIT_OPTIONS } from '../../runtime/pending.js';
import { captureContext } from '../../runtime/streams.js';
import { checkOptions } from '../../support/arguments.js';
import { disconnectedError } from './errors.js';
import type { Loan } from './packet-reader.js';
import { type Message, type PlacementOptions, type Placer, Reader } from './reader.js';
import type { Session } from './session.js';

export interface ReceiveOptions extends Omit<PlacementOptions, 'into'>, WaitOptions {
  /** Where to put the message. If it does not fit, the receive fails and the message is kept. */
  readonly into?: ArrayBufferView | Placer;
}

const RECEIVE_OPTIONS = ['into', 'headSize', 'borrow', ...WAIT_OPTIONS] as const;
const NO_OPTIONS: ReceiveOptions = {};

abstract class PostedReceive<T> extends Reader {
  /** Created lazily: a receive that completes at once can store its message in `result` instead. */
  pending: Pending<T> | undefined = undefined;
  private result: T | undefined = undefined;

  constructor(
    private readonly session: Session,
    options: ReceiveOptions,
  ) {
    super(options);
  }

  post(): Promise<T> {
    this.session.inbox.wait(this);
    return this.result === undefined ? this.wait(this.getPending()) : Promise.resolve(this.result);
  }

  /** Returns the promise of a receive that must wait, and wakes the engine to poll for it. */
  protected abstract wait(pending: Pending<T>): Promise<T>;

  private getPending(): Pending<T> {
    // With `into`, the peer can fail the receive by sending a message that does not fit. The
    // promise is then watched, so that an unhandled rejection does not end the process.
    return (this.pending ??= new Pending(false, this.into !== undefined));
  }

  fail(error: unknown): void {
    this.getPending().reject(error as DatError);
  }

  /** Returns the promise that reports the end of the messages. The caller settles it at once. */
  protected pendingForEnd(): Pending<T> {
    const pending = this.getPending();
    // This wakes the engine, whose yields keep a loop of such calls from starving the event loop.
    void pending.wanted();
    pending.beforeHandlers(() => this.session.outbox.markSendErrorReported());
    return pending;
  }

  protected complete(result: T, cost: number, loan: Loan | undefined): void {
    if (loan !== undefined) this.session.inbox.keep(loan);
    if (this.pending === undefined) this.result = result;
    else this.pending.resolve(result);
    this.session.inbox.credit.give(cost);
  }
}

class MessageReceive extends PostedReceive<Message> {
  protected wait(pending: Pending<Message>): Promise<Message> {
    return pending.wanted();
  }

  take(message: Message, cost: number, loan: Loan | undefined): void {
    this.complete(message, cost, loan);
  }

  end(error: DatError | undefined): void {
    this.pendingForEnd().rejectHandled(
      error ?? disconnectedError('No more messages will come: the channel has ended'),
    );
  }
}

type Iteration = IteratorResult<Message, undefined>;

class IteratorReceive extends PostedReceive<Iteration> {
  /**
   * Avoids `pending.wanted()`, so that `for await` on an `unref()`ed channel lets the process end.
   */
  protected wait(pending: Pending<Iteration>): Promise<Iteration> {
    engine.wake();
    return pending.promise;
  }

  take(value: Message, cost: number, loan: Loan | undefined): void {
    this.complete({ value, done: false }, cost, loan);
  }

  end(error: DatError | undefined): void {
    if (error === undefined) this.pendingForEnd().resolve({ value: undefined, done: true });
    else this.pendingForEnd().rejectHandled(error);
  }
}

function inCallerContext(placer: Placer): Placer {
  const context = captureContext();
  return (head, length) => context.runInAsyncScope(placer, undefined, head, length);
}

export function receive(session: Session, options = NO_OPTIONS): Promise<Message> {
  const { inbox } = session;
  if (options !== NO_OPTIONS) {
    checkOptions('receive', options, RECEIVE_OPTIONS);
    const { into, headSize, borrow, timeout, signal } = options;
    const placer = typeof into === 'function' ? inCallerContext(into) : into;
    options = { into: placer, headSize, borrow, timeout, signal };
    checkWait('The receive', options);
  }
  const reader = new MessageReceive(session, options);
  if (options.timeout === undefined && options.signal === undefined) return reader.post();
  inbox.checkNoSubscriber();
  const pending = (reader.pending = Pending.watched(false));
  pending.limit('The receive', options, (error) => {
    if (inbox.cancel(reader)) pending.rejectExpired(error, session.breakWith);
    else reader.pending = pending.rejectInFlight(error, session.breakWith);
  });
  return reader.post();
}

/** One step of `for await`. */
export function receiveNext(session: Session): Promise<Iteration> {
  return new IteratorReceive(session, NO_OPTIONS).post();
}
