import { inspect, type InspectOptions } from 'node:util';
import { DatError, type WaitOptions } from '../../../dat/index.js';
import type { Coroutine } from '../../../runtime/coroutine.js';
import { engine } from '../../../runtime/engine.js';
import { handled, WAIT_OPTIONS } from '../../../runtime/pending.js';
import {
  checkBoolean,
  checkInteger,
  checkUint64,
  invalidState,
  readOptions,
} from '../../../support/arguments.js';
import { printState } from '../../../support/print-state.js';
import { checkRank } from '../arguments.js';
import { Collective, type Steps } from '../collectives/group.js';
import { barrier } from '../collectives/patterns.js';
import type { Communicator, OpenWindow } from '../communicator.js';
import type { Job } from '../job.js';
import {
  DISPOSAL_LIMITS,
  limitWait,
  limitClose,
  limitsOf,
  rejectedCall,
  type Request,
} from '../requests.js';
import { isStrided, type Strided } from '../strided.js';
import {
  allocate,
  duplicate,
  elementSize,
  holdsBigInts,
  MAX_LENGTH,
  nameOf,
  Type,
  type TypedArray,
  typeOf,
} from '../values.js';
import { Area } from './access.js';
import { type Created, prepareCreation } from './creation.js';
import { elementsOf, readInto, Sink } from './local-data.js';
import { EXCLUSIVE, SHARED } from './lock.js';
import {
  type AccumulateOperator,
  type Alike,
  ATOMIC,
  type AtomicOptions,
  FETCH,
  type FetchAccumulateOptions,
  GET,
  type GetOptions,
  LOCK,
  type LockOptions,
  PUT,
  type PutOptions,
  type WindowOptions,
} from './options.js';
import type { Target } from './target.js';
import { Targets } from './targets.js';
import { checkOperator } from './update.js';
import { memoryBarrier, type Source, type WindowMemory } from './window-memory.js';

/** Elements in a rank's part. `at` and `size` are in bytes. */
interface Range {
  readonly target: Target;
  readonly at: number;
  readonly size: number;
}

/**
 * An array on each rank of a communicator, which the others reach by RDMA: MPI_Win. An operation
 * resolves when it has taken effect. One rank's accumulates and atomics on a target take effect in
 * call order, and any other operations that are in flight together in any order.
 */
export class Window<T extends TypedArray = TypedArray> {
  private readonly own: WindowMemory;
  private readonly type: Type;
  private readonly targets: Targets;
  private readonly entry: OpenWindow = {
    close: () => this.end(),
    prepareClose: () => this.prepareClose(),
  };
  private closing: Promise<void> | undefined = undefined;
  private isFreed = false;

  private constructor(
    private readonly job: Job,
    private readonly communicator: Communicator,
    { memory, accesses }: Created,
  ) {
    this.own = memory;
    this.type = typeOf(memory.data);
    this.targets = new Targets(accesses, communicator.rank);
    communicator.windows.add(this.entry);
    job.rma.active.add(this.targets);
    // A close of the communicator that was called meanwhile closes this window too.
    if (communicator.isClosed) this.closing = communicator.close();
  }

  /** @internal Checks the options, and returns the steps of `createWindow`. */
  static prepare(
    job: Job,
    communicator: Communicator,
    memory: Source,
    options: WindowOptions,
  ): Steps<Window | Promise<never>> {
    const create = prepareCreation(job, communicator.size, memory, options);
    return function* (group) {
      const created = yield* create(group);
      // The call's promise adopts this one. To throw would fail the job.
      if (created instanceof DatError) return handled(Promise.reject(created));
      return new Window(job, communicator, created);
    };
  }

  /** This rank's part. Memory that the window allocated is freed by `close`: copy what you need. */
  get data(): T {
    if (this.isFreed) throw closed();
    return this.own.data as T;
  }

