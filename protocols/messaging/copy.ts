/** Checks and copies payloads. */
import { bytesOf, checkView, invalidParameter, lengthNow } from '../../support/arguments.js';
import { setElements } from '../../support/buffer-views.js';

/** One message: the bytes of a typed array or a `DataView`, or of a list of them, concatenated. */
export type Payload = ArrayBufferView | readonly ArrayBufferView[];

const utf8 = new TextEncoder();

const asBytes = (view: ArrayBufferView): Uint8Array =>
  view instanceof Uint8Array ? view : bytesOf(view);

/**
 * Encodes a string as UTF-8. Copies a list of views, so that no getter on it can run while a packet is
 * being filled.
 */
export function snapshotPayload(payload: Payload | string): Payload {
  if (typeof payload === 'string') return utf8.encode(payload);
  return Array.isArray(payload) ? (payload.slice() as Payload) : payload;
}

/** Checks a payload, and returns its length. */
export function lengthOf(payload: Payload): number {
  if (payload instanceof Uint8Array && lengthNow(payload) > 0) return payload.length;
  if (!Array.isArray(payload)) return lengthOfView(payload);
  let length = 0;
  for (let i = 0; i < payload.length; i++) length += lengthOfView(payload[i]);
  return length;
}

function lengthOfView(view: unknown): number {
  if (!ArrayBuffer.isView(view)) {
    throw invalidParameter(
      'A message',
      'a string, a typed array, a DataView or a list of views',
      view,
    );
  }
  return checkView('A message', view).byteLength;
}

/**
 * Copies a payload to `at` in `target`. The caller guarantees that it has been checked, and fits.
 */
export function gather(target: Uint8Array, at: number, payload: Payload): void {
  if (payload instanceof Uint8Array) setElements(target, payload, at);
  else if (ArrayBuffer.isView(payload)) target.set(bytesOf(payload), at);
  else {
    for (let i = 0; i < payload.length; i++) {
      target.set(asBytes(payload[i]), at);
      at += payload[i].byteLength;
    }
  }
}

/**
 * A new buffer, outside `Buffer`'s pool. It is not zeroed: the caller must fill all that it
 * exposes.
 */
export const uninitialised = (length: number): ArrayBufferLike =>
  Buffer.allocUnsafeSlow(length).buffer;
