import type { DatError } from '../../../dat/index.js';
import type { Coroutine } from '../../../runtime/coroutine.js';
import type { Access } from './access.js';
import { Target } from './target.js';

/** The ranks of one window, as targets of this rank. Each `Target` is made on first use. */
export class Targets {
  private readonly used = new Map<number, Target>();

  constructor(
    private readonly accesses: readonly Access[],
    private readonly rank: number,
  ) {}

  get length(): number {
    return this.accesses.length;
  }

  /** A rank whose lock this rank holds or waits for, if there is one. */
  get lockedRank(): number | undefined {
    return [...this.used].find(([, { lockState }]) => lockState !== 'free')?.[0];
  }

  at(rank: number): Target {
    let target = this.used.get(rank);
    if (target === undefined) {
      this.used.set(rank, (target = new Target(this.accesses[rank], this.rank, this.length)));
    }
    return target;
  }

  /** Returns the wait for the operations that have been started by now: MPI_Win_flush_all. */
  flush(): Coroutine<void> {
    const flushes = [...this.used.values()].map((target) => target.flush());
    return (function* () {
      for (const flushed of flushes) yield flushed;
    })();
  }

  dropLocks(error: DatError): void {
    for (const target of this.used.values()) target.dropLock(error);
  }

  fail(error: DatError): void {
    for (const target of this.used.values()) target.fail(error);
  }
}
