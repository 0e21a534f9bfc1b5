/**
 * A connection's sending side, which outlives its links. It stands for Linux's `cp_send_queue` and
 * `cp_retrans`, with the former split into a flow for each pair of ports.
 *
 *     flow.waiting
 *          | admit: copy the bytes, and count them against the send buffers
 *     flow.ready
 *          | take: serve the flows in round robin, and assign the sequence
 *     sent
 *          | acknowledge: release the send buffers
 *          v
 *
 * After a link fails, `take` first goes through `sent` again, from `nextRetransmit`.
 */
import { DatError } from '../../dat/index.js';
import { lengthNow } from '../../support/arguments.js';
import { LinkedList } from '../../support/linked-list.js';
import type { Peer } from './address.js';
import { CongestionMap } from './congestion-map.js';
import { counters } from './counters.js';
import { Flow, type FlowOwner, type BlockReason, type OutgoingMessage } from './flow.js';
import { costOf, Slab } from './slab.js';
import { tunables } from './tunables.js';
import { ACK_REQUIRED, PING_PORT, RETRANSMITTED } from './wire.js';

const all = (): boolean => true;
const keyOf = (source: number, destination: number): number => (source << 16) | destination;

export class SendQueue {
  /** The peer's congested ports. */
  readonly congestion = new CongestionMap();
  nextSendSequence = 1;
  /** Bytes admitted and not yet acknowledged. */
  buffered = 0;
  /** The number of messages admitted and not yet transmitted. */
  unsent = 0;
  /** The number of messages transmitted and not yet acknowledged. */
  unacknowledged = 0;
  /** Set when the connection is evicted under `maxConnections`, after which nothing may be sent. */
  isEvicted = false;

  private readonly flows = new Map<number, Flow>();
  /** Flows that have a message ready. Each transmits one message, and then goes to the back. */
  private readonly roundRobin = new LinkedList<Flow>();
  /** Flows that are waiting for buffer space, or whose port may have become congested. */
  private readonly blockedFlows = new Set<Flow>();
  /**
   * Blocked flows whose port is congested. Only a new congestion map can unblock them, so they are
   * kept out of `blockedFlows`, which each acknowledgement scans.
   */
  private readonly congestedFlows = new Set<Flow>();
  /** The part of `buffered` that is for congested ports. */
  private congestedBytes = 0;
  /** Messages transmitted and not yet acknowledged, in sequence order. */
  private readonly sent = new LinkedList<OutgoingMessage>();
  /** The first message of `sent` that the current link has not carried. */
  private nextRetransmit: OutgoingMessage | undefined = undefined;
  /** Whether retransmission waits for the link's first congestion map. */
  private awaitsMap = false;
  private readonly slab = new Slab('private');

  /** `wake` is called when there is something new to transmit, or a new reason to connect. */
  constructor(
    readonly peer: Peer,
    private readonly wake: () => void,
  ) {}

  /** Whether there is an unacknowledged message, or a blocked flow. */
  get needsLink(): boolean {
    return this.buffered > 0 || this.blockedFlows.size > 0 || this.congestedFlows.size > 0;
  }

  get hasMore(): boolean {
    return (
      !this.awaitsMap && (this.nextRetransmit !== undefined || this.roundRobin.first !== undefined)
    );
  }

  /** The oldest sequence that is yet to be acknowledged, or 0. */
  get oldest(): number {
    return this.sent.first?.sequence ?? 0;
  }

  /** Whether any flow is busy for a socket, as opposed to only with pongs (answers to pings). */
  get servesSockets(): boolean {
    return this.holds((owner) => owner.port !== PING_PORT);
  }

  /**
   * Whether any flow is busy for a socket with no `maxBufferedAmount`, whose messages an eviction
   * must not drop.
   */
  get servesUnboundedSockets(): boolean {
    return this.holds((owner) => owner.port !== PING_PORT && !owner.isBounded);
  }

  private holds(matches: (owner: FlowOwner) => boolean): boolean {
    for (const flow of this.flows.values()) if (!flow.isIdle && matches(flow.owner)) return true;
    return false;
  }

  flow(owner: FlowOwner, port: number): Flow {
    const key = keyOf(owner.port, port);
    let flow = this.flows.get(key);
    if (flow === undefined) this.flows.set(key, (flow = new Flow(this, owner, port)));
    return flow;
  }

  /** Deletes a flow if it is idle, unless its socket has it cached as `lastFlow`. */
  prune(flow: Flow): void {
    if (!flow.isIdle) return;
    if (this.congestedFlows.size > 0) this.congestedFlows.delete(flow);
    if (flow.owner.lastFlow === flow) return;
    this.flows.delete(keyOf(flow.owner.port, flow.port));
  }