  /**
   * Returns any rank's part of a window that was made with `shared: true`: MPI_Win_shared_query.
   * Order its loads and stores against other ranks' with `fence` or `lock`.
   */
  dataOf(rank: number): T {
    if (this.isFreed) throw closed();
    const { parts } = this.own;
    if (parts === undefined) throw invalidState('dataOf needs a window made with shared: true');
    return parts[checkRank('rank', rank, parts.length)] as T;
  }

  /**
   * Writes an array, a strided view or one element into a rank's part: MPI_Put and then
   * MPI_Win_flush. Do not change an array until this resolves.
   */
  put(data: Alike<T> | Strided<Alike<T>> | T[number], options: PutOptions): Promise<void> {
    return this.call('put', options, PUT, (read) => {
      const source = elementsOf(this.type, data);
      if (read.to === null) return engine.done();
      const { target, at, size } = this.rangeOf('to', read.to, read, source.length);
      if (size === 0) return engine.done();
      return target.run(target.access.write(at, source, source !== data)).promise;
    });
  }

  /** Reads from a rank's part: MPI_Get and then MPI_Win_flush. A strided `into` is also the result. */
  get<V extends Strided<Alike<T>>>(options: GetOptions<V> & { readonly into: V }): Promise<V>;
  get(options: GetOptions<Alike<T>>): Promise<T>;
  get(options: GetOptions<unknown>): Promise<unknown> {
    return this.call('get', options, GET, (read) => {
      const { type } = this;
      const into = readInto(read.into);
      const isAtomic = checkBoolean('atomic', read.atomic ?? false);
      if (read.from === null) return this.nothingFor(into);
      const length = 'length' in read ? (read.length ?? NaN) : into?.length;
      const { target, at, size } = this.rangeOf('from', read.from, read, length);
      const sink = new Sink(type, size, into, !isAtomic);
      if (size === 0) return engine.ready(sink.finish());
      const steps = isAtomic
        ? target.update({ operator: 'no-op', type, at, size, operand: undefined, old: sink.array })
        : target.access.read(Area.data, at, sink.array, sink.isPrivate);
      return target.run(andThen(steps, () => sink.finish())).promise;
    });
  }

  /**
   * Combines `data` into a rank's part, atomically for each element: MPI_Accumulate and then
   * MPI_Win_flush. The call copies `data`.
   */
  accumulate(
    data: Alike<T> | Strided<Alike<T>> | T[number],
    operator: AccumulateOperator,
    options: PutOptions,
  ): Promise<void> {
    return this.call('accumulate', options, PUT, (read) => {
      const { type } = this;
      const elements = elementsOf(type, data);
      checkOperator(operator, type);
      if (read.to === null) return engine.done();
      const { target, at, size } = this.rangeOf('to', read.to, read, elements.length);
      if (size === 0) return engine.done();
      const operand = elements === data ? duplicate(elements) : elements;
      return target.run(target.update({ operator, type, at, size, operand, old: undefined }))
        .promise;
    });
  }

  /**
   * Like `accumulate`, and resolves with what was there before: MPI_Get_accumulate or, for one
   * element, MPI_Fetch_and_op.
   */
  fetchAccumulate(
    data: T[number],
    operator: AccumulateOperator,
    options: PutOptions & { readonly to: number },
  ): Promise<T[number]>;
  fetchAccumulate<V extends Strided<Alike<T>>>(
    data: Alike<T> | Strided<Alike<T>>,
    operator: AccumulateOperator,
    options: FetchAccumulateOptions<V> & { readonly into: V },
  ): Promise<V>;
  fetchAccumulate(
    data: Alike<T> | Strided<Alike<T>>,
    operator: AccumulateOperator,
    options: FetchAccumulateOptions<Alike<T>>,
  ): Promise<T>;
  fetchAccumulate(
    data: unknown,
    operator: AccumulateOperator,
    options: FetchAccumulateOptions<unknown>,
  ): Promise<unknown> {
    const isElement = typeof data !== 'object';
    return this.call('fetchAccumulate', options, isElement ? PUT : FETCH, (read) => {
      const { type } = this;
      const elements = elementsOf(type, data);
      checkOperator(operator, type);
      const into = readInto(read.into);
      if (read.to === null && !isElement) return this.nothingFor(into);
      const { target, at, size } = this.rangeOf('to', read.to, read, elements.length);
      const sink = new Sink(type, size, into, false);
      if (size === 0) return engine.ready(sink.finish());
      const operand = elements === data ? duplicate(elements) : elements;
      const steps = target.update({ operator, type, at, size, operand, old: sink.array });
      return target.run(andThen(steps, () => (isElement ? sink.array[0] : sink.finish()))).promise;
    });
  }

