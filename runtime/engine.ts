/**
 * The progress engine: one for each thread, shared by all its adapters.
 *
 *              wake()                      budget spent
 *     asleep ----------> polling, one turn -------------> yielding to
 *            <---------- in each microtask <------------- the event loop
 *        idle, devices armed                 next immediate
 *
 * A turn polls the devices, runs the library's deferred tasks, and then calls subscribers.
 */
import { Fifo } from '../support/fifo.js';
import { now as clock, nextImmediate, refThread, unrefThread } from './timers.js';

/**
 * `'adaptive'` spins briefly after work, then sleeps. `'interrupt'` never spins. `'busy'` spins
 * for as long as something is awaited or subscribed to. All of them share the event loop.
 */
export type ProgressMode = 'adaptive' | 'interrupt' | 'busy';

/** What the engine needs of a provider's device. */
interface Device {
  progress(): boolean;
  arm(): boolean;
}

/** Something that has subscribers or other user code to call. */
export interface Dispatchable {
  dispatch(): void;
}

/** Longer than a sleeping peer needs to wake and answer, so that two peers can start spinning. */
const SPIN_MS = 0.15;
/** How long timers and I/O may be kept waiting. */
const BUDGET_MS = 1;
/** Reading the clock costs more than an idle turn. */
const IDLE_TURNS_PER_CLOCK = 16;
/** How many spins in a row may find nothing before some are skipped, and the most that are skipped. */
const TOLERATED_MISSES = 3;
const MAX_SKIPPED_SPINS = 64;
/** A device's poll priority after it has found work. Work on another device lowers it by one. */
const MAX_POLL_PRIORITY = 64;

const settled = Promise.resolve();

/** Fires when the engine has taken a number of turns since `restart()`, or is about to yield. */
export class TurnTimer {
  /** 0 while it is not pending. */
  turnsLeft = 0;
  /** Whether it is in the engine's list, which it leaves a turn after `cancel()`. */
  isListed = false;

  /** `action` must run no user code. */
  constructor(
    private readonly turns: number,
    readonly action: () => void,
  ) {}

  restart(): void {
    this.turnsLeft = this.turns;
    if (!this.isListed) engine.addTurnTimer(this);
  }

  cancel(): void {
    this.turnsLeft = 0;
  }
}

class Engine {
  private devices: Device[] = [];
  /**
   * For each device. One at 0 is polled only on the turns that read the clock: a wildcard listener
   * opens every device, and polling an idle one can cost a system call.
   */
  private pollPriorities: number[] = [];
  private readonly modes = new Map<Device, ProgressMode>();
  private mode: ProgressMode = 'interrupt';

  private readonly deferredTasks = new Fifo<() => void>();
  private readonly dispatchQueue = new Fifo<Dispatchable>();
  private readonly turnTimers = new Fifo<TurnTimer>();
  /** Tasks, and settlements of promises, that wait until the event loop has had a turn. */
  private readonly afterLoopTasks = new Fifo<() => void>();
  private readonly postponedSettlements = new Fifo<() => void>();
  private isDispatching = false;

  private holds = 0;
  /** The thread is referenced only on going to sleep, which keeps that off the hot path. */
  private isReferenced = false;

  private isAwake = false;
  private isYielding = false;
  private isAwaitingEventLoop = false;
  private idleTurns = 0;
  private idleSince = -Infinity;
  /**
   * When the budget ends; `Infinity` if it has not started. Only a turn of the event loop resets
   * it, and not a sleep: a loop of promises can wake the engine again without ever yielding.
   */
  private yieldAt = Infinity;
  private misses = 0;
  private spinsToSkip = 0;

  add(device: Device, mode: ProgressMode): void {
    this.modes.set(device, mode);
    this.devicesChanged();
  }

  remove(device: Device): void {
    this.modes.delete(device);
    this.devicesChanged();
  }

  private devicesChanged(): void {
    this.devices = [...this.modes.keys()];
    this.pollPriorities = this.devices.map(() => MAX_POLL_PRIORITY);
    const modes = new Set(this.modes.values());
    this.mode = modes.has('busy') ? 'busy' : modes.has('adaptive') ? 'adaptive' : 'interrupt';
    this.wake();
  }

  /** Keeps the process alive until the matching `release()`. Objects do so through a `LoopRef`. */
  hold(): void {
    this.holds++;
    this.wake();
  }

  release(): void {
    if (--this.holds > 0 || !this.isReferenced) return;
    this.isReferenced = false;
    unrefThread();
  }

  wake(): void {
    if (this.isAwake) return;
    this.isAwake = true;
    void settled.then(this.resume);
  }

  /** Runs a task of the library's as soon as no provider is on the stack. It must run no user code. */
  defer(task: () => void): void {
    this.deferredTasks.push(task);
    this.wake();
  }

  runDeferredTasks(): void {
    while (this.deferredTasks.length > 0) this.deferredTasks.shift()();
  }

  /** Runs user code from a turn of the engine, never from inside one of the user's own calls. */
  schedule(dispatchable: Dispatchable): void {
    this.dispatchQueue.push(dispatchable);
    this.wake();
  }

  /** Runs a task once the event loop has had a turn. A polling engine does not yield early for it. */
  afterEventLoop(task: () => void): void {
    this.afterLoopTasks.push(task);
    if (!this.isAwake) this.awaitEventLoop();
  }

  /**
   * For a loop that delivers a backlog outside the engine's turns: whether it has kept timers and
   * I/O waiting long enough, and should go on from `afterEventLoop`. It reads the clock.
   */
  isBudgetSpent(): boolean {
    const now = clock();
    if (this.yieldAt !== Infinity) return now >= this.yieldAt;
    this.yieldAt = now + BUDGET_MS;
    this.awaitEventLoop();
    return false;
  }

