/** A communicator's collective calls. */
import type { WaitOptions } from '../../dat/index.js';
import { WAIT_OPTIONS } from '../../runtime/pending.js';
import { checkInteger, invalidState, readOptions } from '../../support/arguments.js';
import { checkRank, limit, limitEnd, limitsOf, refusal } from './arguments.js';
import { Collective, Group } from './collectives/group.js';
import type { OperatorName } from './collectives/kernels.js';
import { Loans } from './collectives/loans.js';
import { allGather, allToAll, broadcast, gather, scatter } from './collectives/movement.js';
import { reductionOf } from './collectives/operators.js';
import { barrier } from './collectives/patterns.js';
import { pieceOf, piecesOf } from './collectives/pieces.js';
import { allReduce, reduce, scan } from './collectives/reductions.js';
import { split } from './collectives/split.js';
import { lostMemory } from './errors.js';
import type { Job } from './job.js';
import type { Mailbox } from './mailbox.js';
import { Messenger } from './messenger.js';
import type { Member } from './port.js';
import { checkInto, type TypedArray, type TypedArrayType } from './values.js';
import { sourceOf } from './windows/exposure.js';
import { Window } from './windows/window.js';

export interface IntoOptions<T = unknown> extends WaitOptions {
  /** Where the result goes; several values go end to end. It may be the input, or overlap it. */
  readonly into?: T & TypedArray;
}

export interface RootOptions<T = unknown> extends IntoOptions<T> {
  /** The same on every rank; 0 by default. */
  readonly root?: number;
}

export interface SplitOptions extends WaitOptions {
  /** Orders the ranks of the new communicator. Equal keys keep the order that they had. */
  readonly key?: number;
}

/** The sum of two ones is not of the type `1`. */
export type Widened<T> = T extends number ? number : T extends bigint ? bigint : T;

/**
 * A function must be associative. It gets the elements of typed arrays, or else the whole values,
 * with that of the lower ranks on the left.
 */
export type Operator<T> = [T] extends [TypedArray]
  ? OperatorName | ((left: T[number], right: T[number]) => T[number])
  : OperatorName | ((left: Widened<T>, right: Widened<T>) => Widened<T>);

const INTO = ['into', ...WAIT_OPTIONS] as const;
const ROOT = ['root', ...INTO] as const;
const NO_OPTIONS = Object.freeze({});

type Steps<T> = (group: Group) => Promise<T>;

/**
 * Ranks that talk among themselves. All of them must call its collectives in the same order, and
 * leave the arrays that they give one alone until it resolves.
 */
export class Communicator extends Messenger {
  /** @internal Those that are open. */
  readonly windows = new Set<Pick<Window, 'close'>>();
  private readonly group: Group;
  private closing: Promise<void> | undefined = undefined;

  /** @internal */
  constructor(job: Job, members: readonly Member[], rank: number) {
    super(job, members, rank);
    const mailbox = job.mailboxes.get(members[rank].context + 1) as Mailbox;
    this.group = new Group(job, members, rank, mailbox);
    job.groups.add(this.group);
  }

  /** Resolves when every rank has called it. */
  barrier(options: WaitOptions = NO_OPTIONS): Promise<void> {
    return this.collect(Collective.barrier, options, WAIT_OPTIONS, prepareBarrier);
  }

  /** Gives every rank the root's `data`. That of the others is ignored. */
  broadcast<T>(data: T | undefined, options: RootOptions<T> = NO_OPTIONS): Promise<Widened<T>> {
    return this.collect(Collective.broadcast, options, ROOT, (read, loans) => {
      const [root, into] = [this.rootOf(read), loans.add(checkInto(read.into))];
      const own = this.rank === root ? pieceOf(loans.add(data)) : undefined;
      return (group) => broadcast(group, own, root, into);
    });
  }

  /** Combines the `data` of all the ranks. Only the root gets the result. */
  reduce<T>(
    data: T,
    operator: Operator<NoInfer<T>>,
    options: RootOptions = NO_OPTIONS,
  ): Promise<Widened<T> | undefined> {
    return this.collect(Collective.reduce, options, ROOT, (read, loans) => {
      const root = this.rootOf(read);
      const reduction = reductionOf(loans.add(data), operator, loans.add(this.intoAt(root, read)));
      return (group) => reduce(group, reduction, root);
    });
  }

