/** The collectives that move and combine data. */
import type { WaitOptions } from '../../dat/index.js';
import { WAIT_OPTIONS } from '../../runtime/pending.js';
import { readOptions } from '../../support/arguments.js';
import { checkRank, nameCheck } from './arguments.js';
import { allToAll, evenAllToAll, suitsEvenAllToAll } from './collectives/all-to-all.js';
import { blockOf } from './collectives/blocks.js';
import { Collective, Group, type Steps } from './collectives/group.js';
import type { BuiltInOperator } from './collectives/kernels.js';
import type { Located } from './collectives/locations.js';
import { allGather, broadcast, gather, scatter } from './collectives/movement.js';
import { contributionsOf, prepareContribution, prepareReduction } from './collectives/operands.js';
import { checkArrayOrView, hasCuts, ownBlockOf, sharesOf, targetsOf } from './collectives/parts.js';
import { barrier } from './collectives/patterns.js';
import { allReduce, exclusiveScan, reduce, reduceScatter, scan } from './collectives/reductions.js';
import { UserBuffers } from './collectives/user-buffers.js';
import { lostMemory } from './errors.js';
import type { Job } from './job.js';
import type { MatchTable } from './match-table.js';
import { Messenger } from './messenger.js';
import type { Member } from './port.js';
import { limitWait, limitsOf, rejectedCall } from './requests.js';
import type { Strided } from './strided.js';
import type { TypedArray } from './values.js';

/** `Other` is what a call takes as `into` besides a typed array. */
export interface IntoOptions<T = unknown, Other = never> extends WaitOptions {
  /**
   * The array for the result; the values of several ranks are concatenated. It may be the input, or
   * overlap it. With a strided view, the call resolves with a contiguous copy of what it wrote.
   */
  readonly into?: (T & TypedArray) | Other;
}

export interface RootOptions<T = unknown, Other = never> extends IntoOptions<T, Other> {
  /** The root's rank, which must be the same on every rank; 0 by default. */
  readonly root?: number;
}

/** Cuts an array into a part for each rank, as in MPI's calls whose names end in v. */
export interface PartOptions {
  /** How many elements each rank's part has. */
  readonly counts?: ArrayLike<number>;
  /** The index at which each rank's part starts. By default they follow each other from 0. */
  readonly displacements?: ArrayLike<number>;
}

/** `counts` and `displacements` cut the data. */
export interface AllToAllOptions<T = unknown>
  extends IntoOptions<T, Strided | readonly (TypedArray | Strided)[]>, PartOptions {
  /** Like `counts`, for `into`. */
  readonly receiveCounts?: ArrayLike<number>;
  /** Like `displacements`, for `into`. */
  readonly receiveDisplacements?: ArrayLike<number>;
}

/** Widens a literal type, since a sum of values of the type `1` is any `number`. */
export type Widened<T> = T extends number ? number : T extends bigint ? bigint : T;

/**
 * MPI_Op. A function must be associative. It is called with the elements of typed arrays, or else
 * with the whole values, and the operand from the lower ranks is on the left. 'min-location' and
 * 'max-location' take `{ value, location }`, and of equal values keep the lowest location.
 */
export type Operator<T> = [T] extends [TypedArray]
  ? BuiltInOperator | ((left: T[number], right: T[number]) => T[number])
  : | BuiltInOperator
    | ([T] extends [Located] ? 'min-location' | 'max-location' : never)
    | ((left: Widened<T>, right: Widened<T>) => Widened<T>);

/** The steps of a collective, or what returns them, and may change state, once the call is accepted. */
export type Prepared = Steps<unknown> | { accept(): Steps<unknown> };

export const INTO = ['into', ...WAIT_OPTIONS] as const;
const ROOT = ['root', ...INTO] as const;
const PARTS = [...INTO, 'counts', 'displacements'] as const;
const ROOT_PARTS = ['root', ...PARTS] as const;
const COUNTS = [...INTO, 'counts'] as const;
const RECEIVE_PARTS = ['receiveCounts', 'receiveDisplacements'] as const;
const ALL_TO_ALL = [...PARTS, ...RECEIVE_PARTS] as const;
export const NO_OPTIONS = Object.freeze({});

