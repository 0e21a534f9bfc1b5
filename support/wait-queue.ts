import { Fifo } from './fifo.js';

/**
 * A queue of distinct waiting operations, any of which can be removed in amortised constant time.
 * A removed item stays in the ring until it reaches the head, or removed items outnumber the rest.
 *
 *     ring:       a  b  c  d  e      b and d have been removed
 *     remaining:  a     c     e      length 3
 */
export class WaitQueue<T> {
  length = 0;
  /** Its head is never a removed item. */
  private readonly ring = new Fifo<T>();
  /** The items that remain, in order. Kept only from the first removal until the queue empties. */
  private remaining: Set<T> | undefined = undefined;

  /** The caller guarantees that `position` is below `length`. */
  at(position: number): T {
    if (position > 0 && this.ring.length > this.length) this.compact();
    return this.ring.at(position);
  }

  push(item: T): void {
    this.ring.push(item);
    this.remaining?.add(item);
    this.length++;
  }

  /** The caller guarantees that the queue is not empty. */
  shift(): T {
    const { ring, remaining } = this;
    const item = ring.shift();
    this.length--;
    if (remaining === undefined) return item;
    remaining.delete(item);
    while (ring.length > 0 && !remaining.has(ring.at(0))) ring.shift();
    if (this.length === 0) this.remaining = undefined;
    return item;
  }

  /** Returns whether the item was queued. A removed item must not be pushed again. */
  remove(item: T): boolean {
    if (this.length === 0) return false;
    if (this.ring.at(0) === item) {
      this.shift();
      return true;
    }
    if (!(this.remaining ??= new Set(this.ring)).delete(item)) return false;
    if (this.ring.length > 2 * --this.length) this.compact();
    return true;
  }

  clear(): void {
    while (this.length > 0) this.shift();
  }

  [Symbol.iterator](): Iterator<T> {
    return (this.remaining ?? this.ring)[Symbol.iterator]();
  }

  private compact(): void {
    this.ring.clear();
    for (const item of this) this.ring.push(item);
  }
}
