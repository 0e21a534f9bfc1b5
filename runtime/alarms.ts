import { now as clock, Timer } from './timers.js';

export interface Alarm {
  cancel(): void;
}

interface PendingAlarm extends Alarm {
  readonly time: number;
  ring(): void;
}

/**
 * Timers that also fire in a program that spins on `progress()` and never returns to the event
 * loop: a device calls `ringOverdue` each time it is polled.
 */
export class Alarms {
  private readonly pending = new Set<PendingAlarm>();
  /** No alarm is due before this time. */
  private earliest = Infinity;

  after(milliseconds: number, action: () => void): Alarm {
    const alarm: PendingAlarm = {
      time: clock() + milliseconds,
      cancel: () => {
        timer.cancel();
        this.pending.delete(alarm);
      },
      ring: () => {
        alarm.cancel();
        action();
      },
    };
    const timer = Timer.after(milliseconds, () => alarm.ring()).unref();
    this.pending.add(alarm);
    this.earliest = Math.min(this.earliest, alarm.time);
    return alarm;
  }

  ringOverdue(): void {
    if (this.pending.size > 0) this.ringUpTo(clock());
  }

  cancelAll(): void {
    for (const alarm of this.pending) alarm.cancel();
  }

  private ringUpTo(now: number): void {
    if (now < this.earliest) return;
    this.earliest = Infinity;
    for (const alarm of this.pending) {
      if (alarm.time <= now) alarm.ring();
      else this.earliest = Math.min(this.earliest, alarm.time);
    }
  }
}
