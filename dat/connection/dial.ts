/** Tries each address of a host name in turn, as `node:net` does. */
import { Timer } from '../../runtime/timers.js';
import type { ConnectionEnd } from '../../support/connection-end.js';

/** How long a silent address holds up the others at first. It doubles each time that one does. */
const FIRST_WAIT_MS = 250;

export interface Dialer {
  /** Starts an attempt, in place of any earlier one. */
  dial(address: string): void;
  /** Whether nothing at all has answered the attempt yet. A server may be slow to accept. */
  isUnanswered(): boolean;
}

/** What became of each address that was tried. */
export class AddressFailures {
  private readonly ends = new Map<string, ConnectionEnd>();

  add(address: string, end: ConnectionEnd): void {
    this.ends.set(address, end);
  }

  /** An end like `base` that names every address. The default is the first that a host gave. */
  summary(base?: ConnectionEnd): ConnectionEnd {
    const ends = [...this.ends.values()];
    const detail = [...this.ends]
      .map(([address, end]) => `at ${address}, ${end.detail}`)
      .join('; ');
    const refusal = ends.find(({ reason }) => reason === 'non-peer-rejected');
    return { ...(base ?? refusal ?? ends[0]), detail };
  }
}

export class Dial {
  private readonly failures = new AddressFailures();
  private address = '';
  private waitMs = FIRST_WAIT_MS;
  private timer: Timer | undefined = undefined;

  constructor(
    private readonly untried: string[],
    private readonly dialer: Dialer,
  ) {}

  next(): void {
    this.stop();
    this.address = this.untried.shift() as string;
    if (this.untried.length > 0) this.timer = Timer.after(this.waitMs, () => this.skipIfSilent());
    this.dialer.dial(this.address);
  }

  /** Notes the end of an attempt. Returns the end of them all, or nothing if `next` is to follow. */
  failed(end: ConnectionEnd): ConnectionEnd | undefined {
    const isFinal = end.reason === 'peer-rejected' || end.reason === 'disconnected';
    if (isFinal) return this.giveUp(end);
    this.stop();
    this.failures.add(this.address, end);
    return this.untried.length > 0 ? undefined : this.failures.summary();
  }

  /** Returns `end`, with each address that was tried. */
  giveUp(end: ConnectionEnd): ConnectionEnd {
    this.stop();
    this.failures.add(this.address, end);
    return this.failures.summary(end);
  }

  stop(): void {
    this.timer?.cancel();
  }

  /** The address may only be far away, so it gets another turn after the others. */
  private skipIfSilent(): void {
    const { address } = this;
    if (!this.dialer.isUnanswered() || address !== this.address) return;
    this.failures.add(this.address, { reason: 'timed-out', detail: 'no answer came' });
    this.untried.push(this.address);
    this.waitMs *= 2;
    this.next();
  }
}
