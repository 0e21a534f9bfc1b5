import { Timer } from '../../runtime/timers.js';

/** A connection is idle after one to two of these periods with no traffic. */
const PERIOD_MS = 2000;

export interface Trimmable {
  /** Cleared on any traffic, and set by each sweep. The owner calls `add` when it clears it. */
  isIdle: boolean;
  /** Frees what an idle connection does not need. Returns `false` to be asked again later. */
  trim(): boolean;
}

/** Trims idle connections, and then skips them until they have traffic again. */
export class IdleSweep {
  private readonly watched = new Set<Trimmable>();
  private timer: Timer | undefined = undefined;

  add(connection: Trimmable): void {
    this.watched.add(connection);
    this.timer ??= Timer.every(PERIOD_MS, () => this.sweep()).unref();
  }

  delete(connection: Trimmable): void {
    this.watched.delete(connection);
    if (this.watched.size > 0) return;
    this.timer?.cancel();
    this.timer = undefined;
  }

  sweep(): void {
    for (const connection of this.watched) {
      if (!connection.isIdle) connection.isIdle = true;
      else if (connection.trim()) this.delete(connection);
    }
  }
}
