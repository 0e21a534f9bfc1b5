/** A socket's flushes, each of which waits for the messages that were issued before it. */
import type { DatError, WaitOptions } from '../../dat/index.js';
import { Pending } from '../../dat/support.js';
import { Fifo } from '../../support/fifo.js';
import { reportUnhandled } from './unhandled.js';

interface Flush {
  /** The index of the first message that it does not wait for. */
  readonly before: number;
  /** Unsettled messages between the previous flush and this one, so each message counts once. */
  remaining: number;
  readonly wait: Pending<void>;
}

export class Flushes {
  private readonly queue = new Fifo<Flush>();
  /** The sum of every flush's `remaining`. */
  private counted = 0;

  add(issued: number, outstanding: number, options: WaitOptions): Promise<void> {
    const wait: Pending<void> = Pending.watched();
    const flush = { before: issued, remaining: outstanding - this.counted, wait };
    this.counted = outstanding;
    this.queue.push(flush);
    wait.limit('The flush', options, (error) => {
      wait.rejectExpired(error, reportUnhandled);
      this.withdraw(flush);
    });
    return wait.promise;
  }

  settled(index: number): void {
    const { queue } = this;
    if (queue.length === 0) return;
    const flush = this.firstAwaiting(index);
    if (flush === undefined) return;
    flush.remaining--;
    this.counted--;
    while (queue.length > 0 && queue.at(0).remaining === 0) queue.shift().wait.resolve();
  }

  /** Fails the flushes that wait for this message. With an index of -1, that is all. */
  fail(index: number, error: DatError): void {
    const { queue } = this;
    while (queue.length > 0 && index < queue.at(queue.length - 1).before) {
      const { remaining, wait } = queue.pop();
      this.counted -= remaining;
      wait.rejectHandled(error);
    }
  }

  private withdraw(flush: Flush): void {
    this.queue.remove(flush);
    if (flush.remaining === 0) return;
    const successor = this.firstAwaiting(flush.before - 1);
    if (successor === undefined) this.counted -= flush.remaining;
    else successor.remaining += flush.remaining;
  }

  private firstAwaiting(index: number): Flush | undefined {
    const { queue } = this;
    let [low, high] = [0, queue.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (index < queue.at(middle).before) high = middle;
      else low = middle + 1;
    }
    return low < queue.length ? queue.at(low) : undefined;
  }
}
