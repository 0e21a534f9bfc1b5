/** A queue linked through its items, so that moving one to another queue allocates nothing. */
export class Chain<T extends { next: T | undefined }> {
  head: T | undefined = undefined;
  private tail: T | undefined = undefined;

  push(item: T): void {
    item.next = undefined;
    if (this.tail === undefined) this.head = item;
    else this.tail.next = item;
    this.tail = item;
  }

  unshift(item: T): void {
    item.next = this.head;
    this.head = item;
    this.tail ??= item;
  }

  shift(): T | undefined {
    const item = this.head;
    if (item === undefined) return undefined;
    this.head = item.next;
    if (item.next === undefined) this.tail = undefined;
    // A dead item that still pointed at a live one would carry it through a young collection.
    item.next = undefined;
    return item;
  }

  /** It costs as many steps as there are items ahead of it. */
  remove(item: T): void {
    if (this.head === item) {
      this.shift();
      return;
    }
    let before = this.head;
    while (before !== undefined && before.next !== item) before = before.next;
    if (before === undefined) return;
    before.next = item.next;
    if (this.tail === item) this.tail = before;
  }

  /** Takes out the items that match, and gives them in order. */
  extract(matches: (item: T) => boolean): T[] {
    const taken = [];
    let item = this.head;
    this.head = this.tail = undefined;
    while (item !== undefined) {
      const { next } = item;
      if (matches(item)) taken.push(item);
      else this.push(item);
      item = next;
    }
    return taken;
  }
}
