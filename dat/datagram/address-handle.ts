import type { DatagramDomain, DatagramPeer } from '../../provider/datagrams.js';
import type { Destination } from '../../provider/work.js';
import { checkInteger, invalidParameter, isGone } from '../../support/arguments.js';
import { AdapterResource } from '../adapter/resource.js';
import { datagramLimits } from '../connection/port-space.js';
import type { ProtectionZone } from '../memory/protection-zone.js';

/** Those with the top bit set are the kernel's own. */
export const MAX_QKEY = 2 ** 31 - 1;
const MAX_QUEUE_PAIR = 2 ** 24 - 1;

/** A plain copy, so that no getter runs once the state has been checked. */
export function readPeer(peer: DatagramPeer): DatagramPeer {
  if (typeof peer !== 'object' || peer === null) return peer;
  const { address, queuePair, qkey, path } = peer;
  return { address, queuePair, qkey, path };
}

function checkPeer(peer: DatagramPeer): DatagramPeer {
  if (typeof peer?.address !== 'string') {
    throw invalidParameter('A destination', 'an address handle or a peer with an address', peer);
  }
  const { address, path } = peer;
  if (path !== undefined && (!(path instanceof Uint8Array) || isGone(path))) {
    throw invalidParameter('path', 'the one that the adapter gave', path);
  }
  return Object.freeze({
    address,
    queuePair: checkInteger('queuePair', peer.queuePair, 1, MAX_QUEUE_PAIR),
    qkey: checkInteger('qkey', peer.qkey, 0, MAX_QKEY),
    ...(path && { path }),
  });
}

/** A provider's destination. Its maker and each send to it are users, and the last one closes it. */
export class SharedDestination {
  readonly peer: DatagramPeer;
  readonly native: Destination;
  private users = 1;

  constructor(zone: ProtectionZone, peer: DatagramPeer) {
    datagramLimits(zone.adapter);
    this.peer = checkPeer(peer);
    this.native = (zone.domain.datagrams as DatagramDomain).createDestination(this.peer);
  }

  use(change: 1 | -1): void {
    this.users += change;
    if (this.users === 0) this.native.close();
  }
}

/** Where datagrams go: a verbs AH, with the queue pair number and qkey that complete it. */
export class AddressHandle extends AdapterResource {
  readonly zone: ProtectionZone;
  readonly peer: DatagramPeer;
  /** @internal Gone once the handle is closed. Sends that were posted before still go out. */
  destination: SharedDestination | undefined;

  /** @internal */
  constructor(
    zone: ProtectionZone,
    peer: DatagramPeer,
    private readonly onClose?: () => void,
  ) {
    super('address-handle', zone.adapter);
    this.zone = zone;
    this.destination = new SharedDestination(zone, peer);
    this.peer = this.destination.peer;
    zone.members++;
    this.announce();
  }

  /** @internal */
  override detach(): void {
    this.destination?.use(-1);
    this.destination = undefined;
  }

  /** @internal */
  protected override release(): void {
    this.onClose?.();
    this.zone.members--;
    super.release();
  }
}
