/**
 * The progress engine: one for each thread, shared by all its adapters.
 *
 *              wake()                      budget spent
 *     asleep ----------> polling, one turn -------------> yielding to
 *            <---------- in each microtask <------------- the event loop
 *        idle, devices armed                 next immediate
 *
 * While the application streams, polling is paused until it waits, or the event loop turns.
 *
 * A turn polls the devices, runs the library's deferred tasks, and then calls subscribers. If a
 * promise call expects a reply, the turn first spins for that, and does no more if it comes.
 */
import { Fifo } from '../support/fifo.js';
import { BusyPollPolicy } from './busy-poll.js';
import { SpinPolicy } from './spin-policy.js';
import { now as clock, nextImmediate, refThread, unrefThread } from './timers.js';

/**
 * `'adaptive'` spins after work where that pays, then sleeps. `'interrupt'` never spins. `'busy'` spins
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

/** A connection that can be polled with one load. */
export interface BusyPollable extends Dispatchable {
  /** Polls in a tight loop, for a few round trips. Returns whether there is input. */
  spin(): boolean;
  /** Handles the input that `spin` found. It must call no subscriber. */
  takeInput(): void;
}

/** A queue whose promise call may be answered by a reply. */
export interface ReplyWaiter {
  /**
   * Spins for the reply, if `mayBusyPoll` allows. If it comes, this fulfils the receive's promise, and
   * makes the request's the engine's `lateFulfilment`.
   */
  settleReply(): void;
}

interface LateFulfilment {
  readonly fulfil: (value: never) => void;
  readonly result: unknown;
}

/** The time budget: how long the engine may run before it yields to timers and I/O. */
const BUDGET_MS = 1;
/** How many idle turns pass between readings of the clock, which cost more than an idle turn. */
const IDLE_TURNS_PER_CLOCK = 16;
/**
 * An engine that is not spinning sleeps after this many idle turns, which poll no device. They let
 * promise continuations post a reply, which can then carry the acknowledgement.
 */
const TURNS_BEFORE_SLEEP = 6;
/** A device's poll priority after it has found work. Work on another device lowers it by one. */
const MAX_POLL_PRIORITY = 64;
const POLL_NONE = MAX_POLL_PRIORITY + 1;

/**
 * After this many calls in a row that did not have to wait, the application is streaming. The
 * engine then takes a turn for each stride of calls, and not one for each `await`. The clock is read
 * at the same interval, and ends a stride after `STRIDE_MS`, so slow calls still share the event loop.
 */
const STREAMING_CALLS = 8;
const MAX_STRIDE = 256;
const STRIDE_MS = BUDGET_MS / 4;

/**
 * In a quick exchange, a reading of the clock after each piece of work would cost a tenth of the
 * exchange. So when two readings are less than `QUICK_MS` apart, the next few are left out.
 */
const QUICK_MS = 0.02;
const UNTIMED_WORK = 7;

const settled = Promise.resolve();

/**
 * A timer that counts turns of the engine. It fires `turns` turns after `restart()`, or sooner if
 * the engine is about to yield to the event loop.
 */
export class TurnTimer {
  /** Turns until the timer fires; 0 while it is not pending. */
  turnsLeft = 0;
  /**
   * Whether the timer is in the engine's `turnTimers`. A cancelled one stays until the next turn.
   */
  isListed = false;

  /** `action` must run no user code. `isEarly` is set if a yield cut the turns short. */
  constructor(
    private readonly turns: number,
    readonly action: (isEarly: boolean) => void,
  ) {}

  restart(): void {
    this.turnsLeft = this.turns;
    if (!this.isListed) engine.addTurnTimer(this);
  }

  cancel(): void {
    this.turnsLeft = 0;
  }
}

/** Polls this thread's devices, and runs deferred tasks and subscribers. See the drawing above. */
class Engine {
  private devices: Device[] = [];
  /**
   * The poll priority of each of `devices`. A device at 0 is skipped on most idle turns, and polled
   * only on those that read the clock: a wildcard listener opens every device, and polling an idle
   * one can cost a system call.
   */
  private pollPriorities: number[] = [];
  private readonly modes = new Map<Device, ProgressMode>();
  private mode: ProgressMode = 'interrupt';

  private readonly deferredTasks = new Fifo<() => void>();
  private readonly dispatchQueue = new Fifo<Dispatchable>();
  private readonly turnTimers = new Fifo<TurnTimer>();
  /** Tasks that wait until the event loop has had a turn. */
  private readonly afterLoopTasks = new Fifo<() => void>();
  /** Promise settlements that `settle` holds back while the engine yields to the event loop. */
  private readonly postponedSettlements = new Fifo<() => void>();
  private isDispatching = false;
  /** What the next turn tries before it polls the devices. */
  replyWaiter: ReplyWaiter | undefined = undefined;
  /**
   * A promise that the next turn fulfils, and so after the continuations that this turn has started.
   * Only `settleReply` may set it.
   */
  lateFulfilment: LateFulfilment | undefined = undefined;

