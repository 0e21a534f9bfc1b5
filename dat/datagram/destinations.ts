import type { DatagramPeer } from '../../provider/datagrams.js';
import { DatError } from '../../support/errors.js';
import type { ProtectionZone } from '../memory/protection-zone.js';
import { AddressHandle, SharedDestination } from './address-handle.js';

/** Anyone can send a datagram and get a reply, so only this many handles are kept. */
const KEPT = 256;

/** The address handles that an endpoint makes by itself, for sends that name a peer. */
export class Destinations {
  private readonly byPeer = new Map<DatagramPeer, SharedDestination>();

  constructor(private readonly zone: ProtectionZone) {}

  /**
   * `copy` is `readPeer(to)`. The result is open until the next call. A send that is posted by then
   * keeps it open.
   */
  of(to: AddressHandle | DatagramPeer, copy: DatagramPeer): SharedDestination | undefined {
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
    for (const peer of this.byPeer.keys()) this.forget(peer);
  }

  private add(peer: DatagramPeer, copy: DatagramPeer): SharedDestination {
    const made = new SharedDestination(this.zone, copy);
    this.forget(peer);
    const [oldest] = this.byPeer.keys();
    if (this.byPeer.size === KEPT) this.forget(oldest);
    this.byPeer.set(peer, made);
    return made;
  }

  private forget(peer: DatagramPeer): void {
    this.byPeer.get(peer)?.use(-1);
    this.byPeer.delete(peer);
  }
}

/** The caller's object may have been changed since it was last seen. */
function isSame(a: DatagramPeer, b: DatagramPeer): boolean {
  return (
    a.address === b.address && a.queuePair === b.queuePair && a.qkey === b.qkey && a.path === b.path
  );
}
