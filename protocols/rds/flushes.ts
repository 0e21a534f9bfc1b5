/**
 * A socket's `flush` calls, each of which waits for the messages that were issued before it.
 * Messages settle (are acknowledged or dropped) in any order. Each is counted by the first flush
 * that follows it, and a flush resolves once its own count and all earlier counts are 0.
 *
 *     message index:  0  1  2 | 3  4 | 5        1 and 3 have settled
 *     flush:                  A      B
 *     remaining:              2      1
 */
import type { DatError, WaitOptions } from '../../dat/index.js';
import { Pending } from '../../runtime/pending.js';
import { Fifo } from '../../support/fifo.js';
import { reportUnhandled } from './counters.js';

interface Flush {
  /** The index of the first message that this flush does not wait for. */
  readonly before: number;
  /** Unsettled messages between the previous flush and this one, so each message counts once. */
  remaining: number;
  readonly wait: Pending<void>;
}

export class PendingFlushes {
  private readonly queue = new Fifo<Flush>();
  /** The sum of every flush's `remaining`. */
  private counted = 0;
  /** How many flushes have timed out or been aborted since the last compaction. */
  private expired = 0;

  /** The number of flushes that are stored, expired ones included. */
  get length(): number {
    return this.queue.length;
  }

  /**
   * Adds a flush. `issued` is the index of the socket's next message, and `outstanding` is the
   * number of its unsettled messages.
   */
  add(issued: number, outstanding: number, options: WaitOptions): Promise<void> {
    const wait: Pending<void> = Pending.watched();
    const flush = { before: issued, remaining: outstanding - this.counted, wait };
    this.counted = outstanding;
    this.queue.push(flush);
    wait.limit('The flush', options, (error) => {
      wait.rejectExpired(error, reportUnhandled);
      if (2 * ++this.expired > this.length) this.compact();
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

  /** Fails the flushes that wait for the message with this index. An index of -1 fails them all. */
  fail(index: number, error: DatError): void {
    const { queue } = this;
    while (queue.length > 0 && index < queue.at(queue.length - 1).before) {
      const { remaining, wait } = queue.pop();
      this.counted -= remaining;
      wait.rejectHandled(error);
    }
  }

  /** Drops the expired flushes. The messages that each counted pass to the next flush. */
  private compact(): void {
    const { queue } = this;
    let carried = 0;
    for (let count = queue.length; count > 0; count--) {
      const flush = queue.shift();
      flush.remaining += carried;
      carried = flush.wait.isSettled ? flush.remaining : 0;
      if (!flush.wait.isSettled) queue.push(flush);
    }
    this.counted -= carried;
    this.expired = 0;
  }

  private firstAwaiting(index: number): Flush | undefined {
    const { queue } = this;
    let low = 0;
    let high = queue.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (index < queue.at(middle).before) high = middle;
      else low = middle + 1;
    }
    return low < queue.length ? queue.at(low) : undefined;
  }
}
