/** The progress engine: one for each thread, shared by all its adapters. */
import { Fifo } from '../support/fifo.js';
import { nextTurn, now as clock, refThread, unrefThread } from './timers.js';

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

/** Something that has user code to run. */
export interface Deliverer {
  deliver(): void;
}

/** Longer than a sleeping peer needs to wake and answer, so that two peers can start spinning. */
const SPIN_MS = 0.15;
/** How long timers and I/O may be kept waiting. */
const BUDGET_MS = 1;
/** Reading the clock costs more than an idle turn. */
const IDLE_TURNS_PER_CLOCK = 16;
/** Spins that found nothing before we start to skip some, and the most that we skip in a row. */
const TOLERATED_MISSES = 3;
const MAX_SKIPPED_SPINS = 64;
/** How often other devices must find work, and this one none, before it is turned only seldom. */
const FULL_HEAT = 64;

const settled = Promise.resolve();

class Engine {
  private devices: Device[] = [];
  /** For each device. A wildcard listener opens them all, and a look at an idle one is a system call. */
  private heat: number[] = [];
  private readonly modes = new Map<Device, ProgressMode>();
  private mode: ProgressMode = 'interrupt';

  private readonly chores = new Fifo<() => void>();
  private readonly deliverers = new Fifo<Deliverer>();
  private readonly postponed = new Fifo<() => void>();
  private delivering = false;

  private holds = 0;
  /** The thread is referenced only on going to sleep, which keeps that off the hot path. */
  private isReferenced = false;

  private awake = false;
  private yielding = false;
  private idleTurns = 0;
  private idleSince = -Infinity;
  private yieldAt = -Infinity;
  /** Whether we slept, but the event loop has not had a turn since. */
  private budgetRunning = false;
  private misses = 0;
  private spinsToSkip = 0;

  add(device: Device, mode: ProgressMode): void {
    this.modes.set(device, mode);
    this.recount();
  }

  remove(device: Device): void {
    this.modes.delete(device);
    this.recount();
  }

  private recount(): void {
    this.devices = [...this.modes.keys()];
    this.heat = this.devices.map(() => FULL_HEAT);
    const modes = new Set(this.modes.values());
    this.mode = modes.has('busy') ? 'busy' : modes.has('adaptive') ? 'adaptive' : 'interrupt';
    this.wake();
  }

  /** Keeps the process alive until the matching `release()`. */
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
    if (this.awake) return;
    this.awake = true;
    void settled.then(this.resume);
  }

  /** Runs a task of our own as soon as no provider is on the stack. It must run no user code. */
  defer(chore: () => void): void {
    this.chores.push(chore);
    this.wake();
  }

  runChores(): void {
    while (this.chores.length > 0) this.chores.shift()();
  }

  /** Runs user code from a turn of the engine, never from inside one of the user's own calls. */
  schedule(deliverer: Deliverer): void {
    this.deliverers.push(deliverer);
    this.wake();
  }

  /**
   * Resolves or rejects a promise, but not while the event loop is having its turn: a loop that
   * awaits work which completes at once would otherwise never leave the microtask queue.
   */
  settle<T>(settler: (outcome: T) => void, outcome: T): void {
    if (this.yielding) this.postpone(settler, outcome);
    else settler(outcome);
  }

  private postpone<T>(settler: (outcome: T) => void, outcome: T): void {
    this.postponed.push(() => settler(outcome));
  }

  /** Turns every device once and delivers what is due. Says whether there was any work. */
  step(coldOnesToo = true): boolean {
    let worked = false;
    const { devices, heat } = this;
    for (let i = 0; i < devices.length; i++) {
      if ((!coldOnesToo && heat[i] === 0) || !devices[i].progress()) continue;
      worked = true;
      if (devices.length > 1) this.warm(i);
    }
    if (this.chores.length > 0) {
      this.runChores();
      worked = true;
    }
    if (this.deliverers.length > 0 && !this.delivering) {
      this.deliver();
      worked = true;
    }
    return worked;
  }

  private warm(device: number): void {
    const { heat } = this;
    for (let i = 0; i < heat.length; i++) if (heat[i] > 0) heat[i]--;
    heat[device] = FULL_HEAT;
  }

  private deliver(): void {
    this.delivering = true;
    try {
      for (let due = this.deliverers.length; due > 0; due--) this.deliverers.shift().deliver();
    } finally {
      this.delivering = false;
    }
  }

  private readonly resume = (): void => {
    // After a sleep the budget runs on: a loop of promises may wake us without ever yielding.
    const now = clock();
    if (this.yielding || !this.budgetRunning) this.yieldAt = now + BUDGET_MS;
    this.idleSince = now;
    this.yielding = false;
    while (this.postponed.length > 0) this.postponed.shift()();
    this.idleTurns = 0;
    this.turn();
  };

  private readonly endBudget = (): void => {
    this.budgetRunning = false;
  };

  /** Turns follow each other as microtasks, so the continuations of promises run in between. */
  private readonly turn = (): void => {
    // The clock is read a turn after the work, when any reply is already on its way.
    if (this.idleTurns % IDLE_TURNS_PER_CLOCK === 0 || this.mode === 'interrupt') {
      const now = clock();
      if (this.idleTurns === 0) this.idleSince = now;
      else if (!this.keepsSpinning(now) && this.sleep()) return;
      if (now >= this.yieldAt) {
        this.yielding = true;
        nextTurn(this.resume);
        return;
      }
    }
    try {
      if (this.step(this.idleTurns % IDLE_TURNS_PER_CLOCK === 0)) {
        if (this.idleTurns > IDLE_TURNS_PER_CLOCK) this.misses = 0;
        this.idleTurns = 0;
      } else this.idleTurns++;
    } finally {
      void settled.then(this.turn);
    }
  };

  /**
   * Spinning that keeps finding nothing is wasted, and starves a peer that needs this core. So
   * after a few misses only an occasional spin is tried, until one pays off again.
   */
  private keepsSpinning(now: number): boolean {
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

  /** Arms every device and goes to sleep, unless that turns up more work. */
  private sleep(): boolean {
    let worked = false;
    for (const device of this.devices) {
      if (device.arm()) worked = true;
    }
    if (worked || this.chores.length > 0 || this.deliverers.length > 0) {
      this.idleTurns = 0;
      return false;
    }
    this.awake = false;
    if (!this.budgetRunning) nextTurn(this.endBudget);
    this.budgetRunning = true;
    if (this.holds > 0 && !this.isReferenced) {
      this.isReferenced = true;
      refThread();
    }
    return true;
  }
}

export const engine = new Engine();
