/** Starts the ranks of a job on this machine, and makes sure that they all end. */
import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { constants } from 'node:os';
import type { Duplex, Readable } from 'node:stream';
import { Timer } from '../../runtime/timers.js';
import { prefixLines } from './output.js';
import { PmiServer } from './pmi-server.js';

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
}

const PMI_FD = 3;
const FORWARDED_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT', 'SIGUSR2', 'SIGCONT'] as const;
/**
 * How long to wait for an exited rank's PMI socket to close, so that its last commands are read. It
 * closes at once, unless a child of the rank has inherited it.
 */
const PMI_DRAIN_MS = 200;

export class Launcher {
  private readonly server: PmiServer;
  /** The pids of live ranks. Each leads a process group, which includes its children. */
  private readonly running = new Set<number>();
  private failure: Failure | undefined = undefined;
  private graceTimer: Timer | undefined = undefined;
  private interrupted = false;

  constructor(private readonly plan: JobPlan) {
    this.server = new PmiServer(plan.size, (rank, cause, status) => {
      this.fail({ rank, cause, status });
    });
  }

  /** Resolves, with the first failure if there was one, when no rank is left. */
  async run(): Promise<Failure | undefined> {
    for (const signal of FORWARDED_SIGNALS) process.on(signal, () => this.forward(signal));
    // The ranks' process groups have no terminal, so they would ignore SIGTSTP.
    process.on('SIGTSTP', () => {
      this.signalAll('SIGSTOP');
      process.kill(process.pid, 'SIGSTOP');
    });
    process.on('exit', () => this.signalAll('SIGKILL'));
    for (const stream of [process.stdout, process.stderr]) stream.setMaxListeners(0);
    await Promise.all(Array.from({ length: this.plan.size }, (_, rank) => this.runRank(rank)));
    this.graceTimer?.cancel();
    return this.failure;
  }

  private async runRank(rank: number): Promise<void> {
    let child;
    try {
      child = this.start(rank);
      if (child.pid === undefined) await once(child, 'spawn');
    } catch (error) {
      this.fail({ rank, cause: `could not be started (${(error as Error).message})`, status: 127 });
      return;
    }
    const group = child.pid as number;
    const socket = child.stdio[PMI_FD] as Duplex;
    const socketClosed = new Promise((resolve) => socket.on('close', resolve));
    this.running.add(group);
    this.server.serve(rank, socket);
    if (this.plan.prefix) {
      this.relay(rank, child.stdout as Readable, process.stdout);
      this.relay(rank, child.stderr as Readable, process.stderr);
    }
    const [status, signal] = (await once(child, 'exit')) as [number, NodeJS.Signals | null];
    signalGroup(group, 'SIGKILL');
    this.running.delete(group);
    const timedOut = new Promise<void>((resolve) => Timer.after(PMI_DRAIN_MS, resolve).unref());
    await Promise.race([socketClosed, timedOut]);
    socket.destroy();
    if (signal !== null) {
      this.fail({
        rank,
        cause: `was killed by ${signal}`,
        status: 128 + constants.signals[signal],
      });
    } else if (status !== 0) this.fail({ rank, cause: `exited with status ${status}`, status });
    else this.server.left(rank);
  }

  private start(rank: number): ChildProcess {
    const [program, ...args] = this.plan.command;
    const output = this.plan.prefix ? 'pipe' : 'inherit';
    const pmiVariables = {
      PMI_FD: `${PMI_FD}`,
      PMI_RANK: `${rank}`,
      PMI_SIZE: `${this.plan.size}`,
    };
    return spawn(program, args, {
      detached: true,
      stdio: [rank === 0 ? 'inherit' : 'ignore', output, output, 'pipe'],
      env: { ...process.env, ...pmiVariables },
    });
  }

  private relay(rank: number, from: Readable, to: NodeJS.WriteStream): void {
    from.pipe(prefixLines(`[${rank}] `)).pipe(to, { end: false });
    // If the reader of our output has gone, close the rank's pipe too, or the rank would block on
    // it.
    to.on('error', () => from.destroy());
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
    this.signalAll(signal === 'SIGINT' && this.interrupted ? 'SIGKILL' : signal);
    this.interrupted ||= signal === 'SIGINT';
  }

  private signalAll(signal: NodeJS.Signals): void {
    for (const group of this.running) signalGroup(group, signal);
  }
}

function signalGroup(group: number, signal: NodeJS.Signals): void {
  try {
    process.kill(-group, signal);
  } catch {
    // The group has no processes left.
  }
}
