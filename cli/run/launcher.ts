/** Starts the ranks of a job on this machine, and makes sure that they all end. */
import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { constants } from 'node:os';
import type { Duplex } from 'node:stream';
import { now, Timer } from '../../runtime/timers.js';
import { JobOutput, type RankOutput } from './job-output.js';
import { PmiServer } from './pmi-server.js';
import { Watchdog } from './watchdog.js';

export interface JobPlan {
  readonly size: number;
  readonly command: readonly string[];
  readonly prefix: boolean;
  /** How long, in milliseconds, the other ranks have to end by themselves after a failure. */
  readonly grace: number;
}

export interface Failure {
  readonly rank: number;
  /** The rest of a sentence that starts with "rank 2", such as "exited with status 1". */
  readonly cause: string;
  readonly status: number;
  /** The signal that the launcher received, if that is what ended the rank. */
  readonly signal?: NodeJS.Signals;
}

const PMI_FD = 3;
const FORWARDED_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT', 'SIGUSR2', 'SIGCONT'] as const;
const REQUESTS_TO_END = ['SIGINT', 'SIGTERM'];
/**
 * How long to wait for an exited rank's PMI socket to close, so that its last commands are read. It
 * closes at once, unless a child of the rank has inherited it.
 */
const PMI_DRAIN_MS = 200;

export class Launcher {
  private readonly server: PmiServer;
  /** The pids of live ranks. Each leads a process group, which includes its children. */
  private readonly running = new Set<number>();
  /** When the last of `REQUESTS_TO_END` was forwarded. */
  private forwardedAt = -Infinity;
  private failure: Failure | undefined = undefined;
  private graceTimer: Timer | undefined = undefined;
  /** For each signal that was sent to the ranks, the one that the launcher had received. */
  private readonly forwarded = new Map<NodeJS.Signals, NodeJS.Signals>();
  private readonly output: JobOutput;
  private readonly watchdog: Watchdog;

  constructor(private readonly plan: JobPlan) {
    this.server = new PmiServer(plan.size, (rank, cause, status) => {
      this.fail(this.failureOf(rank, cause, status));
    });
    this.output = new JobOutput(plan.prefix);
    this.watchdog = new Watchdog(plan.size, plan.grace);
  }

  /** Resolves, with the first failure if there was one, when no rank is left. */
  async run(): Promise<Failure | undefined> {
    const forward = (signal: NodeJS.Signals): void => this.forward(signal);
    for (const signal of FORWARDED_SIGNALS) process.on(signal, forward);
    // The ranks' process groups have no terminal, so they would ignore SIGTSTP.
    process.on('SIGTSTP', () => {
      this.signalAll('SIGSTOP');
      process.kill(process.pid, 'SIGSTOP');
    });
    process.on('exit', () => this.signalAll('SIGKILL'));
    const ranks = Array.from({ length: this.plan.size }, (_, rank) => this.runRank(rank));
    this.watchdog.allStarted();
    await Promise.all(ranks);
    for (const signal of FORWARDED_SIGNALS) process.off(signal, forward);
    this.graceTimer?.cancel();
    this.watchdog.stop();
    await this.output.finish();
    return this.failure;
  }

  private async runRank(rank: number): Promise<void> {
    let child, output;
    try {
      output = this.output.open(rank);
      child = this.start(rank, output);
      if (child.pid === undefined) await once(child, 'spawn');
    } catch (error) {
      this.fail({ rank, cause: `could not be started (${(error as Error).message})`, status: 127 });
      await output?.finish();
      return;
    }
    const group = child.pid as number;
    const socket = child.stdio[PMI_FD] as Duplex;
    const socketClosed = new Promise((resolve) => socket.on('close', resolve));
    this.running.add(group);
    this.server.serve(rank, socket);
    this.watchdog.watch(rank, group);
    const [status, signal] = (await once(child, 'exit')) as [number, NodeJS.Signals | null];
    signalGroup(group, 'SIGKILL');
    this.running.delete(group);
    this.watchdog.forget(rank);
    await output.finish();
    const timedOut = new Promise<void>((resolve) => Timer.after(PMI_DRAIN_MS, resolve).unref());
    await Promise.race([socketClosed, timedOut]);
    socket.destroy();
    if (signal !== null) {
      this.fail(this.failureOf(rank, `was killed by ${signal}`, statusOf(signal)));
    } else if (status !== 0)
      this.fail(this.failureOf(rank, `exited with status ${status}`, status));
    else this.server.left(rank);
  }

  private start(rank: number, output: RankOutput): ChildProcess {
    const [program, ...args] = this.plan.command;
    const pmiVariables = {
      PMI_FD: `${PMI_FD}`,
      PMI_RANK: `${rank}`,
      PMI_SIZE: `${this.plan.size}`,
    };
    try {
      return spawn(program, args, {
        detached: true,
        stdio: [
          rank === 0 ? 'inherit' : 'ignore',
          ...output.descriptors,
          'pipe',
          this.watchdog.marker,
        ],
        env: { ...process.env, ...pmiVariables },
      });
    } finally {
      output.handedOver();
    }
  }

  /**
   * A rank is not at fault if it dies of a signal that the launcher has sent it, or chooses to exit
   * within the grace period after one that asks it to.
   */
  private failureOf(rank: number, cause: string, status: number): Failure {
    const isRecent = now() - this.forwardedAt <= this.plan.grace;
    const isCause = (sent: NodeJS.Signals): boolean =>
      statusOf(sent) === status ||
      (isRecent && cause.startsWith('exited') && REQUESTS_TO_END.includes(sent));
    const signal = [...this.forwarded].find(([sent]) => isCause(sent))?.[1];
    if (signal === undefined) return { rank, cause, status };
    return { rank, cause: `was ended with the job, by ${signal}`, status, signal };
  }

  private fail(failure: Failure): void {
    this.failure ??= failure;
    // No other rank waits for a finalized rank, so a failure there does not start the grace period.
    if (this.graceTimer !== undefined || this.server.isFinalized(failure.rank)) return;
    this.server.announceFailure(failure.rank, failure.cause);
    this.graceTimer = Timer.after(this.plan.grace, () => this.signalAll('SIGKILL'));
  }

  /** Forwards a signal to every rank. A second SIGINT is sent as SIGKILL. */
  private forward(signal: NodeJS.Signals): void {
    const sent = signal === 'SIGINT' && this.forwarded.has(signal) ? 'SIGKILL' : signal;
    if (sent !== 'SIGCONT') this.forwarded.set(sent, signal);
    if (REQUESTS_TO_END.includes(sent)) this.forwardedAt = now();
    this.signalAll(sent);
  }

  private signalAll(signal: NodeJS.Signals): void {
    for (const group of this.running) signalGroup(group, signal);
  }
}

const statusOf = (signal: NodeJS.Signals): number => 128 + constants.signals[signal];

function signalGroup(group: number, signal: NodeJS.Signals): void {
  try {
    process.kill(-group, signal);
  } catch {
    // The group has no processes left.
  }
}
