/** A communicator's collective calls. */
import type { WaitOptions } from '../../dat/index.js';
import { WAIT_OPTIONS } from '../../runtime/pending.js';
import { checkInteger, invalidState, readOptions } from '../../support/arguments.js';
import { checkRank, nameCheck } from './arguments.js';
import { blockOf, blocksOf } from './collectives/blocks.js';
import { Collective, Group, type Steps } from './collectives/group.js';
import type { OperatorName } from './collectives/kernels.js';
import { allGather, allToAll, broadcast, gather, scatter } from './collectives/movement.js';
import { reductionOf } from './collectives/operators.js';
import { barrier } from './collectives/patterns.js';
import { allReduce, reduce, scan } from './collectives/reductions.js';
import { split } from './collectives/split.js';
import { UserBuffers } from './collectives/user-buffers.js';
import { lostMemory } from './errors.js';
import type { Job } from './job.js';
import type { MatchTable } from './match-table.js';
import { Messenger } from './messenger.js';
import type { Member } from './port.js';
import { DISPOSAL_LIMITS, limitWait, limitClose, limitsOf, rejectedCall } from './requests.js';
import { checkInto, type TypedArray, type TypedArrayType } from './values.js';
import { sourceOf } from './windows/window-memory.js';
import { Window, WINDOW_OPTIONS, type WindowOptions } from './windows/window.js';

export interface IntoOptions<T = unknown> extends WaitOptions {
  /**
   * The array for the result; the values of several ranks are concatenated. It may be the input, or
   * overlap it.
   */
  readonly into?: T & TypedArray;
}

export interface RootOptions<T = unknown> extends IntoOptions<T> {
  /** The root's rank, which must be the same on every rank; 0 by default. */
  readonly root?: number;
}

export interface SplitOptions extends WaitOptions {
  /** Orders the ranks of the new communicator. Equal keys keep the order that they had. */
  readonly key?: number;
}

/** Widens a literal type, since a sum of values of the type `1` is any `number`. */
export type Widened<T> = T extends number ? number : T extends bigint ? bigint : T;

/**
 * MPI_Op. A function must be associative. It is called with the elements of typed arrays, or else
 * with the whole values, and the operand from the lower ranks is on the left.
 */
export type Operator<T> = [T] extends [TypedArray]
  ? OperatorName | ((left: T[number], right: T[number]) => T[number])
  : OperatorName | ((left: Widened<T>, right: Widened<T>) => Widened<T>);

const INTO = ['into', ...WAIT_OPTIONS] as const;
const ROOT = ['root', ...INTO] as const;
const NO_OPTIONS = Object.freeze({});

/**
 * A group of ranks with a message space of its own: MPI_Comm. All its ranks must call its
 * collectives in the same order, and must not change a collective's arrays until it resolves.
 */
export class Communicator extends Messenger {
  /** @internal The open windows, which close with the communicator. */
  readonly windows = new Set<Pick<Window, 'close'>>();
  private readonly group: Group;
  private closing: Promise<void> | undefined = undefined;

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
  broadcast<T>(data: T | undefined, options: RootOptions<T> = NO_OPTIONS): Promise<Widened<T>> {
    return this.collect(Collective.broadcast, options, ROOT, (read, buffers) => {
      const root = this.rootOf(read);
      const into = buffers.add(checkInto(read.into));
      const own = this.rank === root ? blockOf(buffers.add(data)) : undefined;
      return (group) => broadcast(group, own, root, into);
    });
  }

  /** Combines the `data` of all the ranks: MPI_Reduce. Only the root gets the result. */
  reduce<T>(
    data: T,
    operator: Operator<NoInfer<T>>,
    options: RootOptions = NO_OPTIONS,
  ): Promise<Widened<T> | undefined> {
    return this.collect(Collective.reduce, options, ROOT, (read, buffers) => {
      const root = this.rootOf(read);
      const reduction = reductionOf(
        buffers.add(data),
        operator,
        buffers.add(this.intoAt(root, read)),
      );
      return (group) => reduce(group, reduction, root);
    });
  }

  /** Like `reduce`, but every rank gets the result, identical to the last bit: MPI_Allreduce. */
  allReduce<T>(
    data: T,
    operator: Operator<NoInfer<T>>,
    options: IntoOptions = NO_OPTIONS,
  ): Promise<Widened<T>> {
    return this.collect(Collective.allReduce, options, INTO, (read, buffers) => {
      const reduction = reductionOf(buffers.add(data), operator, buffers.add(checkInto(read.into)));
      return (group) => allReduce(group, reduction);
    });
  }

