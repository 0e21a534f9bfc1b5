/** What rank 0 and the other ranks share when they stand in for a launcher. */
import type { DatError } from '../../../../dat/index.js';
import { Deadline } from '../../../../runtime/deadline.js';
import { Pending } from '../../../../runtime/pending.js';
import { Timer } from '../../../../runtime/timers.js';
import type { Combine, Launcher, LauncherEvents } from '../launcher.js';
import type { Meeting } from './meeting.js';

/** Nothing reports a rank that dies before it has connected, so the wait for it must end. */
const MEETING_LIMIT_MS = 600_000;
const WARNING_MS = 30_000;

export abstract class Rendezvous implements Launcher {
  readonly rank: number;
  readonly size: number;
  readonly announcesFailures = true;
  abstract readonly printsCause: boolean;
  abstract readonly obstacle: string | undefined;
  protected error: DatError | undefined = undefined;
  private change: Pending<void> | undefined = undefined;
  private hasWarned = false;

  constructor(
    protected readonly meeting: Meeting,
    private readonly hasOwnLimit: boolean,
    protected readonly events: LauncherEvents,
  ) {
    this.rank = meeting.rank;
    this.size = meeting.size;
  }

  async start(): Promise<void> {
    const giveUp = (): void => {
      const cause = `gave up after ${MEETING_LIMIT_MS / 1000} s: ${this.obstacle ?? ''}`;
      this.events.rankFailed(this.rank, cause);
    };
    const limit = this.hasOwnLimit ? undefined : Deadline.after(MEETING_LIMIT_MS, giveUp).unref();
    const warning = Timer.after(WARNING_MS, () => this.warn()).unref();
    try {
      await this.meet();
    } finally {
      limit?.cancel();
      warning.cancel();
    }
  }

  async barrier(): Promise<void> {
    await this.exchange('', () => '');
  }

  stop(error: DatError): void {
    this.error ??= error;
    this.notify();
  }

  abstract exchange(text: string, combine: Combine): Promise<string>;
  abstract finalize(): Promise<void>;
  abstract abort(status: number, rank: number, cause: string): void;
  protected abstract meet(): Promise<void>;

  /** Keeps the process alive until `condition` holds after a `notify`. Rejects once stopped. */
  protected async until(condition: () => boolean): Promise<void> {
    while (!condition()) {
      if (this.error !== undefined) throw this.error;
      await (this.change = new Pending<void>()).promise;
    }
  }

  protected notify(): void {
    this.change?.resolve();
    this.change = undefined;
  }

  protected warn(): void {
    if (this.hasWarned || this.obstacle === undefined) return;
    this.hasWarned = true;
    process.emitWarning(`Rank ${this.rank} is still in init(): ${this.obstacle}`);
  }

  /** Fails the job because the connection to `rank` has ended. */
  protected lose(rank: number, error: NodeJS.ErrnoException | undefined): void {
    const code = error?.code;
    const hasEnded = error === undefined || code === 'ECONNRESET' || code === 'EPIPE';
    const detail = hasEnded ? 'it ended without calling finalize()' : error.message;
    this.events.rankFailed(rank, `was lost to rank ${this.rank}: ${detail}`);
  }
}
