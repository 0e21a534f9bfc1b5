/** Checks on the arguments that only RDS has. */
import { DatError } from '../../dat/index.js';
import { bytesOf, checkView, invalidParameter } from '../../support/arguments.js';
import type { RdsAddress } from './address.js';
import { FRAGMENT_SIZE, MAX_MESSAGE_SIZE } from './wire.js';

export function checkBytes(name: string, data: unknown): Uint8Array {
  const view = checkView(name, data);
  // A view longer than a fragment is cut with `subarray`, which would run a subclass's constructor.
  return view instanceof Uint8Array && view.length <= FRAGMENT_SIZE ? view : bytesOf(view);
}

/**
 * Returns a plain copy, so that no getter of the caller's runs after the socket's state is checked.
 */
export function readDestination(to: RdsAddress): RdsAddress {
  if (typeof to !== 'object' || to === null) {
    throw invalidParameter('The destination', 'an object with an address and a port', to);
  }
  const { address, port, servicePort } = to;
  return { address, port, servicePort };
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
