/**
 * The entries of a bounded table, grouped by the address that each came from. Evicting from the
 * source that has the most keeps one source from locking out the others.
 */
export class BySource<T> {
  /** The source of each item, oldest item first. */
  private readonly sources = new Map<T, string>();
  /** The items of each source, oldest first. */
  private readonly groups = new Map<string, Set<T>>();

  get size(): number {
    return this.sources.size;
  }

  [Symbol.iterator](): IterableIterator<T> {
    return this.sources.keys();
  }

  add(source: string, item: T): void {
    this.sources.set(item, source);
    this.groups.set(source, (this.groups.get(source) ?? new Set<T>()).add(item));
  }

  delete(item: T): boolean {
    const source = this.sources.get(item);
    if (source === undefined) return false;
    const group = this.groups.get(source) as Set<T>;
    group.delete(item);
    if (group.size === 0) this.groups.delete(source);
    return this.sources.delete(item);
  }

  count(source: string): number {
    return this.groups.get(source)?.size ?? 0;
  }

  /** Returns the oldest item of the source with the most items, if it has more than `floor`. */
  oldestOfLargest(floor = 0): T | undefined {
    return this.oldestOfBest((_, { size }) => (size > floor ? size : -Infinity));
  }

  /** Returns the oldest item of the source with the highest score. It scans every source. */
  oldestOfBest(score: (source: string, items: ReadonlySet<T>) => number): T | undefined {
    let best: Set<T> | undefined;
    let highest = -Infinity;
    for (const [source, group] of this.groups) {
      const value = score(source, group);
      if (value > highest) [best, highest] = [group, value];
    }
    const [oldest] = best ?? [];
    return oldest;
  }
}
