import {
  type AtomicCompletion,
  DatError,
  type Endpoint,
  type RemoteSegment,
  type Segment,
  type WaitOptions,
} from '../../../dat/index.js';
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
import { checkRank, immediate, limit, limitEnd, limitsOf, refusal } from '../arguments.js';
import { Collective, type Group } from '../collectives/group.js';
import { allGather } from '../collectives/movement.js';
import { barrier } from '../collectives/patterns.js';
import { pieceOf } from '../collectives/pieces.js';
import type { Communicator } from '../communicator.js';
import { lostMemory } from '../errors.js';
import type { Job } from '../job.js';
import {
  allocate,
  checkInto,
  hasLost,
  isTypedArray,
  MAX_LENGTH,
  misfit,
  nameOf,
  startOf,
  suits,
  Type,
  type TypedArray,
  typeOf,
} from '../values.js';
import { Exposure, type Source, type Target } from './exposure.js';
import { type Lane, SLOT_SIZE, type Task } from './lane.js';

export interface PutOptions extends WaitOptions {
  /** `null` is nobody: the call does nothing. */
  readonly to: number | null;
  /** The first element in that rank's part of the window; 0 by default. */
  readonly offset?: number;
}

export interface GetOptions<T = TypedArray> extends WaitOptions {
  /** `null` is nobody: the result is empty. */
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

/** An array of the same elements, over any kind of buffer. */
export type Alike<T extends TypedArray> = Extract<TypedArray, Pick<T, typeof Symbol.toStringTag>>;

const PUT = ['to', 'offset', ...WAIT_OPTIONS] as const;
const GET = ['from', 'offset', 'length', 'into', ...WAIT_OPTIONS] as const;
const ATOMIC = ['at', 'offset', ...WAIT_OPTIONS] as const;
const ATOMIC_SIZE = 8;

/**
 * An array on each rank of a communicator, which the others reach by RDMA: MPI_Win. An operation
 * resolves when it has taken effect. Those that are in flight together do so in any order.
 */
export class Window<T extends TypedArray = TypedArray> {
  private readonly lanes = new Set<Lane>();
  private closing: Promise<void> | undefined = undefined;
  private isFreed = false;

  private constructor(
    private readonly job: Job,
    private readonly communicator: Communicator,
    private readonly own: Exposure,
    private readonly targets: readonly Target[],
  ) {}

  /** @internal Opens this rank's memory, and gives the steps of the collective. */
  static prepare(
    job: Job,
    communicator: Communicator,
    memory: Source,
  ): (group: Group) => Promise<Window> {
    const own = new Exposure(job.oneSided, memory);
    return async (group) => {
      const cards = await allGather(group, pieceOf(own.card));
      const targets = cards.map((card, rank) => own.targetOf(card, group.members[rank].worldRank));
      const window = new Window(job, communicator, own, targets);
      communicator.windows.add(window);
      return window;
    };
  }

  /** This rank's part. Memory that the window made is gone after `close`: copy what you need. */
  get data(): T {
    if (this.isFreed) throw closed();
    return this.own.data as T;
  }

  /** Writes an array, or one element, into a rank's part. Leave it alone until this resolves. */
  put(data: Alike<T> | T[number], options: PutOptions): Promise<void> {
    return this.call('put', options, PUT, (read) => {
      const source = this.arrayOf(data);
      if (read.to === null) return immediate(undefined);
      const [target, remote] = this.reach('to', read.to, read, source.length);
      if (source.length === 0) return immediate(undefined);
      return this.run(target, async (endpoint, slot) => {
        await this.withSegment(source, remote.length, slot, 'source', (local) =>
          endpoint.write(local, remote),
        );
        // The answer to a read follows all the writes before it.
        if (!endpoint.attributes.placesOnCompletion) await endpoint.read(slot.slice(0, 1), remote);
      });
    });
  }

  /** Reads from a rank's part. */
  get(options: GetOptions<Alike<T>>): Promise<T> {
    return this.call('get', options, GET, (read) => {
      const type = typeOf(this.own.data);
      const into = checkInto(read.into);
      if (read.from === null) return immediate(allocate(type, 0) as T);
      const length = 'length' in read ? (read.length ?? NaN) : into?.length;
      const [target, remote] = this.reach('from', read.from, read, length);
      const problem = into && misfit(type, remote.length, into);
      if (problem !== undefined) throw problem;
      const sink = (into ? startOf(into, remote.length) : allocate(type, remote.length)) as T;
      if (sink.length === 0) return immediate(sink);
      return this.run(target, async (endpoint, slot) => {
        await this.withSegment(sink, remote.length, slot, into ? 'sink' : 'result', (local) =>
          endpoint.read(local, remote),
        );
        return startOf(sink, remote.length) as T;
      });
    });
  }

  /** Adds to one element of a window of 64-bit integers, atomically, and gives what it was. */
  fetchAdd(add: bigint | number, options: AtomicOptions): Promise<bigint> {
    return this.atomic('fetchAdd', options, (endpoint, result, remote) =>
      endpoint.fetchAdd(result, remote, add),
    );
  }

