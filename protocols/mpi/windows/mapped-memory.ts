/**
 * A window that every rank maps. The parts lie end to end, as MPI_Win_allocate_shared has them.
 *
 *     | control of rank 0 | control of rank 1 | ... | data of rank 0 | data of rank 1 | ...
 */
import type { Coroutine } from '../../../runtime/coroutine.js';
import type { HostMemory } from '../../../runtime/host-memory.js';
import { bytesOf } from '../../../support/arguments.js';
import { holdsBigInts, Type, type TypedArray, viewOf } from '../values.js';
import { type Access, Area, type Exclusively, WORD_SIZE } from './access.js';
import { controlSize } from './lock.js';
import { applyUpdate, sliceOf, type Update, updateByAtomics } from './update.js';
import type { WindowMemory } from './window-memory.js';

/** Each rank's control words have cache lines of their own. */
const ALIGNMENT = 128;

const controlStride = (ranks: number): number =>
  Math.ceil(controlSize(ranks) / ALIGNMENT) * ALIGNMENT;

/** The size of the mapping for parts of these sizes. */
export const mappedSize = (sizes: readonly number[]): number =>
  sizes.reduce((sum, size) => sum + size, sizes.length * controlStride(sizes.length));

export class MappedMemory implements WindowMemory {
  readonly data: TypedArray;
  readonly parts: readonly TypedArray[];
  readonly accesses: readonly Access[];

  constructor(
    private readonly memory: HostMemory,
    type: Type,
    sizes: readonly number[],
    rank: number,
  ) {
    const { buffer } = memory;
    const stride = controlStride(sizes.length);
    let end = sizes.length * stride;
    this.parts = sizes.map((size) => viewOf(type, buffer, (end += size) - size, size));
    this.data = this.parts[rank];
    this.accesses = this.parts.map(
      (part, i) => new MappedAccess([part, viewOf(Type.bigUint64, buffer, i * stride, stride)]),
    );
  }

  free(): void {
    this.memory.release();
  }
}

/** Returns a coroutine that ends in its first step. */
// eslint-disable-next-line require-yield
function* atOnce<T>(action: () => T): Coroutine<T> {
  return action();
}

class MappedAccess implements Access {
  readonly size: number;

  /** `areas` is indexed by `Area`. */
  constructor(private readonly areas: readonly TypedArray[]) {
    this.size = areas[Area.data].byteLength;
  }

  write(at: number, source: TypedArray): Coroutine<void> {
    return atOnce(() => this.bytesAt(Area.data, at, source.byteLength).set(bytesOf(source)));
  }

  read(area: Area, at: number, sink: TypedArray): Coroutine<void> {
    return atOnce(() => bytesOf(sink).set(this.bytesAt(area, at, sink.byteLength)));
  }

  atomics(
    area: Area,
    at: number,
    operands: readonly bigint[],
    compares?: readonly bigint[],
  ): Coroutine<bigint[]> {
    const size = operands.length * WORD_SIZE;
    const words = sliceOf(Type.bigUint64, this.areas[area], at, size) as BigUint64Array;
    return atOnce(() =>
      operands.map((operand, i) =>
        compares === undefined
          ? Atomics.add(words, i, operand)
          : Atomics.compareExchange(words, i, compares[i], operand),
      ),
    );
  }

  update(update: Update, exclusively: Exclusively): Coroutine<void> {
    const { type, at, size } = update;
    if (holdsBigInts(type)) return updateByAtomics(this, update);
    const elements = sliceOf(type, this.areas[Area.data], at, size);
    return exclusively(atOnce(() => applyUpdate(update, elements)));
  }

  private bytesAt(area: Area, at: number, size: number): Uint8Array {
    return sliceOf(Type.bytes, this.areas[area], at, size) as Uint8Array;
  }
}
