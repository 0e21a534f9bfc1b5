/** A connection's sending side, which outlives its links: queues, sequence numbers, congestion. */
import { DatError } from '../../dat/index.js';
import type { Peer } from './address.js';
import { LinkedList } from '../../support/linked-list.js';
import { CongestionMap } from './congestion-map.js';
import { counters } from './counters.js';
import { Flow, type FlowOwner, type Obstacle, type Outgoing } from './flow.js';
import { costOf, Slab } from './slab.js';
import { tunables } from './tunables.js';
import { ACK_REQUIRED, PING_PORT, RETRANSMITTED } from './wire.js';

const all = (): boolean => true;
const keyOf = (source: number, destination: number): number => (source << 16) | destination;

export class Outbox {
  /** The peer's congested ports. */
  readonly congestion = new CongestionMap();
  nextSequence = 1;
  /** Bytes admitted and not yet acknowledged. */
  buffered = 0;
  /** Messages admitted and not yet transmitted, and those transmitted and not yet acknowledged. */
  unsent = 0;
  unacknowledged = 0;
  /** Its connection has made way for another peer's, so nothing more may be sent through it. */
  forgotten = false;

  private readonly flows = new Map<number, Flow>();
  /** Flows that have something to transmit. They take turns, a message each. */
  private readonly turns = new LinkedList<Flow>();
  /** Flows that are waiting for room, or for their port to clear. */
  private readonly stalled = new Set<Flow>();
  /** Stalled flows that only a congestion map can help, kept apart so that no acknowledgement visits them. */
  private readonly paused = new Set<Flow>();
  /** The part of `buffered` that is for congested ports. */
  private congestedBytes = 0;
  private readonly sent = new LinkedList<Outgoing>();
  /** The first of `sent` that the present link has not carried. */
  private resend: Outgoing | undefined = undefined;
  /** Whether resending waits for the link's first congestion map. */
  private awaitsMap = false;
  private readonly slab = new Slab('private');

  /** `wake` is called when there is something new to transmit, or a new reason to connect. */
  constructor(
    readonly peer: Peer,
    private readonly wake: () => void,
  ) {}

  /** Whether anything depends on there being a link. */
  get needsLink(): boolean {
    return this.buffered > 0 || this.stalled.size > 0 || this.paused.size > 0;
  }

  get hasMore(): boolean {
    return !this.awaitsMap && (this.resend !== undefined || this.turns.first !== undefined);
  }

  /** The oldest sequence that is yet to be acknowledged, or 0. */
  get oldest(): number {
    return this.sent.first?.sequence ?? 0;
  }

  /** Whether it holds anything but answers to pings. */
  get servesSockets(): boolean {
    return this.holds((owner) => owner.port !== PING_PORT);
  }

  /** Whether it holds anything for a socket that must never lose a message. */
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

  /** Forgets a flow if nothing is left of it. */
  prune(flow: Flow): void {
    if (!flow.isIdle) return;
    if (this.paused.size > 0) this.paused.delete(flow);
    if (flow.owner.recent === flow) return;
    this.flows.delete(keyOf(flow.owner.port, flow.port));
  }

  /** What a new send would have to wait for. */
  obstacle(flow: Flow): Obstacle | undefined {
    if (this.congestion.has(flow.port)) return 'congested';
    return flow.waiting.length === 0 && this.hasRoom(flow) ? undefined : 'full';
  }

  private hasRoom(flow: Flow): boolean {
    if (flow.buffered >= flow.owner.bufferSize) return false;
    const limit = tunables.connectionSendLimit;
    if (this.buffered < limit) return true;
    // Congested ports may hold the whole limit for ever, so the others go on, a message at a time.
    const isBlockedByCongestion = this.buffered - this.congestedBytes < limit;
    return isBlockedByCongestion && flow.buffered === 0 && this.buffered < 2 * limit;
  }

  /** The caller guarantees that there is no obstacle. */
  send(message: Outgoing): void {
    this.admit(message);
    this.wake();
  }

  /** Looks at the flow again after each acknowledgement and each congestion map. */
  stall(flow: Flow): void {
    this.stalled.add(flow);
    this.wake();
  }

