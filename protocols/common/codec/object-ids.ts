/** Searching a list this short is quicker than hashing, and allocates nothing. */
const LIST_SIZE = 24;
/** The most entries that V8 allows in a Map. */
const MAP_SIZE = 2 ** 24;

/** Numbers the objects of one value, so that shared references and cycles are kept. */
export class ObjectIds {
  readonly #list = new Array<object | undefined>(LIST_SIZE).fill(undefined);
  #maps: Map<object, number>[] | undefined = undefined;
  #count = 0;

  get count(): number {
    return this.#count;
  }

  /** Returns the id of an object that was added before. Otherwise adds it, and returns -1. */
  findOrAdd(object: object): number {
    const count = this.#count;
    if (count >= LIST_SIZE) return this.#findOrAddInMaps(object);
    const list = this.#list;
    for (let id = 0; id < count; id++) if (list[id] === object) return id;
    list[this.#count++] = object;
    return -1;
  }

  clear(): void {
    const used = Math.min(this.#count, LIST_SIZE);
    for (let id = 0; id < used; id++) this.#list[id] = undefined;
    this.#maps = undefined;
    this.#count = 0;
  }

  #findOrAddInMaps(object: object): number {
    const maps = (this.#maps ??= [new Map(this.#list.map((first, id) => [first as object, id]))]);
    for (let i = 0; i < maps.length; i++) {
      const id = maps[i].get(object);
      if (id !== undefined) return id;
    }
    if (this.#count % MAP_SIZE === 0) maps.push(new Map());
    maps[maps.length - 1].set(object, this.#count++);
    return -1;
  }
}
