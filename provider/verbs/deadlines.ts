/** Timers that also fire in a program that spins on `progress()` and has no event loop. */
export interface Deadline {
  cancel(): void;
}

export class Deadlines {
  private readonly pending = new Map<() => void, number>();

  after(milliseconds: number, action: () => void): Deadline {
    const cancel = (): void => {
      clearTimeout(timer);
      this.pending.delete(fire);
    };
    const fire = (): void => {
      cancel();
      action();
    };
    const timer = setTimeout(fire, milliseconds).unref();
    this.pending.set(fire, performance.now() + milliseconds);
    return { cancel };
  }

  fireOverdue(): void {
    if (this.pending.size === 0) return;
    const now = performance.now();
    for (const [fire, due] of this.pending) if (due <= now) fire();
  }
}
