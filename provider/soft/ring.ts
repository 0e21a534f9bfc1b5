/** A first-in, first-out queue that grows to the greatest length it has had, and then stays. */
export class Ring<Item> {
  length = 0;
  private head = 0;
  private items = new Array<Item | undefined>(4).fill(undefined);

  /** The caller guarantees that `index` is below `length`. */
  at(index: number): Item {
    return this.items[(this.head + index) & (this.items.length - 1)] as Item;
  }

  push(item: Item): void {
    if (this.length === this.items.length) this.grow();
    this.items[(this.head + this.length++) & (this.items.length - 1)] = item;
  }

  /** The caller guarantees that there is an item. */
  shift(): Item {
    const item = this.items[this.head] as Item;
    this.items[this.head] = undefined;
    this.head = (this.head + 1) & (this.items.length - 1);
    this.length--;
    return item;
  }

  clear(): void {
    while (this.length > 0) this.shift();
  }

  private grow(): void {
    const items = new Array<Item | undefined>(this.length * 2).fill(undefined);
    for (let index = 0; index < this.length; index++) items[index] = this.at(index);
    this.items = items;
    this.head = 0;
  }
}

/** How far one 32-bit counter is ahead of another, when both wrap. */
export function lead(counter: number, other: number): number {
  return (counter - other) | 0;
}
