/**
 * Destroys native objects without blocking. An iWARP connection attempt cannot be cancelled: the
 * kernel would hold the thread in `ibv_destroy_qp` until the peer answers. So its queue pair
 * lingers, and the objects that it uses must outlive it.
 */
import { destroy, own, type ResourceKind } from '../../ffi/ledger.js';

export class Reaper {
  private lingering = 0;
  private busy: [ResourceKind, number][] = [];
  private onIdle: (() => void) | undefined;

  /** Destroys an object now, or as soon as no lingering queue pair uses it. */
  release(kind: ResourceKind, handle: number): void {
    if (destroy(kind, handle) === 0 || this.lingering === 0) return;
    own(kind, handle);
    this.busy.push([kind, handle]);
  }

  /** Notes a lingering queue pair. Call the result once it has been destroyed. */
  linger(): () => void {
    this.lingering++;
    return () => {
      this.lingering--;
      for (const [kind, handle] of this.busy.splice(0)) this.release(kind, handle);
      if (this.lingering === 0) this.onIdle?.();
    };
  }

  whenIdle(action: () => void): void {
    if (this.lingering === 0) action();
    else this.onIdle = action;
  }
}