  /** Why a new send on the flow would have to wait; `undefined` if it can be admitted now. */
  blockReason(flow: Flow): BlockReason | undefined {
    if (this.congestion.has(flow.port)) return 'congested';
    return flow.waiting.length === 0 && this.hasRoom(flow) ? undefined : 'full';
  }

  private hasRoom(flow: Flow): boolean {
    if (flow.buffered >= flow.owner.bufferSize) return false;
    const limit = tunables.connectionSendLimit;
    if (this.buffered < limit) return true;
    // Messages to congested ports may fill `connectionSendLimit` indefinitely. So that other flows
    // still progress, each may then buffer one message, until the total is twice the limit.
    const isBlockedByCongestion = this.buffered - this.congestedBytes < limit;
    return isBlockedByCongestion && flow.buffered === 0 && this.buffered < 2 * limit;
  }

  /**
   * Admits a message and wakes the connection. The caller guarantees that the flow is not blocked.
   */
  send(message: OutgoingMessage): void {
    this.admit(message);
    this.wake();
  }

  /** Marks the flow as blocked, so that acknowledgements and congestion maps recheck it. */
  block(flow: Flow): void {
    this.blockedFlows.add(flow);
    this.wake();
  }

  private admit(message: OutgoingMessage): void {
    const { flow } = message;
    const cost = (message.cost = costOf(message.length));
    message.data = this.slab.copy(message.data);
    flow.buffered += cost;
    flow.owner.buffered += cost;
    this.buffered += cost;
    this.unsent++;
    flow.ready.push(message);
    this.schedule(flow);
  }

  private admitWaiting(message: OutgoingMessage): void {
    const { admission } = message;
    message.admission = undefined;
    if (lengthNow(message.data) === message.length) {
      message.flow.owner.admitted(message);
      this.admit(message);
      admission?.resolve();
      return;
    }
    const cause = 'The buffer of a message was detached or resized while its send was waiting';
    const error = new DatError('DAT_INVALID_STATE', cause);
    admission?.reject(error);
    message.operation?.failAndReport(error, 'cancelled');
    this.settle(message);
  }

  private schedule(flow: Flow): void {
    if (!this.roundRobin.has(flow)) this.roundRobin.push(flow);
  }

  /**
   * Returns the next message to transmit. A new one gets its sequence only now, so that the
   * messages of a congested flow leave no gap that other flows would wait behind.
   */
  take(): OutgoingMessage | undefined {
    const retransmit = this.nextRetransmit;
    if (retransmit !== undefined) {
      this.nextRetransmit = retransmit.next;
      retransmit.flags = RETRANSMITTED | ACK_REQUIRED;
      counters.retransmitted++;
      return retransmit;
    }
    for (let flow = this.roundRobin.shift(); flow !== undefined; flow = this.roundRobin.shift()) {
      if (this.congestion.has(flow.port)) {
        this.blockedFlows.add(flow);
        continue;
      }
      const message = flow.ready.shift();
      if (message === undefined) continue;
      if (flow.ready.first !== undefined) this.schedule(flow);
      message.sequence = this.nextSendSequence++;
      this.unsent--;
      this.unacknowledged++;
      this.sent.push(message);
      counters.sent++;
      return message;
    }
    return undefined;
  }

  /**
   * Settles the messages up to `sequence`, like Linux's `rds_send_drop_acked`, and returns whether
   * there were any. An acknowledgement of a sequence that we have not sent is ignored: it was meant
   * for an earlier process at this address.
   */
  acknowledge(sequence: number): boolean {
    const { sent } = this;
    let message = sent.first;
    if (message === undefined || sequence < message.sequence) return false;
    if (sequence >= this.nextSendSequence) return false;
    for (; message !== undefined && message.sequence <= sequence; message = sent.first) {
      if (this.nextRetransmit === message) this.nextRetransmit = message.next;
      sent.shift();
      message.operation?.acknowledge();
      this.settle(message);
    }
    if (this.blockedFlows.size > 0) this.unblockFlows();
    return true;
  }

  /**
   * Delays retransmission until the peer's first congestion map, whose frames also acknowledge all
   * that a udapl peer has received. Messages still unacknowledged then never arrived, so those for
   * congested ports can be requeued instead of being retransmitted ahead of the others.
   */
  awaitMap(): void {
    this.awaitsMap = this.nextRetransmit !== undefined;
  }

  setCongestion(bits: Uint8Array): void {
    this.congestion.replace(bits);
    this.congestedBytes = 0;
    for (const { port, buffered } of this.flows.values()) {
      if (this.congestion.has(port)) this.congestedBytes += buffered;
    }
    for (const flow of this.congestedFlows) this.blockedFlows.add(flow);
    this.congestedFlows.clear();
    if (this.awaitsMap) this.requeueCongested();
    this.awaitsMap = false;
    this.unblockFlows();
  }

