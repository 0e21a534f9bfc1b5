/**
 * The library's clock and timers. Test runners replace the global timers with fakes, sometimes
 * before we are imported, and drop whatever is pending when they restore them. So this file uses
 * only what no runner replaces: a socket's inactivity timer, `scheduler.yield` and a message port.
 */
import { Socket } from 'node:net';
import { performance } from 'node:perf_hooks';
import { scheduler } from 'node:timers/promises';
import { MessageChannel } from 'node:worker_threads';
import { isBun } from '../support/js-runtime.js';

/**
 * Milliseconds on a monotonic clock. The method is taken from the prototype, because fake timers
 * replace `now` only on the `performance` object itself. Bun has it nowhere else.
 */
export const now = (
  isBun ? performance : (Object.getPrototypeOf(performance) as typeof performance)
).now.bind(performance);

/** Milliseconds since the epoch, which fake timers do not turn back. */
export const epochNow = (): number => performance.timeOrigin + now();

const settled = Promise.resolve();

export function nextMicrotask(action: () => void): void {
  void settled.then(action);
}

/** Like `setImmediate`: runs `action` once the event loop has polled for I/O. */
export function nextImmediate(action: () => void): void {
  void scheduler.yield().then(action);
}

let references = 0;
let keepAlive: MessageChannel | undefined;

/** Keeps the thread alive until the matching `unrefThread()`. */
export function refThread(): void {
  if (references++ === 0) (keepAlive ??= new MessageChannel()).port1.ref();
}

export function unrefThread(): void {
  if (--references === 0) keepAlive?.port1.unref();
}

const NOT_QUEUED = -1;

/** A binary heap of the pending timers, the earliest first. */
const heap: Timer[] = [];
/** The deadlines for which a socket timer is pending, in descending order. */
const wakeUps: number[] = [];

/** A timer like Node's `Timeout`. While pending it keeps the thread alive, unless unreferenced. */
export class Timer {
  private deadline = 0;
  private index = NOT_QUEUED;
  private isReferenced = true;
  private isCancelled = false;

  private constructor(
    private readonly delayMs: number,
    private readonly action: () => void,
    private readonly repeats: boolean,
  ) {
    this.refresh();
  }

  static after(delayMs: number, action: () => void): Timer {
    return new Timer(delayMs, action, false);
  }

  static every(periodMs: number, action: () => void): Timer {
    return new Timer(periodMs, action, true);
  }

  /** Starts the delay again, also after the timer has fired. It does nothing once cancelled. */
  refresh(): void {
    if (this.isCancelled) return;
    this.deadline = now() + Math.max(this.delayMs, 1);
    if (this.index === NOT_QUEUED) {
      this.index = heap.push(this) - 1;
      if (this.isReferenced) refThread();
    }
    this.reorder();
    Timer.scheduleWakeUp();
  }

  unref(): this {
    if (this.isReferenced && this.index !== NOT_QUEUED) unrefThread();
    this.isReferenced = false;
    return this;
  }

  cancel(): void {
    this.isCancelled = true;
    if (this.index !== NOT_QUEUED) this.dequeue();
  }

  private dequeue(): void {
    const last = heap.pop() as Timer;
    if (last !== this) {
      last.index = this.index;
      last.reorder();
    }
    this.index = NOT_QUEUED;
    if (this.isReferenced) unrefThread();
  }

  /** Moves the timer up or down the heap from `index`, to where its deadline belongs. */
  private reorder(): void {
    let { index } = this;
    const swapWith = (other: number): void => {
      (heap[index] = heap[other]).index = index;
      index = other;
    };
    while (index > 0 && heap[(index - 1) >> 1].deadline > this.deadline) swapWith((index - 1) >> 1);
    for (let child; (child = 2 * index + 1) < heap.length;) {
      if (child + 1 < heap.length && heap[child + 1].deadline < heap[child].deadline) child++;
      if (heap[child].deadline >= this.deadline) break;
      swapWith(child);
    }
    (heap[index] = this).index = index;
  }

  /**
   * Starts a socket timer for the earliest deadline, unless one will fire by then. Socket timers
   * are never cancelled, since `node:net` may have captured a fake `clearTimeout`.
   */
  private static scheduleWakeUp(): void {
    if (heap.length === 0 || heap[0].deadline >= (wakeUps.at(-1) ?? Infinity)) return;
    const { deadline } = heap[0];
    wakeUps.push(deadline);
    new Socket().setTimeout(Math.max(Math.ceil(deadline - now()), 1), () => {
      wakeUps.splice(wakeUps.lastIndexOf(deadline), 1);
      Timer.fireDue();
    });
  }

  private static fireDue(): void {
    const time = now();
    try {
      while (heap.length > 0 && heap[0].deadline <= time) {
        const timer = heap[0];
        if (timer.repeats) timer.refresh();
        else timer.dequeue();
        timer.action();
      }
    } finally {
      Timer.scheduleWakeUp();
    }
  }
}