  /** Like `reduce`, but every rank gets the result, the same to the last bit. */
  allReduce<T>(
    data: T,
    operator: Operator<NoInfer<T>>,
    options: IntoOptions = NO_OPTIONS,
  ): Promise<Widened<T>> {
    return this.collect(Collective.allReduce, options, INTO, (read, loans) => {
      const reduction = reductionOf(loans.add(data), operator, loans.add(checkInto(read.into)));
      return (group) => allReduce(group, reduction);
    });
  }

  /** Gives each rank the combination of its own `data` and that of all the ranks before it. */
  scan<T>(
    data: T,
    operator: Operator<NoInfer<T>>,
    options: IntoOptions = NO_OPTIONS,
  ): Promise<Widened<T>> {
    return this.collect(Collective.scan, options, INTO, (read, loans) => {
      const reduction = reductionOf(loans.add(data), operator, loans.add(checkInto(read.into)));
      return (group) => scan(group, reduction);
    });
  }

  /** Gives the root the `data` of each rank, in order. Their lengths may differ. */
  gather<T>(data: T, options: RootOptions = NO_OPTIONS): Promise<Widened<T>[] | undefined> {
    return this.collect(Collective.gather, options, ROOT, (read, loans) => {
      const root = this.rootOf(read);
      const into = loans.add(this.intoAt(root, read));
      const own = pieceOf(loans.add(data), into);
      return (group) => gather(group, own, root, into);
    });
  }

  /** Like `gather`, but every rank gets the result. */
  allGather<T>(data: T, options: IntoOptions = NO_OPTIONS): Promise<Widened<T>[]> {
    return this.collect(Collective.allGather, options, INTO, (read, loans) => {
      const into = loans.add(checkInto(read.into));
      const own = pieceOf(loans.add(data), into);
      return (group) => allGather(group, own, into);
    });
  }

  /** Gives each rank its entry of the root's list, or its equal part of the root's typed array. */
  scatter<T extends TypedArray>(data: T | undefined, options?: RootOptions<T>): Promise<T>;
  scatter<T>(data: readonly T[] | undefined, options?: RootOptions): Promise<T>;
  scatter(data: unknown, options: RootOptions = NO_OPTIONS): Promise<unknown> {
    return this.collect(Collective.scatter, options, ROOT, (read, loans) => {
      const [root, into] = [this.rootOf(read), loans.add(checkInto(read.into))];
      const all = this.rank === root ? piecesOf(data, this.size, loans, into) : undefined;
      return (group) => scatter(group, all, root, into);
    });
  }

  /** Every rank scatters, and gets what each rank had for it, in order. Lengths may differ. */
  allToAll<T extends TypedArray>(data: T, options?: IntoOptions<T>): Promise<T[]>;
  allToAll<T>(data: readonly T[], options?: IntoOptions): Promise<T[]>;
  allToAll(data: unknown, options: IntoOptions = NO_OPTIONS): Promise<unknown[]> {
    return this.collect(Collective.allToAll, options, INTO, (read, loans) => {
      const into = loans.add(checkInto(read.into));
      const outgoing = piecesOf(data, this.size, loans, into);
      return (group) => allToAll(group, outgoing, into);
    });
  }

  /** Makes a communicator of the ranks that give the same integer. With `null`, a rank joins none. */
  split(color: number, options?: SplitOptions): Promise<Communicator>;
  split(color: number | null, options?: SplitOptions): Promise<Communicator | null>;
  split(color: number | null, options: SplitOptions = NO_OPTIONS): Promise<Communicator | null> {
    return this.collect(Collective.split, options, ['key', ...WAIT_OPTIONS], (read) => {
      const { job } = this;
      const check = (name: string, value: unknown): number =>
        checkInteger(name, value, Number.MIN_SAFE_INTEGER, Number.MAX_SAFE_INTEGER);
      const key = 'key' in read ? check('key', read.key) : 0;
      const wish =
        color === null
          ? undefined
          : { color: check('color', color), key, context: job.openContext() };
      return async (group) => {
        const members = await split(group, wish);
        const rank = members.findIndex(({ worldRank }) => worldRank === job.rank);
        return wish === undefined ? null : new Communicator(job, members, rank);
      };
    });
  }