  private holds = 0;
  /**
   * Whether the engine has called `refThread`. It does so only when it goes to sleep, which keeps
   * the call off the hot path.
   */
  private isReferenced = false;

  /** Whether no turn is due: the engine is asleep or paused. */
  private isStopped = true;
  /** Whether turns have stopped with the devices unarmed, because the application is streaming. */
  private isPaused = false;
  /** How many calls have not had to wait, since the last that did. */
  private immediateCalls = 0;
  /** `immediateCalls` at the end of the last turn. */
  private callsAtLastTurn = 0;
  private strideStart = -Infinity;
  /** Whether a turn is on the stack, so that another follows, as it may not after `step()`. */
  isInTurn = false;
  private isYielding = false;
  private isAwaitingEventLoop = false;
  private idleTurns = 0;
  private readonly spinPolicy = new SpinPolicy();
  private readonly busyPollPolicy = new BusyPollPolicy();
  /** Whether idle turns poll the devices. It is chosen anew after each piece of work. */
  private isSpinning = false;
  /**
   * Whether the next turn after work polls even without spinning: a device may have asked for it,
   * or the last such turn did not poll.
   */
  private isPollDue = false;
  /**
   * The time at which the engine must yield; `Infinity` until the budget starts. A turn of the
   * event loop resets it, but only the first sleep after that does: a loop of promises can wake the
   * engine again without ever yielding.
   */
  private yieldAt = Infinity;
  private hasSleptSinceEventLoop = false;
  private lastClock = -Infinity;
  /** How many more pieces of work need no reading of the clock. */
  private untimedWork = 0;
  /** Whether the spin policy has yet to be told that the present gap has started. */
  private isGapUntimed = false;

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

  release(holds = 1): void {
    if ((this.holds -= holds) > 0 || !this.isReferenced) return;
    this.isReferenced = false;
    unrefThread();
  }

  wake(): void {
    this.immediateCalls = 0;
    if (this.isStopped) this.start();
  }

  /**
   * Tells the engine that the event loop has just called a descriptor's watcher. A thread that is
   * woken only in this way needs no immediate to renew its time budget.
   */
  noteEventLoopTurn(): void {
    this.hasSleptSinceEventLoop = false;
    this.yieldAt = Infinity;
  }

  private start(): void {
    this.isStopped = false;
    this.isPaused = false;
    void settled.then(this.resume);
  }

  /**
   * Counts a call that did not have to wait. Returns `false` if the engine is yielding: the call's
   * promise must then go through `settle`, or a loop of such calls would starve the event loop.
   */
  countImmediateCall(): boolean {
    if (++this.immediateCalls % STREAMING_CALLS === 0) this.checkStride();
    return !this.isYielding;
  }

  private checkStride(): void {
    const now = clock();
    if (this.immediateCalls < MAX_STRIDE && now - this.strideStart < STRIDE_MS) return;
    this.strideStart = now;
    this.wake();
  }

  /** Whether the application's last several calls did not have to wait. */
  get isStreaming(): boolean {
    return this.immediateCalls > STREAMING_CALLS;
  }

  /** Returns the promise of a call that did not have to wait, and has no result. */
  done(): Promise<void> {
    return this.countImmediateCall() ? settled : this.afterYield(undefined);
  }

  /** Returns a promise that resolves with `result` when the engine resumes. */
  private afterYield<T>(result: T): Promise<T> {
    return new Promise((resolve) => this.postpone(resolve, result));
  }

  /**
   * Returns the promise of a call that did not have to wait. The hottest calls spell this out with
   * an object literal: V8 omits the search for a `then` method only if it sees the object being made.
   */
  ready<T>(result: T): Promise<T> {
    this.countImmediateCall();
    return this.resolved(result);
  }

  /** Like `Promise.resolve`, but subject to the same delay as `settle`. */
  resolved<T>(result: T): Promise<T> {
    return this.isYielding ? this.afterYield(result) : Promise.resolve(result);
  }

  /**
   * For a call that is about to wait for a reply: polls `source` here, if that is likely to pay.
   * Returns whether there is input.
   */
  busyPoll(source: BusyPollable): boolean {
    if (!this.mayBusyPoll(source)) return false;
    if (source.spin()) return true;
    this.busyPollMissed();
    return false;
  }

  /** The first half of `busyPoll`, for a caller that polls by itself. */
  mayBusyPoll(source: object): boolean {
    return this.busyPollPolicy.shouldPoll(source) && !this.isDispatching && this.isSpinning;
  }

