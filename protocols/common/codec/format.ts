/**
 * The codec's wire format. It does not depend on the release of Node. Numbers are little-endian.
 *
 *     +---------+-----+---------+
 *     | VERSION | tag | payload |     one value, and nothing after it
 *     +---------+-----+---------+
 *
 *     { id: 7, at: [true] }
 *
 *     01  d0   82 69 64  07  82 61 74  d1   01   c3   c4   c4
 *       object   "id"     7    "at"  array  one true  end  end
 *
 * In the payloads below, `count` is a byte under 0x80, or `Tag.uint32` and its four bytes.
 * `properties` is pairs of a key and a value, then `Tag.end`; a key is a count if it is an
 * array index, and otherwise a string. Objects of every kind are numbered from 0, in the order of
 * their tags, for `Tag.reference`.
 */

export const VERSION = 1;

/** A tag under `shortString` is itself the value, an integer. */
export const enum Tag {
  /** Plus the length, which is under 64; then Latin-1 bytes. */
  shortString = 0x80,
  undefined = 0xc0,
  null = 0xc1,
  false = 0xc2,
  true = 0xc3,
  end = 0xc4,
  uint32 = 0xc5,
  int32 = 0xc6,
  float64 = 0xc7,
  /** The count of characters, then a byte for each. */
  latin1 = 0xc8,
  /** The count of code units, then two bytes for each. UTF-8 has no lone surrogates. */
  utf16 = 0xc9,
  /** A byte that counts 64-bit words, then the words in two's complement, the highest first. */
  bigIntWords = 0xca,
  /** A string of hexadecimal digits, perhaps after a minus sign. */
  bigIntHex = 0xcb,
  /** The count of objects that came before the one that is meant. */
  reference = 0xcc,
  /** Several elements of an array: their count, all their text as one string, and their lengths. */
  stringRun = 0xcd,
  /** Properties. */
  object = 0xd0,
  /** The length as a count; that many values, or fewer and `end`; then the other properties. */
  array = 0xd1,
  /** The length as a count, then properties, which include the elements. */
  sparseArray = 0xd2,
  /** Keys and values by turns, then `end`. */
  map = 0xd3,
  /** Values, then `end`. */
  set = 0xd4,
  /** Eight bytes, a float64. */
  date = 0xd5,
  /** Two strings: the source and the flags. */
  regExp = 0xd6,
  /** The primitive value. */
  boxed = 0xd7,
  /** An index into `ERRORS`; message and stack, as strings or `undefined`; any cause; `end`. */
  error = 0xd8,
  /** The count of bytes, then the bytes. */
  arrayBuffer = 0xd9,
  /** `maxByteLength` as a count, then the same. */
  resizableBuffer = 0xda,
  /** An index into `VIEWS`, then the same. */
  view = 0xdb,
  /** Like `arrayBuffer` and `view`, without the bytes: see `Packer`. */
  externalBuffer = 0xdc,
  externalView = 0xdd,
  /** A count, from `Packer.takeHandle`. */
  handle = 0xde,
}

export const enum Limit {
  count = 0xffff_ffff,
  /** Joining words takes quadratic time, so a longer BigInt is sent as digits. */
  bigIntWords = 4,
  /** In one value. Each takes memory mappings, of which a process has about 65,000. */
  resizableBuffers = 1024,
}

/** Whether a key is an array index, which V8 keeps apart from the other keys. */
export function isIndex(key: string): boolean {
  const first = key.length > 0 ? key.charCodeAt(0) : 0;
  return first >= 0x30 && first <= 0x39 && String(+key >>> 0) === key && +key < Limit.count;
}

export const ERRORS: readonly ErrorConstructor[] = [
  Error,
  EvalError,
  RangeError,
  ReferenceError,
  SyntaxError,
  TypeError,
  URIError,
];

/** By name, since not every release of Node has them all. */
export const VIEWS: readonly string[] = [
  'Buffer',
  'DataView',
  'Uint8Array',
  'Int8Array',
  'Uint8ClampedArray',
  'Int16Array',
  'Uint16Array',
  'Int32Array',
  'Uint32Array',
  'Float32Array',
  'Float64Array',
  'BigInt64Array',
  'BigUint64Array',
  'Float16Array',
];
