/** Readers that take one message each. */
import { DatError, type WaitOptions } from '../../dat/index.js';
import { checkOptions, checkWait, handled, Pending } from '../../dat/support.js';
import type { Inbox } from './inbox.js';
import type { Loan } from './packet-reader.js';
import { type Message, type PlacementOptions, type Placer, Reader } from './reader.js';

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
    private readonly inbox: Inbox,
    options: ReceiveOptions,
  ) {
    super(options);
  }

  start(): Promise<T> {
    this.inbox.wait(this);
    return this.outcome === undefined ? this.waiting().wanted() : Promise.resolve(this.outcome);
  }

  waiting(): Pending<T> {
    return (this.pending ??= new Pending(false));
  }

  fail(error: unknown): void {
    this.waiting().reject(error as DatError);
  }

  protected accept(outcome: T, cost: number, loan: Loan | undefined): void {
    if (loan !== undefined) this.inbox.keep(loan);
    if (this.pending === undefined) this.outcome = outcome;
    else this.pending.resolve(outcome);
    this.inbox.credit.give(cost);
  }
}

class Receive extends Single<Message> {
  take(message: Message, cost: number, loan: Loan | undefined): void {
    this.accept(message, cost, loan);
  }

  end(error: DatError | undefined): void {
    this.waiting().rejectHandled(
      error ?? ended('No more messages will come: the channel has ended'),
    );
  }
}

class Step extends Single<IteratorResult<Message, undefined>> {
  take(value: Message, cost: number, loan: Loan | undefined): void {
    this.accept({ value, done: false }, cost, loan);
  }

  end(error: DatError | undefined): void {
    if (error === undefined) this.waiting().resolve({ value: undefined, done: true });
    else this.waiting().rejectHandled(error);
  }
}

export function ended(message: string): DatError {
  return new DatError('DAT_CONNECTION_EVENT_DISCONNECTED', message, { reason: 'disconnected' });
}

export function receive(inbox: Inbox, options = NO_OPTIONS): Promise<Message> {
  if (options !== NO_OPTIONS) {
    checkOptions('receive', options, KNOWN);
    checkWait('The receive', options);
  }
  const reader = new Receive(inbox, options);
  if (options.timeout === undefined && options.signal === undefined) return reader.start();
  inbox.checkFree();
  const pending = reader.waiting();
  pending.limit('The receive', options, (error) => {
    if (!inbox.cancel(reader)) {
      // Its message is on its way into its memory, so the outcome must stay within reach.
      reader.pending = new Pending(false);
      Object.assign(error, { completion: handled(reader.pending.promise) });
    }
    pending.reject(error);
  });
  return reader.start();
}

export function nextStep(inbox: Inbox): Promise<IteratorResult<Message, undefined>> {
  return new Step(inbox, NO_OPTIONS).start();
}