/**
 * The collectives of a `Communicator` that move and combine data. Wherever they take a typed array,
 * they also take a strided view.
 */
export abstract class Collectives extends Messenger {
  /** @internal */
  protected readonly group: Group;

  /** @internal */
  constructor(job: Job, members: readonly Member[], rank: number) {
    super(job, members, rank);
    const matchTable = job.matchTables.get(members[rank].context + 1) as MatchTable;
    this.group = new Group(job, members, rank, matchTable);
    job.groups.add(this.group);
  }

  /** Resolves when every rank has called it: MPI_Barrier. */
  barrier(options: WaitOptions = NO_OPTIONS): Promise<void> {
    return this.collect(Collective.barrier, options, WAIT_OPTIONS, prepareBarrier);
  }

  /**
   * Resolves on every rank with the root's `data`: MPI_Bcast. The other ranks' `data` is ignored.
   */
  broadcast<T = undefined>(
    data: undefined,
    options?: RootOptions<T, Strided<T & TypedArray>>,
  ): Promise<Widened<T>>;
  broadcast<T extends TypedArray>(
    data: Strided<T> | undefined,
    options?: RootOptions<T, Strided<T>>,
  ): Promise<T>;
  broadcast<T>(
    // eslint-disable-next-line @typescript-eslint/unified-signatures -- The first keeps a bare `undefined` from being taken for a view.
    data: T | undefined,
    options?: RootOptions<T, Strided<T & TypedArray>>,
  ): Promise<Widened<T>>;
  broadcast(data: unknown, options: RootOptions<unknown, unknown> = NO_OPTIONS): Promise<unknown> {
    return this.collect(Collective.broadcast, options, ROOT, (read, buffers) => {
      const root = this.rootOf(read);
      const into = buffers.addInto(read.into);
      const own = this.rank === root ? blockOf(buffers.addData(data)) : undefined;
      return (group) => broadcast(group, own, root, into);
    });
  }

  /** Combines the `data` of all the ranks: MPI_Reduce. Only the root gets the result. */
  reduce<T>(
    data: T | Strided<T & TypedArray>,
    operator: Operator<NoInfer<T>>,
    options: RootOptions<unknown, Strided | NoInfer<T & Located>> = NO_OPTIONS,
  ): Promise<Widened<T> | undefined> {
    return this.collect(Collective.reduce, options, ROOT, (read, buffers) => {
      const root = this.rootOf(read);
      const prepare = this.rank === root ? prepareReduction : prepareContribution;
      const reduction = prepare(data, operator, read.into, buffers);
      return (group) => reduce(group, reduction, root);
    });
  }

  /** Like `reduce`, but every rank gets the result, identical to the last bit: MPI_Allreduce. */
  allReduce<T>(
    data: T | Strided<T & TypedArray>,
    operator: Operator<NoInfer<T>>,
    options: IntoOptions<unknown, Strided | NoInfer<T & Located>> = NO_OPTIONS,
  ): Promise<Widened<T>> {
    return this.collect(Collective.allReduce, options, INTO, (read, buffers) => {
      const reduction = prepareReduction(data, operator, read.into, buffers);
      return (group) => allReduce(group, reduction);
    });
  }

  /**
   * Combines the `data` of all the ranks, and resolves with this rank's share of the result. The
   * shares of an array are equal, as in MPI_Reduce_scatter_block, or have the lengths in `counts`,
   * as in MPI_Reduce_scatter. A list has an entry for each rank's share.
   */
  reduceScatter<T extends TypedArray | Extract<Located, { value: TypedArray }>>(
    data: T | Strided<T & TypedArray>,
    operator: Operator<NoInfer<T>>,
    options?: IntoOptions<unknown, Strided | NoInfer<T & Located>> & Pick<PartOptions, 'counts'>,
  ): Promise<T>;
  reduceScatter<T>(
    data: readonly (T | Strided<T & TypedArray>)[],
    operator: Operator<NoInfer<T>>,
    options?: IntoOptions<unknown, Strided | NoInfer<T & Located>>,
  ): Promise<Widened<T>>;
  reduceScatter(
    data: unknown,
    operator: unknown,
    options: IntoOptions<unknown, unknown> & PartOptions = NO_OPTIONS,
  ): Promise<unknown> {
    return this.collect(Collective.reduceScatter, options, COUNTS, (read, buffers) => {
      const shares = contributionsOf(data, operator, read.counts, this.size, buffers).map(
        (share, rank) =>
          prepareReduction(share, operator, rank === this.rank ? read.into : undefined, buffers),
      );
      return (group) => reduceScatter(group, shares);
    });
  }