  /**
   * Atomically adds to one element of a window of 64-bit integers, and resolves with the old value:
   * MPI_Fetch_and_op with MPI_SUM.
   */
  fetchAdd(add: bigint | number, options: AtomicOptions): Promise<bigint> {
    return this.atomic('fetchAdd', options, () => [checkUint64('The value to add', add)]);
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
    return this.atomic('compareSwap', options, () => [
      checkUint64('The value to swap in', swap),
      checkUint64('The value to compare', compare),
    ]);
  }

  /**
   * Resolves when this rank holds the lock on a rank's part: MPI_Win_lock. The lock excludes only
   * other locks. After a timeout or an abort it is not held. With `null` the call does nothing.
   */
  lock(rank: number | null, options: LockOptions = {}): Promise<void> {
    let request: Request | undefined;
    const start = (read: LockOptions): Promise<void> => {
      const mode = checkBoolean('shared', read.shared ?? false) ? SHARED : EXCLUSIVE;
      if (rank === null) return engine.done();
      const target = this.targetAt('rank', rank);
      if (target.lockState !== 'free') {
        const state = target.lockState === 'held' ? 'holds' : 'waits for';
        throw invalidState(`This rank already ${state} the lock on rank ${rank}`);
      }
      return (request = target.acquire(mode)).promise;
    };
    return this.call('lock', options, LOCK, start, () => request);
  }

  /**
   * Waits for the operations that this rank has called on that rank's part, and then releases its
   * lock: MPI_Win_unlock.
   */
  unlock(rank: number | null, options: WaitOptions = {}): Promise<void> {
    return this.call('unlock', options, WAIT_OPTIONS, () => {
      if (rank === null) return engine.done();
      const target = this.targetAt('rank', rank);
      if (target.lockState !== 'held') {
        const advice = target.lockState === 'awaited' ? ' yet; await lock() first' : '';
        throw invalidState(`This rank does not hold the lock on rank ${rank}${advice}`);
      }
      return target.release().promise;
    });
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

  /**
   * A collective: MPI_Win_free. It is a last fence, after which no rank can reach the memory. It is
   * refused while this rank holds a lock or waits for one.
   */
  close(options: WaitOptions = {}): Promise<void> {
    return limitClose('close', options, this.job.onUnhandled, () => {
      const rank = this.targets.lockedRank;
      if (rank === undefined) return this.end();
      throw invalidState(`This rank has locked rank ${rank}; unlock it before closing the window`);
    });
  }

  /**
   * Releases this rank's locks and closes, with the same limit of 10 s as the disposal of a
   * communicator.
   */
  [Symbol.asyncDispose](): Promise<void> {
    return limitClose('close', DISPOSAL_LIMITS, this.job.onUnhandled, () => this.end());
  }

  /** @internal It shows no element, since the memory may have been freed. */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const length = this.isFreed ? 0 : this.own.data.length;
    const isOpen = this.closing === undefined && this.job.closedReason === undefined;
    return printState(this, { type: nameOf(this.type), length, isOpen }, options);
  }

  private end(): Promise<void> {
    if (this.closing !== undefined) return this.closing;
    const { job } = this;
    const free = (): void => this.free();
    // A job that has failed or is finalizing runs no collectives, so there is no last fence. Free
    // the memory when the job has ended, which also stops remote access.
    if (job.closedReason !== undefined) return (this.closing = job.finalize().then(free, free));
    const prepare = (): Steps<void> => this.prepareClose();
    return (this.closing = this.communicator.collect(Collective.closeWindow, {}, [], prepare));
  }

