/** Values on their way out and in: the codec's bytes, and the arrays and handles that stay outside those. */
import { DatError } from '../channel/index.js';
import {
  decode,
  encode,
  isScratch,
  type Packer,
  type Unpacker,
  type ValueLimits,
} from '../common/codec/index.js';
import { MemoryHandle } from './memory-handle.js';
import { type HeldHandle, RemoteMemory } from './remote-memory.js';
import { HEADER_SIZE, MAX_INLINE } from './wire.js';

/**
 * These bound what decoding allocates. A resizable buffer takes memory mappings, and a peer that made us
 * hold 32,000 would end the process.
 */
const LIMITS: ValueLimits = { depth: 1000, objects: 1 << 20, resizableBuffers: 0 };
export const MAX_ENCODING = 1 << 26;

export const NONE: readonly never[] = [];

/** An encoded value. Until `keep()`, it is valid only until any other value is encoded. */
export class OutgoingValue implements Packer {
  /** Room for a header, and then the encoding. */
  frame: Uint8Array;
  /** The bytes of the large arrays, which have not been copied. */
  arrays: Uint8Array[] | undefined = undefined;
  handles: MemoryHandle[] | undefined = undefined;
  /** The bytes of the encoding and of the arrays. */
  size = 0;

  /** This runs the value's getters, and throws if it cannot be sent. */
  constructor(value: unknown) {
    this.frame = encode(value, this);
    const length = this.frame.length - HEADER_SIZE;
    this.size += length;
    if (length <= MAX_ENCODING) return;
    const message = `Apart from its large arrays a value may take ${MAX_ENCODING} bytes, not ${length}`;
    throw new DatError('DAT_LENGTH_ERROR', `${message}; send it as typed arrays, or as a stream`);
  }

  get limits(): ValueLimits {
    return LIMITS;
  }

  get headroom(): number {
    return HEADER_SIZE;
  }

  get isLarge(): boolean {
    return this.size > MAX_INLINE;
  }

  keep(): this {
    if (isScratch(this.frame)) this.frame = this.frame.slice();
    return this;
  }

  takeBytes(bytes: Uint8Array): boolean {
    const { length } = bytes;
    if (length < MAX_INLINE) return false;
    // A view of its own has a fixed length, and none of a subclass's methods.
    (this.arrays ??= []).push(new Uint8Array(bytes.buffer, bytes.byteOffset, length));
    this.size += length;
    return true;
  }

  takeHandle(object: object): number {
    if (object instanceof MemoryHandle) return (this.handles ??= []).push(object) - 1;
    if (!(object instanceof RemoteMemory)) return -1;
    throw new TypeError('Remote memory cannot be passed on; only its owner can send its handle');
  }
}

/** Decodes one value. Its large arrays are allocated, and the caller then fills `arrays`. */
export class IncomingValue implements Unpacker {
  arrays: Uint8Array[] | undefined = undefined;
  private handlesTaken = 0;

  /** `arrayBytes` is how many bytes the sender has declared for those. */
  constructor(
    private readonly handles: readonly HeldHandle[],
    private arrayBytes: number,
  ) {}

  get limits(): ValueLimits {
    return LIMITS;
  }

  decode(view: DataView, at: number, length: number): unknown {
    const value = decode(view, at, length, this);
    if (this.arrayBytes === 0) return value;
    throw new DatError('DAT_DTO_ERR_BAD_RESPONSE', 'A value from the peer is shorter than it said');
  }

  bufferFor(length: number): ArrayBuffer {
    if (length < MAX_INLINE || length > this.arrayBytes) {
      throw new RangeError('The value has an array of the wrong length');
    }
    const bytes = new Uint8Array(length);
    this.arrayBytes -= length;
    (this.arrays ??= []).push(bytes);
    return bytes.buffer;
  }

  handleAt(index: number): object {
    // Each is used once, so that a few bytes cannot make a great many objects to finalise.
    const held = index === this.handlesTaken++ ? this.handles.at(index) : undefined;
    if (held === undefined) throw new RangeError('The value has a handle that was not granted');
    return new RemoteMemory(held);
  }
}