  busyPollMissed(): void {
    this.busyPollPolicy.missed();
  }

  /** Has `source` handle the input that `busyPoll` has just found. */
  takeInput(source: BusyPollable): void {
    this.isDispatching = true;
    try {
      source.takeInput();
    } finally {
      this.isDispatching = false;
    }
  }

  /** Tells the engine that several calls are waiting at once. */
  stopBusyPolling(): void {
    this.busyPollPolicy.reset();
  }

  /** Runs a library task later, outside any provider's callback. The task must run no user code. */
  defer(task: () => void): void {
    this.deferredTasks.push(task);
    this.wake();
  }

  runDeferredTasks(): void {
    while (this.deferredTasks.length > 0) this.deferredTasks.shift()();
  }

  /** Runs user code from a turn of the engine, never from inside one of the user's own calls. */
  schedule(dispatchable: Dispatchable): void {
    this.busyPollPolicy.noteWork(dispatchable);
    this.scheduleContinuation(dispatchable);
  }

  /** Like `schedule`, for what follows from work that the busy-poll policy has seen already. */
  scheduleContinuation(dispatchable: Dispatchable): void {
    this.dispatchQueue.push(dispatchable);
    this.wake();
  }

  /** Runs a task after the event loop's next turn. A polling engine does not yield early for it. */
  afterEventLoop(task: () => void): void {
    this.afterLoopTasks.push(task);
    if (this.isStopped) this.awaitEventLoop();
  }

  /**
   * Returns whether the time budget is spent. A loop that delivers a backlog outside the engine's
   * turns should then stop, and resume from `afterEventLoop`. Each call reads the clock, and starts
   * the budget if it has not started.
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
   * Resolves or rejects a promise. While the engine is yielding, that is postponed until it
   * resumes: a loop that awaits work which completes at once would otherwise never leave the
   * microtask queue.
   */
  settle<T>(settler: (outcome: T) => void, outcome: T): void {
    if (this.isYielding) this.postpone(settler, outcome);
    else settler(outcome);
  }

  /** Fulfils `lateFulfilment` now. Call it before settling a promise that must come after that one. */
  fulfilLate(): void {
    const { lateFulfilment } = this;
    this.lateFulfilment = undefined;
    if (lateFulfilment !== undefined) lateFulfilment.fulfil(lateFulfilment.result as never);
  }

  /** Out of line, so that `settle` allocates no closure context. */
  private postpone<T>(settler: (outcome: T) => void, outcome: T): void {
    this.postponedSettlements.push(() => settler(outcome));
  }

