/** CRC32c by slicing-by-8. Node's own `zlib.crc32` has a different polynomial. */
const POLYNOMIAL = 0x82f63b78;

/** Slice `n` holds the CRC of each byte followed by `n` zero bytes. */
const table = new Int32Array(8 * 256);
for (let byte = 0; byte < 256; byte++) {
  let crc = byte;
  for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? POLYNOMIAL : 0);
  table[byte] = crc;
}
for (let index = 256; index < table.length; index++) {
  table[index] = (table[index - 256] >>> 8) ^ table[table[index - 256] & 0xff];
}

/** Returns the CRC of the bytes from `start` to `end`, as a signed 32-bit word. */
export function crc32c(view: DataView, start: number, end: number): number {
  let crc = -1;
  let at = start;
  for (; at + 8 <= end; at += 8) {
    const low = view.getInt32(at, true) ^ crc;
    const high = view.getInt32(at + 4, true);
    crc =
      table[0x700 + (low & 0xff)] ^
      table[0x600 + ((low >>> 8) & 0xff)] ^
      table[0x500 + ((low >>> 16) & 0xff)] ^
      table[0x400 + (low >>> 24)] ^
      table[0x300 + (high & 0xff)] ^
      table[0x200 + ((high >>> 8) & 0xff)] ^
      table[0x100 + ((high >>> 16) & 0xff)] ^
      table[high >>> 24];
  }
  for (; at < end; at++) crc = (crc >>> 8) ^ table[(crc ^ view.getUint8(at)) & 0xff];
  return ~crc;
}
