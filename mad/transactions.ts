/**
 * A port's outgoing requests: queued, sent, matched to replies by transaction id, and retried.
 *
 *     start() -> waiting -> in flight, 4 at most -> reply, or last try timed out
 *                             ^            |
 *                             +-- retry ---+  the kernel's timeout, a busy reply, or our deadline
 */
import { randomInt } from 'node:crypto';
import { Umad } from '../ffi/rdma/umad.js';
import { Deadline } from '../runtime/deadline.js';
import { markPeerError } from '../runtime/peer-errors.js';
import { Pending } from '../runtime/pending.js';
import { warnOfUnhandled } from '../runtime/unhandled.js';
import { DatError, toDatError } from '../support/errors.js';
import { isReply, type Mad } from './wire.js';

/** Kept small: subnet management has no flow control, and a switch drops excess requests. */
const MAX_IN_FLIGHT = 4;
const MAX_WAITING = 4096;
/** How long after a try's timeout our own deadline fires, if the kernel has not reported it. */
const GRACE_MS = 50;

export interface TransactionOptions {
  /** What the request does, for error messages: "ask LID 3 for NodeInfo". */
  readonly action: string;
  readonly managementClass: number;
  readonly timeout: number;
  readonly retries: number;
  readonly signal: AbortSignal | undefined;
  transmit(transactionId: number): void;
}

interface Transaction extends TransactionOptions {
  readonly reply: Pending<Mad>;
  id: number;
  tries: number;
  deadline?: Deadline;
  /** Whether the current try was answered with the busy status. */
  wasBusy?: boolean;
}

/**
 * Returns an error that a remote node caused, by its reply or its silence. If the application does
 * not handle the error, it becomes a process warning.
 */
export const nodeError = (code: DatError['code'], message: string): DatError =>
  markPeerError(new DatError(code, message), warnOfUnhandled);

const aborted = ({ action, signal }: TransactionOptions): DatError =>
  new DatError('DAT_ABORT', `Could not ${action}: it was aborted`, { cause: signal?.reason });

/** The outgoing requests of one port, from `start` until their reply or failure. */
export class Transactions {
  private readonly waiting = new Set<Transaction>();
  private readonly inFlight = new Map<number, Transaction>();
  private lastId = randomInt(2 ** 32);

  /**
   * Queues a request, and resolves with its reply. Throws if the signal has fired already, or the
   * queue is full.
   */
  start(options: TransactionOptions): Promise<Mad> {
    const { action, signal } = options;
    if (signal?.aborted) throw aborted(options);
    if (this.waiting.size >= MAX_WAITING) {
      const message = `Could not ${action}: ${MAX_WAITING} requests are waiting already`;
      throw nodeError('DAT_INSUFFICIENT_RESOURCES', `${message}; await some first`);
    }
    const transaction = { ...options, reply: new Pending<Mad>(), id: -1, tries: 0 };
    // The timeout is for each try, so only the signal limits the transaction as a whole.
    transaction.reply.limit(action, { signal }, () => {
      this.fail(transaction, aborted(transaction));
      this.sendWaiting();
    });
    this.waiting.add(transaction);
    this.sendWaiting();
    return transaction.reply.promise;
  }

  nextId(): number {
    return (this.lastId = (this.lastId + 1) >>> 0);
  }

  onReply(reply: Mad): void {
    const transaction = this.find(reply);
    if (transaction === undefined) return;
    if (reply.status & Umad.UMAD_STATUS_BUSY && transaction.tries <= transaction.retries) {
      // The retry waits for this try's deadline, which serves as the back-off.
      transaction.wasBusy = true;
      return;
    }
    this.remove(transaction);
    transaction.reply.resolve(reply);
    this.sendWaiting();
  }

  /** Called when the kernel hands back the header of a request that got no reply in time. */
  onSendTimeout(request: Mad): void {
    const transaction = isReply(request.method) ? undefined : this.find(request);
    if (transaction === undefined) return;
    this.sendOrGiveUp(transaction);
    this.sendWaiting();
  }

  failAll(errorOf: (action: string) => DatError): void {
    for (const transaction of [...this.inFlight.values(), ...this.waiting]) {
      this.fail(transaction, errorOf(transaction.action));
    }
  }

  /**
   * Returns the transaction that a MAD belongs to. Only the low 32 bits of the id are compared: the
   * kernel puts the agent's number in the high ones.
   */
  private find({ transactionId, managementClass }: Mad): Transaction | undefined {
    const transaction = this.inFlight.get(Number(BigInt.asUintN(32, transactionId)));
    return transaction?.managementClass === managementClass ? transaction : undefined;
  }

  private sendWaiting(): void {
    for (const transaction of this.waiting) {
      if (this.inFlight.size >= MAX_IN_FLIGHT) return;
      // An abort fails the signal's transactions one by one, and each failure calls this method.
      // Those that it has not reached yet must not be sent.
      if (transaction.signal?.aborted) {
        this.fail(transaction, aborted(transaction));
        continue;
      }
      this.waiting.delete(transaction);
      this.assignId(transaction);
      this.sendOrGiveUp(transaction);
    }
  }

  private assignId(transaction: Transaction): void {
    this.inFlight.delete(transaction.id);
    transaction.id = this.nextId();
    this.inFlight.set(transaction.id, transaction);
  }

  private sendOrGiveUp(transaction: Transaction): void {
    const { action, timeout, retries, tries } = transaction;
    if (tries > retries) {
      const effort = `${tries} ${tries === 1 ? 'try' : 'tries'} of ${timeout} ms`;
      const message = `Could not ${action}: no reply came in ${effort}`;
      this.fail(transaction, nodeError('DAT_TIMEOUT_EXPIRED', message));
      return;
    }
    transaction.tries++;
    transaction.wasBusy = false;
    transaction.deadline?.cancel();
    transaction.deadline = Deadline.after(timeout + GRACE_MS, () => this.onDeadline(transaction));
    try {
      transaction.transmit(transaction.id);
    } catch (error) {
      this.fail(transaction, toDatError(action, error));
    }
  }

  private onDeadline(transaction: Transaction): void {
    // If no reply came, the retry needs a new id: the kernel may still be waiting on the old one,
    // and would refuse a duplicate.
    if (!transaction.wasBusy) this.assignId(transaction);
    this.sendOrGiveUp(transaction);
    this.sendWaiting();
  }

  private fail(transaction: Transaction, error: DatError): void {
    this.remove(transaction);
    transaction.reply.reject(error);
  }

  private remove(transaction: Transaction): void {
    transaction.deadline?.cancel();
    this.waiting.delete(transaction);
    this.inFlight.delete(transaction.id);
  }
}
