import { engine } from '../../runtime/engine.js';
import { Timer } from '../../runtime/timers.js';
import type { Job } from './job.js';
import { Match } from './match-queue.js';
import { type MatchTable, Receive, type ReceiveKind } from './match-table.js';
import { Reply, Send, SendMode, type Wire } from './outbound.js';
import type { Peer } from './peer.js';
import { byteLengthOf, duplicate, isTemporary, type Type, type TypedArray } from './values.js';

/** One rank of a communicator. */
export interface Member {
  readonly worldRank: number;
  /** That rank's context id for the communicator. Each picks its own, so no agreement is needed. */
  readonly context: number;
}

/** How often a pending any-source receive checks that some other rank can still send. */
const SENDER_CHECK_MS = 1000;

/**
 * Sends and receives in one context of a communicator. It maps the communicator's ranks to peers
 * and to their context ids.
 */
export class Port {
  private senderCheck: Timer | undefined = undefined;
  private senderChecks = 0;
  /** The peer that was last used, which saves a lookup in a run of calls to one rank. */
  private lastPeer: Peer | undefined = undefined;

  constructor(
    private readonly job: Job,
    private readonly members: readonly Member[],
    readonly matchTable: MatchTable,
  ) {}

  /** Starts a send, and returns it, or `undefined` if the message was sent at once. */
  send(
    to: number,
    tag: number,
    type: Type,
    body: TypedArray,
    mode = SendMode.collective,
  ): Send | undefined {
    if (this.job.failure !== undefined) throw this.job.failure;
    const member = this.members[to];
    const context = member.context + (this.matchTable.context & 1);
    const { outbound } = this.peer(member.worldRank);
    const mayBeEager = mode !== SendMode.synchronous;
    if (mayBeEager && outbound.trySend(context, tag, type, body, byteLengthOf(body, type)))
      return undefined;
    const send = new Send(context, tag, type, isTemporary(body) ? duplicate(body) : body, mode);
    outbound.enqueue(send);
    return send;
  }

  /** Sends a short array at once, to the rank that was last used, or else returns `false`. */
  trySendArray(to: number, tag: number, type: Type, array: TypedArray): boolean {
    const { lastPeer } = this;
    const { worldRank, context } = this.members[to];
    if (lastPeer === undefined || lastPeer.rank !== worldRank || this.job.failure !== undefined)
      return false;
    const length = byteLengthOf(array, type);
    return (
      length > 0 &&
      lastPeer.outbound.trySend(context + (this.matchTable.context & 1), tag, type, array, length)
    );
  }

  private peer(worldRank: number): Peer {
    const { lastPeer } = this;
    return lastPeer?.rank === worldRank ? lastPeer : (this.lastPeer = this.job.peer(worldRank));
  }

  withdraw(to: number, send: Send): boolean {
    return this.peer(this.members[to].worldRank).outbound.withdraw(send);
  }

  releaseArray(to: number, send: Send): Promise<void> {
    return this.peer(this.members[to].worldRank).outbound.releaseArray(send);
  }

  /**
   * Starts a receive, and returns it. It returns `undefined` instead if a reply came during the call,
   * had `replyTag`, and exactly filled `into`. Such a message needs no matching and no `Receive`.
   */
  receive(
    kind: ReceiveKind,
    from: number,
    tag: number,
    into: TypedArray | undefined,
    replyTag: number,
  ): Receive | undefined {
    const reply = this.replyWire(from, replyTag, into)?.receiveReply(
      this.matchTable.context,
      replyTag,
      into as TypedArray,
    );
    return reply === Reply.received
      ? undefined
      : this.post(kind, from, tag, into, reply !== Reply.none);
  }

  /** Returns the wire on which a receive may take its message directly, without being posted. */
  replyWire(from: number, tag: number, into: TypedArray | undefined): Wire | undefined {
    // A wildcard makes the bitwise or negative.
    if (into === undefined || (from | tag) < 0 || !this.matchTable.isEmpty) return undefined;
    if (this.job.failure !== undefined) return undefined;
    const peer = this.peer(from);
    return peer.inbound.hasSaidGoodbye ? undefined : peer.outbound.wire;
  }

  /**
   * Posts a receive. If it must wait for a particular rank, this connects to that rank, so that its
   * finalize or its failure is noticed.
   */
  post(
    kind: ReceiveKind,
    from: number,
    tag: number,
    into: TypedArray | undefined,
    mayPoll: boolean,
  ): Receive {
    const receive = new Receive(kind, from, tag, into);
    const { pending } = receive;
    const { failure } = this.job;
    if (failure !== undefined) pending.rejectHandled(failure);
    else if (this.matchTable.post(receive)) this.awaitSender(receive, mayPoll);
    if (pending.isSettled) engine.countImmediateCall();
    else pending.hold();
    return receive;
  }

  private awaitSender(receive: Receive, mayPoll: boolean): void {
    const { from } = receive;
    if (from < 0) {
      this.senderCheck ??= Timer.after(SENDER_CHECK_MS, this.checkSenders).unref();
      return;
    }
    const { inbound, outbound } = this.peer(from);
    if (inbound.hasSaidGoodbye) this.matchTable.failReceivesFrom(from);
    else if (!this.matchTable.isOnlyReceive(receive)) engine.stopBusyPolling();
    else if (mayPoll) outbound.wire?.pollForReply?.();
  }

  /**
   * Fails any-source receives once all the other ranks have finalized. Only a connection reveals a
   * rank's finalize or its death, so this connects to more ranks, from the next one on. If all the
   * connected ones have finalized it doubles their number. Otherwise it adds one whenever the count of
   * checks has doubled, so that a job which waits for long stays sparsely connected.
   */
  private readonly checkSenders = (): void => {
    const { job, matchTable } = this;
    this.senderCheck = undefined;
    const ranks = this.members.map(({ worldRank }) => worldRank);
    const own = ranks.indexOf(job.rank);
    const others = [...ranks.slice(own + 1), ...ranks.slice(0, own)];
    if (others.length === 0 || !matchTable.hasAnySourceReceive) return;
    const left = others.filter((rank) => !job.peers.get(rank)?.inbound.hasSaidGoodbye);
    if (left.length === 0) {
      matchTable.failReceivesFrom(Match.any);
      return;
    }
    const unconnected = left.filter((rank) => !job.peers.has(rank));
    const hasDoubled = Number.isInteger(Math.log2(++this.senderChecks));
    const count =
      unconnected.length === left.length ? 1 + others.length - left.length : Number(hasDoubled);
    for (const rank of unconnected.slice(0, count)) job.peer(rank);
    this.senderCheck = Timer.after(SENDER_CHECK_MS, this.checkSenders).unref();
  };
}
