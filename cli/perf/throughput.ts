/**
 * The rate and bandwidth tests: many operations in flight, posted in corked batches.
 *
 * iWARP breaks a connection that sends with no receive posted, so the server grants credit: an
 * empty message for each quarter of its queue that it has reposted. The client ends a round of
 * sends or writes with an empty message, and the server's answer to that, its tally, stops the clock.
 */
import type { CompletionEvent, RemoteSegment } from '../../dat/index.js';
import { CommandError } from '../terminal.js';
import {
  type Areas,
  type Initiator,
  type Lane,
  type Reactor,
  ReceiveRing,
  type Responder,
  SUPPRESS,
} from './lane.js';
import { operationOf, type Test } from './plan.js';

/** perftest keeps 128 in flight for bandwidth. */
export const throughputDepth = (test: Test): number => (test === 'send-rate' ? 1024 : 128);

const grantOf = (lane: Lane): number => lane.depth / 4;
const batchOf = (lane: Lane): number => lane.depth / 8;
const TALLY_MASK = 2 ** 30 - 1;

const tallyOf = ({ mine }: Lane): DataView =>
  new DataView(mine.tally.bytes.buffer, mine.tally.bytes.byteOffset, mine.tally.length);

/** What the client may send, and what it has sent. */
class Account {
  credit: number;
  private sent = 0;
  private readonly grant: number;
  private readonly tally: DataView;

  constructor(lane: Lane) {
    this.credit = lane.depth;
    this.grant = grantOf(lane);
    this.tally = tallyOf(lane);
  }

  spend(messages: number): void {
    this.credit -= messages;
    this.sent = (this.sent + messages) & TALLY_MASK;
  }

  /** Takes in a message from the server, and says whether it ends the round. */
  settle({ length }: CompletionEvent): boolean {
    if (length === 0) {
      this.credit += this.grant;
      return false;
    }
    const received = this.tally.getUint32(0);
    if (received === this.sent) return true;
    throw new CommandError(`The server counted ${received} messages, but ${this.sent} were sent`);
  }
}

class Streamer implements Initiator, Reactor {
  done = false;
  private server: Areas<RemoteSegment> | undefined = undefined;
  private unposted = 0;
  private batchesInFlight = 0;
  private tallyWanted = false;
  private readonly operation: 'send' | 'write' | 'read';
  private readonly batch: number;
  private readonly account: Account;

  constructor(private readonly lane: Lane) {
    this.operation = operationOf(lane.plan.test);
    this.batch = batchOf(lane);
    this.account = new Account(lane);
    lane.postReceives(lane.mine.tally);
  }

  run(server: Areas<RemoteSegment>, count: number): Promise<void> {
    this.server = server;
    this.unposted = count;
    this.tallyWanted = this.operation !== 'read';
    this.done = false;
    this.fill();
    return this.lane.drive(this);
  }

  react(event: CompletionEvent): void {
    if (event.operation === 'receive') {
      if (this.account.settle(event)) this.done = true;
      this.lane.endpoint.postReceive(event.segment);
    } else if (--this.batchesInFlight === 0 && this.operation === 'read') {
      this.done = this.unposted === 0;
    }
    this.fill();
  }

  private fill(): void {
    const { endpoint, nothing } = this.lane;
    const { account } = this;
    while (this.unposted > 0) {
      const count = Math.min(this.batch, this.unposted);
      const messages = this.operation === 'send' ? count : 0;
      if (endpoint.requestsAvailable < count || account.credit < messages) return;
      account.spend(messages);
      this.postBatch(count);
    }
    if (!this.tallyWanted || endpoint.requestsAvailable === 0 || account.credit === 0) return;
    this.tallyWanted = false;
    account.spend(1);
    endpoint.postSend(nothing, SUPPRESS);
  }

  /** Operations complete in order, so one event speaks for the batch. */
  private postBatch(count: number): void {
    const { endpoint, mine } = this.lane;
    const server = this.server as Areas<RemoteSegment>;
    endpoint.cork();
    for (let left = count; left > 0; left--) {
      const options = left > 1 ? SUPPRESS : undefined;
      if (this.operation === 'send') endpoint.postSend(mine.outbox, options);
      else if (this.operation === 'write') endpoint.postWrite(mine.outbox, server.inbox, options);
      else endpoint.postRead(mine.inbox, server.outbox, options);
    }
    endpoint.uncork();
    this.unposted -= count;
    this.batchesInFlight++;
  }
}

