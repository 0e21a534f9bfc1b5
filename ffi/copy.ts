/** Copies between ranges of memory without making a view of either. */
import { lazyLibrary } from './native.js';

const calls = lazyLibrary(null, { memmove: 'void memmove(uintptr_t, uintptr_t, size_t)' });

/** One range of memory, in each of the forms by which it can be reached. */
export interface Block {
  readonly address: number;
  readonly bytes: Uint8Array;
  readonly view: DataView;
}

/** Up to this many bytes, a loop is as quick as a native call and boxes no address. */
export const SHORT_COPY = 512;

/** The caller guarantees that both ranges are in bounds and that neither block is detached. */
export function copyBytes(to: Block, toAt: number, from: Block, at: number, length: number): void {
  if (length > SHORT_COPY) calls().memmove(to.address + toAt, from.address + at, length);
  else copyShort(to.view, toAt, from.view, at, length);
}

export function copyShort(
  target: DataView,
  toAt: number,
  source: DataView,
  at: number,
  length: number,
): void {
  let done = 0;
  for (; done + 4 <= length; done += 4) {
    target.setInt32(toAt + done, source.getInt32(at + done, true), true);
  }
  for (; done < length; done++) target.setUint8(toAt + done, source.getUint8(at + done));
}