  private admit(message: Outgoing): void {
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

  private admitLate(message: Outgoing): void {
    const { admission } = message;
    message.admission = undefined;
    if (message.data.length === message.length) {
      message.flow.owner.admitted(message);
      this.admit(message);
      admission?.resolve();
      return;
    }
    const cause = 'The buffer of a message was detached or resized while its send was waiting';
    const error = new DatError('DAT_INVALID_STATE', cause);
    admission?.reject(error);
    message.operation?.refuse(error, 'cancelled');
    this.settle(message);
  }

  private schedule(flow: Flow): void {
    if (!this.turns.has(flow)) this.turns.push(flow);
  }

  /** The next message for the link. A new one gets its sequence only now, so none has to wait. */
  take(): Outgoing | undefined {
    const again = this.resend;
    if (again !== undefined) {
      this.resend = again.next;
      again.flags = RETRANSMITTED | ACK_REQUIRED;
      counters.retransmitted++;
      return again;
    }
    for (let flow = this.turns.shift(); flow !== undefined; flow = this.turns.shift()) {
      if (this.congestion.has(flow.port)) {
        this.stalled.add(flow);
        continue;
      }
      const message = flow.ready.shift();
      if (message === undefined) continue;
      if (flow.ready.first !== undefined) this.schedule(flow);
      message.sequence = this.nextSequence++;
      this.unsent--;
      this.unacknowledged++;
      this.sent.push(message);
      counters.sent++;
      return message;
    }
    return undefined;
  }

  /** Says whether it was news. One that is ahead of us was meant for a predecessor. */
  acknowledge(sequence: number): boolean {
    const { sent } = this;
    let message = sent.first;
    if (message === undefined || sequence < message.sequence) return false;
    if (sequence >= this.nextSequence) return false;
    for (; message !== undefined && message.sequence <= sequence; message = sent.first) {
      if (this.resend === message) this.resend = message.next;
      sent.shift();
      message.operation?.acknowledge();
      this.settle(message);
    }
    if (this.stalled.size > 0) this.retry();
    return true;
  }

  /**
   * For a peer whose first frame is a map that acknowledges all that it has. What is left after
   * that has surely not arrived, so it need not be resent ahead of messages for other ports.
   */
  awaitMap(): void {
    this.awaitsMap = this.resend !== undefined;
  }

  setCongestion(bits: Uint8Array): void {
    this.congestion.replace(bits);
    this.congestedBytes = 0;
    for (const { port, buffered } of this.flows.values()) {
      if (this.congestion.has(port)) this.congestedBytes += buffered;
    }
    for (const flow of this.paused) this.stalled.add(flow);
    this.paused.clear();
    if (this.awaitsMap) this.recallCongested();
    this.awaitsMap = false;
    this.retry();
  }

  /** Puts messages back at the head of their flows, as if they had never been transmitted. */
  private recallCongested(): void {
    const recalled = this.extractSent(({ flow }) => this.congestion.has(flow.port));
    for (const message of recalled.reverse()) {
      message.sequence = message.flags = 0;
      message.flow.ready.unshift(message);
      this.stalled.add(message.flow);
    }
    this.unacknowledged -= recalled.length;
    this.unsent += recalled.length;
  }

  /** The link has gone. Whatever it may have lost is to be sent again, but for RDMA. */
  rewind(): void {
    const lost = this.extractSent(
      ({ operation }) => (operation?.state ?? 'succeeded') !== 'succeeded',
    );
    for (const message of lost) {
      message.operation?.lose('flushed');
      this.settle(message);
    }
    this.resend = this.sent.first;
    this.awaitsMap = false;
    this.retry();
  }

  /** Gives up all that it has, although no socket asked for that. Returns the number of messages. */
  abandon(error: DatError): number {
    return this.cancel(all, error, true);
  }

  /** Gives up all that these flows have, and says how many messages that was. */
  cancel(covers: (flow: Flow) => boolean, error: DatError, isLoss = false): number {
    const flows = [...this.flows.values()].filter(covers);
    if (flows.length === 0) return 0;
    const messages = [
      this.extractSent(({ flow }) => covers(flow)),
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
      if (isLoss && flow.refusal !== undefined) flow.owner.cleared(flow, flow.refusal);
      flow.refusal = undefined;
      this.prune(flow);
    }
    counters.cancelled += messages.length;
    this.retry();
    this.wake();
    return messages.length;
  }

  /** Gives up a message that has not been taken for transmission. */
  withdraw(message: Outgoing): void {
    this.drop(message);
    this.wake();
  }

  /** Gives up one message, of which the peer has seen nothing. */
  drop(message: Outgoing): void {
    const { flow } = message;
    if (message.sequence !== 0) this.sent.remove(message);
    else (message.cost === 0 ? flow.waiting : flow.ready).remove(message);
    this.settle(message);
    this.retry();
  }

  private extractSent(matches: (message: Outgoing) => boolean): Outgoing[] {
    while (this.resend !== undefined && matches(this.resend)) this.resend = this.resend.next;
    return this.sent.extract(matches);
  }

  private settle(message: Outgoing): void {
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

  private retry(): void {
    for (const flow of this.stalled) {
      if (this.congestion.has(flow.port) && !flow.isIdle) {
        this.stalled.delete(flow);
        this.paused.add(flow);
        continue;
      }
      if (flow.ready.first !== undefined) this.schedule(flow);
      while (flow.waiting.length > 0 && this.hasRoom(flow)) {
        this.admitLate(flow.waiting.shift());
      }
      const { refusal } = flow;
      if (flow.waiting.length > 0) continue;
      if (refusal !== undefined && !this.hasRoom(flow)) continue;
      this.stalled.delete(flow);
      if (refusal === undefined) continue;
      flow.refusal = undefined;
      flow.owner.cleared(flow, refusal);
      this.prune(flow);
    }
  }
}
