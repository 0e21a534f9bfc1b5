/**
 * Decides whether an idle engine spins or sleeps, from the gaps that it has seen between its work.
 *
 *                  the balance falls below MIN_BALANCE
 *     spinning ----------------------------------------> sleeping in
 *     in each gap <------------------------------------- each gap
 *                  `backOff` gaps later, as a probe
 *
 * The balance counts wake-ups. A spin that finds work earns the one that it saved, and every spin is
 * charged for its length. So spinning stops for messages that come every 100 µs, although it would
 * catch each of them.
 *
 * Only a probe can tell such traffic from a ping-pong whose gaps are long because both peers sleep.
 */

/**
 * The least time that a saved wake-up is worth. It is longer than a sleeping peer takes to answer,
 * so that spinning pays for the first peer to probe, and lasts until the second does.
 */
const MIN_WORTH_MS = 0.05;
/**
 * A wake-up is worth this many times the work before the gap, if that is more. Where work is slow,
 * as with long messages, so is the peer's answer.
 */
const WORTH_PER_WORK = 4;
/**
 * A round of polling takes up to this long even at full speed, if each poll is a system call. A
 * longer one means a slow machine, as under emulation, so the excess counts as work.
 */
const MAX_USUAL_ROUND_MS = 0.04;
const WORK_PER_EXCESS = 4;
const MAX_WORTH_MS = 1;
const MIN_ROUND_MS = 0.001;
/** The longest spin, in wake-ups. */
const MAX_SPIN = 3;
const MIN_BALANCE = -2;
/** It covers a few spins in a row that find nothing, as when the peer collects garbage. */
const MAX_BALANCE = 16;
/** Earned by work that came with no measurable gap, and so may not have needed a spin. */
const BUSY_TURN_CREDIT = 1 / 32;
/** How many gaps pass before a probe. Each probe that does not pay multiplies it by the minimum. */
const MIN_BACK_OFF = 4;
const MAX_BACK_OFF = 256;
/** A gap of this many wake-ups starts no probe, since faster answers would not make it short. */
const LONG_GAP = 12;

/** The times are in milliseconds, on any monotonic clock. */
export class SpinPolicy {
  isSpinning = true;
  private balance = MAX_BALANCE;
  private backOff = MIN_BACK_OFF;
  private gapsUntilProbe = 0;
  /** What a saved wake-up is worth in this gap. */
  private worthMs = MIN_WORTH_MS;
  private gapStart = 0;
  /** The last time at which the engine was known to be idle. Work began soon after it. */
  private lastIdle = 0;
  /** How long the last round of polling took: the time between two calls of `keepsSpinning`. */
  private roundMs = 0;
  private hasGivenUp = false;

  /** Ends the last gap, and starts the next. The engine calls it after work, and when it wakes. */
  startGap(now: number): void {
    if (this.hasGivenUp) this.endSleep(now);
    else if (this.isSpinning) this.endSpin();
    // The time since `lastIdle` includes up to a round of polling.
    const workMs = Math.max(now - this.lastIdle - this.roundMs, 0);
    const excessMs = Math.max(this.roundMs - MAX_USUAL_ROUND_MS, 0);
    const worthMs = (workMs + excessMs * WORK_PER_EXCESS) * WORTH_PER_WORK;
    this.worthMs = worthMs < MIN_WORTH_MS ? MIN_WORTH_MS : Math.min(worthMs, MAX_WORTH_MS);
    this.gapStart = this.lastIdle = now;
  }

  /** Returns whether the engine, which is still idle, should keep polling. */
  keepsSpinning(now: number): boolean {
    const roundMs = now - this.lastIdle;
    this.lastIdle = now;
    if (this.isSpinning) {
      // One round may have been preempted, so the estimate rises only gradually.
      this.roundMs = Math.min(roundMs, 2 * this.roundMs + MIN_ROUND_MS);
      if (now - this.gapStart < MAX_SPIN * this.worthMs) return true;
      this.earn(-MAX_SPIN);
    }
    this.hasGivenUp = true;
    return false;
  }

  private endSpin(): void {
    const gapMs = this.lastIdle - this.gapStart;
    // On average the work came halfway through the round that followed `lastIdle`.
    this.earn(gapMs === 0 ? BUSY_TURN_CREDIT : 1 - (gapMs + this.roundMs / 2) / this.worthMs);
  }

  private endSleep(now: number): void {
    this.hasGivenUp = false;
    this.lastIdle = now;
    if (this.isSpinning || --this.gapsUntilProbe > 0) return;
    this.isSpinning = now - this.gapStart < LONG_GAP * this.worthMs;
  }

  private earn(wakeUps: number): void {
    this.balance += wakeUps;
    if (this.balance >= MAX_BALANCE) {
      this.balance = MAX_BALANCE;
      this.backOff = MIN_BACK_OFF;
    } else if (this.balance < MIN_BALANCE) {
      this.isSpinning = false;
      this.balance = 0;
      this.gapsUntilProbe = this.backOff;
      this.backOff = Math.min(this.backOff * MIN_BACK_OFF, MAX_BACK_OFF);
    }
  }
}
