import { LinkedList, type ListItem } from '../../support/linked-list.js';
import { WaitQueue } from '../../support/wait-queue.js';

/** MPI_ANY_SOURCE and MPI_ANY_TAG. */
export const enum Match {
  any = -1,
}

/** A receive, whose `from` and `tag` may be `Match.any`, or a message. */
export interface MatchEntry<T> extends ListItem<T> {
  /** A rank in the world. */
  readonly from: number;
  readonly tag: number;
  /** Its position in the order of queueing, while the queue has an index. */
  order: number;
}

/** A search that passes this many entries builds the index. */
const MAX_SCAN = 8;

const keyOf = (from: number, tag: number): number => (from + 1) * 2 ** 32 + tag + 1;

const ownKey = (from: number, tag: number): number[] => [keyOf(from, tag)];

/** The keys of the four patterns that match a message. */
const patternKeys = (from: number, tag: number): number[] => [
  keyOf(from, tag),
  keyOf(from, Match.any),
  keyOf(Match.any, tag),
  keyOf(Match.any, Match.any),
];

/**
 * A queue of receives, or of messages, that finds the oldest match in constant time. The match is
 * nearly always at the head, so it is a plain list until a search is long. From then until it
 * empties, it also keeps one queue for each pattern of source and tag.
 */
export class MatchQueue<T extends MatchEntry<T>> {
  private readonly list = new LinkedList<T>();
  private index: Map<number, WaitQueue<T>> | undefined = undefined;
  private nextOrder = 0;
  private readonly entryKeys: typeof ownKey;
  private readonly searchKeys: typeof ownKey;

  constructor(holds: 'receives' | 'messages') {
    this.entryKeys = holds === 'receives' ? ownKey : patternKeys;
    this.searchKeys = holds === 'receives' ? patternKeys : ownKey;
  }

  get isEmpty(): boolean {
    return this.list.first === undefined;
  }

  push(entry: T): void {
    this.list.push(entry);
    if (this.index !== undefined) this.addToIndex(this.index, entry);
  }

  has(entry: T): boolean {
    return this.list.has(entry);
  }

  hasOnly(entry: T): boolean {
    return this.list.first === entry && entry.next === undefined;
  }

  /** The caller guarantees that the entry is queued. */
  remove(entry: T): void {
    this.list.remove(entry);
    if (this.index !== undefined) this.removeFromIndex(this.index, entry);
  }

  /** Returns the oldest entry that matches. */
  find(from: number, tag: number): T | undefined {
    let entry = this.list.first;
    for (let left = MAX_SCAN; entry !== undefined; entry = entry.next) {
      // A wildcard on either side makes the bitwise or negative.
      const isFrom = entry.from === from || (entry.from | from) < 0;
      if (isFrom && (entry.tag === tag || (entry.tag | tag) < 0)) return entry;
      if (--left === 0) return this.lookUp(from, tag);
    }
    return undefined;
  }

  some(test: (entry: T) => boolean): boolean {
    let entry = this.list.first;
    while (entry !== undefined && !test(entry)) entry = entry.next;
    return entry !== undefined;
  }

  *[Symbol.iterator](): Generator<T> {
    for (let entry = this.list.first; entry !== undefined; entry = entry.next) yield entry;
  }

  /** Removes the entries that pass the test, and returns them in order. */
  extract(test: (entry: T) => boolean): T[] {
    this.index = undefined;
    return this.list.extract(test);
  }

  private lookUp(from: number, tag: number): T | undefined {
    const index = (this.index ??= this.buildIndex());
    let oldest: T | undefined;
    for (const key of this.searchKeys(from, tag)) {
      const entry = index.get(key)?.at(0);
      if (entry !== undefined && (oldest === undefined || entry.order < oldest.order))
        oldest = entry;
    }
    return oldest;
  }

  private buildIndex(): Map<number, WaitQueue<T>> {
    const index = new Map<number, WaitQueue<T>>();
    this.nextOrder = 0;
    for (let entry = this.list.first; entry !== undefined; entry = entry.next) {
      this.addToIndex(index, entry);
    }
    return index;
  }

  private addToIndex(index: Map<number, WaitQueue<T>>, entry: T): void {
    entry.order = this.nextOrder++;
    for (const key of this.entryKeys(entry.from, entry.tag)) {
      const queue = index.get(key) ?? new WaitQueue();
      index.set(key, queue);
      queue.push(entry);
    }
  }

  private removeFromIndex(index: Map<number, WaitQueue<T>>, entry: T): void {
    for (const key of this.entryKeys(entry.from, entry.tag)) {
      const queue = index.get(key) as WaitQueue<T>;
      queue.remove(entry);
      if (queue.length === 0) index.delete(key);
    }
    if (index.size === 0) this.index = undefined;
  }
}
