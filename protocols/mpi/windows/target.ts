/** What this rank has in progress on one rank's part of one window: its operations, and its lock. */
import { noop } from 'rxjs';
import type { DatError } from '../../../dat/index.js';
import { type Coroutine, launch, type Waitable } from '../../../runtime/coroutine.js';
import { Pending } from '../../../runtime/pending.js';
import { Fifo } from '../../../support/fifo.js';
import type { Request } from '../requests.js';
import { type Access, Area } from './access.js';
import { Claim, EXCLUSIVE, Purpose } from './lock.js';
import { TaskQueue } from './task-queue.js';
import { isOneBatch, type Update } from './update.js';
import { memoryBarrier } from './window-memory.js';

/** How many atomic operations may be in flight, if each is posted all at once. */
const MAX_PIPELINED = 16;

/** An operation, from its call until it and all earlier ones have settled. */
interface Operation {
  readonly outcome: Pending<unknown>;
  /** The `flush` calls that wait for this operation and all earlier ones. */
  flushes: Pending<void>[] | undefined;
}

/** A call of `lock`, until its `unlock`. */
interface Lock {
  readonly claim: Claim;
  readonly granted: Pending<void>;
}

export class Target {
  private readonly unfinished = new Fifo<Operation>();
  /**
   * Keeps accumulates and atomics in call order. A connection keeps the order of those that are
   * posted all at once, so they may overlap. Any other runs alone.
   */
  private readonly ordered = new TaskQueue(MAX_PIPELINED);
  /** Has each claim end, by a release or a withdrawal, before the next begins. */
  private readonly locking = new TaskQueue(1);
  private lock: Lock | undefined = undefined;
  /** The claim on the mutex of the accumulate that is running. */
  private mutex: Claim | undefined = undefined;
  private failure: DatError | undefined = undefined;

  /** `rank` is this rank, among the window's `ranks`. */
  constructor(
    readonly access: Access,
    private readonly rank: number,
    private readonly ranks: number,
  ) {}

  get lockState(): 'free' | 'awaited' | 'held' {
    if (this.lock === undefined) return 'free';
    return this.lock.granted.isSettled ? 'held' : 'awaited';
  }

  /** Starts an operation, which later flushes wait for. */
  run<T>(steps: Coroutine<T>): Pending<T> {
    const outcome = new Pending<T>();
    this.unfinished.push({ outcome: outcome as Pending<unknown>, flushes: undefined });
    launch(
      steps,
      (result) => {
        outcome.resolve(result);
        this.retire();
      },
      (error) => {
        outcome.reject(error as DatError);
        this.retire();
      },
    );
    return outcome;
  }

  /** Settles when the operations started so far have succeeded or failed: MPI_Win_flush. */
  flush(): Waitable | undefined {
    const { unfinished } = this;
    if (unfinished.length === 0) return undefined;
    const flushed = new Pending<void>(false);
    (unfinished.at(unfinished.length - 1).flushes ??= []).push(flushed);
    return flushed;
  }

  atomic(at: number, operand: bigint, compare: bigint | undefined): Coroutine<bigint[]> {
    const compares = compare === undefined ? undefined : [compare];
    return this.ordered.run(this.access.atomics(Area.data, at, [operand], compares));
  }

  update(update: Update): Coroutine<void> {
    const steps = this.access.update(update, (step) => this.exclusively(step));
    return this.ordered.run(steps, isOneBatch(update) ? 1 : MAX_PIPELINED);
  }

  /** Starts to take the lock, which must be `'free'`. */
  acquire(mode: bigint): Request & { readonly promise: Promise<void> } {
    const claim = new Claim(this.access, Purpose.application, this.rank, this.ranks, mode);
    const granted = new Pending<void>();
    const lock = (this.lock = { claim, granted });
    const { locking } = this;
    const grant = function* (): Coroutine<void> {
      if (!(yield* claim.acquire())) return;
      memoryBarrier();
      granted.resolve();
    };
    launch(locking.run(grant()), noop, (error) => this.giveUp(lock, error as DatError));
    return {
      promise: granted.promise,
      get isSettled() {
        return granted.isSettled;
      },
      cancel: (error) => (this.giveUp(lock, error), true),
    };
  }

  /** Releases the lock, which must be `'held'`, after the operations started so far. */
  release(): Pending<void> {
    const { claim } = this.lock as Lock;
    this.lock = undefined;
    const flushed = this.flush();
    const steps = function* (): Coroutine<void> {
      yield flushed;
      memoryBarrier();
      yield* claim.release();
    };
    return this.run(this.locking.run(steps()));
  }

  /** Releases the lock if it is held, or rejects the wait for it with `error`. */
  dropLock(error: DatError): void {
    if (this.lockState === 'held') this.release().observe(noop);
    else if (this.lock !== undefined) {
      this.lock.granted.rejectHandled(error);
      this.giveUp(this.lock, error);
    }
    // A claim that was cancelled may still be withdrawing, which the next flush must wait for.
    this.run(this.locking.run(nothing())).observe(noop);
  }

  /** Rejects all that is in progress, because the job has failed. */
  fail(error: DatError): void {
    this.lock?.granted.rejectHandled(error);
    this.lock?.claim.cancel();
    this.lock = undefined;
    this.mutex?.cancel();
    this.failure = error;
    for (const { outcome } of this.unfinished) outcome.rejectHandled(error);
    this.retire();
  }

  private giveUp(lock: Lock, error: DatError): void {
    if (this.lock === lock) this.lock = undefined;
    lock.granted.reject(error);
    lock.claim.cancel();
  }

  private *exclusively(step: Coroutine<void>): Coroutine<void> {
    if (this.failure !== undefined) throw this.failure;
    const claim = new Claim(this.access, Purpose.accumulates, this.rank, this.ranks, EXCLUSIVE);
    this.mutex = claim;
    // Only `fail` cancels it.
    if (!(yield* claim.acquire())) throw this.failure as unknown as DatError;
    try {
      yield* step;
    } finally {
      yield* claim.release();
    }
  }

  private retire(): void {
    const { unfinished } = this;
    while (unfinished.length > 0 && unfinished.at(0).outcome.isSettled) {
      for (const flushed of unfinished.shift().flushes ?? []) flushed.resolve();
    }
  }
}

function* nothing(): Coroutine<void> {
  yield undefined;
}
