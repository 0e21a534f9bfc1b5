export interface ListItem<T> {
  next: T | undefined;
  previous: T | undefined;
}

/**
 * An intrusive doubly linked list: adding and removing take constant time and allocate nothing.
 * An item can be in one list at a time.
 */
export class LinkedList<T extends ListItem<T>> {
  first: T | undefined = undefined;
  private last: T | undefined = undefined;

  push(item: T): void {
    if (this.last === undefined) this.first = item;
    else this.last.next = item;
    item.previous = this.last;
    this.last = item;
  }

  unshift(item: T): void {
    if (this.first === undefined) this.last = item;
    else this.first.previous = item;
    item.next = this.first;
    this.first = item;
  }

  shift(): T | undefined {
    const item = this.first;
    if (item !== undefined) this.remove(item);
    return item;
  }

  /** The caller guarantees that the item is in no other list. */
  has(item: T): boolean {
    return item.previous !== undefined || this.first === item;
  }

  /** The caller guarantees that the item is in this list. */
  remove(item: T): void {
    const { previous, next } = item;
    if (previous === undefined) this.first = next;
    else previous.next = next;
    if (next === undefined) this.last = previous;
    else next.previous = previous;
    // Stale links would let a removed item keep its neighbours alive through V8's minor
    // collections.
    item.next = item.previous = undefined;
  }

  /** Removes the items that match, and returns them in order. */
  extract(matches: (item: T) => boolean): T[] {
    const taken = [];
    for (let item = this.first, next; item !== undefined; item = next) {
      next = item.next;
      if (!matches(item)) continue;
      this.remove(item);
      taken.push(item);
    }
    return taken;
  }
}
