/** A port's requests, from the queue to their reply: matched by transaction id, and tried again. */
import { randomInt } from 'node:crypto';
import { Umad } from '../ffi/rdma/umad.js';
import { peerError } from '../runtime/peer-errors.js';
import { Timer } from '../runtime/timers.js';
import { warnOfUnhandled } from '../runtime/unhandled.js';
import { DatError, toDatError } from '../support/errors.js';
import { isReply, type Mad } from './wire.js';

/** Subnet management has no flow control, and a switch drops what it has no room for. */
const MAX_IN_FLIGHT = 4;
const MAX_WAITING = 4096;
/** How long after a try's timeout we stop waiting for the kernel to report it. */
const GRACE = 50;

export interface Exchange {
  /** For messages, such as "ask LID 3 for NodeInfo". */
  readonly action: string;
  readonly managementClass: number;
  readonly timeout: number;
  readonly retries: number;
  readonly signal: AbortSignal | undefined;
  transmit(transactionId: number): void;
}

interface Transaction extends Exchange {
  id: number;
  tries: number;
  timer?: Timer;
  /** Whether the reply to the last try said to come back later. */
  busy?: boolean;
  resolve(reply: Mad): void;
  reject(error: DatError): void;
}

/** A failure that another node can cause, by its reply or its silence. It ends no process. */
export const nodeError = (code: DatError['code'], message: string): DatError =>
  peerError(new DatError(code, message), warnOfUnhandled);

const aborted = ({ action, signal }: Exchange): DatError =>
  new DatError('DAT_ABORT', `Could not ${action}: it was aborted`, { cause: signal?.reason });

export class Transactions {
  private readonly waiting = new Set<Transaction>();
  private readonly inFlight = new Map<number, Transaction>();
  /** One listener for each signal: Node warns past ten. */
  private readonly signals = new Map<AbortSignal, { users: number; abort: () => void }>();
  private lastId = randomInt(2 ** 32);

  /** `read` delivers whatever has arrived. */
  constructor(private readonly read: () => void) {}

  /** Throws if the request is refused. */
  start(exchange: Exchange): Promise<Mad> {
    if (exchange.signal?.aborted) throw aborted(exchange);
    if (this.waiting.size >= MAX_WAITING) {
      const message = `Could not ${exchange.action}: ${MAX_WAITING} requests are waiting already`;
      throw nodeError('DAT_INSUFFICIENT_RESOURCES', `${message}; await some first`);
    }
    return new Promise((resolve, reject) => {
      this.waiting.add({ ...exchange, id: -1, tries: 0, resolve, reject });
      if (exchange.signal !== undefined) this.watch(exchange.signal);
      this.admit();
    });
  }

  nextId(): number {
    return (this.lastId = (this.lastId + 1) >>> 0);
  }

  replied(reply: Mad): void {
    const transaction = this.find(reply);
    if (transaction === undefined) return;
    if (reply.status & Umad.UMAD_STATUS_BUSY && transaction.tries <= transaction.retries) {
      // The rest of this try's time is the pause before the next.
      transaction.busy = true;
      return;
    }
    this.forget(transaction);
    transaction.resolve(reply);
    this.admit();
  }

  /** The kernel has given up waiting for the reply to this datagram. */
  returned(request: Mad): void {
    const transaction = isReply(request.method) ? undefined : this.find(request);
    if (transaction === undefined) return;
    this.attempt(transaction);
    this.admit();
  }

  failAll(errorOf: (action: string) => DatError): void {
    for (const transaction of this.all()) this.fail(transaction, errorOf(transaction.action));
  }

  private all(): Transaction[] {
    return [...this.inFlight.values(), ...this.waiting];
  }

  /** The kernel keeps the upper half of the id for itself. */
  private find({ transactionId, managementClass }: Mad): Transaction | undefined {
    const transaction = this.inFlight.get(Number(BigInt.asUintN(32, transactionId)));
    return transaction?.managementClass === managementClass ? transaction : undefined;
  }

  private admit(): void {
    for (const transaction of this.waiting) {
      if (this.inFlight.size >= MAX_IN_FLIGHT) return;
      this.waiting.delete(transaction);
      this.renumber(transaction);
      this.attempt(transaction);
    }
  }

  private renumber(transaction: Transaction): void {
    this.inFlight.delete(transaction.id);
    transaction.id = this.nextId();
    this.inFlight.set(transaction.id, transaction);
  }

  private attempt(transaction: Transaction): void {
    const { action, timeout, retries, tries } = transaction;
    if (tries > retries) {
      const effort = `${tries} ${tries === 1 ? 'try' : 'tries'} of ${timeout} ms`;
      const message = `Could not ${action}: no reply came in ${effort}`;
      this.fail(transaction, nodeError('DAT_TIMEOUT_EXPIRED', message));
      return;
    }
    transaction.tries++;
    transaction.busy = false;
    transaction.timer?.cancel();
    // The timer is also what keeps the process alive.
    transaction.timer = Timer.after(timeout + GRACE, () => this.overdue(transaction));
    try {
      transaction.transmit(transaction.id);
    } catch (error) {
      this.fail(transaction, toDatError(action, error));
    }
  }

  private overdue(transaction: Transaction): void {
    const { tries } = transaction;
    // The thread may have been too busy to notice the reply.
    this.read();
    if (!this.inFlight.has(transaction.id) || transaction.tries !== tries) return;
    // The kernel refuses an id that it is still waiting on.
    if (!transaction.busy) this.renumber(transaction);
    this.attempt(transaction);
    this.admit();
  }

  private watch(signal: AbortSignal): void {
    const abort = (): void => {
      for (const each of this.all()) if (each.signal === signal) this.fail(each, aborted(each));
      this.admit();
    };
    const watch = this.signals.get(signal) ?? { users: 0, abort };
    if (watch.users++ === 0) signal.addEventListener('abort', abort);
    this.signals.set(signal, watch);
  }

  private unwatch(signal: AbortSignal): void {
    const watch = this.signals.get(signal);
    if (watch === undefined || --watch.users > 0) return;
    signal.removeEventListener('abort', watch.abort);
    this.signals.delete(signal);
  }

  private fail(transaction: Transaction, error: DatError): void {
    this.forget(transaction);
    transaction.reject(error);
  }

  private forget(transaction: Transaction): void {
    transaction.timer?.cancel();
    this.waiting.delete(transaction);
    this.inFlight.delete(transaction.id);
    if (transaction.signal !== undefined) this.unwatch(transaction.signal);
  }
}
