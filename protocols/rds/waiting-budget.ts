import type { Flow, Outgoing } from './flow.js';
import type { Outbox } from './outbox.js';

/** About what the promise and the other objects of a waiting send take of the heap. */
const OVERHEAD = 1024;

/** What waits on one connection. */
interface Share {
  bytes: number;
  readonly flows: Set<Flow>;
}

/**
 * Accounts for a socket's waiting sends under `maxBufferedAmount`. At the limit, the loss falls on
 * the connection that holds the most, so a peer gains nothing by using many ports.
 */
export class WaitingBudget {
  private bytes = 0;
  private readonly shares = new Map<Outbox, Share>();

  constructor(readonly limit: number) {}

  add({ flow, length }: Outgoing): void {
    const share = this.shares.get(flow.outbox) ?? { bytes: 0, flows: new Set() };
    this.shares.set(flow.outbox, share);
    share.flows.add(flow);
    this.charge(flow, share, length + OVERHEAD);
  }

  delete({ flow, length }: Outgoing): void {
    const share = this.shares.get(flow.outbox) as Share;
    this.charge(flow, share, -(length + OVERHEAD));
    if (flow.waitingBytes === 0) share.flows.delete(flow);
    if (share.bytes === 0) this.shares.delete(flow.outbox);
  }

  private charge(flow: Flow, share: Share, bytes: number): void {
    flow.waitingBytes += bytes;
    share.bytes += bytes;
    this.bytes += bytes;
  }

  /** Whether one more send would pass the limit, with its own flow holding the most. */
  refuses(flow: Flow, length: number): boolean {
    const cost = length + OVERHEAD;
    if (flow.waitingBytes === 0 || this.bytes + cost <= this.limit) return false;
    if (flow.waitingBytes + cost > this.limit) return true;
    const own = this.shares.get(flow.outbox) as Share;
    for (const { bytes } of this.shares.values()) if (bytes > own.bytes + cost) return false;
    for (const other of own.flows) if (other.waitingBytes > flow.waitingBytes + cost) return false;
    return true;
  }

  /** While the limit is passed, returns a send to give up, from a flow other than `spared`. */
  excess(spared: Flow): Outgoing | undefined {
    if (this.bytes <= this.limit) return undefined;
    let largest: Share | undefined;
    let most = 0;
    for (const [outbox, share] of this.shares) {
      const bytes = share.bytes - (outbox === spared.outbox ? spared.waitingBytes : 0);
      if (bytes > most) [largest, most] = [share, bytes];
    }
    if (largest === undefined) return undefined;
    // The first flow that holds at least the mean, since there may be too many to find the largest.
    const count = largest.flows.size - (largest.flows.has(spared) ? 1 : 0);
    for (const flow of largest.flows) {
      if (flow !== spared && flow.waitingBytes * count >= most) return flow.waiting.at(0);
    }
    return undefined;
  }
}