  /** Combines this rank's `data` with that of all the lower ranks: MPI_Scan. */
  scan<T>(
    data: T | Strided<T & TypedArray>,
    operator: Operator<NoInfer<T>>,
    options: IntoOptions<unknown, Strided | NoInfer<T & Located>> = NO_OPTIONS,
  ): Promise<Widened<T>> {
    return this.collect(Collective.scan, options, INTO, (read, buffers) => {
      const reduction = prepareReduction(data, operator, read.into, buffers);
      return (group) => scan(group, reduction);
    });
  }

  /**
   * Combines the `data` of the lower ranks alone: MPI_Exscan. Rank 0 gets `undefined`, and its
   * `into` is left as it was.
   */
  exclusiveScan<T>(
    data: T | Strided<T & TypedArray>,
    operator: Operator<NoInfer<T>>,
    options: IntoOptions<unknown, Strided | NoInfer<T & Located>> = NO_OPTIONS,
  ): Promise<Widened<T> | undefined> {
    return this.collect(Collective.exclusiveScan, options, INTO, (read, buffers) => {
      const reduction = prepareReduction(data, operator, read.into, buffers);
      return (group) => exclusiveScan(group, reduction);
    });
  }

  /**
   * Collects each rank's `data` at the root, in rank order: MPI_Gatherv. Lengths may differ. `into`
   * may be a list by rank, or be cut by `counts` and `displacements`; each part must then be filled.
   */
  gather<T>(
    data: T | Strided<T & TypedArray>,
    options: RootOptions<unknown, Strided | readonly (TypedArray | Strided)[]> &
      PartOptions = NO_OPTIONS,
  ): Promise<Widened<T>[] | undefined> {
    return this.collect(Collective.gather, options, ROOT_PARTS, (read, buffers) => {
      const { rank, size } = this;
      const root = this.rootOf(read);
      const into = rank === root ? targetsOf(read.into, read, size, buffers) : undefined;
      if (rank !== root && read.into !== undefined && !Array.isArray(read.into)) {
        checkArrayOrView('into', read.into);
      }
      const own = ownBlockOf(buffers.addData(data), rank, into);
      return (group) => gather(group, own, root, into);
    });
  }

  /** Like `gather`, but every rank gets the result: MPI_Allgatherv. */
  allGather<T>(
    data: T | Strided<T & TypedArray>,
    options: IntoOptions<unknown, Strided | readonly (TypedArray | Strided)[]> &
      PartOptions = NO_OPTIONS,
  ): Promise<Widened<T>[]> {
    return this.collect(Collective.allGather, options, PARTS, (read, buffers) => {
      const into = targetsOf(read.into, read, this.size, buffers);
      const own = ownBlockOf(buffers.addData(data), this.rank, into);
      return (group) => allGather(group, own, into);
    });
  }

  /**
   * Resolves with this rank's entry of the root's list, or with its part of the root's typed array.
   * The parts are equal, as in MPI_Scatter, or are cut by `counts` and `displacements`, as in
   * MPI_Scatterv.
   */
  scatter<T extends TypedArray>(
    data: T | Strided<T> | undefined,
    options?: RootOptions<T, Strided<T>> & PartOptions,
  ): Promise<T>;
  scatter<T>(
    data: readonly (T | Strided<T & TypedArray>)[] | undefined,
    options?: RootOptions<unknown, Strided>,
  ): Promise<T>;
  scatter(
    data: unknown,
    options: RootOptions<unknown, unknown> & PartOptions = NO_OPTIONS,
  ): Promise<unknown> {
    return this.collect(Collective.scatter, options, ROOT_PARTS, (read, buffers) => {
      const root = this.rootOf(read);
      const into = buffers.addInto(read.into);
      const shares =
        this.rank === root ? sharesOf(buffers.addData(data), read, this.size, buffers) : undefined;
      const all = shares?.map((share) => blockOf(share, into));
      return (group) => scatter(group, all, root, into);
    });
  }

