/** This rank's part in a job, from its start to its end or its failure. */
import { writeSync } from 'node:fs';
import { DatError, type InterfaceAdapter } from '../../dat/index.js';
import { handled } from '../../runtime/pending.js';
import { nextTurn, Timer } from '../../runtime/timers.js';
import { invalidState } from '../../support/arguments.js';
import type { Group } from './collectives/group.js';
import { Directory } from './directory.js';
import { describe, RankFailedError } from './errors.js';
import { Kind, Limit } from './format.js';
import type { PostOffice } from './inbound.js';
import { Mailbox } from './mailbox.js';
import { Network, type Ranks } from './network.js';
import { Peer } from './peer.js';
import { PmiClient } from './pmi/client.js';
import type { Launch } from './pmi/launch.js';
import { OneSided } from './windows/one-sided.js';
import { LoopbackWire } from './wires.js';

/** A rank that has gone may only have heard of another's failure: the true account gets this long. */
const ACCOUNT_MS = 1000;
/** A launcher that kills the job when it is told is told this late, so that ranks can clean up. */
const ABORT_MS = 2000;
/** How long last messages get to arrive: after a failure, and after an orderly end. */
const FAILURE_CLOSE_MS = 1000;
const CLOSE_MS = 10_000;

export class Job implements PostOffice, Ranks {
  readonly rank: number;
  readonly size: number;
  readonly mailboxes = new Map<number, Mailbox>();
  readonly peers = new Map<number, Peer>();
  readonly groups = new Set<Group>();
  readonly oneSided = new OneSided(this);
  failure: RankFailedError | undefined = undefined;
  /** Why the program can make no more calls. */
  refusal: DatError | undefined = undefined;

  private stage: 'running' | 'leaving' | 'waiting' | 'ended' = 'running';
  private readonly pmi: PmiClient | undefined;
  private readonly network: Network | undefined;
  private nextContext = 0;
  private suspicion: Timer | undefined = undefined;
  private hasAborted = false;
  private finalizing: Promise<void> | undefined = undefined;

  /** It takes over the adapter. */
  constructor(
    readonly adapter: InterfaceAdapter,
    launch: Launch | undefined,
  ) {
    this.rank = launch?.rank ?? 0;
    this.size = launch?.size ?? 1;
    this.pmi =
      launch &&
      new PmiClient(launch.socket, {
        rankFailed: (rank, account) => this.heardOfFailure(rank, account),
        lost: (error) => this.fail(this.rank, `lost its launcher (${error.message})`, error),
      });
    this.network =
      this.pmi && this.size > 1 ? new Network(this, new Directory(this.pmi, this.rank)) : undefined;
    const self = this.peerAt(this.rank);
    self.connect(new LoopbackWire(self.inbound));
  }

  /** Resolves when every rank has started. */
  async start(): Promise<void> {
    try {
      await this.pmi?.start();
      await this.network?.open();
    } catch (error) {
      this.fail(this.rank, `could not start: ${describe(error)}`, error);
      throw this.failure ?? error;
    }
  }

  /** A rank to talk to. The first call starts to connect. */
  peer(rank: number): Peer {
    const known = this.peers.get(rank);
    if (known !== undefined) return known;
    const peer = this.peerAt(rank);
    this.network?.dial(peer);
    return peer;
  }

  peerAt(rank: number): Peer {
    let peer = this.peers.get(rank);
    if (peer === undefined) {
      this.peers.set(rank, (peer = new Peer(rank, this)));
      if (this.stage !== 'running') peer.outbound.sayGoodbye();
    }
    return peer;
  }

  /** Opens a communicator's two mailboxes: that of its collectives is the next. Gives the first. */
  openContext(): number {
    if (this.mailboxes.size >= 2 * Limit.communicators) {
      const message = `A rank has at most ${Limit.communicators} communicators open; close some`;
      throw new DatError('DAT_INSUFFICIENT_RESOURCES', message);
    }
    const context = this.nextContext;
    this.nextContext += 2;
    for (const each of [context, context + 1]) this.mailboxes.set(each, new Mailbox(each));
    return context;
  }

  closeContext(context: number, error: DatError): void {
    for (const each of [context, context + 1]) {
      this.mailboxes.get(each)?.close(error);
      this.mailboxes.delete(each);
    }
  }

  finalize(): Promise<void> {
    if (this.failure !== undefined) return handled(Promise.reject(this.failure));
    this.refusal ??= invalidState('finalize() has been called');
    return (this.finalizing ??= handled(this.leave(this.refusal)));
  }

