/** Access to a rank's part through the adapter, with and without atomics: see access.ts. */
import type { RemoteSegment, Segment } from '../../../dat/index.js';
import type { Coroutine } from '../../../runtime/coroutine.js';
import { bytesOf } from '../../../support/arguments.js';
import { allocate, holdsBigInts, type TypedArray } from '../values.js';
import { type Access, Area, type Exclusively, WORD_SIZE } from './access.js';
import { applyRequest, MAX_ELEMENTS_SIZE, type ServiceRequest } from './request-format.js';
import { BOUNCE_BUFFER_SIZE, type RmaConnection } from './rma-connection.js';
import type { ListenerAddress, RmaNetwork } from './rma-network.js';
import { applyUpdate, piecesOf, sliceOf, type Update, updateByAtomics } from './update.js';

/** The most bytes that an accumulate changes in one hold of the mutex. */
const MAX_PIECE = 1 << 18;

/** A rank's part, as that rank has described it. */
export interface RemotePart {
  readonly listener: ListenerAddress;
  /** That rank's id for the window. */
  readonly window: number;
  /** Indexed by `Area`. */
  readonly areas: readonly RemoteSegment[];
}

/** Returns the segment of an array that lies in this rank's part, which is registered already. */
type SegmentFinder = (array: TypedArray) => Segment | undefined;

export class RdmaAccess implements Access {
  constructor(
    protected readonly rma: RmaNetwork,
    protected readonly part: RemotePart,
    private readonly segmentOf: SegmentFinder,
  ) {}

  get size(): number {
    return this.part.areas[Area.data].length;
  }

  private get connection(): RmaConnection {
    return this.rma.connectionTo(this.part.listener);
  }

  write(at: number, array: TypedArray, isPrivate: boolean): Coroutine<void> {
    const local = { array, isPrivate, segment: isPrivate ? undefined : this.segmentOf(array) };
    return this.connection.write(local, this.part.areas[Area.data].slice(at, array.byteLength));
  }

  read(area: Area, at: number, array: TypedArray, isPrivate: boolean): Coroutine<void> {
    const local = { array, isPrivate, segment: isPrivate ? undefined : this.segmentOf(array) };
    return this.connection.read(local, this.part.areas[area].slice(at, array.byteLength));
  }

  atomics(
    area: Area,
    at: number,
    operands: readonly bigint[],
    compares?: readonly bigint[],
  ): Coroutine<bigint[]> {
    return this.connection.atomics(this.part.areas[area].slice(at), operands, compares);
  }

  *update(update: Update, exclusively: Exclusively): Coroutine<void> {
    const { type, size } = update;
    if (holdsBigInts(type)) {
      yield* updateByAtomics(this, update);
      return;
    }
    // One registration, before any piece, so that its failure leaves the target unchanged.
    const scratch = allocate(type, Math.min(size, MAX_PIECE));
    const region =
      size > BOUNCE_BUFFER_SIZE ? this.rma.zone.registerPrivate(bytesOf(scratch)) : undefined;
    try {
      for (const piece of piecesOf(update, MAX_PIECE)) {
        const array = sliceOf(type, scratch, 0, piece.size);
        yield* exclusively(this.modify(piece, array, region?.segment(0, piece.size)));
      }
    } finally {
      region?.close();
    }
  }

  /** Reads the elements into `array`, applies the update, and writes them back. */
  private *modify(update: Update, array: TypedArray, segment?: Segment): Coroutine<void> {
    const { operator, at, size, old } = update;
    const local = { array, isPrivate: true, segment };
    const remote = this.part.areas[Area.data].slice(at, size);
    if (operator !== 'replace' || old !== undefined) yield* this.connection.read(local, remote);
    applyUpdate(update, array);
    if (operator !== 'no-op') yield* this.connection.write(local, remote);
  }
}

/** The target's thread applies every atomic and accumulate, so they need no mutex. */
export class ServedAccess extends RdmaAccess {
  override *atomics(
    area: Area,
    at: number,
    operands: readonly bigint[],
    compares?: readonly bigint[],
  ): Coroutine<bigint[]> {
    const old = new BigUint64Array(operands.length);
    if (compares === undefined) {
      const operand = BigUint64Array.from(operands);
      yield* this.request({ area, operator: 'sum', at, size: old.byteLength, operand, old });
    }
    for (const [i, compare] of compares?.entries() ?? []) {
      yield* this.request({
        area,
        operator: 'compare-swap',
        at: at + i * WORD_SIZE,
        size: WORD_SIZE,
        operand: BigUint64Array.of(compare, operands[i]),
        old: old.subarray(i, i + 1),
      });
    }
    return [...old];
  }

  override *update(update: Update): Coroutine<void> {
    for (const piece of piecesOf(update, MAX_ELEMENTS_SIZE)) {
      yield* this.request({ ...piece, area: Area.data });
    }
  }

  private *request(fields: Omit<ServiceRequest, 'window'>): Coroutine<void> {
    const { rma } = this;
    const { listener, window } = this.part;
    const request = { ...fields, window };
    if (listener.worldRank !== rma.rank) {
      yield* rma.requestConnectionTo(listener).call(request);
    } else applyRequest(request, rma.findArea(window, request.area) as TypedArray);
  }
}