  /**
   * Every rank scatters its `data`, and gets a list by rank of what was sent to it: MPI_Alltoall,
   * MPI_Alltoallv and, with lists of strided views, MPI_Alltoallw. Lengths may differ.
   */
  allToAll<T extends TypedArray>(data: T | Strided<T>, options?: AllToAllOptions<T>): Promise<T[]>;
  allToAll<T>(
    data: readonly (T | Strided<T & TypedArray>)[],
    options?: Omit<AllToAllOptions, keyof PartOptions>,
  ): Promise<T[]>;
  allToAll(data: unknown, options: AllToAllOptions = NO_OPTIONS): Promise<unknown[]> {
    return this.collect(Collective.allToAll, options, ALL_TO_ALL, (read, buffers) => {
      const { rank, size } = this;
      const cuts = { counts: read.receiveCounts, displacements: read.receiveDisplacements };
      const into = targetsOf(read.into, cuts, size, buffers, RECEIVE_PARTS);
      const input = buffers.addData(data);
      if (!hasCuts(read) && suitsEvenAllToAll(input, into, size)) {
        return (group) => evenAllToAll(group, input, into as TypedArray);
      }
      const outgoing = sharesOf(input, read, size, buffers).map((share, to) =>
        to === rank ? ownBlockOf(share, rank, into) : blockOf(share, into),
      );
      return (group) => allToAll(group, outgoing, into);
    });
  }

  /**
   * @internal Runs a collective. `prepare` checks the arguments before any communication, so a call
   * that is refused has no effect. It gets a plain copy of the options, and adds the caller's
   * arrays to `buffers`.
   */
  collect<T, Options extends WaitOptions>(
    collective: Collective,
    options: Options,
    known: readonly (keyof Options & string)[],
    prepare: (options: Options, buffers: UserBuffers) => Prepared,
  ): Promise<T> {
    try {
      this.checkOpen();
      const name = Group.nameOf(collective);
      const read = options === NO_OPTIONS ? options : copyOptions(name, options, known);
      const limits = limitsOf(read);
      this.checkReady(name, limits);
      const buffers = new UserBuffers();
      const prepared = prepare(read, buffers);
      // Check again: serialising ran the value's getters, which may have closed the communicator or
      // fired the signal.
      this.checkReady(name, limits);
      if (buffers.hasLostMemory) throw lostMemory();
      const steps = (typeof prepared === 'function' ? prepared : prepared.accept()) as Steps<T>;
      const outcome = this.group.run(collective, steps, buffers);
      return limits === undefined
        ? outcome
        : limitWait(name, outcome, limits, this.job.onUnhandled);
    } catch (error) {
      return rejectedCall(error);
    }
  }

  private rootOf(options: RootOptions<unknown, unknown>): number {
    return 'root' in options ? checkRank('root', options.root, this.size) : 0;
  }
}

const checkIntoNames = nameCheck(INTO);
const checkAllToAllNames = nameCheck(ALL_TO_ALL);

/** `readOptions`, with a quick way for the short collectives: it looks up each name as a variable. */
function copyOptions<T extends WaitOptions>(
  call: string,
  options: T,
  known: readonly (keyof T & string)[],
): T {
  if (known === (ALL_TO_ALL as readonly string[])) return copyAllToAllOptions(call, options) as T;
  if (known !== (INTO as readonly string[])) return readOptions(call, options, known);
  checkIntoNames(call, options);
  const { into, timeout, signal } = options as IntoOptions;
  return { into, timeout, signal } as WaitOptions as T;
}

function copyAllToAllOptions(call: string, options: AllToAllOptions): AllToAllOptions {
  checkAllToAllNames(call, options);
  const { into, timeout, signal, counts, displacements, receiveCounts, receiveDisplacements } =
    options;
  return { into, timeout, signal, counts, displacements, receiveCounts, receiveDisplacements };
}

const prepareBarrier = (): Steps<unknown> => barrier;
