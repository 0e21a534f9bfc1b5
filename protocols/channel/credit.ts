import { Timer } from '../../runtime/timers.js';
import type { PacketWriter } from './packet-writer.js';
import { protocolError } from './errors.js';

const GRANT_DELAY_MS = 1;

/** The receiver's account of its window: what the peer has used, and what has been consumed. */
export class Credit {
  private used = 0;
  private consumed = 0;
  private timer: Timer | undefined = undefined;
  private waived = false;

  constructor(
    private readonly packets: PacketWriter,
    private readonly window: number,
  ) {}

  /** Messages have come. The last of them may overdraw, if there was any credit left for it. */
  charge(cost: number, lastCost: number): void {
    if (this.used + this.packets.creditOwed + cost - lastCost >= this.window) {
      throw protocolError('a message for which it had no credit');
    }
    this.used += cost;
    if (this.waived) this.waive();
    else if (this.used >= this.window && this.consumed > 0) this.grantSoon();
  }

  give(cost: number): void {
    if (this.waived) return;
    this.consumed += cost;
    if (this.consumed >= this.window >>> 2) this.grant();
    else if (this.used >= this.window) this.grantSoon();
  }

  /** Returns all credit, now and from now on. */
  waive(): void {
    this.waived = true;
    this.consumed = this.used;
    this.grant();
  }

  /** Nobody is left to give credit to. */
  close(): void {
    this.waived = true;
    this.timer?.cancel();
  }

  /** The application may hold most of the window for long, and still expect the rest to be used. */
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
