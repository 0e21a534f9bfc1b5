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
  pending = new Pending<T>(false);

  constructor(
    private readonly inbox: Inbox,
    options: ReceiveOptions,
  ) {
    super(options);
  }

  protected accept(outcome: T, cost: number, loan: Loan | undefined): void {
    if (loan !== undefined) this.inbox.keep(loan);
    this.pending.resolve(outcome);
    this.inbox.credit.give(cost);
  }

  fail(error: unknown): void {
    this.pending.reject(error as DatError);
  }
}

class Receive extends Single<Message> {
  take(message: Message, cost: number, loan: Loan | undefined): void {
    this.accept(message, cost, loan);
  }

  end(error: DatError | undefined): void {
    this.pending.rejectHandled(error ?? ended('No more messages will come: the channel has ended'));
  }
}

class Step extends Single<IteratorResult<Message, undefined>> {
  take(value: Message, cost: number, loan: Loan | undefined): void {
    this.accept({ value, done: false }, cost, loan);
  }

  end(error: DatError | undefined): void {
    if (error === undefined) this.pending.resolve({ value: undefined, done: true });
    else this.pending.rejectHandled(error);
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
  const { pending } = reader;
  if (options.timeout === undefined && options.signal === undefined) {
    inbox.wait(reader);
    return pending.wanted();
  }
  inbox.checkFree();
  pending.limit('The receive', options, (error) => {
    if (!inbox.cancel(reader)) {
      // Its message is on its way into its memory, so the outcome must stay within reach.
      reader.pending = new Pending(false);
      Object.assign(error, { completion: handled(reader.pending.promise) });
    }
    pending.reject(error);
  });
  inbox.wait(reader);
  return pending.wanted();
}

export function nextStep(inbox: Inbox): Promise<IteratorResult<Message, undefined>> {
  const reader = new Step(inbox, NO_OPTIONS);
  inbox.wait(reader);
  return reader.pending.wanted();
}