  /** Puts messages back at the head of their flows, as if they had never been transmitted. */
  private requeueCongested(): void {
    const requeued = this.extractUnacknowledged(({ flow }) => this.congestion.has(flow.port));
    for (const message of requeued.reverse()) {
      message.sequence = message.flags = 0;
      message.flow.ready.unshift(message);
      this.blockedFlows.add(message.flow);
    }
    this.unacknowledged -= requeued.length;
    this.unsent += requeued.length;
  }

  /**
   * Rewinds to the oldest unacknowledged message after a link has closed. A message whose RDMA
   * operation has not succeeded is dropped instead, since an operation is never repeated.
   */
  resetForRetransmit(): void {
    const lost = this.extractUnacknowledged(
      ({ operation }) => (operation?.state ?? 'succeeded') !== 'succeeded',
    );
    for (const message of lost) {
      message.operation?.failWithStatus('flushed');
      this.settle(message);
    }
    this.nextRetransmit = this.sent.first;
    this.awaitsMap = false;
    this.unblockFlows();
  }

  /**
   * Drops every message because the connection is evicted, and tells their sockets of the loss.
   * Returns the number of messages.
   */
  abandon(error: DatError): number {
    return this.cancel(all, error, true);
  }

  /** Drops the messages of the flows that `covers` selects, and returns their number. */
  cancel(covers: (flow: Flow) => boolean, error: DatError, isLoss = false): number {
    const flows = [...this.flows.values()].filter(covers);
    if (flows.length === 0) return 0;
    const messages = [
      this.extractUnacknowledged(({ flow }) => covers(flow)),
      ...flows.flatMap(({ ready, waiting }) => [ready.extract(all), [...waiting]]),
    ].flat();
    for (const { waiting } of flows) waiting.clear();
    for (const message of messages) {
      if (isLoss) message.flow.owner.lost(message, error);
      message.admission?.rejectHandled(error);
      message.operation?.cancel(error);
      this.settle(message);
    }
    for (const flow of flows) {
      if (isLoss && flow.trySendBlockedBy !== undefined)
        flow.owner.unblocked(flow, flow.trySendBlockedBy);
      flow.trySendBlockedBy = undefined;
      this.prune(flow);
    }
    counters.cancelled += messages.length;
    this.unblockFlows();
    this.wake();
    return messages.length;
  }

  /** Drops a message that `take` has not returned, and transmits what that unblocks. */
  withdraw(message: OutgoingMessage): void {
    this.drop(message);
    this.wake();
  }

  /** Drops one message, of which no frame has been posted. */
  drop(message: OutgoingMessage): void {
    const { flow } = message;
    if (message.sequence !== 0) this.sent.remove(message);
    else (message.cost === 0 ? flow.waiting : flow.ready).remove(message);
    this.settle(message);
    this.unblockFlows();
  }

  private extractUnacknowledged(matches: (message: OutgoingMessage) => boolean): OutgoingMessage[] {
    while (this.nextRetransmit !== undefined && matches(this.nextRetransmit))
      this.nextRetransmit = this.nextRetransmit.next;
    return this.sent.extract(matches);
  }

  /** Releases a message's buffer space. The caller has removed it from its queue. */
  private settle(message: OutgoingMessage): void {
    const { flow, cost } = message;
    if (message.sequence !== 0) this.unacknowledged--;
    else if (cost !== 0) this.unsent--;
    flow.buffered -= cost;
    flow.owner.buffered -= cost;
    this.buffered -= cost;
    if (this.congestion.has(flow.port)) this.congestedBytes -= cost;
    flow.owner.settled(message);
    if (flow.buffered === 0) this.prune(flow);
  }

  /**
   * Admits the waiting sends that now fit, and notifies sockets whose `trySend` can succeed again.
   */
  private unblockFlows(): void {
    for (const flow of this.blockedFlows) {
      if (this.congestion.has(flow.port) && !flow.isIdle) {
        this.blockedFlows.delete(flow);
        this.congestedFlows.add(flow);
        continue;
      }
      if (flow.ready.first !== undefined) this.schedule(flow);
      while (flow.waiting.length > 0 && this.hasRoom(flow)) {
        this.admitWaiting(flow.waiting.shift());
      }
      const { trySendBlockedBy } = flow;
      if (flow.waiting.length > 0) continue;
      if (trySendBlockedBy !== undefined && !this.hasRoom(flow)) continue;
      this.blockedFlows.delete(flow);
      if (trySendBlockedBy === undefined) continue;
      flow.trySendBlockedBy = undefined;
      flow.owner.unblocked(flow, trySendBlockedBy);
      this.prune(flow);
    }
  }
}
