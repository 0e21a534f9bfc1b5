/** A launcher that speaks PMI-1: `udapl run`, MPICH's Hydra, or `srun --mpi=pmi2`. */
import type { ChildProcess } from 'node:child_process';
import type { Socket } from 'node:net';
import type { DatError } from '../../../dat/index.js';
import { PmiClient } from '../pmi/client.js';
import type { Combine, Launcher, LauncherEvents } from './launcher.js';
import { exchangeThrough } from './store-exchange.js';

export interface PmiPlace {
  readonly socket: Socket;
  readonly rank: number;
  readonly size: number;
  readonly isSlurm?: boolean;
}

/**
 * Sends `abort` on descriptor 3 once its input closes, which is when the rank has ended. Slurm lets a
 * step run on when one task dies, and ranks that compute, or are still in `init`, would not notice.
 */
const ABORT_AT_EXIT = `trap '' HUP INT QUIT TERM USR1 USR2; read -r _; echo cmd=abort >&3`;

export class PmiLauncher implements Launcher {
  readonly rank: number;
  readonly size: number;
  readonly leave: (() => void) | undefined;
  private readonly client: PmiClient;
  private watcher: ChildProcess | undefined = undefined;
  private rounds = 0;

  constructor(
    private readonly place: PmiPlace,
    events: LauncherEvents,
  ) {
    this.rank = place.rank;
    this.size = place.size;
    this.client = new PmiClient(place.socket, events);
    this.leave = place.isSlurm ? () => this.watcher?.kill('SIGKILL') : undefined;
  }

  get announcesFailures(): boolean {
    return this.client.announcesFailures;
  }

  get printsCause(): boolean {
    return this.client.announcesFailures;
  }

  async start(): Promise<void> {
    await this.client.start();
    if (this.place.isSlurm) await this.startWatcher();
  }

  exchange(text: string, combine: Combine): Promise<string> {
    return exchangeThrough(this.client, this, this.rounds++, text, combine);
  }

  barrier(): Promise<void> {
    return this.client.barrier();
  }

  finalize(): Promise<void> {
    this.watcher?.kill('SIGKILL');
    return this.client.finalize();
  }

  abort(status: number, rank: number, cause: string, isExiting: boolean): void {
    // Slurm kills at once, so let the other exit handlers run first.
    if (!isExiting || this.watcher === undefined) this.client.abort(status, rank, cause);
  }

  stop(error: DatError): void {
    this.client.stop(error);
  }

  private async startWatcher(): Promise<void> {
    const { spawn } = await import('node:child_process');
    const { socket } = this.place;
    const watcher = spawn('/bin/sh', ['-c', ABORT_AT_EXIT], {
      stdio: ['pipe', 'ignore', 'ignore', socket],
      env: {},
    });
    // Node stops reading a stream that it has given to a child.
    socket.resume();
    // Without a watcher, `abort` is sent directly.
    const forget = (): void => (this.watcher = undefined);
    watcher.on('error', forget).on('exit', forget).unref();
    this.watcher = watcher;
  }
}