  /** Stores `swap` in the element if it equals `compare`, atomically, and gives what it was. */
  compareSwap(
    compare: bigint | number,
    swap: bigint | number,
    options: AtomicOptions,
  ): Promise<bigint> {
    return this.atomic('compareSwap', options, (endpoint, result, remote) =>
      endpoint.compareSwap(result, remote, compare, swap),
    );
  }

  /** A collective. It resolves when all that any rank called before its own fence has taken effect. */
  fence(options: WaitOptions = {}): Promise<void> {
    if (this.closing !== undefined) return refusal(closed());
    return this.communicator.collect(Collective.fence, options, WAIT_OPTIONS, () => {
      // A getter among the options may have closed it.
      if (this.closing !== undefined) throw closed();
      return this.settle();
    });
  }

  /** A collective: a last fence, after which the memory is closed to the other ranks. */
  close(options: WaitOptions = {}): Promise<void> {
    return limitEnd('close', options, this.job.onUnhandled, () => this.end());
  }

  private end(): Promise<void> {
    if (this.closing !== undefined) return this.closing;
    const free = (): void => {
      this.own.close(this.job.peers.values());
      this.isFreed = true;
    };
    const { job } = this;
    // Once the job is over no rank reaches the memory, so there is nobody to wait for.
    if (job.refusal !== undefined) return (this.closing = job.finalize().then(free, free));
    this.communicator.windows.delete(this);
    return (this.closing = this.communicator.collect(Collective.closeWindow, {}, [], () => {
      const settle = this.settle();
      return (group) => settle(group).then(free);
    }));
  }

  private settle(): (group: Group) => Promise<void> {
    const idle = Promise.all([...this.lanes].map((lane) => lane.idle()));
    this.lanes.clear();
    return async (group) => {
      await idle;
      await barrier(group);
      this.own.sync();
    };
  }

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
      return limit(name, start(read), limits, this.job.onUnhandled);
    } catch (error) {
      return refusal(error);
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
      const [target, remote] = this.reach('at', read.at, read, 1);
      return this.run(target, async (endpoint, slot) => {
        const { value } = await post(endpoint, slot.slice(0, ATOMIC_SIZE), remote);
        return type === Type.bigInt64 ? BigInt.asIntN(64, value) : value;
      });
    });
  }

  private arrayOf(data: unknown): TypedArray {
    const type = typeOf(this.own.data);
    if (isTypedArray(data) && suits(type, data)) return checkView('data', data);
    const element = holdsBigInts(type) ? 'bigint' : 'number';
    if (typeof data !== element)
      throw invalidParameter('data', `a ${nameOf(type)} or a ${element}`, data);
    return allocate(type, this.own.data.BYTES_PER_ELEMENT).fill(data as never);
  }

  /** Checks that a rank's part has these elements. With no `length`, they are all the rest. */
  private reach(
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

  private run<R>({ worldRank, door }: Target, task: Task<R>): Promise<R> {
    const lane = this.job.oneSided.laneTo(worldRank, door);
    this.lanes.add(lane);
    return lane.run(task);
  }

  /** Lets `move` reach an array: in the window itself, by way of the slot, or registered meanwhile. */
  private async withSegment(
    given: TypedArray,
    length: number,
    slot: Segment,
    role: 'source' | 'sink' | 'result',
    move: (local: Segment) => Promise<unknown>,
  ): Promise<void> {
    // The operation may have waited its turn.
    if (hasLost(given, length)) throw lostMemory();
    const array = startOf(given, length);
    const isSource = role === 'source';
    const inWindow = this.own.segmentOf(array);
    if (inWindow !== undefined) await this.moveInPlace(array, inWindow, move);
    else if (array.byteLength <= SLOT_SIZE) {
      const local = slot.slice(0, array.byteLength);
      if (isSource) local.bytes.set(bytesOf(array));
      await move(local);
      if (isSource) return;
      if (hasLost(array, length)) throw lostMemory();
      bytesOf(array).set(local.bytes);
    } else {
      const { zone } = slot.region;
      // Nobody has seen a result yet, so it can stay fit for transfer to a worker.
      const region =
        role === 'result'
          ? zone.registerPrivate(bytesOf(array))
          : zone.register(array, { readOnly: isSource });
      await this.moveInPlace(array, region.segment(), move).finally(() => region.close());
    }
  }

  /** Some versions of Node can detach even a registered buffer. */
  private async moveInPlace(
    array: TypedArray,
    local: Segment,
    move: (local: Segment) => Promise<unknown>,
  ): Promise<void> {
    try {
      await move(local);
    } catch (error) {
      // A failed operation has broken the connection, for which the target would get the blame.
      if (isGone(array) && (error as DatError).status !== undefined)
        this.job.failForLostMemory(error);
      throw error;
    }
    if (isGone(array)) throw lostMemory();
  }
}

const holdsBigInts = (type: Type): boolean => type === Type.bigInt64 || type === Type.bigUint64;

const closed = (): DatError => invalidState('The window has been closed');