class PromiseStreamer implements Initiator {
  private readonly operation: 'send' | 'write' | 'read';
  private readonly account: Account;
  private readonly notes: ReceiveRing;

  constructor(private readonly lane: Lane) {
    this.operation = operationOf(lane.plan.test);
    this.account = new Account(lane);
    this.notes = new ReceiveRing(lane, lane.mine.tally);
  }

  async run(server: Areas<RemoteSegment>, count: number): Promise<void> {
    const { lane, account, operation } = this;
    const batch = batchOf(lane);
    const inFlight = [];
    for (let left = count; left > 0; left -= batch) {
      const size = Math.min(batch, left);
      if (inFlight.length * batch === lane.depth) await inFlight.shift();
      if (operation === 'send') {
        while (account.credit < size) await this.hear();
        account.spend(size);
      }
      inFlight.push(this.startBatch(server, size));
    }
    if (operation !== 'read') await this.awaitTally();
    await Promise.all(inFlight);
  }

  /** Operations complete in order, so the last promise speaks for the batch. */
  private startBatch(server: Areas<RemoteSegment>, count: number): Promise<unknown> {
    const { endpoint, mine } = this.lane;
    let last;
    endpoint.cork();
    do {
      if (this.operation === 'send') last = endpoint.send(mine.outbox);
      else if (this.operation === 'write') last = endpoint.write(mine.outbox, server.inbox);
      else last = endpoint.read(mine.inbox, server.outbox);
    } while (--count > 0);
    endpoint.uncork();
    return last;
  }

  private async awaitTally(): Promise<void> {
    while (this.account.credit === 0) await this.hear();
    this.account.spend(1);
    void this.lane.endpoint.send(this.lane.nothing);
    while (!(await this.hear()));
  }

  private async hear(): Promise<boolean> {
    const note = await this.notes.take();
    this.notes.refill();
    return this.account.settle(note);
  }
}

export function throughputInitiator(lane: Lane): Initiator {
  return lane.plan.style === 'promise' ? new PromiseStreamer(lane) : new Streamer(lane);
}

/** Counts messages, and reposts their receives a grant at a time. */
class Sink implements Responder, Reactor {
  readonly done = false;
  private received = 0;
  private used = 0;
  private readonly grant: number;
  private readonly tally: DataView;
  private readonly ring: ReceiveRing | undefined = undefined;

  constructor(private readonly lane: Lane) {
    this.grant = grantOf(lane);
    this.tally = tallyOf(lane);
    if (lane.plan.style === 'promise') this.ring = new ReceiveRing(lane, lane.mine.inbox);
    else lane.postReceives(lane.mine.inbox);
  }

  async run(): Promise<void> {
    const { lane } = this;
    // As in perftest, a server whose device does all the work leaves its processor free.
    const isBystander =
      operationOf(lane.plan.test) !== 'send' &&
      !lane.endpoint.adapter.attributes.needsTargetProgress;
    if (this.ring === undefined) return lane.drive(this, isBystander ? 'stream' : lane.plan.style);
    for (;;) this.react(await this.ring.take());
  }

  react({ length }: CompletionEvent): void {
    const { endpoint, mine, plan } = this.lane;
    this.received = (this.received + 1) & TALLY_MASK;
    if (++this.used === this.grant) this.grantCredit();
    if (length === plan.size) return;
    if (length !== 0) throw new CommandError(`A message had ${length} bytes, not ${plan.size}`);
    this.tally.setUint32(0, this.received);
    endpoint.postSend(mine.tally, SUPPRESS);
  }

  private grantCredit(): void {
    const { endpoint, mine, nothing } = this.lane;
    endpoint.cork();
    if (this.ring !== undefined) this.ring.refill();
    else for (let i = 0; i < this.used; i++) endpoint.postReceive(mine.inbox);
    endpoint.uncork();
    endpoint.postSend(nothing, SUPPRESS);
    this.used = 0;
  }
}

export const throughputResponder = (lane: Lane): Responder => new Sink(lane);
