/** `Launcher.exchange` on a key-value store, which is what PMI-1 and PMIx offer. */
import type { Combine } from './launcher.js';

export interface Store {
  /** Stores a text, which other ranks can `get` after the next barrier. */
  put(key: string, text: string): Promise<void>;
  /** `owner` is the rank that put it. */
  get(key: string, owner: number): Promise<string>;
  barrier(): Promise<void>;
}

/** A key can be put only once, so each exchange of a job needs a `round` of its own. */
export async function exchangeThrough(
  store: Store,
  { rank, size }: { readonly rank: number; readonly size: number },
  round: number,
  text: string,
  combine: Combine,
): Promise<string> {
  const keyOf = (owner: number | 'all'): string => `udapl-${round}-${owner}`;
  if (rank !== 0) {
    await store.put(keyOf(rank), text);
    await store.barrier();
    await store.barrier();
    return store.get(keyOf('all'), 0);
  }
  await store.barrier();
  const texts = [text];
  for (let owner = 1; owner < size; owner++) texts.push(await store.get(keyOf(owner), owner));
  const result = await combine(texts);
  await store.put(keyOf('all'), result);
  await store.barrier();
  return result;
}
