/**
 * Recent property names, found by their bytes, so that V8 need not allocate, hash and intern them
 * again. A name of up to 16 bytes is identified by its length and four words, which may overlap.
 */
export const MAX_CACHED_KEY = 16;
const SLOT_BITS = 10;

const keys = new Array<string>(1 << SLOT_BITS).fill('');
const words = new Int32Array(4 << SLOT_BITS);
/** A private copy of a new name. */
const copy = new DataView(new ArrayBuffer(4 + MAX_CACHED_KEY));

/** The caller guarantees that `length` is at least 1, and that the view has 3 bytes before `at`. */
export function findKey(view: DataView, at: number, length: number): string | undefined {
  const last = lastWord(view, at, length);
  const first = length > 4 ? view.getInt32(at, true) : 0;
  const slot = slotOf(first, last, length);
  const key = keys[slot];
  const isSame =
    key.length === length &&
    words[4 * slot] === last &&
    words[4 * slot + 1] === first &&
    (length <= 8 ||
      (words[4 * slot + 2] === view.getInt32(at + 4, true) &&
        words[4 * slot + 3] === view.getInt32(at + length - 8, true)));
  return isSame ? key : undefined;
}

/**
 * Returns `key`. The words come from the string, not from the message: a peer that changed its
 * bytes meanwhile could otherwise rename the properties that other peers send.
 */
export function cacheKey(key: string): string {
  const { length } = key;
  for (let i = 0; i < length; i++) copy.setUint8(4 + i, key.charCodeAt(i));
  const last = lastWord(copy, 4, length);
  const first = length > 4 ? copy.getInt32(4, true) : 0;
  const slot = slotOf(first, last, length);
  words[4 * slot] = last;
  words[4 * slot + 1] = first;
  if (length > 8) {
    words[4 * slot + 2] = copy.getInt32(8, true);
    words[4 * slot + 3] = copy.getInt32(length - 4, true);
  }
  return (keys[slot] = key);
}

/** The last four bytes of a name, or the whole of a shorter one. */
function lastWord(view: DataView, at: number, length: number): number {
  const word = view.getInt32(at + length - 4, true);
  return length < 4 ? word >> (32 - 8 * length) : word;
}

function slotOf(first: number, last: number, length: number): number {
  return Math.imul(Math.imul(first, 31) + last + length, 0x9e3779b1) >>> (32 - SLOT_BITS);
}
