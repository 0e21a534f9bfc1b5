/** A queue on a ring that grows by doubling, so a steady flow allocates nothing. */
export class Fifo<T> {
  length = 0;
  private items = new Array<T | undefined>(4).fill(undefined);
  private mask = 3;
  private head = 0;

  /** The caller guarantees that `position` is below `length`. */
  at(position: number): T {
    return this.items[this.slot(position)] as T;
  }

  push(item: T): void {
    if (this.length > this.mask) this.grow();
    this.items[(this.head + this.length++) & this.mask] = item;
  }

  /** The caller guarantees that the queue is not empty. */
  shift(): T {
    const { items, head } = this;
    const item = items[head] as T;
    items[head] = undefined;
    this.head = (head + 1) & this.mask;
    this.length--;
    return item;
  }

  /** Takes the newest item. The caller guarantees that the queue is not empty. */
  pop(): T {
    const slot = this.slot(--this.length);
    const item = this.items[slot] as T;
    this.items[slot] = undefined;
    return item;
  }

  *[Symbol.iterator](): Generator<T> {
    for (let position = 0; position < this.length; position++) yield this.at(position);
  }

  clear(): void {
    while (this.length > 0) this.shift();
  }

  private slot(position: number): number {
    return (this.head + position) & this.mask;
  }

  private grow(): void {
    const items = new Array<T | undefined>(this.length * 2).fill(undefined);
    for (let position = 0; position < this.length; position++) {
      items[position] = this.items[this.slot(position)];
    }
    this.items = items;
    this.mask = items.length - 1;
    this.head = 0;
  }
}
