import type { Endpoint } from '../../dat/index.js';
import type { Fragment } from './fragment-pool.js';
import { MAX_GRANT } from './wire.js';

/** A link's receives. They complete in the order of posting, and are posted again in batches. */
export class ReceiveRing {
  readonly size: number;
  /** Receives that have been posted again, of which the peer has not been told. */
  ungranted = 0;
  /** Receives that have completed, and have not been posted again. */
  private spent: number;
  private next = 0;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly fragments: readonly Fragment[],
  ) {
    this.size = this.spent = fragments.length;
    endpoint.cork();
    this.refill();
    endpoint.uncork();
    // The handshake grants these.
    this.ungranted = 0;
  }

  get needsRefill(): boolean {
    return this.spent >= this.size >> 3;
  }

  /** Whether the peer must be given its credits even if there is no message to carry them. */
  get needsGrant(): boolean {
    return this.ungranted >= this.size >> 2;
  }

  /** The fragment of the receive that has just completed. It is valid until the next `refill`. */
  take(): Fragment {
    const fragment = this.fragments[this.next];
    if (++this.next === this.size) this.next = 0;
    this.spent++;
    return fragment;
  }

  refill(): void {
    const { fragments, size } = this;
    this.ungranted += this.spent;
    for (; this.spent > 0; this.spent--) {
      this.endpoint.postReceive(fragments[(this.next + size - this.spent) % size].whole);
    }
  }

  grant(): number {
    const credits = Math.min(this.ungranted, MAX_GRANT);
    this.ungranted -= credits;
    return credits;
  }
}
