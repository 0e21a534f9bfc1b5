/**
 * This rank's state in a job, from MPI_Init to MPI_Finalize.
 *
 *     running --finalize()--> draining --goodbyes sent, transfers done--> in-barrier --> ended
 *
 * `in-barrier` is the launcher's last barrier. `fail()` can end the job at any stage before
 * `ended`.
 */
import { writeSync } from 'node:fs';
import { DatError, type InterfaceAdapter } from '../../dat/index.js';
import { Deadline } from '../../runtime/deadline.js';
import { handled } from '../../runtime/pending.js';
import { Timer } from '../../runtime/timers.js';
import { invalidState } from '../../support/arguments.js';
import { SessionZone } from '../messaging/index.js';
import type { Group } from './collectives/group.js';
import { Directory } from './directory.js';
import { describe, RankFailedError } from './errors.js';
import { Kind, Limit } from './format.js';
import type { InboundOwner } from './inbound.js';
import { MatchTable } from './match-table.js';
import { Network, type NetworkOwner } from './network.js';
import { Peer } from './peer.js';
import { PmiClient } from './pmi/client.js';
import type { Launch } from './pmi/launch.js';
import { RmaNetwork } from './windows/rma-network.js';
import { LoopbackWire } from './wires.js';

/**
 * A peer may have disconnected only because a third rank failed. This is how long we wait for a
 * report of the real cause before blaming the peer.
 */
const FAILURE_REPORT_MS = 1000;
/**
 * The delay before `abort` goes to a launcher that kills the job at once, so that ranks can clean
 * up.
 */
const ABORT_MS = 2000;
/** How long closing sessions may take to deliver their last messages, after the job has failed. */
const FAILURE_CLOSE_MS = 1000;
/** The same limit at an orderly end. */
const CLOSE_MS = 10_000;

export class Job implements InboundOwner, NetworkOwner {
  readonly rank: number;
  readonly size: number;
  /** The match table of each open context, keyed by context id. */
  readonly matchTables = new Map<number, MatchTable>();
  /** Keyed by world rank: this rank itself, and each that it has contacted or been contacted by. */
  readonly peers = new Map<number, Peer>();
  readonly groups = new Set<Group>();
  readonly rma = new RmaNetwork(this);
  failure: RankFailedError | undefined = undefined;
  /** Once the job has failed or is finalizing, the error with which calls are refused. */
  closedReason: DatError | undefined = undefined;

  private stage: 'running' | 'draining' | 'in-barrier' | 'ended' = 'running';
  private readonly pmi: PmiClient | undefined;
  private readonly directory: Directory | undefined;
  private readonly network: Network | undefined;
  private zone: SessionZone | undefined = undefined;
  private nextContext = 0;
  private failureReportDeadline: Deadline | undefined = undefined;
  private hasAborted = false;
  private finalizing: Promise<void> | undefined = undefined;