  addTurnTimer(timer: TurnTimer): void {
    timer.isListed = true;
    this.turnTimers.push(timer);
    this.wake();
  }

  /**
   * Resolves or rejects a promise, but not while the engine is yielding: a loop that awaits work
   * which completes at once would otherwise never leave the microtask queue.
   */
  settle<T>(settler: (outcome: T) => void, outcome: T): void {
    if (this.isYielding) this.postpone(settler, outcome);
    else settler(outcome);
  }

  /** Out of line, so that `settle` allocates no closure context. */
  private postpone<T>(settler: (outcome: T) => void, outcome: T): void {
    this.postponedSettlements.push(() => settler(outcome));
  }

  /** Polls the devices once, and runs what is due. Returns whether there was any work. */
  step(pollsAllDevices = true): boolean {
    let worked = false;
    const { devices, pollPriorities } = this;
    for (let i = 0; i < devices.length; i++) {
      if ((!pollsAllDevices && pollPriorities[i] === 0) || !devices[i].progress()) continue;
      worked = true;
      if (devices.length > 1) this.prioritize(i);
    }
    if (this.deferredTasks.length > 0) {
      this.runDeferredTasks();
      worked = true;
    }
    if (this.dispatchQueue.length > 0 && !this.isDispatching) {
      this.dispatch();
      worked = true;
    }
    return worked;
  }

  private prioritize(device: number): void {
    const priorities = this.pollPriorities;
    for (let i = 0; i < priorities.length; i++) if (priorities[i] > 0) priorities[i]--;
    priorities[device] = MAX_POLL_PRIORITY;
  }

  /** Two passes, so that a protocol's queue, which its completions fill, need not wait for a poll. */
  private dispatch(): void {
    const queue = this.dispatchQueue;
    this.isDispatching = true;
    try {
      for (let due = queue.length; due > 0; due--) queue.shift().dispatch();
      for (let due = queue.length; due > 0; due--) queue.shift().dispatch();
    } finally {
      this.isDispatching = false;
    }
  }

  private advanceTurnTimers(turns: number): void {
    for (let listed = this.turnTimers.length; listed > 0; listed--) {
      const timer = this.turnTimers.shift();
      timer.isListed = timer.turnsLeft > turns;
      if (timer.isListed) {
        timer.turnsLeft -= turns;
        this.turnTimers.push(timer);
      } else if (timer.turnsLeft > 0) {
        timer.turnsLeft = 0;
        timer.action();
      }
    }
  }

  private readonly resume = (): void => {
    this.isYielding = false;
    while (this.postponedSettlements.length > 0) this.postponedSettlements.shift()();
    this.idleTurns = 0;
    this.turn();
  };

  /** Turns follow each other as microtasks, so the continuations of promises run in between. */
  private readonly turn = (): void => {
    // The clock is read a turn after the work, when any reply is already on its way.
    if (this.idleTurns % IDLE_TURNS_PER_CLOCK === 0 || this.mode === 'interrupt') {
      const now = clock();
      if (this.yieldAt === Infinity) this.yieldAt = now + BUDGET_MS;
      if (this.idleTurns === 0) this.idleSince = now;
      else if (!this.keepsSpinning(now) && this.sleep()) return;
      if (now >= this.yieldAt) {
        this.isYielding = true;
        this.awaitEventLoop();
        this.advanceTurnTimers(Infinity);
        return;
      }
    }
    try {
      if (this.turnTimers.length > 0) this.advanceTurnTimers(1);
      if (this.step(this.idleTurns % IDLE_TURNS_PER_CLOCK === 0)) {
        if (this.idleTurns > IDLE_TURNS_PER_CLOCK) this.misses = 0;
        this.idleTurns = 0;
      } else this.idleTurns++;
    } finally {
      void settled.then(this.turn);
    }
  };

  private awaitEventLoop(): void {
    if (this.isAwaitingEventLoop) return;
    this.isAwaitingEventLoop = true;
    nextImmediate(this.eventLoopTurned);
  }

  private readonly eventLoopTurned = (): void => {
    const tasks = this.afterLoopTasks;
    this.isAwaitingEventLoop = false;
    this.yieldAt = Infinity;
    try {
      for (let due = tasks.length; due > 0; due--) tasks.shift()();
    } finally {
      if (this.isYielding) this.resume();
      else if (tasks.length > 0) this.awaitEventLoop();
    }
  };

  /**
   * Spinning that keeps finding nothing is wasted, and starves a peer that needs this core. So
   * after a few misses only an occasional spin is tried, until one finds work again.
   */
  private keepsSpinning(now: number): boolean {
    if (this.turnTimers.length > 0) return true;
    if (this.mode === 'interrupt') return false;
    if (this.mode === 'busy' && this.holds > 0) return true;
    if (this.spinsToSkip > 0) {
      this.spinsToSkip--;
      return false;
    }
    if (now - this.idleSince < SPIN_MS) return true;
    this.misses++;
    if (this.misses > TOLERATED_MISSES) {
      this.spinsToSkip = Math.min(2 ** (this.misses - TOLERATED_MISSES), MAX_SKIPPED_SPINS);
    }
    return false;
  }

  /** Arms every device and goes to sleep, unless arming finds more work. */
  private sleep(): boolean {
    let worked = false;
    for (const device of this.devices) {
      if (device.arm()) worked = true;
    }
    if (worked || this.deferredTasks.length > 0 || this.dispatchQueue.length > 0) {
      this.idleTurns = 0;
      return false;
    }
    this.isAwake = false;
    this.awaitEventLoop();
    if (this.holds > 0 && !this.isReferenced) {
      this.isReferenced = true;
      refThread();
    }
    return true;
  }
}

export const engine = new Engine();
