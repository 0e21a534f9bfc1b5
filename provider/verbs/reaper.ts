/**
 * Defers the destruction of native objects, so that it never blocks. An iWARP connection attempt
 * cannot be cancelled: `ibv_destroy_qp` would block until the peer answers. So the attempt's queue
 * pair "lingers" (is closed, but not yet destroyed), and the PD, CQs and SRQ that it uses must
 * outlive it.
 */
export class Reaper {
  private readonly lingering = new Set<object>();
  private waiting: { readonly after: object[]; readonly action: () => unknown }[] = [];

  /**
   * Runs `action` now, or once the queue pairs that linger now have been destroyed. Retrying a
   * destroy on EBUSY is not an option: siw unmaps a CQ before it learns that the CQ is in use.
   */
  whenSafe(action: () => unknown): void {
    if (this.lingering.size === 0) action();
    else this.waiting.push({ after: [...this.lingering], action });
  }

  /** Records a lingering queue pair. Call the returned function once that has been destroyed. */
  linger(): () => void {
    const token = {};
    this.lingering.add(token);
    return () => {
      this.lingering.delete(token);
      const blocked = this.waiting.filter(({ after }) => after.some((t) => this.lingering.has(t)));
      const due = this.waiting.filter((entry) => !blocked.includes(entry));
      this.waiting = blocked;
      for (const { action } of due) action();
    };
  }
}
