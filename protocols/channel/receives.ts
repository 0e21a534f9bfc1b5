/** Readers that take one message each. */
import { DatError, type WaitOptions } from '../../dat/index.js';
import { checkWait, handled, Pending } from '../../runtime/pending.js';
import { captureContext } from '../../runtime/streams.js';
import { checkOptions } from '../../support/arguments.js';
import type { Loan } from './packet-reader.js';
import { type Message, type PlacementOptions, type Placer, Reader } from './reader.js';
import type { Session } from './session.js';

export interface ReceiveOptions extends Omit<PlacementOptions, 'into'>, WaitOptions {
  /** Where to put the message. If it does not fit, the receive fails and the message is kept. */
  readonly into?: ArrayBufferView | Placer;
}

const KNOWN = ['into', 'headSize', 'borrow', 'timeout', 'signal'] as const;
const NO_OPTIONS: ReceiveOptions = {};

abstract class Single<T> extends Reader {
  /** A message that is there already needs none. */
  pending: Pending<T> | undefined = undefined;
  private outcome: T | undefined = undefined;

  constructor(
    private readonly session: Session,
    options: ReceiveOptions,
  ) {
    super(options);
  }

  start(): Promise<T> {
    this.session.inbox.wait(this);
    return this.outcome === undefined ? this.waiting().wanted() : Promise.resolve(this.outcome);
  }

  waiting(): Pending<T> {
    // With `into` the peer can fail it, by sending a message that does not fit.
    return (this.pending ??= new Pending(false, this.into !== undefined));
  }

  fail(error: unknown): void {
    this.waiting().reject(error as DatError);
  }

  /** The promise that is about to tell the application of the end. */
  protected ending(): Pending<T> {
    const pending = this.waiting();
    // This wakes the engine, whose yields keep a loop of such calls from starving the event loop.
    void pending.wanted();
    pending.beforeHandlers(() => this.session.outbox.revealRefusal());
    return pending;
  }

  protected accept(outcome: T, cost: number, loan: Loan | undefined): void {
    if (loan !== undefined) this.session.inbox.keep(loan);
    if (this.pending === undefined) this.outcome = outcome;
    else this.pending.resolve(outcome);
    this.session.inbox.credit.give(cost);
  }
}

class Receive extends Single<Message> {
  take(message: Message, cost: number, loan: Loan | undefined): void {
    this.accept(message, cost, loan);
  }

  end(error: DatError | undefined): void {
    this.ending().rejectHandled(
      error ?? ended('No more messages will come: the channel has ended'),
    );
  }
}

class Step extends Single<IteratorResult<Message, undefined>> {
  take(value: Message, cost: number, loan: Loan | undefined): void {
    this.accept({ value, done: false }, cost, loan);
  }

  end(error: DatError | undefined): void {
    if (error === undefined) this.ending().resolve({ value: undefined, done: true });
    else this.ending().rejectHandled(error);
  }
}

export function ended(message: string): DatError {
  return new DatError('DAT_CONNECTION_EVENT_DISCONNECTED', message, { reason: 'disconnected' });
}

function inCallerContext(placer: Placer): Placer {
  const context = captureContext();
  return (head, length) => context.runInAsyncScope(placer, undefined, head, length);
}

export function receive(session: Session, options = NO_OPTIONS): Promise<Message> {
  const { inbox } = session;
  if (options !== NO_OPTIONS) {
    checkOptions('receive', options, KNOWN);
    const { into, headSize, borrow, timeout, signal } = options;
    const placer = typeof into === 'function' ? inCallerContext(into) : into;
    options = { into: placer, headSize, borrow, timeout, signal };
    checkWait('The receive', options);
  }
  const reader = new Receive(session, options);
  if (options.timeout === undefined && options.signal === undefined) return reader.start();
  inbox.checkFree();
  const pending = (reader.pending = Pending.watched(false));
  pending.limit('The receive', options, (error) => {
    if (!inbox.cancel(reader)) {
      // Its message is on its way into its memory, so the outcome must stay within reach.
      reader.pending = new Pending(false);
      Object.assign(error, { completion: handled(reader.pending.promise) });
    }
    pending.rejectExpired(error, session.breakWith);
  });
  return reader.start();
}

export function nextStep(session: Session): Promise<IteratorResult<Message, undefined>> {
  return new Step(session, NO_OPTIONS).start();
}
