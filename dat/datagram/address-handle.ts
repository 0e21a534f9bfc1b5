import type { DatagramDomain, DatagramPeer } from '../../provider/datagrams.js';
import { MAX_24_BITS } from '../../provider/queue-pair-address.js';
import type { Destination } from '../../provider/work.js';
import { checkInteger, invalidParameter, isGone } from '../../support/arguments.js';
import { AdapterResource } from '../adapter/resource.js';
import { datagramLimits } from '../connection/port-space.js';
import type { ProtectionZone } from '../memory/protection-zone.js';

/** Q_Keys with the top bit set are privileged ("controlled"), and reserved for the kernel. */
export const MAX_QKEY = 2 ** 31 - 1;

/** Returns a plain copy, so that no getter runs after the endpoint's state has been checked. */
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
    queuePair: checkInteger('queuePair', peer.queuePair, 1, MAX_24_BITS),
    qkey: checkInteger('qkey', peer.qkey, 0, MAX_QKEY),
    ...(path && { path }),
  });
}

/**
 * A provider's address handle, with a reference count. Its creator holds one reference and each
 * outstanding send another, so closing it early harms no send.
 */
export class SharedDestination {
  readonly peer: DatagramPeer;
  readonly native: Destination;
  private refCount = 1;

  constructor(zone: ProtectionZone, peer: DatagramPeer) {
    datagramLimits(zone.adapter);
    this.peer = checkPeer(peer);
    this.native = (zone.domain.datagrams as DatagramDomain).createDestination(this.peer);
  }

  /** Takes a reference (1) or drops one (-1). */
  use(change: 1 | -1): void {
    this.refCount += change;
    if (this.refCount === 0) this.native.close();
  }
}

/**
 * The destination of datagrams: a verbs address handle (`ibv_ah`), with the remote queue pair
 * number and qkey. `close()` is `dat_ib_ud_ah_free` or `ibv_destroy_ah`.
 */
export class AddressHandle extends AdapterResource {
  readonly zone: ProtectionZone;
  readonly peer: DatagramPeer;
  /**
   * @internal The handle's reference to the provider's address handle; `undefined` once closed.
   * Sends that were posted earlier hold their own references, and still go out.
   */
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
    zone.useCount++;
    this.finishOpening();
  }

  /** @internal */
  override detach(): void {
    this.destination?.use(-1);
    this.destination = undefined;
  }

  /** @internal */
  protected override release(): void {
    this.onClose?.();
    this.zone.useCount--;
    super.release();
  }
}
