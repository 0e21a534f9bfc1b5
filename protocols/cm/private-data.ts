/**
 * InfiniBand pads private data with zeros and does not carry its length. So that a program sees the
 * same on every adapter, an id either pads everywhere, or sends the length in a frame:
 *
 *     0             1        2            2 + length
 *     +-------------+--------+------------+----------------------+
 *     | version = 1 | length | data       | any padding, ignored |
 *     +-------------+--------+------------+----------------------+
 */
import { DatError } from '../../dat/index.js';
import { checkPrivateData } from '../../support/arguments.js';

const VERSION = 1;
const HEADER_BYTES = 2;
const MAX_FRAMED_BYTES = 255;

export interface PrivateDataFormat {
  /** Returns a checked copy. `limit` is the most bytes that the transport carries with `call`. */
  encode(data: unknown, call: string, limit: number): Uint8Array;
  /** Returns a copy for the application, or `undefined` if the bytes are not in this format. */
  decode(bytes: Uint8Array, limit: number): Uint8Array | undefined;
}

export const PADDED: PrivateDataFormat = {
  encode: checkPrivateData,
  decode(bytes, limit) {
    const padded = new Uint8Array(Math.max(limit, bytes.length));
    padded.set(bytes);
    return padded;
  },
};

export const FRAMED: PrivateDataFormat = {
  encode(data, call, limit) {
    const maxLength = Math.min(limit - HEADER_BYTES, MAX_FRAMED_BYTES);
    const bytes = checkPrivateData(data, `${call} that is framed`, maxLength);
    return Uint8Array.of(VERSION, bytes.length, ...bytes);
  },
  decode(bytes) {
    // A rejection that is not the application's, such as that of an expired request, has no frame.
    if (bytes.every((byte) => byte === 0)) return new Uint8Array(0);
    const [version, length = Infinity] = bytes;
    if (version !== VERSION || HEADER_BYTES + length > bytes.length) return undefined;
    return Uint8Array.from(bytes.subarray(HEADER_BYTES, HEADER_BYTES + length));
  },
};

export function notFramed(): DatError {
  const message = "The peer's private data is not framed; set framePrivateData alike at both ends";
  return new DatError('DAT_CONNECTION_EVENT_BROKEN', message, { reason: 'broken' });
}
