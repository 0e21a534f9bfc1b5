/** Copies that make no views for short lengths, since a view costs more than such a copy. */
import { bytesOf, checkView, invalidParameter } from '../../support/arguments.js';
import type { Block } from './wire.js';

/** One message: the bytes of a typed array or a `DataView`, or those of a list of them in a row. */
export type Payload = ArrayBufferView | readonly ArrayBufferView[];

const SHORT = 32;

const asBytes = (view: ArrayBufferView): Uint8Array =>
  view instanceof Uint8Array ? view : bytesOf(view);

/** Copies a list, whose getters must not run once a packet is being filled. */
export function readPayload(payload: Payload): Payload {
  return Array.isArray(payload) ? (payload.slice() as Payload) : payload;
}

/** Checks a payload, and gives its length. */
export function lengthOf(payload: Payload): number {
  if (payload instanceof Uint8Array && payload.length > 0) return payload.length;
  if (!Array.isArray(payload)) return lengthOfView(payload);
  let length = 0;
  for (let i = 0; i < payload.length; i++) length += lengthOfView(payload[i]);
  return length;
}

function lengthOfView(view: unknown): number {
  if (!ArrayBuffer.isView(view)) {
    throw invalidParameter('A message', 'a typed array, a DataView or a list of them', view);
  }
  return checkView('A message', view).byteLength;
}

/** The caller guarantees that the payload has been checked, and fits. */
export function gather(target: Uint8Array, at: number, payload: Payload): void {
  if (payload instanceof Uint8Array) target.set(payload, at);
  else if (ArrayBuffer.isView(payload)) target.set(bytesOf(payload), at);
  else {
    for (let i = 0; i < payload.length; i++) {
      target.set(asBytes(payload[i]), at);
      at += payload[i].byteLength;
    }
  }
}

export function copyOut(
  target: Uint8Array,
  to: number,
  source: Block,
  at: number,
  length: number,
): void {
  const { bytes } = source;
  if (length > SHORT) target.set(new Uint8Array(source.buffer, at, length), to);
  else for (let i = 0; i < length; i++) target[to + i] = bytes[at + i];
}

/** Memory with a buffer of its own. It is not zeroed: the caller must fill all that it hands out. */
export const uninitialised = (length: number): ArrayBufferLike =>
  Buffer.allocUnsafeSlow(length).buffer;
