import { deflateSync, gzipSync } from 'node:zlib';

const SIGNATURE = Buffer.from('\x89PNG\r\n\x1a\n', 'latin1');
/** Eight bits each of red, green and blue; the usual compression and filters; no interlacing. */
const FORMAT = Buffer.of(8, 2, 0, 0, 0);
const NO_FILTER = Buffer.of(0);

function word(value: number): Buffer {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32BE(value);
  return bytes;
}

/** Takes the CRC from a gzip trailer, since `zlib.crc32` needs Node 20.15. */
const crc32 = (bytes: Buffer): number => gzipSync(bytes, { level: 0 }).subarray(-8).readUInt32LE();

function chunk(type: string, ...parts: Buffer[]): Buffer {
  const body = Buffer.concat([Buffer.from(type), ...parts]);
  return Buffer.concat([word(body.length - type.length), body, word(crc32(body))]);
}

/** `pixels` has a red, a green and a blue byte for each pixel, row by row. */
export function encodePng(pixels: Uint8ClampedArray, width: number): Buffer {
  const stride = 3 * width;
  const rows = Array.from({ length: pixels.length / stride }, (_, row) =>
    Buffer.concat([NO_FILTER, Buffer.from(pixels.subarray(row * stride, (row + 1) * stride))]),
  );
  return Buffer.concat([
    SIGNATURE,
    chunk('IHDR', word(width), word(rows.length), FORMAT),
    chunk('IDAT', deflateSync(Buffer.concat(rows))),
    chunk('IEND'),
  ]);
}
