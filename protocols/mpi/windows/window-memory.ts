/** This rank's memory in a window: what it is made of, and its form that is registered for RDMA. */
import type { LocalMemoryRegion, RemoteSegment, Segment } from '../../../dat/index.js';
import { checkInteger, checkView, invalidParameter } from '../../../support/arguments.js';
import {
  allocate,
  elementSize,
  isTypedArray,
  Type,
  type TypedArray,
  type TypedArrayType,
  typeOf,
} from '../values.js';
import { controlSize } from './lock.js';
import type { RmaNetwork } from './rma-network.js';
import { sliceOf } from './update.js';

export const MAX_ELEMENTS = 2 ** 32;

/** Checks that `type` constructs typed arrays, and returns an empty one. */
function sampleOf(type: unknown): TypedArray {
  const isType = type !== Buffer && typeof type === 'function' && 'BYTES_PER_ELEMENT' in type;
  const sample: unknown = isType ? new (type as TypedArrayType)(0) : undefined;
  if (isTypedArray(sample)) return sample;
  throw invalidParameter("A window's memory", 'a typed array, or its type and a length', type);
}

/** `size` bytes of new memory. */
export interface NewMemory {
  readonly type: Type;
  readonly size: number;
}

/** What a window is made of. */
export type Source = TypedArray | NewMemory;

export function sourceOf(memory: unknown, length: unknown): Source {
  if (isTypedArray(memory)) return checkView("A window's memory", memory);
  const type = typeOf(sampleOf(memory));
  return { type, size: checkInteger('length', length, 0, MAX_ELEMENTS) * elementSize(type) };
}

const dummyWord = new Int32Array(new SharedArrayBuffer(4));

/** Orders this thread's loads and stores against other ranks' access: MPI_Win_sync. */
export function memoryBarrier(): void {
  Atomics.add(dummyWord, 0, 1);
  // On arm64 the add alone lets a later plain load pass it.
  Atomics.load(dummyWord, 0);
}

export interface WindowMemory {
  /** This rank's part. */
  readonly data: TypedArray;
  /** Every rank's part, if they are all mapped here. */
  readonly parts?: readonly TypedArray[];
  free(): void;
}

export class RegisteredMemory implements WindowMemory {
  readonly data: TypedArray;
  /** The id by which requests name the window. */
  readonly id: number;
  /** `undefined` if this rank's part is empty. */
  private readonly region: LocalMemoryRegion | undefined;
  private readonly control: LocalMemoryRegion;

  constructor(
    private readonly rma: RmaNetwork,
    memory: Source,
    ranks: number,
  ) {
    const { zone } = rma;
    const atomic = zone.adapter.attributes.atomics ? (['remote-atomic'] as const) : [];
    const options = { access: ['remote-read', 'remote-write', ...atomic] } as const;
    if (isTypedArray(memory)) {
      this.data = memory;
      this.region = memory.length === 0 ? undefined : zone.register(memory, options);
    } else {
      const { type, size } = memory;
      this.region = size === 0 ? undefined : zone.allocate(size, options);
      this.data = sliceOf(type, this.region?.bytes ?? allocate(type, 0), 0, size);
    }
    try {
      this.control = zone.allocate(controlSize(ranks), options);
    } catch (error) {
      this.region?.close();
      throw error;
    }
    const words = sliceOf(Type.bigUint64, this.control.bytes, 0, this.control.length);
    this.id = rma.addWindow([this.data, words]);
  }

  /** The remote segment of each `Area`. An empty area has none. */
  get areas(): (RemoteSegment | undefined)[] {
    return [this.region?.remote(), this.control.remote()];
  }

  /** Returns the segment for an array that lies inside this memory, and otherwise `undefined`. */
  readonly segmentOf = ({ buffer, byteOffset, byteLength }: TypedArray): Segment | undefined => {
    const offset = byteOffset - this.data.byteOffset;
    const isInside = offset >= 0 && offset + byteLength <= this.data.byteLength;
    return isInside && buffer === this.data.buffer
      ? this.region?.segment(offset, byteLength)
      : undefined;
  };

  free(): void {
    this.region?.close();
    this.control.close();
    this.rma.removeWindow(this.id);
  }
}