  /** Combines this rank's `data` with that of all the lower ranks: MPI_Scan. */
  scan<T>(
    data: T,
    operator: Operator<NoInfer<T>>,
    options: IntoOptions = NO_OPTIONS,
  ): Promise<Widened<T>> {
    return this.collect(Collective.scan, options, INTO, (read, buffers) => {
      const reduction = reductionOf(buffers.add(data), operator, buffers.add(checkInto(read.into)));
      return (group) => scan(group, reduction);
    });
  }

  /** Collects each rank's `data` at the root, in rank order: MPI_Gatherv. Lengths may differ. */
  gather<T>(data: T, options: RootOptions = NO_OPTIONS): Promise<Widened<T>[] | undefined> {
    return this.collect(Collective.gather, options, ROOT, (read, buffers) => {
      const root = this.rootOf(read);
      const into = buffers.add(this.intoAt(root, read));
      const own = blockOf(buffers.add(data), into);
      return (group) => gather(group, own, root, into);
    });
  }

  /** Like `gather`, but every rank gets the result: MPI_Allgatherv. */
  allGather<T>(data: T, options: IntoOptions = NO_OPTIONS): Promise<Widened<T>[]> {
    return this.collect(Collective.allGather, options, INTO, (read, buffers) => {
      const into = buffers.add(checkInto(read.into));
      const own = blockOf(buffers.add(data), into);
      return (group) => allGather(group, own, into);
    });
  }

  /**
   * Resolves with this rank's entry of the root's list, as MPI_Scatterv, or with its equal part of
   * the root's typed array, as MPI_Scatter.
   */
  scatter<T extends TypedArray>(data: T | undefined, options?: RootOptions<T>): Promise<T>;
  scatter<T>(data: readonly T[] | undefined, options?: RootOptions): Promise<T>;
  scatter(data: unknown, options: RootOptions = NO_OPTIONS): Promise<unknown> {
    return this.collect(Collective.scatter, options, ROOT, (read, buffers) => {
      const root = this.rootOf(read);
      const into = buffers.add(checkInto(read.into));
      const all = this.rank === root ? blocksOf(data, this.size, buffers, into) : undefined;
      return (group) => scatter(group, all, root, into);
    });
  }

  /**
   * Every rank scatters its `data`, and gets a list by rank of what was sent to it: MPI_Alltoall
   * and MPI_Alltoallv. Lengths may differ.
   */
  allToAll<T extends TypedArray>(data: T, options?: IntoOptions<T>): Promise<T[]>;
  allToAll<T>(data: readonly T[], options?: IntoOptions): Promise<T[]>;
  allToAll(data: unknown, options: IntoOptions = NO_OPTIONS): Promise<unknown[]> {
    return this.collect(Collective.allToAll, options, INTO, (read, buffers) => {
      const into = buffers.add(checkInto(read.into));
      const outgoing = blocksOf(data, this.size, buffers, into);
      return (group) => allToAll(group, outgoing, into);
    });
  }

  /**
   * Makes a communicator of the ranks that pass the same `color`: MPI_Comm_split. With `null`,
   * which is MPI_UNDEFINED, this rank joins none.
   */
  split(color: number, options?: SplitOptions): Promise<Communicator>;
  split(color: number | null, options?: SplitOptions): Promise<Communicator | null>;
  split(color: number | null, options: SplitOptions = NO_OPTIONS): Promise<Communicator | null> {
    return this.collect(Collective.split, options, ['key', ...WAIT_OPTIONS], (read) => {
      const { job } = this;
      const check = (name: string, value: unknown): number =>
        checkInteger(name, value, Number.MIN_SAFE_INTEGER, Number.MAX_SAFE_INTEGER);
      const key = 'key' in read ? check('key', read.key) : 0;
      const choice =
        color === null
          ? undefined
          : { color: check('color', color), key, context: job.openContext() };
      return function* (group) {
        const members = yield* split(group, choice);
        const rank = members.findIndex(({ worldRank }) => worldRank === job.rank);
        return choice === undefined ? null : new Communicator(job, members, rank);
      };
    });
  }

  /**
   * A collective that opens memory on each rank to RDMA by the others. Lengths may differ. With a
   * type and a length it is MPI_Win_allocate, and a rank on the same host reaches the memory with
   * no help from this one. With an array of yours it is MPI_Win_create.
   */
  createWindow<T extends TypedArray>(
    type: TypedArrayType<T>,
    length: number,
    options?: WindowOptions,
  ): Promise<Window<T>>;
  createWindow<T extends TypedArray>(memory: T, options?: WindowOptions): Promise<Window<T>>;
  createWindow(memory: unknown, ...rest: unknown[]): Promise<Window> {
    const length = typeof memory === 'function' ? rest.shift() : undefined;
    const options = (rest[0] === undefined ? NO_OPTIONS : rest[0]) as WindowOptions;
    return this.collect(Collective.createWindow, options, WINDOW_OPTIONS, (read, buffers) => {
      const source = sourceOf(buffers.add(memory), length);
      // `sourceOf` ran the type's constructor, which may be application code that closed the
      // communicator.
      this.checkReady('createWindow', limitsOf(read));
      return Window.prepare(this.job, this, source, read);
    });
  }

