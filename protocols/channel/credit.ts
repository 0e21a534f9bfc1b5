/**
 * Flow control in bytes, on the receiving side. Each message costs its length and
 * `MESSAGE_OVERHEAD`. Every byte of the window is in one of these places, and moves round them in
 * order:
 *
 *     sender                        receiver
 *
 *     Outbox.credit --- message --> unread, or in a handler  \
 *           ^           charge()       | give()               > used
 *           |                       consumed                 /
 *           |                          | grant()
 *           `------ Credit frame -- PacketWriter.creditOwed
 *
 * A message may begin while the sender has any credit, so the last one can overdraw the window.
 * Receive slots have a separate ledger, which packet-writer.ts draws.
 */
import { Timer } from '../../runtime/timers.js';
import { protocolError } from './errors.js';
import type { PacketWriter } from './packet-writer.js';

/** How long a small grant is delayed, to batch it, when the sender has no credit left. */
const GRANT_DELAY_MS = 1;

/** The receiver's side of the ledger above. */
export class Credit {
  private used = 0;
  private consumed = 0;
  private timer: Timer | undefined = undefined;
  /** Whether credit no longer waits for the application to consume messages. */
  private waived = false;

  constructor(
    private readonly packets: PacketWriter,
    private readonly window: number,
  ) {}

  /**
   * Charges arrived messages, `cost` in all. Only the last, which costs `lastCost`, may overdraw.
   */
  charge(cost: number, lastCost: number): void {
    if (this.used + this.packets.creditOwed + cost - lastCost >= this.window) {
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

  /**
   * For a channel that is closing: grants all credit now, and that of later messages on arrival.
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
    this.packets.creditOwed += this.consumed;
    this.used -= this.consumed;
    this.consumed = 0;
    this.packets.report();
  }
}
