/** How a protocol bounds a value, and carries parts of it outside its encoding. */
import { Limit } from './format.js';

export interface ValueLimits {
  /** How deep objects may lie within each other. */
  readonly depth: number;
  readonly objects: number;
  readonly resizableBuffers: number;
}

/** Only the stack and the heap then bound the first two. */
export const DEFAULT_LIMITS: ValueLimits = {
  depth: 2 ** 30 - 1,
  objects: 2 ** 30 - 1,
  resizableBuffers: Limit.resizableBuffers,
};

export interface Packer {
  readonly limits: ValueLimits;
  /** How many bytes to leave before the encoding, for the protocol's header. */
  readonly headroom: number;
  /** Returns whether the protocol carries the bytes of this array or buffer itself. */
  takeBytes(bytes: Uint8Array): boolean;
  /** Returns the index by which the protocol names this object, or -1 if it is to be copied. */
  takeHandle(object: object): number;
}

/** The inverse of a `Packer`. Its arguments come from the peer. */
export interface Unpacker {
  readonly limits: ValueLimits;
  /** Returns the buffer that the next bytes from `takeBytes` are put in, now or later. */
  bufferFor(length: number): ArrayBuffer;
  handleAt(index: number): object;
}
