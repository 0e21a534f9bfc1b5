/**
 * Flow control in bytes. A message costs its length and `MESSAGE_OVERHEAD`. Every byte of the
 * receiver's window is in one of these places, and moves round them in order:
 *
 *     sender                        receiver
 *
 *     available ------- message --> unread, or in a handler  \
 *           ^           charge()       | give()               > used
 *           |                       consumed                 /
 *           | granted()                | grant()
 *           `------ Credit frame -- the transport's creditOwed
 *
 * A message may begin while the sender has any credit, so the last one can overdraw the window.
 */
import { Timer } from '../../runtime/timers.js';
import { protocolError } from './errors.js';
import type { CreditReporter } from './transport.js';
import { MESSAGE_OVERHEAD } from './wire.js';

/** How long a small grant is delayed, to batch it, when the sender has no credit left. */
const GRANT_DELAY_MS = 1;

export const costOf = (length: number): number => length + MESSAGE_OVERHEAD;

/** One side's ledger, for both directions. */
export class Credit {
  /** What this side may still send. */
  available = 0;
  /** All that the peer has granted so far. */
  totalGranted = 0;
  private peerWindow = 0;
  private used = 0;
  private consumed = 0;
  private timer: Timer | undefined = undefined;
  /** Whether credit no longer waits for the application to consume messages. */
  private waived = false;

  constructor(
    private readonly reporter: CreditReporter,
    private readonly window: number,
  ) {}

  open(peerWindow: number): void {
    this.available = this.peerWindow = peerWindow;
  }

  /** Handles a Credit frame. */
  granted(bytes: number): void {
    this.available += bytes;
    this.totalGranted += bytes;
    if (this.available > this.peerWindow) throw protocolError('more credit than was used');
  }

  /** Charges a message that has arrived. */
  charge(cost: number): void {
    if (this.used + this.reporter.creditOwed >= this.window) {
      throw protocolError('a message for which it had no credit');
    }
    this.used += cost;
    if (this.waived) this.waive();
    else if (this.used >= this.window && this.consumed > 0) this.grantSoon();
  }

  /**
   * The application has consumed a message. Credit is granted a quarter of the window at a time.
   */
  give(cost: number): void {
    if (this.waived) return;
    this.consumed += cost;
    if (this.consumed >= this.window >>> 2) this.grant();
    else if (this.used >= this.window) this.grantSoon();
  }

  /** `granted`, `charge` and `give` in one step, for a message that is consumed as it arrives. */
  passThrough(granted: number, cost: number): void {
    const used = this.used + cost;
    const consumed = this.consumed + cost;
    const { window } = this;
    this.granted(granted);
    if (used + this.reporter.creditOwed < window && consumed < window >>> 2 && !this.waived) {
      this.used = used;
      this.consumed = consumed;
    } else {
      this.charge(cost);
      this.give(cost);
    }
  }

  /**
   * Returns the credit that has not been granted yet, for a protocol to grant in a message of its
   * own. That is always less than a quarter of the window.
   */
  takeConsumed(): number {
    const { consumed } = this;
    this.used -= consumed;
    this.consumed = 0;
    return consumed;
  }

  /**
   * For a session that is closing: grants all credit now, and that of later messages on arrival.
   */
  waive(): void {
    this.waived = true;
    this.consumed = this.used;
    this.grant();
  }

  /** The connection has ended, so no more credit is granted. */
  close(): void {
    this.waived = true;
    this.timer?.cancel();
  }

  /**
   * Schedules a grant of less than a quarter of the window, for a sender that has no credit left.
   * Handlers may hold most of the window for a long time, and messages must still flow through the
   * rest.
   */
  private grantSoon(): void {
    this.timer ??= Timer.after(GRANT_DELAY_MS, () => {
      this.timer = undefined;
      this.grant();
    });
  }

  private grant(): void {
    this.reporter.creditOwed += this.consumed;
    this.used -= this.consumed;
    this.consumed = 0;
    this.reporter.report();
  }
}
