import type { Flow, OutgoingMessage } from './flow.js';
import type { SendQueue } from './send-queue.js';

/** About the heap that the promise and the other objects of a waiting send take. */
const OVERHEAD = 1024;

/** A socket's waiting sends on one connection. */
interface ConnectionUsage {
  bytes: number;
  readonly flows: Set<Flow>;
}

/**
 * Accounts for a socket's waiting sends under `maxBufferedAmount`. At the limit, sends fail on the
 * connection that holds the most bytes, so a peer gains nothing by using many ports.
 */
export class WaitingBudget {
  private bytes = 0;
  private readonly usages = new Map<SendQueue, ConnectionUsage>();

  constructor(readonly limit: number) {}

  add({ flow, length }: OutgoingMessage): void {
    const usage = this.usages.get(flow.sendQueue) ?? { bytes: 0, flows: new Set() };
    this.usages.set(flow.sendQueue, usage);
    usage.flows.add(flow);
    this.charge(flow, usage, length + OVERHEAD);
  }

  delete({ flow, length }: OutgoingMessage): void {
    const usage = this.usages.get(flow.sendQueue) as ConnectionUsage;
    this.charge(flow, usage, -(length + OVERHEAD));
    if (flow.waitingBytes === 0) usage.flows.delete(flow);
    if (usage.bytes === 0) this.usages.delete(flow.sendQueue);
  }

  private charge(flow: Flow, usage: ConnectionUsage, bytes: number): void {
    flow.waitingBytes += bytes;
    usage.bytes += bytes;
    this.bytes += bytes;
  }

  /**
   * Whether a new send must fail: it would exceed the limit, and its own flow would hold the most
   * bytes. A flow's first waiting send is never refused.
   */
  refuses(flow: Flow, length: number): boolean {
    const cost = length + OVERHEAD;
    if (flow.waitingBytes === 0 || this.bytes + cost <= this.limit) return false;
    if (flow.waitingBytes + cost > this.limit) return true;
    const own = this.usages.get(flow.sendQueue) as ConnectionUsage;
    for (const { bytes } of this.usages.values()) if (bytes > own.bytes + cost) return false;
    for (const other of own.flows) if (other.waitingBytes > flow.waitingBytes + cost) return false;
    return true;
  }

  /** While the limit is passed, returns a waiting send to drop, from a flow other than `exempt`. */
  excess(exempt: Flow): OutgoingMessage | undefined {
    if (this.bytes <= this.limit) return undefined;
    let largest: ConnectionUsage | undefined;
    let most = 0;
    for (const [sendQueue, usage] of this.usages) {
      const bytes = usage.bytes - (sendQueue === exempt.sendQueue ? exempt.waitingBytes : 0);
      if (bytes <= most) continue;
      largest = usage;
      most = bytes;
    }
    if (largest === undefined) return undefined;
    // Pick the first flow that holds at least the mean: finding the largest would scan every flow.
    const count = largest.flows.size - (largest.flows.has(exempt) ? 1 : 0);
    for (const flow of largest.flows) {
      if (flow !== exempt && flow.waitingBytes * count >= most) return flow.waiting.at(0);
    }
    return undefined;
  }
}
