import {
  type AtomicCompletion,
  DatError,
  type Endpoint,
  type RemoteSegment,
  type Segment,
  type WaitOptions,
} from '../../../dat/index.js';
import { awaitPromise } from '../../../runtime/coroutine.js';
import { engine } from '../../../runtime/engine.js';
import { WAIT_OPTIONS } from '../../../runtime/pending.js';
import {
  bytesOf,
  checkInteger,
  checkView,
  invalidParameter,
  invalidState,
  isGone,
  readOptions,
} from '../../../support/arguments.js';
import { acquireSegment } from '../../common/registration-cache.js';
import { checkRank } from '../arguments.js';
import { blockOf } from '../collectives/blocks.js';
import { Collective, type Steps } from '../collectives/group.js';
import { allGather } from '../collectives/movement.js';
import { barrier } from '../collectives/patterns.js';
import type { Communicator } from '../communicator.js';
import { lostMemory } from '../errors.js';
import type { Job } from '../job.js';
import { DISPOSAL_LIMITS, limitWait, limitClose, limitsOf, rejectedCall } from '../requests.js';
import {
  allocate,
  checkInto,
  hasLostMemory,
  isTypedArray,
  MAX_LENGTH,
  fitError,
  nameOf,
  startOf,
  isCompatible,
  Type,
  type TypedArray,
  typeOf,
} from '../values.js';
import { type RmaConnection, BOUNCE_BUFFER_SIZE, type Task } from './rma-connection.js';
import { WindowMemory, type Source, type Target } from './window-memory.js';

export type WindowOptions = WaitOptions;
export const WINDOW_OPTIONS = WAIT_OPTIONS;

export interface PutOptions extends WaitOptions {
  /** The target. With `null`, which is MPI_PROC_NULL, the call does nothing. */
  readonly to: number | null;
  /** The first element in that rank's part of the window; 0 by default. */
  readonly offset?: number;
}

export interface GetOptions<T = TypedArray> extends WaitOptions {
  /** The target. With `null`, which is MPI_PROC_NULL, the result is empty. */
  readonly from: number | null;
  readonly offset?: number;
  /** How many elements. By default, enough to fill `into`, or else all from `offset` on. */
  readonly length?: number;
  readonly into?: T;
}

export interface AtomicOptions extends WaitOptions {
  /** The rank that has the element. */
  readonly at: number;
  readonly offset?: number;
}

/** A typed array with the same element type as `T`, over any kind of buffer. */
export type Alike<T extends TypedArray> = Extract<TypedArray, Pick<T, typeof Symbol.toStringTag>>;

const PUT = ['to', 'offset', ...WAIT_OPTIONS] as const;
const GET = ['from', 'offset', 'length', 'into', ...WAIT_OPTIONS] as const;
const ATOMIC = ['at', 'offset', ...WAIT_OPTIONS] as const;
const ATOMIC_SIZE = 8;

/**
 * An array on each rank of a communicator, which the others reach by RDMA: MPI_Win. An operation
 * resolves when it has taken effect. Operations that are in flight together take effect in any
 * order.
 */
export class Window<T extends TypedArray = TypedArray> {
  /** The connections that this window has used since its last fence. */
  private readonly connections = new Set<RmaConnection>();
  private closing: Promise<void> | undefined = undefined;
  private isFreed = false;

  private constructor(
    private readonly job: Job,
    private readonly communicator: Communicator,
    private readonly own: WindowMemory,
    private readonly targets: readonly Target[],
  ) {}

  /** @internal Registers this rank's memory, and returns the steps of `createWindow`. */
  static prepare(
    job: Job,
    communicator: Communicator,
    memory: Source,
    _options: WindowOptions,
  ): Steps<Window> {
    const own = new WindowMemory(job.rma, memory);
    return function* (group) {
      const descriptors = yield* allGather(group, blockOf(own.descriptor));
      const targets = descriptors.map((descriptor, rank) =>
        own.targetOf(descriptor, group.members[rank].worldRank),
      );
      const window = new Window(job, communicator, own, targets);
      communicator.windows.add(window);
      return window;
    };
  }

  /** This rank's part. Memory that the window allocated is freed by `close`: copy what you need. */
  get data(): T {
    if (this.isFreed) throw closed();
    return this.own.data as T;
  }

  /**
   * Writes an array, or one element, into a rank's part: MPI_Put and then MPI_Win_flush. Do not
   * change the array until this resolves.
   */
  put(data: Alike<T> | T[number], options: PutOptions): Promise<void> {
    return this.call('put', options, PUT, (read) => {
      const source = this.arrayOf(data);
      if (read.to === null) return engine.done();
      const [target, remote] = this.remoteRange('to', read.to, read, source.length);
      if (source.length === 0) return engine.done();
      return this.run(target, async (endpoint, bounceBuffer) => {
        await this.withSegment(source, remote.length, bounceBuffer, 'source', (local) =>
          endpoint.write(local, remote),
        );
        // On iWARP a write completes before its data is placed at the target. A read completes only
        // after earlier writes have been placed, so it serves as the flush.
        if (!endpoint.attributes.placesOnCompletion)
          await endpoint.read(bounceBuffer.slice(0, 1), remote);
      });
    });
  }