  /** Ends the whole job at once, with `code` as its exit status: MPI_Abort. */
  abort(code = 1): never {
    return this.job.abort(checkInteger('code', code, 0, 255));
  }

  /**
   * A collective that frees the communicator and its windows: MPI_Comm_free. Messages that have not
   * been received are dropped.
   */
  close(options: WaitOptions = NO_OPTIONS): Promise<void> {
    return limitClose('close', options, this.job.onUnhandled, () => this.end());
  }

  /**
   * Closes, but fails with `DAT_TIMEOUT_EXPIRED` if the other ranks have not all done so within
   * 10 s. If they may take longer, end the block with `await close()`. It does nothing once the job
   * has failed.
   */
  async [Symbol.asyncDispose](): Promise<void> {
    if (this.job.failure === undefined) await this.close(DISPOSAL_LIMITS);
  }

  /** @internal */
  protected end(): Promise<void> {
    if (this.closing !== undefined || this.job.closedReason !== undefined) {
      return this.closing ?? Promise.resolve();
    }
    for (const window of this.windows) void window.close();
    const closedReason = (this.closedReason = invalidState('The communicator has been closed'));
    const { job, rank } = this;
    return (this.closing = this.group.run(Collective.close, function* (group) {
      yield* barrier(group);
      job.closeContext(group.members[rank].context, closedReason);
      job.groups.delete(group);
    }));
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
    prepare: (options: Options, buffers: UserBuffers) => Steps<unknown>,
  ): Promise<T> {
    try {
      this.checkOpen();
      const name = Group.nameOf(collective);
      const read = options === NO_OPTIONS ? options : copyOptions(name, options, known);
      const limits = limitsOf(read);
      this.checkReady(name, limits);
      const buffers = new UserBuffers();
      const steps = prepare(read, buffers) as Steps<T>;
      // Check again: serialising ran the value's getters, which may have closed the communicator or
      // fired the signal.
      this.checkReady(name, limits);
      if (buffers.hasLostMemory) throw lostMemory();
      const outcome = this.group.run(collective, steps, buffers);
      return limits === undefined
        ? outcome
        : limitWait(name, outcome, limits, this.job.onUnhandled);
    } catch (error) {
      return rejectedCall(error);
    }
  }

  private rootOf(options: RootOptions): number {
    return 'root' in options ? checkRank('root', options.root, this.size) : 0;
  }

  /** Checks `into`, and returns it only at the root, since the other ranks get no result. */
  private intoAt(root: number, options: RootOptions): TypedArray | undefined {
    const into = checkInto(options.into);
    return this.rank === root ? into : undefined;
  }
}

const checkIntoNames = nameCheck(INTO);

/** `readOptions`, with a quick way for the short collectives: it looks up each name as a variable. */
function copyOptions<T extends WaitOptions>(
  call: string,
  options: T,
  known: readonly (keyof T & string)[],
): T {
  if (known !== (INTO as readonly string[])) return readOptions(call, options, known);
  checkIntoNames(call, options);
  const { into, timeout, signal } = options as IntoOptions;
  return { into, timeout, signal } as WaitOptions as T;
}

const prepareBarrier = (): Steps<unknown> => barrier;

/** The communicator of all the ranks of a job: MPI_COMM_WORLD. */
export class World extends Communicator {
  /** The name of the adapter that this rank uses. */
  get adapter(): string {
    return this.job.adapter.name;
  }

  /**
   * @internal Creates the world, and starts the job. The world's contexts are opened first, so that
   * no message can arrive before its match table exists.
   */
  static async join(job: Job): Promise<World> {
    const context = job.openContext();
    const members = Array.from({ length: job.size }, (_, worldRank) => ({ worldRank, context }));
    const world = new World(job, members, job.rank);
    await job.start();
    return world;
  }

  /**
   * MPI_Finalize. It lets sends, collectives and window operations finish, rejects unmatched
   * receives, and waits for every rank. A program that runs out of work does this by itself. Never
   * call it in a `finally`: a rank that has thrown must fail the job, not wait for the others.
   */
  finalize(options: WaitOptions = NO_OPTIONS): Promise<void> {
    return limitClose('finalize', options, this.job.onUnhandled, () => this.job.finalize());
  }

  /**
   * @internal Closing the world finalizes, so that code can close any communicator that it is
   * given.
   */
  protected override end(): Promise<void> {
    return this.job.finalize();
  }
}
