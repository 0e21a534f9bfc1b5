/** Starts the ranks of a job on this machine, and sees that they all end. */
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
  /** It completes "rank 2 …". */
  readonly cause: string;
  readonly status: number;
}

const PMI_FD = 3;
const PASSED_ON = ['SIGINT', 'SIGTERM', 'SIGHUP', 'SIGQUIT', 'SIGUSR2', 'SIGCONT'] as const;
/** The last words of a rank that has exited are ready at once, unless a child holds its socket. */
const LAST_WORDS_MS = 200;

export class Launcher {
  private readonly server: PmiServer;
  /** Each leads a process group, which holds whatever it has started. */
  private readonly running = new Set<number>();
  private failure: Failure | undefined = undefined;
  private deadline: Timer | undefined = undefined;
  private interrupted = false;

  constructor(private readonly plan: JobPlan) {
    this.server = new PmiServer(plan.size, (rank, cause, status) => {
      this.fail({ rank, cause, status });
    });
  }

  /** Resolves, with the first failure if there was one, when no rank is left. */
  async run(): Promise<Failure | undefined> {
    for (const signal of PASSED_ON) process.on(signal, () => this.passOn(signal));
    // A group with no terminal ignores SIGTSTP.
    process.on('SIGTSTP', () => {
      this.signalAll('SIGSTOP');
      process.kill(process.pid, 'SIGSTOP');
    });
    process.on('exit', () => this.signalAll('SIGKILL'));
    for (const stream of [process.stdout, process.stderr]) stream.setMaxListeners(0);
    await Promise.all(Array.from({ length: this.plan.size }, (_, rank) => this.runRank(rank)));
    this.deadline?.cancel();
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
    const heard = new Promise((resolve) => socket.on('close', resolve));
    this.running.add(group);
    this.server.serve(rank, socket);
    if (this.plan.prefix) {
      this.relay(rank, child.stdout as Readable, process.stdout);
      this.relay(rank, child.stderr as Readable, process.stderr);
    }
    const [status, signal] = (await once(child, 'exit')) as [number, NodeJS.Signals | null];
    signalGroup(group, 'SIGKILL');
    this.running.delete(group);
    const late = new Promise<void>((resolve) => Timer.after(LAST_WORDS_MS, resolve).unref());
    await Promise.race([heard, late]);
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
    const place = { PMI_FD: `${PMI_FD}`, PMI_RANK: `${rank}`, PMI_SIZE: `${this.plan.size}` };
    return spawn(program, args, {
      detached: true,
      stdio: [rank === 0 ? 'inherit' : 'ignore', output, output, 'pipe'],
      env: { ...process.env, ...place },
    });
  }

  private relay(rank: number, from: Readable, to: NodeJS.WriteStream): void {
    from.pipe(prefixLines(`[${rank}] `)).pipe(to, { end: false });
    // When the reader has gone, the rank must find that out instead of waiting for ever.
    to.on('error', () => from.destroy());
  }

  private fail(failure: Failure): void {
    this.failure ??= failure;
    // Nobody waits for a rank that has finalized, so the others may finish what they are doing.
    if (this.deadline !== undefined || this.server.isFinalized(failure.rank)) return;
    this.server.announceFailure(failure.rank, failure.cause);
    this.deadline = Timer.after(this.plan.grace, () => this.signalAll('SIGKILL'));
  }

  private passOn(signal: NodeJS.Signals): void {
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
    // Nothing is left of it.
  }
}