  /** Reads from a rank's part: MPI_Get and then MPI_Win_flush. */
  get(options: GetOptions<Alike<T>>): Promise<T> {
    return this.call('get', options, GET, (read) => {
      const type = typeOf(this.own.data);
      const into = checkInto(read.into);
      if (read.from === null) return engine.ready(allocate(type, 0) as T);
      const length = 'length' in read ? (read.length ?? NaN) : into?.length;
      const [target, remote] = this.remoteRange('from', read.from, read, length);
      const problem = into && fitError(type, remote.length, into);
      if (problem !== undefined) throw problem;
      const sink = (into ? startOf(into, remote.length) : allocate(type, remote.length)) as T;
      if (sink.length === 0) return engine.ready(sink);
      return this.run(target, async (endpoint, bounceBuffer) => {
        await this.withSegment(
          sink,
          remote.length,
          bounceBuffer,
          into ? 'sink' : 'result',
          (local) => endpoint.read(local, remote),
        );
        return startOf(sink, remote.length) as T;
      });
    });
  }

  /**
   * Atomically adds to one element of a window of 64-bit integers, and resolves with the old value:
   * MPI_Fetch_and_op with MPI_SUM.
   */
  fetchAdd(add: bigint | number, options: AtomicOptions): Promise<bigint> {
    return this.atomic('fetchAdd', options, (endpoint, result, remote) =>
      endpoint.fetchAdd(result, remote, add),
    );
  }

  /**
   * Atomically stores `swap` in the element if it equals `compare`, and resolves with the old
   * value: MPI_Compare_and_swap.
   */
  compareSwap(
    compare: bigint | number,
    swap: bigint | number,
    options: AtomicOptions,
  ): Promise<bigint> {
    return this.atomic('compareSwap', options, (endpoint, result, remote) =>
      endpoint.compareSwap(result, remote, compare, swap),
    );
  }

  /**
   * A collective: MPI_Win_fence. It resolves when every operation that any rank called before its
   * own fence has taken effect.
   */
  fence(options: WaitOptions = {}): Promise<void> {
    if (this.closing !== undefined) return rejectedCall(closed());
    return this.communicator.collect(Collective.fence, options, WAIT_OPTIONS, () => {
      // A getter in the options may have closed the window.
      if (this.closing !== undefined) throw closed();
      return this.prepareFence();
    });
  }

  /** A collective: MPI_Win_free. It is a last fence, after which no rank can reach the memory. */
  close(options: WaitOptions = {}): Promise<void> {
    return limitClose('close', options, this.job.onUnhandled, () => this.end());
  }

  /** Closes, with the same limit of 10 s as the disposal of a communicator. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close(DISPOSAL_LIMITS);
  }

  private end(): Promise<void> {
    if (this.closing !== undefined) return this.closing;
    const free = (): void => {
      this.own.close(this.job.peers.values());
      this.isFreed = true;
    };
    const { job } = this;
    // A job that has failed or is finalizing runs no collectives, so there is no last fence. Free
    // the memory when the job has ended, which also stops remote access.
    if (job.closedReason !== undefined) return (this.closing = job.finalize().then(free, free));
    this.communicator.windows.delete(this);
    return (this.closing = this.communicator.collect(Collective.closeWindow, {}, [], () => {
      const fence = this.prepareFence();
      return function* (group) {
        yield* fence(group);
        free();
      };
    }));
  }

  /**
   * Flushes the operations called so far, and returns the steps of the fence that waits for them.
   */
  private prepareFence(): Steps<void> {
    const flushed = Promise.all([...this.connections].map((connection) => connection.flush()));
    this.connections.clear();
    const { own } = this;
    return function* (group) {
      yield* awaitPromise(flushed);
      yield* barrier(group);
      own.sync();
    };
  }

  /** Checks the state and the options, starts an operation, and applies `timeout` and `signal`. */
  private call<R, Options extends WaitOptions>(
    name: string,
    options: Options,
    known: readonly (keyof Options & string)[],
    start: (options: Options) => Promise<R>,
  ): Promise<R> {
    try {
      this.communicator.checkOpen();
      const read = readOptions(name, options, known);
      if (this.closing !== undefined) throw closed();
      const limits = limitsOf(read);
      this.communicator.checkReady(name, limits);
      if (limits === undefined) return start(read);
      return limitWait(name, start(read), limits, this.job.onUnhandled);
    } catch (error) {
      return rejectedCall(error);
    }
  }