  /** With `ownsAdapter`, an orderly end of the job closes the adapter. */
  constructor(
    readonly adapter: InterfaceAdapter,
    private readonly ownsAdapter: boolean,
    launch: Launch | undefined,
    readonly typeOfService: number | undefined,
  ) {
    this.rank = launch?.rank ?? 0;
    this.size = launch?.size ?? 1;
    this.pmi =
      launch &&
      new PmiClient(launch.socket, {
        rankFailed: (rank, description) => this.failureReported(rank, description),
        lost: (error) => this.fail(this.rank, `lost its launcher (${error.message})`, error),
      });
    this.directory =
      this.pmi && this.size > 1 ? new Directory(this.pmi, this.rank, this.size) : undefined;
    this.network = this.directory && new Network(this, this.directory);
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

  /** Whether a rank of the world runs on this rank's host. */
  isOnThisHost(rank: number): boolean {
    return this.directory?.isOnThisHost(rank) ?? true;
  }

  /** Returns the one zone of this rank's sessions and windows. The caller must release it. */
  acquireZone(): SessionZone {
    if (this.zone?.isOpen === true) return this.zone.retain();
    return (this.zone = new SessionZone(this.adapter, true));
  }

  /** Returns the peer with this rank in the world. If it is new, this starts to connect to it. */
  peer(rank: number): Peer {
    const known = this.peers.get(rank);
    if (known !== undefined) return known;
    const peer = this.peerAt(rank);
    this.network?.connectTo(peer);
    return peer;
  }

  /** Like `peer`, but does not connect. */
  peerAt(rank: number): Peer {
    let peer = this.peers.get(rank);
    if (peer === undefined) {
      this.peers.set(rank, (peer = new Peer(rank, this)));
      if (this.stage !== 'running') peer.outbound.sayGoodbye();
    }
    return peer;
  }

  /**
   * Opens a communicator's two contexts, and returns the first id. That one is even and carries
   * point-to-point messages; the next carries collectives.
   */
  openContext(): number {
    if (this.matchTables.size >= 2 * Limit.communicators) {
      const message = `A rank has at most ${Limit.communicators} communicators open; close some`;
      throw new DatError('DAT_INSUFFICIENT_RESOURCES', message);
    }
    const context = this.nextContext;
    this.nextContext += 2;
    for (const each of [context, context + 1]) this.matchTables.set(each, new MatchTable(each));
    return context;
  }

  closeContext(context: number, error: DatError): void {
    for (const each of [context, context + 1]) {
      this.matchTables.get(each)?.close(error);
      this.matchTables.delete(each);
    }
  }

  finalize(): Promise<void> {
    if (this.failure !== undefined) return handled(Promise.reject(this.failure));
    this.closedReason ??= invalidState('finalize() has been called');
    return (this.finalizing ??= handled(this.shutDown(this.closedReason)));
  }

  private async shutDown(reason: DatError): Promise<void> {
    await Promise.all([this.rma.flush(), ...[...this.groups].map((group) => group.idle())]);
    this.stage = 'draining';
    this.closeMatchTables(reason);
    for (const { outbound } of this.peers.values()) outbound.sayGoodbye();
    await Promise.all([...this.peers.values()].map((peer) => peer.drained()));
    if (this.failure !== undefined) throw this.failure;
    this.stage = 'in-barrier';
    try {
      await this.pmi?.barrier();
      this.stage = 'ended';
      this.failureReportDeadline?.cancel();
      await this.network?.close(CLOSE_MS);
      await this.pmi?.finalize();
    } catch (error) {
      throw this.failure ?? error;
    }
    this.rma.close(reason);
    this.rma.finalize();
    // The memory of a window that is still open may hold the application's results.
    if (this.ownsAdapter && this.rma.openWindows === 0) this.adapter.close();
  }

  unreachable({ rank }: Pick<Peer, 'rank'>, error: unknown): void {
    this.failUnlessReported(
      rank,
      `could not be reached from rank ${this.rank}: ${messageOf(error)}`,
      error,
    );
  }

  disconnected({ rank, inbound, outbound }: Peer, error: unknown): void {
    if (inbound.hasSaidGoodbye && this.stage === 'in-barrier') return;
    const detail = error === undefined ? 'it hung up' : messageOf(error);
    if (inbound.hasLostMemory || outbound.hasLostMemory) this.failForLostMemory(error);
    else if (error instanceof DatError && error.code === 'DAT_DTO_ERR_BAD_RESPONSE') {
      this.fail(rank, `broke the protocol: ${detail}`, error);
    } else this.failUnlessReported(rank, `was lost to rank ${this.rank}: ${detail}`, error);
  }

  /**
   * Fails the job because an array was detached or resized during its transfer, from which a
   * connection cannot recover.
   */
  failForLostMemory(cause: unknown): void {
    this.fail(this.rank, 'transferred or resized an array while its bytes were moving', cause);
  }

  /** Fails the job for a timeout that the application has not handled. */
  readonly onUnhandled = (error: DatError): void => {
    this.fail(this.rank, `did not handle ${describe(error)}`, error);
  };

  /** Blames a peer that was lost, unless a report of some other failure arrives in time. */
  private failUnlessReported(rank: number, description: string, cause: unknown): void {
    if (this.failure !== undefined || this.stage === 'ended') return;
    this.failureReportDeadline ??= Deadline.after(FAILURE_REPORT_MS, () =>
      this.fail(rank, description, cause),
    );
  }

  /** Handles a report, from the launcher or a peer, that `rank` has failed. */
  failureReported(rank: number, description: string): void {
    this.fail(rank, description);
  }

  /**
   * Ends the job on every rank: MPI_Abort. Only the first call has any effect. `description` is the
   * rest of a sentence that starts with "rank 2".
   */
  fail(rank: number, description: string, cause?: unknown, status = 1): void {
    if (this.failure !== undefined || this.stage === 'ended') return;
    const failure =
      (this.failure =
      this.closedReason =
        new RankFailedError(rank, description, cause));
    this.failureReportDeadline?.cancel();
    if (this.pmi?.announcesFailures) this.tellLauncher(status);
    else Timer.after(ABORT_MS, () => this.tellLauncher(status)).unref();
    this.pmi?.stop(failure);
    for (const peer of this.peers.values()) {
      if (peer.rank !== this.rank)
        peer.outbound.sendControl(Kind.failed, rank, Buffer.from(failure.description));
      peer.close(failure);
    }
    this.closeMatchTables(failure);
    this.rma.close(failure);
    void this.network?.close(FAILURE_CLOSE_MS);
  }

  /** Fails the job, and ends this process with `code`: MPI_Abort. */
  abort(code: number): never {
    this.fail(this.rank, `called abort(${code})`, undefined, code);
    return process.exit(code);
  }

  /** Called as the process exits. `thrown` holds the uncaught exception, if that is the cause. */
  exiting(status: number, thrown?: { readonly error: unknown }): void {
    if (this.pmi === undefined) return;
    const description =
      status === 0 ? 'exited without calling finalize()' : `exited with status ${status}`;
    this.fail(
      this.rank,
      thrown ? `threw ${describe(thrown.error)}` : description,
      undefined,
      status || 1,
    );
    this.tellLauncher(status || 1);
  }

  private tellLauncher(status: number): void {
    const { failure, pmi } = this;
    if (failure === undefined || pmi === undefined || this.hasAborted) return;
    this.hasAborted = true;
    // Other launchers print no cause, and may kill this process before Node prints the exception.
    if (!pmi.announcesFailures) printError(failure.message);
    pmi.abort(status, failure.rank, failure.description);
  }

  private closeMatchTables(error: DatError): void {
    for (const context of this.matchTables.keys()) this.closeContext(context, error);
  }
}

const messageOf = (error: unknown): string => (error as Error).message;

function printError(line: string): void {
  try {
    writeSync(process.stderr.fd, `${line}\n`);
  } catch {
    // The launcher has exited, which closed the other end of stderr.
  }
}
