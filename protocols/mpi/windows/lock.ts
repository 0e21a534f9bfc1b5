/**
 * A reader-writer lock in the control words of a target, which takes no part in it.
 *
 *     | state | tickets | entry of rank 0 | entry of rank 1 | ...
 *
 *     state    bit 62         42 41        21 20          0
 *              | queued ranks   | writer     | readers    |
 *
 * The state alone excludes: a rank takes the lock by a compare-and-swap of it. The rest makes the
 * lock fair. A rank first competes freely, which keeps the lock busy while others sleep. If that
 * takes too long it joins the queue: it draws a ticket, and stores that and its mode in its entry.
 * While any rank is queued, only queued ranks may take the lock, each when no earlier entry
 * conflicts with it. Unlike in a ticket lock, a rank that gives up can leave the queue at once.
 */
import { type Coroutine, spawn, type Waitable } from '../../../runtime/coroutine.js';
import { Pause } from '../../../runtime/pause.js';
import { now } from '../../../runtime/timers.js';
import { type Access, Area, WORD_SIZE } from './access.js';

/** The modes, as what a holder adds to the state. */
export const SHARED = 1n;
export const EXCLUSIVE = 1n << 21n;
const QUEUED = 1n << 42n;

const enum Word {
  state = 0,
  entries = 2,
}

/** Each part has the lock of `Window.lock`, and then the mutex of accumulates. */
export const enum Purpose {
  application,
  accumulates,
}

const lockSize = (ranks: number): number => (Word.entries + ranks) * WORD_SIZE;

/** The size in bytes of one part's control words. */
export const controlSize = (ranks: number): number => 2 * lockSize(ranks);

/** A rank polls without sleeping for this long, and then sleeps for a fraction of its wait so far. */
const SPIN_MS = 0.2;
const SLEEP_FRACTION = 1 / 16;
const MAX_SLEEP_MS = 8;
/**
 * How long a rank competes before it joins an empty queue, by `Purpose`. The mutex is held only
 * briefly, and never shared, so a rank seldom needs its queue.
 */
const JOIN_EMPTY_MS = [5, 100];
/**
 * How much longer it waits, for each rank of the window, before it joins a queue that is in use. A
 * queue moves at the pace of ranks that sleep, so it must get the chance to drain.
 */
const DRAIN_MS = 20;

const admits = (state: bigint, mode: bigint): boolean =>
  state % QUEUED < (mode === SHARED ? EXCLUSIVE : SHARED);

/** One rank's try for a lock, and then its hold on it. */
export class Claim {
  private readonly at: number;
  /** When this rank began to compete, or joined the queue. */
  private start = now();
  private isHeld = false;
  private isCancelled = false;
  private pause: Pause | undefined = undefined;
  /** What this rank has stored in its entry: twice its ticket, and 1 more for a writer. */
  private entry = 0n;
  /** Whether the claim is queued and has no change in flight, so that `cancel` can withdraw it. */
  private isPolling = false;
  private readonly withdrawal: Waitable[] = [];

  constructor(
    private readonly access: Access,
    private readonly purpose: Purpose,
    private readonly rank: number,
    private readonly ranks: number,
    private readonly mode: bigint,
  ) {
    this.at = purpose * lockSize(ranks);
  }

  /** Returns `false` if it was cancelled, and has left no trace at the target. */
  *acquire(): Coroutine<boolean> {
    if (!this.isCancelled) yield* this.compete();
    if (!this.isHeld && !this.isCancelled) yield* this.queue();
    if (this.isCancelled) yield* this.release();
    return this.isHeld;
  }

  *release(): Coroutine<void> {
    if (!this.isHeld) return;
    this.isHeld = false;
    yield* this.add(Word.state, -this.mode);
  }

  /** Makes `acquire` give up. It leaves the queue now if it can, since the caller may compute next. */
  cancel(): void {
    this.isCancelled = true;
    if (this.isPolling) this.withdraw();
    this.pause?.end();
  }

  private *compete(): Coroutine<void> {
    const isOpen = (state: bigint): boolean => state < QUEUED && admits(state, this.mode);
    for (let state = 0n; !this.isCancelled;) {
      state = yield* this.take(isOpen(state) ? state : 0n, 0n);
      const limit = JOIN_EMPTY_MS[this.purpose] + (state < QUEUED ? 0 : DRAIN_MS * this.ranks);
      if (this.isHeld || now() - this.start > limit) return;
      if (!isOpen(state)) yield this.backOff();
    }
  }

  private *queue(): Coroutine<void> {
    const [, ticket] = yield* this.access.atomics(Area.control, this.at, [QUEUED, 1n]);
    this.entry = 2n * (ticket + 1n) + (this.mode === EXCLUSIVE ? 1n : 0n);
    yield* this.add(Word.entries + this.rank, this.entry);
    this.start = now();
    const words = new BigUint64Array(Word.entries + this.ranks);
    try {
      while (!this.isCancelled && !this.isHeld) {
        this.isPolling = true;
        // The read is not atomic, which can cost a turn in the queue but never exclusion.
        yield* this.access.read(Area.control, this.at, words, true);
        if (this.isCancelled) break;
        if (this.isNext(words)) {
          this.isPolling = false;
          yield* this.take(words[Word.state], QUEUED);
        } else yield this.backOff();
      }
    } finally {
      this.withdraw();
      for (const step of this.withdrawal) yield step;
    }
  }

  private isNext(words: BigUint64Array): boolean {
    const { entry, mode } = this;
    const isAhead = (other: bigint): boolean =>
      other !== 0n && other < entry && (mode === EXCLUSIVE || other % 2n === 1n);
    return admits(words[Word.state], mode) && !words.subarray(Word.entries).some(isAhead);
  }

  /** Takes the lock, and subtracts `queued`, if the state is `expected`. Returns the state found. */
  private *take(expected: bigint, queued: bigint): Coroutine<bigint> {
    const wanted = BigInt.asUintN(64, expected + this.mode - queued);
    const [state] = yield* this.access.atomics(Area.control, this.at, [wanted], [expected]);
    this.isHeld = state === expected;
    return state;
  }

  /** Starts to clear this rank's entry and, unless `take` has, to count it out of the queue. */
  private withdraw(): void {
    this.isPolling = false;
    if (this.entry === 0n) return;
    this.withdrawal.push(spawn(this.add(Word.entries + this.rank, -this.entry)));
    if (!this.isHeld) this.withdrawal.push(spawn(this.add(Word.state, -QUEUED)));
    // `queue` reports a failure when it yields the step.
    for (const step of this.withdrawal) step.observe(() => undefined);
    this.entry = 0n;
  }

  private add(word: number, change: bigint): Coroutine<bigint[]> {
    const at = this.at + word * WORD_SIZE;
    return this.access.atomics(Area.control, at, [BigInt.asUintN(64, change)]);
  }

  private backOff(): Pause {
    const waited = now() - this.start;
    const isShort = waited < SPIN_MS || this.isCancelled;
    return (this.pause = new Pause(isShort ? 0 : Math.min(waited * SLEEP_FRACTION, MAX_SLEEP_MS)));
  }
}
