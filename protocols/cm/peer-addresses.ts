/**
 * The addresses of a peer's host name: which one is being tried, and why the earlier ones failed.
 */
import { DatError, type EndReason } from '../../dat/index.js';
import { DEFAULT_CONNECT_TIMEOUT_MS } from '../../support/connection-options.js';

/**
 * The failures that lead to the next address. `'peer-rejected'` is the server's own, final answer.
 */
const NOT_REACHED: readonly (EndReason | undefined)[] = [
  'unreachable',
  'non-peer-rejected',
  'timed-out',
];
/** The shortest timeout for one address: a server that is slow to accept looks unreachable. */
const MIN_TIMEOUT_MS = 1000;

/** How far a failed attempt got: 0 if the address step failed, 1 the route, 2 the connect. */
const progressOf = ({ step }: DatError): number =>
  step === undefined ? 2 : step === 'route' ? 1 : 0;

export class PeerAddresses {
  current: string;
  private readonly untried: string[];
  private readonly requeued = new Set<string>();
  private readonly failures: DatError[] = [];

  constructor(
    readonly host: string,
    readonly port: number,
    addresses: readonly string[],
  ) {
    [this.current, ...this.untried] = addresses;
  }

  get hasMore(): boolean {
    return this.untried.length > 0;
  }

  /**
   * Returns the current address's equal share of the remaining time, or `Infinity` for the last
   * address, which the call's own timeout limits.
   */
  timeoutWithin(remainingMs: number): number {
    if (!this.hasMore) return Infinity;
    const budgetMs = remainingMs === Infinity ? DEFAULT_CONNECT_TIMEOUT_MS : remainingMs;
    return Math.max(Math.round(budgetMs / (this.untried.length + 1)), MIN_TIMEOUT_MS);
  }

  /** Whether another address should be tried after this failure. */
  canAdvance(error: unknown): error is DatError {
    return this.hasMore && error instanceof DatError && NOT_REACHED.includes(error.reason);
  }

  /** Moves to the next address. One that timed out is tried once more, after the others. */
  advance(failure: DatError): void {
    const address = this.current;
    this.failures.push(failure);
    if (failure.reason === 'timed-out' && !this.requeued.has(address)) {
      this.requeued.add(address);
      this.untried.push(address);
    }
    this.current = this.untried.shift() as string;
  }

  /**
   * Returns one error with the messages of all the failures. It takes its reason from `last` if
   * that is a timeout or a server's answer, and otherwise from the failure that got furthest.
   */
  summarize(last: DatError): DatError {
    if (this.failures.length === 0 || last.reason === undefined) return last;
    const all = [...this.failures, last];
    const isDecisive = last.reason === 'timed-out' || !NOT_REACHED.includes(last.reason);
    const [furthest] = all.toSorted((a, b) => progressOf(b) - progressOf(a));
    const { code, reason, step, cause, privateData } = isDecisive ? last : furthest;
    const message = all.map((failure) => failure.message).join('. ');
    return new DatError(code, message, { reason, step, cause, privateData });
  }
}
