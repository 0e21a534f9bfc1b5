import { type Coroutine, launch } from '../../../runtime/coroutine.js';
import { Pending } from '../../../runtime/pending.js';
import type { DatError } from '../../../support/errors.js';
import { Fifo } from '../../../support/fifo.js';

interface Waiting {
  readonly task: Coroutine<unknown>;
  readonly weight: number;
  readonly outcome: Pending<unknown>;
}

/**
 * Starts coroutines in call order, while their weights fit its room. A task that has waited takes
 * its first step as the room is freed, so that no later call can overtake it.
 */
export class TaskQueue {
  private readonly waiting = new Fifo<Waiting>();
  private isStarting = false;

  constructor(private room: number) {}

  *run<T>(task: Coroutine<T>, weight = 1): Coroutine<T> {
    if (this.waiting.length > 0 || weight > this.room) {
      const outcome = new Pending<unknown>(false);
      this.waiting.push({ task, weight, outcome });
      yield outcome;
      return outcome.result as T;
    }
    this.room -= weight;
    try {
      return yield* task;
    } finally {
      this.addRoom(weight);
    }
  }

  addRoom(room: number): void {
    this.room += room;
    // A task that ends in its first step calls this again, which must not recurse.
    if (this.isStarting) return;
    this.isStarting = true;
    const { waiting } = this;
    while (waiting.length > 0 && waiting.at(0).weight <= this.room) this.start(waiting.shift());
    this.isStarting = false;
  }

  private start({ task, weight, outcome }: Waiting): void {
    this.room -= weight;
    launch(
      task,
      (result) => {
        outcome.resolve(result);
        this.addRoom(weight);
      },
      (error) => {
        outcome.reject(error as DatError);
        this.addRoom(weight);
      },
    );
  }
}
