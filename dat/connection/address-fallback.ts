/** Tries each address of a host name in turn, as `node:net` does. */
import { Timer } from '../../runtime/timers.js';
import type { ConnectionEnd } from '../../support/connection-end.js';

/**
 * How long an address gets to answer before the next is tried. The time doubles after each skip.
 */
const FIRST_WAIT_MS = 250;

/** Makes the connection attempts for an `AddressFallback`. */
export interface Connector {
  /** Starts an attempt, and abandons any earlier one. */
  connectTo(address: string): void;
  /**
   * Whether the peer's host has not responded at all. False if its server is only slow to accept.
   */
  isUnanswered(): boolean;
}

/** Collects why each address failed, for one error message. */
export class AddressFailures {
  private readonly ends = new Map<string, ConnectionEnd>();

  add(address: string, end: ConnectionEnd): void {
    this.ends.set(address, end);
  }

  /**
   * Returns `base`, with a `detail` that lists every address. The default `base` is the first
   * rejection by a host, or else the first failure.
   */
  summary(base?: ConnectionEnd): ConnectionEnd {
    const ends = [...this.ends.values()];
    const detail = [...this.ends]
      .map(([address, end]) => `at ${address}, ${end.detail}`)
      .join('; ');
    const rejection = ends.find(({ reason }) => reason === 'non-peer-rejected');
    return { ...(base ?? rejection ?? ends[0]), detail };
  }
}

/** Tries the addresses one at a time, and moves on when one fails or does not answer in time. */
export class AddressFallback {
  private readonly failures = new AddressFailures();
  private address = '';
  private waitMs = FIRST_WAIT_MS;
  private timer: Timer | undefined = undefined;

  constructor(
    private readonly untried: string[],
    private readonly connector: Connector,
  ) {}

  /** Starts an attempt at the next address. */
  next(): void {
    this.stop();
    this.address = this.untried.shift() as string;
    if (this.untried.length > 0) {
      this.timer = Timer.after(this.waitMs, () => this.skipIfUnanswered());
    }
    this.connector.connectTo(this.address);
  }

  /**
   * Records a failed attempt. Returns why the whole connect has failed, or `undefined` if the
   * caller should try another address with `next`.
   */
  failed(end: ConnectionEnd): ConnectionEnd | undefined {
    const isFinal = end.reason === 'peer-rejected' || end.reason === 'disconnected';
    if (isFinal) return this.giveUp(end);
    this.stop();
    this.failures.add(this.address, end);
    return this.untried.length > 0 ? undefined : this.failures.summary();
  }

  /** Stops trying. Returns `end`, with a `detail` that lists every address. */
  giveUp(end: ConnectionEnd): ConnectionEnd {
    this.stop();
    this.failures.add(this.address, end);
    return this.failures.summary(end);
  }

  stop(): void {
    this.timer?.cancel();
  }

  /**
   * Moves on from an address that has not answered. Its host may just be far away, so the address
   * is tried again after the others.
   */
  private skipIfUnanswered(): void {
    const { address } = this;
    if (!this.connector.isUnanswered() || address !== this.address) return;
    this.failures.add(this.address, { reason: 'timed-out', detail: 'no answer came' });
    this.untried.push(this.address);
    this.waitMs *= 2;
    this.next();
  }
}
