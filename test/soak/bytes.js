/** Random payloads, and the comparison of their echoes. */
import { createCipheriv, randomInt } from 'node:crypto';
import { isMainThread } from 'node:worker_threads';

export const MAX_SIZE = 1 << 20;

/** A key stream, so that every process has the same, and can check bytes that are no echo. */
const noise = createCipheriv('aes-128-ctr', Buffer.alloc(16), Buffer.alloc(16)).update(
  Buffer.alloc(2 * MAX_SIZE),
);

export const oneOf = (...choices) => choices[randomInt(choices.length)];

/** From 1 to `max`, on a logarithmic scale. */
export const upTo = (max) => Math.ceil(max ** Math.random());

/** Names a payload, for `bytesOf` in any process. */
export const span = (length) => ({ start: randomInt(MAX_SIZE), length });

export const bytesOf = ({ start, length }) => noise.subarray(start, start + length);

/** Bytes that no earlier message is likely to have left in a buffer. */
export const payload = (maxSize) => bytesOf(span(upTo(maxSize)));

/** Whether memory that the adapter writes must be shared, as a worker's must for an RDMA device. */
export const needsShared = (adapter) => !isMainThread && adapter.attributes.directMemoryAccess;

export const writableBytes = (adapter, size) =>
  new Uint8Array(needsShared(adapter) ? new SharedArrayBuffer(size) : size);

/** Throws if the bytes differ. Returns how many it compared. */
export function checkBytes(actual, expected) {
  if (expected.equals(actual)) return actual.length;
  const at = expected.findIndex((byte, index) => byte !== actual[index]);
  throw new Error(`Sent ${expected.length} bytes, and got ${actual.length} that differ at ${at}`);
}
