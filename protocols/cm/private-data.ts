/**
 * InfiniBand adds zeros to private data and forgets its length. So that a program sees the same
 * on every adapter, an id either adds those zeros everywhere, or sends the length along.
 */
import { DatError } from '../../dat/index.js';
import { checkPrivateData } from '../../support/arguments.js';

/** A frame starts with its version and the length of the data, a byte each. */
const VERSION = 1;
const HEADER = 2;
const MAX_FRAMED = 255;

export interface PrivateDataFormat {
  /** `limit` is the transport's. */
  encode(data: unknown, call: string, limit: number): Uint8Array;
  /** Returns a copy for the user, or nothing if the bytes are not in this format. */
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
    const room = Math.min(limit - HEADER, MAX_FRAMED);
    const bytes = checkPrivateData(data, `${call} that is framed`, room);
    return Uint8Array.of(VERSION, bytes.length, ...bytes);
  },
  decode(bytes) {
    // A listener that refuses by itself, say for its backlog, sends no frame.
    if (bytes.every((byte) => byte === 0)) return new Uint8Array(0);
    const [version, length = Infinity] = bytes;
    if (version !== VERSION || HEADER + length > bytes.length) return undefined;
    return Uint8Array.from(bytes.subarray(HEADER, HEADER + length));
  },
};

export function notFramed(): DatError {
  const message = "The peer's private data is not framed; set framePrivateData alike at both ends";
  return new DatError('DAT_CONNECTION_EVENT_BROKEN', message, { reason: 'broken' });
}
