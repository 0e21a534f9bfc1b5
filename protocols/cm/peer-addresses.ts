/** The addresses of a peer's name: which one is being tried, and why those before it failed. */
import { DatError, type EndReason } from '../../dat/index.js';
import { DEFAULT_CONNECT_TIMEOUT_MS } from '../../support/connection-options.js';

/** A rejection is not among these: it is the answer of the server that was wanted. */
const NOT_REACHED: readonly (EndReason | undefined)[] = [
  'unreachable',
  'non-peer-rejected',
  'timed-out',
];
/** A server that is slow to accept looks like an address that is silent. */
const MIN_SHARE_MS = 1000;

const progressOf = ({ step }: DatError): number =>
  step === undefined ? 2 : step === 'route' ? 1 : 0;

export class Candidates {
  address: string;
  private readonly untried: string[];
  private readonly requeued = new Set<string>();
  private readonly failures: DatError[] = [];

  constructor(
    readonly host: string,
    readonly port: number,
    addresses: readonly string[],
  ) {
    [this.address, ...this.untried] = addresses;
  }

  get hasMore(): boolean {
    return this.untried.length > 0;
  }

  /** How long a step may wait for the current address, so that the others have time too. */
  shareOf(remainingMs: number): number {
    if (!this.hasMore) return Infinity;
    const budgetMs = remainingMs === Infinity ? DEFAULT_CONNECT_TIMEOUT_MS : remainingMs;
    return Math.max(Math.round(budgetMs / (this.untried.length + 1)), MIN_SHARE_MS);
  }

  /** Whether the failure leaves another address to try. */
  canMoveOn(error: unknown): error is DatError {
    return this.hasMore && error instanceof DatError && NOT_REACHED.includes(error.reason);
  }

  /** An address that used up its share gets a second turn, after the others. */
  moveOn(failure: DatError): void {
    const { address } = this;
    this.failures.push(failure);
    if (failure.reason === 'timed-out' && !this.requeued.has(address)) {
      this.requeued.add(address);
      this.untried.push(address);
    }
    this.address = this.untried.shift() as string;
  }

  /** Adds the earlier failures to the last. If no server answered, the one that got furthest counts. */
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
