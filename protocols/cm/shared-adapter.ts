/** The adapters that this thread's ids have in common, as librdmacm's have one context a device. */
import type { AdapterAttributes, InterfaceAdapter, ProtectionZone } from '../../dat/index.js';
import { afterEachClose, isDeviceLoss, observe } from './observe.js';

/** By every key under which it has been asked for. A caller's own adapter is its own key. */
const pool = new Map<string | InterfaceAdapter, SharedAdapter>();

const identify = ({ name, devicePort, address }: AdapterAttributes): string =>
  `is ${name} ${devicePort} ${address}`;

export class SharedAdapter {
  private users = 0;
  private defaultZone: ProtectionZone | undefined = undefined;
  private lost = false;
  private readonly stopObserving: () => void;

  private constructor(
    readonly adapter: InterfaceAdapter,
    private readonly owned: boolean,
  ) {
    this.stopObserving = observe(adapter, (news) => {
      if (!isDeviceLoss(news) && news.type !== 'closed') return;
      this.lost = true;
      this.leavePool();
    });
  }

  /** Holds what `open` opens, unless that, or something by the same key, is open already. */
  static open(key: string, open: () => InterfaceAdapter): SharedAdapter {
    let shared = pool.get(key);
    if (!shared?.usable) {
      const adapter = open();
      const identity = identify(adapter.attributes);
      shared = pool.get(identity);
      if (shared?.usable) adapter.close();
      else shared = new SharedAdapter(adapter, true);
      pool.set(key, shared).set(identity, shared).set(shared.adapter, shared);
    }
    return shared.hold();
  }

  /** Holds an adapter that the caller has, and will not be the one to close it. */
  static borrow(adapter: InterfaceAdapter): SharedAdapter {
    const shared = pool.get(adapter) ?? new SharedAdapter(adapter, false);
    pool.set(adapter, shared);
    return shared.hold();
  }

  get usable(): boolean {
    return !this.lost && this.adapter.isOpen;
  }

  get zone(): ProtectionZone {
    if (!this.defaultZone?.isOpen) this.defaultZone = this.adapter.createProtectionZone();
    return this.defaultZone;
  }

  hold(): this {
    this.users++;
    afterEachClose(this.adapter, undefined);
    return this;
  }

  release(): void {
    this.users--;
    this.closeIfUnused();
  }

  /** What the user has made in the zone or on the adapter outlives the ids, and keeps both open. */
  private closeIfUnused(): void {
    if (this.users > 0) return;
    afterEachClose(this.adapter, undefined);
    try {
      this.defaultZone?.close();
      if (this.owned) this.adapter.close({ graceful: true });
      this.leavePool();
    } catch {
      afterEachClose(this.adapter, () => this.closeIfUnused());
    }
  }

  private leavePool(): void {
    this.stopObserving();
    for (const [key, shared] of pool) if (shared === this) pool.delete(key);
  }
}
