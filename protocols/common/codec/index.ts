/**
 * Converts values to bytes and back, with the results of a round trip through `node:v8`, but
 * several times faster for small ones. `format.ts` has the wire format.
 */
import { Buffer } from 'node:buffer';
import { inspect } from 'node:util';
import { DatError } from '../../../dat/index.js';
import { Decoder } from './decoder.js';
import { Encoder } from './encoder.js';
import type { Packer, Unpacker } from './extension.js';

export type { Packer, Unpacker, ValueLimits } from './extension.js';

const SCRATCH_SIZE = 64 * 1024;
const MAX_CACHED_VIEW = 512;
/** The first buffer of an `encode` that a getter has called. */
const NESTED_SIZE = 256;

const scratch = Buffer.alloc(SCRATCH_SIZE);
const scratchMemory = scratch.buffer;
/** Views of the start of the scratch buffer, by length. */
const scratchViews = new Array<Uint8Array | undefined>(MAX_CACHED_VIEW + 1).fill(undefined);
const encoder = new Encoder(scratch);
let isEncoding = false;

/**
 * Encodes a value. This runs its getters, which may call the library or detach any array. If
 * `isScratch` holds for the result, it is valid only until the next call.
 */
export function encode(value: unknown, packer?: Packer): Uint8Array {
  if (isEncoding) return encodeWith(new Encoder(Buffer.alloc(NESTED_SIZE)), value, packer);
  isEncoding = true;
  try {
    return encodeWith(encoder, value, packer);
  } finally {
    isEncoding = false;
    if (encoder.bytes !== scratch) encoder.moveTo(scratch);
  }
}

/** Whether the next `encode` overwrites these bytes. Any other result belongs to the caller. */
export function isScratch(bytes: Uint8Array): boolean {
  const { length } = bytes;
  if (length <= MAX_CACHED_VIEW && scratchViews[length] === bytes) return true;
  return bytes.buffer === scratchMemory;
}

/**
 * Decodes `length` bytes at offset `at`. They may come from any peer, and may change meanwhile.
 * The result does not refer to them.
 */
export function decode(view: DataView, at: number, length: number, unpacker?: Unpacker): unknown {
  try {
    return new Decoder(view, at, length, unpacker).readMessage();
  } catch (cause) {
    const message = 'A value from the peer cannot be read; is it damaged, or from a later release?';
    throw new DatError('DAT_DTO_ERR_BAD_RESPONSE', message, { cause });
  }
}

function encodeWith(target: Encoder, value: unknown, packer: Packer | undefined): Uint8Array {
  try {
    target.writeMessage(value, packer);
  } catch (cause) {
    const detail = cause instanceof Error ? cause.message : inspect(cause);
    throw new DatError('DAT_INVALID_PARAMETER', `The value cannot be sent: ${detail}`, { cause });
  }
  const { bytes, length } = target;
  if (bytes !== scratch || length > MAX_CACHED_VIEW) return new Uint8Array(bytes.buffer, 0, length);
  return (scratchViews[length] ??= new Uint8Array(scratchMemory, 0, length));
}
