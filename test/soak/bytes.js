/** Random payloads, and the comparison of their echoes. */
import { randomBytes, randomInt } from 'node:crypto';

export const MAX_SIZE = 1 << 20;

const noise = randomBytes(2 * MAX_SIZE);

export const oneOf = (...choices) => choices[randomInt(choices.length)];

/** From 1 to `max`, on a logarithmic scale. */
export const upTo = (max) => Math.ceil(max ** Math.random());

/** Bytes that no earlier message is likely to have left in a buffer. */
export function payload(maxSize) {
  const start = randomInt(MAX_SIZE);
  return noise.subarray(start, start + upTo(maxSize));
}

/** Throws if the bytes differ. Returns how many it compared. */
export function checkBytes(actual, expected) {
  if (expected.equals(actual)) return actual.length;
  const at = expected.findIndex((byte, index) => byte !== actual[index]);
  throw new Error(`Sent ${expected.length} bytes, and got ${actual.length} that differ at ${at}`);
}