  private atomic(
    name: string,
    options: AtomicOptions,
    post: (endpoint: Endpoint, result: Segment, remote: RemoteSegment) => Promise<AtomicCompletion>,
  ): Promise<bigint> {
    return this.call(name, options, ATOMIC, (read) => {
      const type = typeOf(this.own.data);
      if (!holdsBigInts(type)) {
        const message = `${name} needs a window of BigInt64Array or BigUint64Array, not ${nameOf(type)}`;
        throw new DatError('DAT_INVALID_PARAMETER', message);
      }
      const [target, remote] = this.remoteRange('at', read.at, read, 1);
      return this.run(target, async (endpoint, bounceBuffer) => {
        const { value } = await post(endpoint, bounceBuffer.slice(0, ATOMIC_SIZE), remote);
        return type === Type.bigInt64 ? BigInt.asIntN(64, value) : value;
      });
    });
  }

  private arrayOf(data: unknown): TypedArray {
    const type = typeOf(this.own.data);
    if (isTypedArray(data) && isCompatible(type, data)) return checkView('data', data);
    const element = holdsBigInts(type) ? 'bigint' : 'number';
    if (typeof data !== element)
      throw invalidParameter('data', `a ${nameOf(type)} or a ${element}`, data);
    return allocate(type, this.own.data.BYTES_PER_ELEMENT).fill(data as never);
  }

  /**
   * Checks a range of elements in a rank's part, and returns it. With no `length` it runs to the
   * end.
   */
  private remoteRange(
    name: string,
    rank: unknown,
    options: { readonly offset?: number },
    length: number | undefined,
  ): [Target, RemoteSegment] {
    const target = this.targets[checkRank(name, rank, this.targets.length)];
    const size = this.own.data.BYTES_PER_ELEMENT;
    const end = Math.floor(target.memory.length / size);
    const whose = `in the ${end} elements of rank ${String(rank)}`;
    const offset =
      'offset' in options ? checkInteger(`offset, ${whose},`, options.offset, 0, end) : 0;
    const most = Math.min(end - offset, MAX_LENGTH / size);
    const count = checkInteger(
      `The length, from ${offset} ${whose},`,
      length ?? end - offset,
      0,
      most,
    );
    return [target, target.memory.slice(offset * size, count * size)];
  }

  private run<R>({ worldRank, listener }: Target, task: Task<R>): Promise<R> {
    const connection = this.job.rma.connectionTo(worldRank, listener);
    this.connections.add(connection);
    return connection.run(task);
  }

  /**
   * Calls `transfer` with a local segment for an array: part of the window's own region if the
   * array lies in it, the bounce buffer if the array is short, and otherwise a temporary
   * registration. The role `'result'` is a destination that `get` has allocated.
   */
  private async withSegment(
    given: TypedArray,
    length: number,
    bounceBuffer: Segment,
    role: 'source' | 'sink' | 'result',
    transfer: (local: Segment) => Promise<unknown>,
  ): Promise<void> {
    // The array may have been detached while the operation was queued.
    if (hasLostMemory(given, length)) throw lostMemory();
    const array = startOf(given, length);
    const isSource = role === 'source';
    const inWindow = this.own.segmentOf(array);
    if (inWindow !== undefined) await this.transferInPlace(array, inWindow, transfer);
    else if (array.byteLength <= BOUNCE_BUFFER_SIZE) {
      const local = bounceBuffer.slice(0, array.byteLength);
      if (isSource) local.bytes.set(bytesOf(array));
      await transfer(local);
      if (isSource) return;
      if (hasLostMemory(array, length)) throw lostMemory();
      bytesOf(array).set(local.bytes);
    } else if (role === 'result') {
      // `registerPrivate` leaves the buffer transferable. That is safe for a result, which the
      // application has not seen yet and so cannot detach during the read.
      const region = bounceBuffer.region.zone.registerPrivate(bytesOf(array));
      await this.transferInPlace(array, region.segment(), transfer).finally(() => region.close());
    } else {
      const { registrations, zone } = this.job.rma;
      const local = acquireSegment(registrations, zone, array, isSource);
      await this.transferInPlace(array, local.segment, transfer).finally(() => local.release());
    }
  }

  /**
   * Transfers straight from or into a registered array. It checks the array afterwards, since some
   * versions of Node can detach even a registered buffer.
   */
  private async transferInPlace(
    array: TypedArray,
    local: Segment,
    transfer: (local: Segment) => Promise<unknown>,
  ): Promise<void> {
    try {
      await transfer(local);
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

const holdsBigInts = (type: Type): boolean => type === Type.bigInt64 || type === Type.bigUint64;

const closed = (): DatError => invalidState('The window has been closed');
