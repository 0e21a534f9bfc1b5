/**
 * This rank's state in a job, from MPI_Init to MPI_Finalize.
 *
 *     running --finalize()--> draining --goodbyes sent, transfers done--> in-barrier --> ended
 *
 * `in-barrier` is the launcher's last barrier. `fail()` can end the job at any stage before
 * `ended`.
 */
import { isIP } from 'node:net';
import { DatError, type InterfaceAdapter } from '../../dat/index.js';
import { Deadline } from '../../runtime/deadline.js';
import { handled } from '../../runtime/pending.js';
import { nextMicrotask, Timer } from '../../runtime/timers.js';
import { invalidState } from '../../support/arguments.js';
import { isLoopback } from '../../support/ip.js';
import { SessionZone } from '../messaging/index.js';
import type { Group } from './collectives/group.js';
import { Directory } from './directory.js';
import { describe, printError, RankFailedError } from './errors.js';
import { Kind, Limit } from './format.js';
import type { InboundOwner } from './inbound.js';
import { AbortNotice } from './launch/abort-notice.js';
import { abortCause, abortCodeOf, type Launch, type Launcher } from './launch/launcher.js';
import { MatchTable } from './match-table.js';
import { Network, type NetworkOwner } from './network.js';
import { Peer } from './peer.js';
import { WAIT_CHECK_MS, WaitWatch } from './wait-watch.js';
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

/** How to move an adapter that listens on loopback only because it was given no address. */
export interface Relocation {
  /** Returns the address that the user wants if the job spans hosts, if any. */
  address(): string | undefined;
  open(address: string): InterfaceAdapter;
}

export class Job implements InboundOwner, NetworkOwner {
  readonly rank: number;
  /** This and `adapter` can change only in `meet`. */
  size: number;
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
  private readonly launcher: Launcher | undefined;
  private directory: Directory | undefined = undefined;
  private network: Network | undefined = undefined;
  private zone: SessionZone | undefined = undefined;
  private nextContext = 0;
  private failureReportDeadline: Deadline | undefined = undefined;
  private waitCheck: Timer | undefined = undefined;
  private hasAborted = false;
  /** The code that some rank has given to `abort`, with which every rank exits. */
  private abortCode: number | undefined = undefined;
  private abortNotice: AbortNotice | undefined = undefined;
  private finalizing: Promise<void> | undefined = undefined;

  /** With `ownsAdapter`, an orderly end of the job closes the adapter. */
  constructor(
    public adapter: InterfaceAdapter,
    private readonly ownsAdapter: boolean,
    launch: Launch | undefined,
    readonly typeOfService: number | undefined,
  ) {
    this.launcher = launch?.({
      rankFailed: (rank, description) => this.failureReported(rank, description),
      lost: (error) => this.fail(this.rank, `lost its launcher (${error.message})`, error),
    });
    this.rank = this.launcher?.rank ?? 0;
    this.size = this.launcher?.size ?? 1;
    const self = this.peerAt(this.rank);
    self.connect(new LoopbackWire(self.inbound));
  }

  /** The first step of start-up: learns the job's size and hosts, and settles this rank's address. */
  meet(relocation?: Relocation): Promise<void> {
    return this.startUp(async () => {
      const { launcher } = this;
      if (launcher === undefined) return;
      await launcher.start();
      if ((this.size = launcher.size) === 1) return;
      const directory = (this.directory = new Directory(launcher));
      this.network = new Network(this, directory);
      const { address } = this.adapter.attributes;
      const fixed = isIP(address) === 0 || isLoopback(address) ? relocation?.address() : address;
      await directory.meet(fixed);
      if (relocation === undefined || !directory.spansHosts) return;
      const moved = relocation.open(fixed ?? (await directory.chooseAddress()));
      this.adapter.close();
      this.adapter = moved;
    });
  }

  /** The second step. Resolves when every rank can be connected to. */
  start(): Promise<void> {
    return this.startUp(async () => {
      await this.network?.open();
      if (this.failure !== undefined) return;
      const watch = new WaitWatch(this.rank, this.matchTables, this.peers);
      this.waitCheck = Timer.every(WAIT_CHECK_MS, () => {
        if (watch.check()) this.joinRing();
        if (watch.hasWarned) this.waitCheck?.cancel();
      }).unref();
    });
  }

  /**
   * Connects to the next rank. Only a connection reveals a death that the launcher does not report.
   * Once all the live ranks wait, one of them precedes the dead rank, and its report goes round the ring.
   */
  private joinRing(): void {
    if (this.failure === undefined) this.peer((this.rank + 1) % this.size);
  }

  private async startUp(step: () => Promise<void>): Promise<void> {
    try {
      if (this.failure === undefined) await step();
    } catch (error) {
      this.fail(this.rank, `could not start: ${describe(error)}`, error);
    }
    if (this.failure !== undefined) throw this.failure;
  }

