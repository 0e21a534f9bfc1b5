/** Checks on the arguments that only RDS has. */
import { DatError } from '../../dat/index.js';
import { bytesOf, invalidParameter } from '../../dat/support.js';
import { MAX_MESSAGE_SIZE } from './wire.js';

export function checkBytes(name: string, data: unknown): Uint8Array {
  if (data instanceof Uint8Array) return data;
  if (ArrayBuffer.isView(data)) return bytesOf(data);
  throw invalidParameter(name, 'a typed array or a DataView', data);
}

export function checkMessage(data: unknown): Uint8Array {
  const bytes = typeof data === 'string' ? Buffer.from(data) : checkBytes('A message', data);
  if (bytes.length <= MAX_MESSAGE_SIZE) return bytes;
  throw new DatError(
    'DAT_LENGTH_ERROR',
    `${bytes.length} bytes is more than the ${MAX_MESSAGE_SIZE} of an RDS message; split it`,
  );
}

export function checkCookie(cookie: unknown): bigint {
  if (typeof cookie === 'bigint' && cookie >= 0n && cookie < 1n << 96n) return cookie;
  throw invalidParameter('cookie', 'the bigint that a region or a message has', cookie);
}
