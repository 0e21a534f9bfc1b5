import type { DatagramPeer } from '../../provider/datagrams.js';
import { DatError } from '../../support/errors.js';
import type { ProtectionZone } from '../memory/protection-zone.js';
import { AddressHandle, SharedDestination } from './address-handle.js';

/**
 * The most address handles that are cached; beyond that the oldest is evicted. Without a limit, a
 * server that replies to every sender would keep a handle for each.
 */
const MAX_CACHED = 256;

/**
 * Caches the address handles for sends that are given a peer object instead of an `AddressHandle`.
 */
export class DestinationCache {
  private readonly byPeer = new Map<DatagramPeer, SharedDestination>();

  constructor(private readonly zone: ProtectionZone) {}

  /**
   * Returns the destination for `to`, or `undefined` for a handle whose device has gone. `copy` is
   * a snapshot of `to`'s fields. The next call may evict the result, so a send must have taken its
   * reference by then.
   */
  get(to: AddressHandle | DatagramPeer, copy: DatagramPeer): SharedDestination | undefined {
    if (to instanceof AddressHandle) {
      to.checkOpen();
      if (to.zone === this.zone) return to.destination;
      const message = 'That address handle is in another protection zone';
      throw new DatError('DAT_PROTECTION_VIOLATION', message);
    }
    const known = this.byPeer.get(to);
    return known !== undefined && isSame(known.peer, copy) ? known : this.add(to, copy);
  }

  clear(): void {
    for (const peer of this.byPeer.keys()) this.evict(peer);
  }

  private add(peer: DatagramPeer, copy: DatagramPeer): SharedDestination {
    const made = new SharedDestination(this.zone, copy);
    this.evict(peer);
    const [oldest] = this.byPeer.keys();
    if (this.byPeer.size === MAX_CACHED) this.evict(oldest);
    this.byPeer.set(peer, made);
    return made;
  }

  private evict(peer: DatagramPeer): void {
    this.byPeer.get(peer)?.use(-1);
    this.byPeer.delete(peer);
  }
}

/**
 * Compares a cached peer with its key's current fields: the cache is keyed by the application's
 * peer objects, which the application may have changed.
 */
function isSame(a: DatagramPeer, b: DatagramPeer): boolean {
  return (
    a.address === b.address && a.queuePair === b.queuePair && a.qkey === b.qkey && a.path === b.path
  );
}