  /** Fails the job because the wait for `init` has ended. */
  giveUp(error: Error): void {
    const obstacle = this.launcher?.obstacle;
    if (obstacle !== undefined) {
      // The caller of `init` sees this error, not the job's.
      const message = `${error.message}: ${obstacle}`;
      Object.assign(error, { message, stack: error.stack?.replace(error.message, () => message) });
    }
    this.fail(this.rank, `gave up waiting for the other ranks: ${error.message}`, error);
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
    this.waitCheck?.cancel();
    // The launcher's barrier would wait for a dead rank.
    this.joinRing();
    this.stage = 'draining';
    this.closeMatchTables(reason);
    for (const { outbound } of this.peers.values()) outbound.sayGoodbye();
    await Promise.all([...this.peers.values()].map((peer) => peer.drained()));
    if (this.failure !== undefined) throw this.failure;
    this.stage = 'in-barrier';
    try {
      await this.launcher?.barrier();
      this.stage = 'ended';
      this.failureReportDeadline?.cancel();
      await this.network?.close(CLOSE_MS);
      await this.launcher?.finalize();
    } catch (error) {
      throw this.failure ?? error;
    }
    this.rma.close(reason);
    this.rma.finalize();
    // The memory of a window that is still open may hold the application's results.
    if (this.ownsAdapter && this.rma.openWindows === 0) this.adapter.close();
  }

  unreachable({ rank }: Pick<Peer, 'rank'>, error: unknown): void {
    this.abortNotice?.hasEnded(rank);
    this.failUnlessReported(
      rank,
      `could not be reached from rank ${this.rank}: ${messageOf(error)}`,
      error,
    );
  }

  disconnected({ rank, inbound, outbound }: Peer, error: unknown): void {
    this.abortNotice?.hasEnded(rank);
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
    if (this.abortCode !== undefined || this.stage === 'ended') return;
    const code = abortCodeOf(description);
    if (code !== undefined) {
      this.abortCode = code;
      this.leaveQuietly();
      // Outside the engine's turn, but before the application sees any call reject.
      nextMicrotask(() => process.exit(code));
    }
    this.fail(rank, description, undefined, code);
  }

  /**
   * Fails the job on every rank. Only the first call has any effect. `description` is the
   * rest of a sentence that starts with "rank 2".
   */
  fail(rank: number, description: string, cause?: unknown, status = 1): void {
    if (this.failure !== undefined || this.stage === 'ended') return;
    const failure =
      (this.failure =
      this.closedReason =
        new RankFailedError(rank, description, cause));
    this.failureReportDeadline?.cancel();
    this.waitCheck?.cancel();
    if (this.launcher?.announcesFailures) this.tellLauncher(status, false);
    else Timer.after(ABORT_MS, () => this.tellLauncher(status, false)).unref();
    this.launcher?.stop(failure);
    for (const peer of this.peers.values()) {
      if (peer.rank !== this.rank)
        peer.outbound.sendControl(Kind.failed, rank, Buffer.from(failure.description));
      peer.close(failure);
    }
    this.closeMatchTables(failure);
    this.rma.close(failure);
    void this.network?.close(FAILURE_CLOSE_MS);
  }

  /** Ends every rank with `code`: MPI_Abort. */
  abort(code: number): never {
    const cause = abortCause(code);
    this.abortCode = code;
    if (this.launcher?.leave !== undefined && this.closedReason === undefined) {
      const others = Array.from({ length: this.size }, (_, rank) => rank).filter(
        (rank) => rank !== this.rank,
      );
      const peers = others.map((rank) => this.peer(rank));
      if ((this.abortNotice = new AbortNotice()).deliver(peers, this.rank, cause)) {
        printError(new RankFailedError(this.rank, cause).message);
        this.leaveQuietly();
      }
    }
    this.fail(this.rank, cause, undefined, code);
    return process.exit(code);
  }

  /** Where the launcher's abort would lose the job's status, ensures that this rank sends none. */
  private leaveQuietly(): void {
    const leave = this.launcher?.leave;
    if (leave === undefined) return;
    this.hasAborted = true;
    leave();
  }

  /** Whether the launcher kills every rank as soon as it hears of a failure. */
  get isKilledOnFailure(): boolean {
    return this.launcher?.announcesFailures === false;
  }

  /** Called as the process exits. `thrown` holds the uncaught exception, if that is the cause. */
  exiting(status: number, thrown?: { readonly error: unknown }): void {
    if (this.launcher === undefined) return;
    const description =
      status === 0 ? 'exited without calling finalize()' : `exited with status ${status}`;
    const jobStatus = this.abortCode ?? (status || 1);
    // Some launchers know only the ranks' own statuses.
    const isFailing = this.stage !== 'ended' && (this.failure?.rank ?? this.rank) === this.rank;
    if (isFailing || this.abortCode !== undefined) process.exitCode = jobStatus;
    this.fail(
      this.rank,
      thrown ? `threw ${describe(thrown.error)}` : description,
      undefined,
      jobStatus,
    );
    this.tellLauncher(jobStatus, true);
  }

  private tellLauncher(status: number, isExiting: boolean): void {
    const { failure, launcher } = this;
    if (failure === undefined || launcher === undefined || this.hasAborted) return;
    this.hasAborted = true;
    // Every rank passes an abort on, but one message is enough.
    const isRepeat =
      this.abortCode !== undefined && failure.rank !== this.rank && !launcher.announcesFailures;
    if (!launcher.printsCause && !isRepeat) printError(failure.message);
    launcher.abort(status, failure.rank, failure.description, isExiting);
  }

  private closeMatchTables(error: DatError): void {
    for (const context of this.matchTables.keys()) this.closeContext(context, error);
  }
}

const messageOf = (error: unknown): string => (error as Error).message;