  /**
   * Opens memory on each rank to the others: `length` new elements of `type`, which a rank on the
   * same host reaches with no help from this one, or an array of yours. Lengths may differ.
   */
  createWindow<T extends TypedArray>(
    type: TypedArrayType<T>,
    length: number,
    options?: WaitOptions,
  ): Promise<Window<T>>;
  createWindow<T extends TypedArray>(memory: T, options?: WaitOptions): Promise<Window<T>>;
  createWindow(memory: unknown, ...rest: unknown[]): Promise<Window> {
    const length = typeof memory === 'function' ? rest.shift() : undefined;
    const options = (rest[0] === undefined ? NO_OPTIONS : rest[0]) as WaitOptions;
    return this.collect(Collective.createWindow, options, WAIT_OPTIONS, (read, loans) => {
      const source = sourceOf(loans.add(memory), length);
      // That ran the constructor of the type, which may be the program's own.
      this.checkReady('createWindow', limitsOf(read));
      return Window.prepare(this.job, this, source);
    });
  }

  /** A collective that frees a communicator and its windows. Messages not yet received are dropped. */
  close(options: WaitOptions = NO_OPTIONS): Promise<void> {
    return limitEnd('close', options, this.job.onUnhandled, () => this.end());
  }

  /** @internal */
  protected end(): Promise<void> {
    if (this.closing !== undefined || this.job.refusal !== undefined) {
      return this.closing ?? Promise.resolve();
    }
    for (const window of this.windows) void window.close();
    const closure = (this.closure = invalidState('The communicator has been closed'));
    return (this.closing = this.group.run(Collective.close, async (group) => {
      await barrier(group);
      this.job.closeContext(group.members[this.rank].context, closure);
      this.job.groups.delete(group);
    }));
  }

  /**
   * @internal `prepare` checks the arguments, so that a call which is refused has not begun. It
   * gets a plain copy of the options, and notes the caller's arrays in `loans`.
   */
  collect<T, Options extends WaitOptions>(
    collective: Collective,
    options: Options,
    known: readonly (keyof Options & string)[],
    prepare: (options: Options, loans: Loans) => Steps<unknown>,
  ): Promise<T> {
    try {
      this.checkOpen();
      const name = Group.nameOf(collective);
      const read = options === NO_OPTIONS ? options : readOptions(name, options, known);
      const limits = limitsOf(read);
      this.checkReady(name, limits);
      const loans = new Loans();
      const steps = prepare(read, loans) as Steps<T>;
      // Serialising a value runs its getters.
      this.checkReady(name, limits);
      if (loans.isBroken) throw lostMemory();
      const outcome = this.group.run(collective, steps, loans);
      return limits === undefined ? outcome : limit(name, outcome, limits, this.job.onUnhandled);
    } catch (error) {
      return refusal(error);
    }
  }

  private rootOf(options: RootOptions): number {
    return 'root' in options ? checkRank('root', options.root, this.size) : 0;
  }

  /** The other ranks have no result, so theirs is left alone. */
  private intoAt(root: number, options: RootOptions): TypedArray | undefined {
    const into = checkInto(options.into);
    return this.rank === root ? into : undefined;
  }
}

const prepareBarrier = (): Steps<unknown> => barrier;

/** The communicator of all the ranks of a job: MPI_COMM_WORLD. */
export class World extends Communicator {
  /** The name of the adapter that this rank uses. */
  get adapter(): string {
    return this.job.adapter.name;
  }

  /** @internal Its mailboxes are open before any other rank can have started. */
  static async join(job: Job): Promise<World> {
    const context = job.openContext();
    const members = Array.from({ length: job.size }, (_, worldRank) => ({ worldRank, context }));
    const world = new World(job, members, job.rank);
    await job.start();
    return world;
  }

  /**
   * Lets sends, collectives and window operations finish, rejects receives that have no message,
   * and waits for every rank. A program that runs out of work does this by itself. Never call it
   * in a `finally`: a rank that has thrown must fail the job, not wait for the others.
   */
  finalize(options: WaitOptions = NO_OPTIONS): Promise<void> {
    return limitEnd('finalize', options, this.job.onUnhandled, () => this.job.finalize());
  }

  /** @internal For code that closes whatever communicator it is given. */
  protected override end(): Promise<void> {
    return this.job.finalize();
  }
}
