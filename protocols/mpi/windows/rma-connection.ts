/** This rank's RDMA reads, writes and atomics on one target rank. They start in call order. */
import type { DatError, LocalMemoryRegion, RemoteSegment, Segment } from '../../../dat/index.js';
import type { Coroutine, Waitable } from '../../../runtime/coroutine.js';
import { bytesOf, isGone } from '../../../support/arguments.js';
import { acquireSegment, type RegistrationCache } from '../../common/registration-cache.js';
import { lostMemory } from '../errors.js';
import type { Job } from '../job.js';
import { hasLostMemory, startOf, type TypedArray } from '../values.js';
import { WORD_SIZE } from './access.js';
import type { RmaLink } from './rma-link.js';

/**
 * Each operation in flight has a registered bounce buffer, for data that is quicker to copy than to
 * register.
 */
export const BOUNCE_BUFFER_SIZE = 4096;
export const MAX_IN_FLIGHT = 16;

/** The local side of a read or a write, which is as long as its remote segment. */
export interface Local {
  readonly array: TypedArray;
  /** Whether the application cannot reach the array during the operation. */
  readonly isPrivate: boolean;
  /** The array's memory, if that is registered already. */
  readonly segment: Segment | undefined;
}

export class RmaConnection {
  /** The bounce buffers. A connection that is made ahead and never used has none. */
  private region: LocalMemoryRegion | undefined = undefined;
  private readonly freeBuffers: Segment[] = [];

  constructor(
    private readonly job: Job,
    readonly link: RmaLink,
    private readonly registrations: RegistrationCache,
  ) {}

  write(local: Local, remote: RemoteSegment): Coroutine<void> {
    return this.run((buffer) => this.transfer(true, local, remote, buffer));
  }

  read(local: Local, remote: RemoteSegment): Coroutine<void> {
    return this.run((buffer) => this.transfer(false, local, remote, buffer));
  }

  /** See `Access.atomics`. */
  atomics(
    remote: RemoteSegment,
    operands: readonly bigint[],
    compares: readonly bigint[] | undefined,
  ): Coroutine<bigint[]> {
    const { link } = this;
    return this.run(function* (buffer) {
      const results = operands.map((operand, i) => {
        const at = i * WORD_SIZE;
        const result = buffer.slice(at, WORD_SIZE);
        return link.endpoint.startAtomic(result, remote.slice(at), operand, compares?.[i]);
      });
      for (const result of results) yield result;
      return results.map(({ result }) => result?.value as bigint);
    });
  }

  /** Frees the bounce buffers. The caller guarantees that no operation is in flight. */
  free(): void {
    this.region?.close();
  }

  private run<T>(task: (buffer: Segment) => Coroutine<T>): Coroutine<T> {
    return this.link.run(this.withBuffer(task));
  }

  private *withBuffer<T>(task: (buffer: Segment) => Coroutine<T>): Coroutine<T> {
    if (this.region === undefined) {
      this.region = this.link.zone.allocate(MAX_IN_FLIGHT * BOUNCE_BUFFER_SIZE);
      for (let i = 0; i < MAX_IN_FLIGHT; i++) {
        this.freeBuffers.push(this.region.segment(i * BOUNCE_BUFFER_SIZE, BOUNCE_BUFFER_SIZE));
      }
    }
    const buffer = this.freeBuffers.pop() as Segment;
    try {
      return yield* task(buffer);
    } finally {
      this.freeBuffers.push(buffer);
    }
  }

  /** Moves an array in place if it is registered, through `buffer` if it is short, or else registers it. */
  private *transfer(
    isWrite: boolean,
    { array: given, isPrivate, segment }: Local,
    remote: RemoteSegment,
    buffer: Segment,
  ): Coroutine<void> {
    const { endpoint } = this.link;
    const { length } = remote;
    const post = (local: Segment): Waitable =>
      isWrite ? endpoint.startWrite(local, remote) : endpoint.startRead(local, remote);
    // The array may have been detached while the operation was queued.
    if (hasLostMemory(given, length)) throw lostMemory();
    const array = startOf(given, length);
    if (segment !== undefined) yield* this.awaitInPlace(array, post(segment));
    else if (length <= BOUNCE_BUFFER_SIZE) {
      const local = buffer.slice(0, length);
      if (isWrite) local.bytes.set(bytesOf(array));
      yield post(local);
      if (!isWrite && hasLostMemory(array, length)) throw lostMemory();
      if (!isWrite) bytesOf(array).set(local.bytes);
    } else {
      const local = isPrivate
        ? this.registerPrivate(array)
        : acquireSegment(this.registrations, this.link.zone, array, isWrite);
      try {
        yield* this.awaitInPlace(array, post(local.segment));
      } finally {
        local.release();
      }
    }
    // On iWARP a write completes before its data is placed at the target. A read completes only
    // after earlier writes have been placed, so it serves as the flush.
    if (isWrite && !endpoint.attributes.placesOnCompletion) {
      yield endpoint.startRead(buffer.slice(0, 1), remote);
    }
  }

  /** It leaves the buffer transferable, which is safe since the application cannot detach it yet. */
  private registerPrivate(array: TypedArray): { segment: Segment; release: () => void } {
    const region = this.link.zone.registerPrivate(bytesOf(array));
    return { segment: region.segment(), release: () => region.close() };
  }

  /**
   * Waits for a transfer straight from or into a registered array. It checks the array afterwards,
   * since some versions of Node can detach even a registered buffer.
   */
  private *awaitInPlace(array: TypedArray, completion: Waitable): Coroutine<void> {
    try {
      yield completion;
    } catch (error) {
      // The failed operation has broken the connection. Fail the job here, or the target would be
      // blamed.
      if (isGone(array) && (error as DatError).status !== undefined)
        this.job.failForLostMemory(error);
      throw error;
    }
    if (isGone(array)) throw lostMemory();
  }
}