  private prepareClose(): Steps<void> {
    this.communicator.windows.delete(this.entry);
    this.targets.dropLocks(closed());
    const fence = this.prepareFence();
    return (group) => andThen(fence(group), () => this.free());
  }

  /** Frees the memory once the sends and receives that use it have settled, since that wipes it. */
  private free(): void {
    const { job, own } = this;
    this.isFreed = true;
    job.rma.active.delete(this.targets);
    const users = [...job.peers.values()].flatMap((peer) => peer.callsUsing(own.data.buffer));
    if (users.length === 0) own.free();
    else void Promise.allSettled(users).then(() => own.free());
  }

  /** Returns the steps of a fence that waits for the operations called so far. */
  private prepareFence(): Steps<void> {
    const flushed = this.targets.flush();
    return function* (group) {
      yield* flushed;
      memoryBarrier();
      yield* barrier(group);
      memoryBarrier();
    };
  }

  /**
   * Checks the state and the options, starts an operation, and applies `timeout` and `signal`.
   * `requestOf` is for an operation that can be cancelled.
   */
  private call<R, Options extends WaitOptions>(
    name: string,
    options: Options,
    known: readonly (keyof Options & string)[],
    start: (options: Options) => Promise<R>,
    requestOf?: () => Request | undefined,
  ): Promise<R> {
    try {
      this.communicator.checkOpen();
      const read = readOptions(name, options, known);
      const limits = limitsOf(read);
      this.communicator.checkReady(name, limits);
      if (this.closing !== undefined) throw closed();
      if (limits === undefined) return start(read);
      return limitWait(name, start(read), limits, this.job.onUnhandled, requestOf?.());
    } catch (error) {
      return rejectedCall(error);
    }
  }

  private atomic(
    name: string,
    options: AtomicOptions,
    checkValues: () => [operand: bigint, compare?: bigint],
  ): Promise<bigint> {
    return this.call(name, options, ATOMIC, (read) => {
      const { type } = this;
      if (!holdsBigInts(type)) {
        const message = `${name} needs a window of BigInt64Array or BigUint64Array, not ${nameOf(type)}`;
        throw new DatError('DAT_INVALID_PARAMETER', message);
      }
      const { target, at } = this.rangeOf('at', read.at, read, 1);
      const [operand, compare] = checkValues();
      const signed = ([old]: bigint[]): bigint =>
        type === Type.bigInt64 ? BigInt.asIntN(64, old) : old;
      return target.run(andThen(target.atomic(at, operand, compare), signed)).promise;
    });
  }

  /** The result of a read from MPI_PROC_NULL. */
  private nothingFor(into: unknown): Promise<unknown> {
    return engine.ready(isStrided(into) ? into : allocate(this.type, 0));
  }

  private targetAt(name: string, rank: unknown): Target {
    return this.targets.at(checkRank(name, rank, this.targets.length));
  }

  /** Checks a range of elements in a rank's part. With no `length` it runs to the end. */
  private rangeOf(
    name: string,
    rank: unknown,
    options: { readonly offset?: number },
    length: number | undefined,
  ): Range {
    const target = this.targetAt(name, rank);
    const unit = elementSize(this.type);
    const end = target.access.size / unit;
    const whose = `in the ${end} elements of rank ${String(rank)}`;
    const offset =
      'offset' in options ? checkInteger(`offset, ${whose},`, options.offset, 0, end) : 0;
    const most = Math.min(end - offset, MAX_LENGTH / unit);
    const count = checkInteger(
      `The length, from ${offset} ${whose},`,
      length ?? end - offset,
      0,
      most,
    );
    return { target, at: offset * unit, size: count * unit };
  }
}

function* andThen<T, R>(steps: Coroutine<T>, finish: (result: T) => R): Coroutine<R> {
  return finish(yield* steps);
}

const closed = (): DatError => invalidState('The window has been closed');
