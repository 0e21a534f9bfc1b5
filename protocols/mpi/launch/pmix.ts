/**
 * A launcher that speaks PMIx: `srun --mpi=pmix`, or Open MPI's mpirun.
 *
 * libpmix runs in a helper process. Several of its calls have only a blocking form, and Node cannot
 * exit while any of its own threads is in such a call.
 */
import type { ChildProcess } from 'node:child_process';
import { DatError } from '../../../dat/index.js';
import { now } from '../../../runtime/timers.js';
import { invalidState } from '../../../support/arguments.js';
import { findProgram } from '../../../support/own-files.js';
import { readSystemFile } from '../../../support/system-files.js';
import { type Combine, type Launcher, type LauncherEvents, launcherGone } from './launcher.js';
import { exchangeThrough, type Store } from './store-exchange.js';

const HELPER = 'ffi/pmix/helper-main.js';
const NO_HELPER =
  'PMIx needs a helper program of udapl, which a bundle lacks; ' +
  'keep udapl out of the bundle, or use another launcher, such as "srun --mpi=pmi2"';
/** How long an exiting rank waits for the helper's last call. */
const LAST_CALL_MS = 2000;

interface Answer {
  readonly result?: unknown;
  readonly error?: string;
}

export class PmixLauncher implements Launcher, Store {
  size: number;
  readonly announcesFailures = false;
  readonly printsCause = false;
  readonly leave: (() => void) | undefined;
  private helper: ChildProcess | undefined = undefined;
  private call: { resolve(result: unknown): void; reject(error: DatError): void } | undefined;
  private error: DatError | undefined = undefined;
  private isConnected = false;
  private rounds = 0;

  constructor(
    readonly rank: number,
    isSlurm: boolean,
    private readonly events: LauncherEvents,
  ) {
    this.size = rank + 1;
    this.leave = isSlurm ? () => this.sendLast(['leave'], true) : undefined;
  }

  async start(): Promise<void> {
    const { spawn } = await import('node:child_process');
    if (this.error !== undefined) throw this.error;
    const program = findProgram(HELPER);
    if (program === undefined) throw new DatError('DAT_MODEL_NOT_SUPPORTED', NO_HELPER);
    this.helper = spawn(process.execPath, [program], {
      stdio: ['ignore', 'ignore', 'inherit', 'ipc'],
      // The application's preloads and debugger ports are not for the helper.
      env: { ...process.env, NODE_OPTIONS: '' },
    });
    this.helper
      .on('message', (answer: Answer) => this.settle(answer))
      .on('error', (error) => this.lose(error))
      .on('disconnect', () => this.lose(new Error('The PMIx helper process has ended')))
      .unref();
    this.size = (await this.request('init')) as number;
    this.isConnected = true;
  }

  exchange(text: string, combine: Combine): Promise<string> {
    return exchangeThrough(this, this, this.rounds++, text, combine);
  }

  async put(key: string, text: string): Promise<void> {
    await this.request('put', key, text);
  }

  async get(key: string, owner: number): Promise<string> {
    return (await this.request('get', key, owner)) as string;
  }

  async barrier(): Promise<void> {
    await this.request('fence');
  }

  async finalize(): Promise<void> {
    await this.request('finalize');
    this.stop(invalidState('PMIx is finalized'));
    this.helper?.kill('SIGKILL');
  }

  abort(status: number, rank: number, cause: string, isExiting: boolean): void {
    this.sendLast(['abort', status, `rank ${rank} ${cause}`], isExiting);
  }

  stop(error: DatError): void {
    this.error ??= error;
    this.call?.reject(this.error);
    this.call = undefined;
    this.helper?.channel?.unref();
  }

  /** Sends a message after which the helper ends. The launcher must have it before we exit. */
  private sendLast(message: (string | number)[], isExiting: boolean): void {
    const { helper } = this;
    if (!helper?.connected) return;
    helper.send(message);
    if (isExiting) awaitExit(helper, LAST_CALL_MS);
  }

  private request(...message: (string | number)[]): Promise<unknown> {
    if (this.error !== undefined) return Promise.reject(this.error);
    return new Promise((resolve, reject) => {
      this.call = { resolve, reject };
      this.helper?.channel?.ref();
      this.helper?.send(message);
    });
  }

  private settle({ result, error }: Answer): void {
    const { call } = this;
    this.call = undefined;
    this.helper?.channel?.unref();
    if (error === undefined) call?.resolve(result);
    else call?.reject(invalidState(this.isConnected ? error : `PMIX_RANK is set, but ${error}`));
  }

  private lose(cause: Error): void {
    if (this.error !== undefined) return;
    const error = launcherGone(cause);
    this.stop(error);
    this.events.lost(error);
  }
}

/** Blocks until a child has ended. With no event loop to reap it, it shows as a zombie. */
function awaitExit({ pid = 0 }: ChildProcess, limitMs: number): void {
  const never = new Int32Array(new SharedArrayBuffer(4));
  const end = now() + limitMs;
  while (now() < end && /\) [^ZX] [^)]*$/.test(readSystemFile(`/proc/${pid}/stat`))) {
    Atomics.wait(never, 0, 0, 2);
  }
}
