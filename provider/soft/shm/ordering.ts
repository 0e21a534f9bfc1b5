/**
 * Memory ordering between processes. x64 keeps loads in order and stores in order by itself, and V8
 * neither moves nor merges accesses to typed arrays, so only arm64 pays for `Atomics` on each.
 */
const KEEPS_ORDER = process.arch === 'x64';

const unshared = new Int32Array(1);

/** Loads a word, and so sees all that was written before it was published. */
export function acquire(words: Int32Array, index: number): number {
  return KEEPS_ORDER ? words[index] : Atomics.load(words, index);
}

/** Stores a word, after all earlier reads and writes. */
export function publish(words: Int32Array, index: number, value: number): void {
  if (KEEPS_ORDER) words[index] = value;
  else Atomics.store(words, index, value);
}

/** Keeps a `publish` ahead of a later `acquire`. On arm64 they are so ordered already. */
export function fence(): void {
  if (KEEPS_ORDER) Atomics.add(unshared, 0, 1);
}

/** Keeps a copy out of the peer's memory ahead of the `acquire` that validates it. */
export function loadFence(): void {
  if (!KEEPS_ORDER) Atomics.add(unshared, 0, 1);
}

/** Keeps a copy into the peer's memory ahead of a later `acquire`. */
export function storeFence(): void {
  Atomics.add(unshared, 0, 1);
}