  private async leave(reason: DatError): Promise<void> {
    await Promise.all([this.oneSided.idle(), ...[...this.groups].map((group) => group.idle())]);
    this.stage = 'leaving';
    this.closeMailboxes(reason);
    for (const { outbound } of this.peers.values()) outbound.sayGoodbye();
    await Promise.all([...this.peers.values()].map((peer) => peer.drained()));
    if (this.failure !== undefined) throw this.failure;
    this.stage = 'waiting';
    try {
      await this.pmi?.barrier();
      this.stage = 'ended';
      this.suspicion?.cancel();
      await this.network?.close(CLOSE_MS);
      await this.pmi?.finalize();
    } catch (error) {
      throw this.failure ?? error;
    }
    this.oneSided.close(reason);
    // The memory of a window that is still open may hold the program's results.
    if (this.oneSided.windows === 0) this.adapter.close();
  }

  unreachable({ rank }: Pick<Peer, 'rank'>, error: unknown): void {
    this.suspect(rank, `could not be reached from rank ${this.rank}: ${messageOf(error)}`, error);
  }

  disconnected({ rank, inbound, outbound }: Peer, error: unknown): void {
    if (inbound.hasSaidGoodbye && this.stage === 'waiting') return;
    const detail = error === undefined ? 'it hung up' : messageOf(error);
    if (inbound.hasLostMemory || outbound.hasLostMemory) this.failForLostMemory(error);
    else if (error instanceof DatError && error.code === 'DAT_DTO_ERR_BAD_RESPONSE') {
      this.fail(rank, `broke the protocol: ${detail}`, error);
    } else this.suspect(rank, `was lost to rank ${this.rank}: ${detail}`, error);
  }

  /** A connection cannot go on from the middle of a transfer. */
  failForLostMemory(cause: unknown): void {
    this.fail(this.rank, 'transferred or resized an array while its bytes were moving', cause);
  }

  /** A timeout that nobody handles fails the job, as it would break a lone connection. */
  readonly onUnhandled = (error: DatError): void => {
    this.fail(this.rank, `did not handle ${describe(error)}`, error);
  };

  private suspect(rank: number, account: string, cause: unknown): void {
    if (this.failure !== undefined || this.stage === 'ended') return;
    // This thread may have been the slow one, so what has come meanwhile is read first.
    const blame = (): void => nextTurn(() => this.fail(rank, account, cause));
    this.suspicion ??= Timer.after(ACCOUNT_MS, blame);
  }

  heardOfFailure(rank: number, account: string): void {
    this.fail(rank, account);
  }

  /** Ends the job for every rank. `account` completes "rank 2 …". Only the first call counts. */
  fail(rank: number, account: string, cause?: unknown, status = 1): void {
    if (this.failure !== undefined || this.stage === 'ended') return;
    const failure = (this.failure = this.refusal = new RankFailedError(rank, account, cause));
    this.suspicion?.cancel();
    if (this.pmi?.announcesFailures) this.abort(status);
    else Timer.after(ABORT_MS, () => this.abort(status)).unref();
    this.pmi?.stop(failure);
    for (const peer of this.peers.values()) {
      if (peer.rank !== this.rank)
        peer.outbound.tell(Kind.failed, rank, Buffer.from(failure.account));
      peer.close(failure);
    }
    this.closeMailboxes(failure);
    this.oneSided.close(failure);
    void this.network?.close(FAILURE_CLOSE_MS);
  }

  /** The process is about to end. `thrown` holds the exception, if that is why. */
  exiting(status: number, thrown?: { readonly error: unknown }): void {
    if (this.pmi === undefined) return;
    const account =
      status === 0 ? 'exited without calling finalize()' : `exited with status ${status}`;
    this.fail(
      this.rank,
      thrown ? `threw ${describe(thrown.error)}` : account,
      undefined,
      status || 1,
    );
    this.abort(status || 1);
  }

  private abort(status: number): void {
    const { failure, pmi } = this;
    if (failure === undefined || pmi === undefined || this.hasAborted) return;
    this.hasAborted = true;
    // Another launcher does not say why, and may kill this process before Node has.
    if (!pmi.announcesFailures) say(failure.message);
    pmi.abort(status, failure.rank, failure.account);
  }

  private closeMailboxes(error: DatError): void {
    for (const context of this.mailboxes.keys()) this.closeContext(context, error);
  }
}

const messageOf = (error: unknown): string => (error as Error).message;

function say(line: string): void {
  try {
    writeSync(process.stderr.fd, `${line}\n`);
  } catch {
    // The launcher has gone, and the other end of the stream with it.
  }
}