  /**
   * Polls each device whose poll priority is at least `minPriority`, and runs what is due. Returns
   * whether there was any work.
   */
  step(minPriority = 0): boolean {
    let worked = false;
    const { devices, pollPriorities } = this;
    for (let i = 0; i < devices.length; i++) {
      if (pollPriorities[i] < minPriority || !devices[i].progress()) continue;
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

  /**
   * Calls the scheduled subscribers, in two passes. Completions that the first pass delivers fill a
   * protocol's own queue, and the second pass delivers from that without another poll.
   */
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
        timer.action(turns === Infinity);
      }
    }
  }

  private readonly resume = (): void => {
    // A yield does not end a gap, or a spin that is longer than the time budget would never end.
    const isInGap = this.isYielding && this.idleTurns > 0 && this.postponedSettlements.length === 0;
    this.idleTurns = isInGap ? IDLE_TURNS_PER_CLOCK : 0;
    this.isYielding = false;
    this.immediateCalls = this.untimedWork = 0;
    while (this.postponedSettlements.length > 0) this.postponedSettlements.shift()();
    this.isPollDue = true;
    this.turn();
  };

  /**
   * Runs one turn, and queues the next as a microtask, so that promise continuations run in
   * between.
   */
  private readonly turn = (): void => {
    // `fulfilLate`, which V8 would not inline here.
    const { lateFulfilment } = this;
    this.lateFulfilment = undefined;
    if (lateFulfilment !== undefined) lateFulfilment.fulfil(lateFulfilment.result as never);
    if (this.isStreaming && this.pause()) return;
    const { idleTurns } = this;
    let minPriority = 0;
    let { replyWaiter } = this;
    const isTimeToSleep =
      idleTurns === TURNS_BEFORE_SLEEP && !this.isSpinning && this.turnTimers.length === 0;
    if (idleTurns === 0 && this.untimedWork > 0) {
      this.untimedWork--;
      this.isGapUntimed = true;
    } else if (idleTurns % IDLE_TURNS_PER_CLOCK === 0 || isTimeToSleep) {
      if (this.stopsOnClock()) return;
      // An endless exchange must not starve other devices. A device sees to its own connections.
      if (this.devices.length > 1) replyWaiter = undefined;
      if (idleTurns === 0 && !this.isSpinning && !this.isPollDue) minPriority = POLL_NONE;
      this.isPollDue = minPriority === POLL_NONE;
    } else {
      // While a turn timer is pending a sender is filling a batch, one message for each turn, and
      // over TCP each poll is a system call.
      minPriority = this.isSpinning && this.turnTimers.length === 0 ? 1 : POLL_NONE;
    }
    if (replyWaiter !== undefined) {
      this.replyWaiter = undefined;
      const due = this.deferredTasks.length | this.dispatchQueue.length | this.turnTimers.length;
      if (due === 0) replyWaiter.settleReply();
      if (this.lateFulfilment !== undefined) {
        this.idleTurns = this.immediateCalls = this.callsAtLastTurn = 0;
        void settled.then(this.turn);
        return;
      }
    }
    // An application that is making calls is not waiting, and a poll would only delay it.
    if (this.immediateCalls > this.callsAtLastTurn && this.isSpinning) minPriority = POLL_NONE;
    this.isInTurn = true;
    try {
      if (this.turnTimers.length > 0) this.advanceTurnTimers(1);
      // Calls that handlers make are no sign that the application is streaming.
      if (this.step(minPriority)) this.idleTurns = this.immediateCalls = 0;
      else this.idleTurns++;
    } finally {
      this.isInTurn = false;
      this.callsAtLastTurn = this.immediateCalls;
      void settled.then(this.turn);
    }
  };

  /**
   * Reads the clock, and sleeps or yields if it is time to. Returns whether it did. After work this
   * runs at the start of the next turn, so that it delays no reply.
   */
  private stopsOnClock(): boolean {
    const now = clock();
    if (this.yieldAt === Infinity) this.yieldAt = now + BUDGET_MS;
    if (this.idleTurns === 0 || this.isGapUntimed) this.startGap(now);
    else if (!this.staysAwake(now) && this.sleep()) return true;
    this.lastClock = now;
    if (now < this.yieldAt) return false;
    this.isYielding = true;
    this.awaitEventLoop();
    this.advanceTurnTimers(Infinity);
    return true;
  }

  private startGap(now: number): void {
    const { mode, spinPolicy } = this;
    spinPolicy.startGap(now);
    this.isGapUntimed = false;
    this.isSpinning = mode === 'adaptive' ? spinPolicy.isSpinning : mode === 'busy';
    const isQuick = this.isSpinning && this.idleTurns === 0 && now - this.lastClock < QUICK_MS;
    this.untimedWork = isQuick ? UNTIMED_WORK : 0;
  }

  private get hasTasks(): boolean {
    return this.deferredTasks.length + this.dispatchQueue.length > 0;
  }

  /** Stops taking turns, unless a task is due. Any `wake()` resumes them, and the turn timers. */
  private pause(): boolean {
    if (this.hasTasks) return false;
    this.isStopped = true;
    this.isPaused = true;
    this.awaitEventLoop();
    return true;
  }

  private awaitEventLoop(): void {
    if (this.isAwaitingEventLoop) return;
    this.isAwaitingEventLoop = true;
    nextImmediate(this.eventLoopTurned);
  }

  private readonly eventLoopTurned = (): void => {
    const tasks = this.afterLoopTasks;
    this.isAwaitingEventLoop = false;
    this.noteEventLoopTurn();
    try {
      for (let due = tasks.length; due > 0; due--) tasks.shift()();
    } finally {
      if (this.isYielding) this.resume();
      else if (this.isPaused) this.wake();
      else if (tasks.length > 0) this.awaitEventLoop();
    }
  };

  private staysAwake(now: number): boolean {
    if (this.turnTimers.length > 0) return true;
    if (this.mode === 'interrupt') return false;
    return (this.mode === 'busy' && this.holds > 0) || this.spinPolicy.keepsSpinning(now);
  }

  /** Arms every device and goes to sleep, unless arming finds more work. */
  private sleep(): boolean {
    let worked = false;
    for (const device of this.devices) {
      if (device.arm()) worked = true;
    }
    if (worked || this.hasTasks) {
      this.idleTurns = 0;
      this.isPollDue = true;
      return false;
    }
    this.isStopped = true;
    this.replyWaiter = undefined;
    this.busyPollPolicy.reset();
    if (this.hasSleptSinceEventLoop || this.afterLoopTasks.length > 0) this.awaitEventLoop();
    else if (!this.isAwaitingEventLoop) this.yieldAt = Infinity;
    this.hasSleptSinceEventLoop = true;
    if (this.holds > 0 && !this.isReferenced) {
      this.isReferenced = true;
      refThread();
    }
    return true;
  }
}

export const engine = new Engine();
