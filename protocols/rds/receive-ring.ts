import type { Endpoint } from '../../dat/index.js';
import type { Fragment } from './fragment-pool.js';
import { MAX_ADVERTISED_CREDITS } from './wire.js';

/**
 * A link's receive buffers. They complete in the order of posting, and are reposted in batches.
 *
 *     | posted | consumed | consumed | posted | posted | posted |
 *                ^                     ^ next: the next to complete
 *                `refill` reposts from here, and each buffer becomes a credit to advertise
 */
export class ReceiveRing {
  readonly size: number;
  /** Reposted receives that have not been advertised to the peer: Linux's "post credits". */
  postCredits = 0;
  /** Receives that have completed, and have not been reposted. */
  private consumed: number;
  private next = 0;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly fragments: readonly Fragment[],
  ) {
    this.size = this.consumed = fragments.length;
    endpoint.cork();
    this.refill();
    endpoint.uncork();
    // The private data of the handshake advertises the first credits.
    this.postCredits = 0;
  }

  get needsRefill(): boolean {
    return this.consumed >= this.size >> 3;
  }

  /** Whether so many credits have built up that an ack-only frame should carry them. */
  get needsCreditUpdate(): boolean {
    return this.postCredits >= this.size >> 2;
  }

  /**
   * Returns the fragment of the receive that has just completed. It is valid until the next
   * `refill`.
   */
  take(): Fragment {
    const fragment = this.fragments[this.next];
    if (++this.next === this.size) this.next = 0;
    this.consumed++;
    return fragment;
  }

  refill(): void {
    const { fragments, size } = this;
    this.postCredits += this.consumed;
    for (; this.consumed > 0; this.consumed--) {
      this.endpoint.postReceive(fragments[(this.next + size - this.consumed) % size].whole);
    }
  }

  /** Returns the credits for the header of the next frame. */
  takeCredits(): number {
    const credits = Math.min(this.postCredits, MAX_ADVERTISED_CREDITS);
    this.postCredits -= credits;
    return credits;
  }
}
