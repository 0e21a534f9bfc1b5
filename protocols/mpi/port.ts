import { Timer } from '../../runtime/timers.js';
import type { Job } from './job.js';
import { type Mailbox, Match, type Receiver } from './mailbox.js';
import { Send } from './outbound.js';
import type { Type, TypedArray } from './values.js';

/** One rank of a communicator. */
export interface Member {
  readonly worldRank: number;
  /** Each rank numbers its own mailboxes, so making a communicator needs no agreement. */
  readonly context: number;
}

const REVIEW_MS = 1000;

/** What a send resolves with when it had no need to wait. */
export const SENT = Promise.resolve();

/** One mailbox of a communicator here, and the way to its counterpart at each member. */
export class Port {
  private review: Timer | undefined = undefined;

  constructor(
    private readonly job: Job,
    private readonly members: readonly Member[],
    readonly mailbox: Mailbox,
  ) {}

  /** Gives nothing if the message has gone already. */
  send(to: number, tag: number, type: Type, body: TypedArray): Send | undefined {
    if (this.job.failure !== undefined) throw this.job.failure;
    const member = this.members[to];
    const context = member.context + (this.mailbox.context & 1);
    const { outbound } = this.job.peer(member.worldRank);
    if (outbound.trySend(context, tag, type, body)) return undefined;
    const send = new Send(context, tag, type, body);
    outbound.enqueue(send);
    return send;
  }

  withdraw(to: number, send: Send): boolean {
    return this.job.peer(this.members[to].worldRank).outbound.withdraw(send);
  }

  takeCopy(to: number, send: Send): boolean {
    return this.job.peer(this.members[to].worldRank).outbound.takeCopy(send);
  }

  /** Waiting for a rank connects to it, so that its end is noticed. */
  post(receive: Receiver): void {
    const { from } = receive;
    const { job, mailbox } = this;
    if (job.failure !== undefined) receive.rejectHandled(job.failure);
    else if (!mailbox.post(receive)) return;
    else if (from < 0) this.review ??= Timer.after(REVIEW_MS, this.reviewSenders).unref();
    else if (job.peer(from).inbound.hasSaidGoodbye) mailbox.giveUpOn(from);
  }

  /**
   * A wait for any rank ends when all the others have finalized. One that has not is enough to go
   * on, so more are connected to only when there is none, twice as many each time.
   */
  private readonly reviewSenders = (): void => {
    const { job, mailbox } = this;
    this.review = undefined;
    const others = this.members
      .map(({ worldRank }) => worldRank)
      .filter((rank) => rank !== job.rank);
    if (others.length === 0 || !mailbox.awaitsAnyone) return;
    const left = others.filter((rank) => !job.peers.get(rank)?.inbound.hasSaidGoodbye);
    if (left.length === 0) {
      mailbox.giveUpOn(Match.any);
      return;
    }
    if (!left.some((rank) => job.peers.has(rank))) {
      for (const rank of left.slice(0, 1 + others.length - left.length)) job.peer(rank);
    }
    this.review = Timer.after(REVIEW_MS, this.reviewSenders).unref();
  };
}
