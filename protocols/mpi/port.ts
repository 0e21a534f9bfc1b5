import type { Job } from './job.js';
import type { Mailbox, Receiver } from './mailbox.js';
import { Send } from './outbound.js';
import type { Type, TypedArray } from './values.js';

/** One rank of a communicator. */
export interface Member {
  readonly worldRank: number;
  /** Each rank numbers its own mailboxes, so making a communicator needs no agreement. */
  readonly context: number;
}

/** What a send resolves with when it had no need to wait. */
export const SENT = Promise.resolve();

/** One mailbox of a communicator here, and the way to its counterpart at each member. */
export class Port {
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

  /** Waiting for a rank connects to it, so that its end is noticed. */
  post(receive: Receiver): void {
    const { from } = receive;
    const { job, mailbox } = this;
    if (job.failure !== undefined) receive.rejectHandled(job.failure);
    else if (mailbox.post(receive) && from >= 0 && job.peer(from).inbound.hasSaidGoodbye) {
      mailbox.giveUpOn(from);
    }
  }
}
