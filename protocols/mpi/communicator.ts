/**
 * Communicators: how they are made and closed. The three classes share a file because each
 * subclass is created by a method of `Communicator`, or creates one.
 */
import { inspect, type InspectOptions } from 'node:util';
import type { WaitOptions } from '../../dat/index.js';
import type { Coroutine } from '../../runtime/coroutine.js';
import { WAIT_OPTIONS } from '../../runtime/pending.js';
import { checkInteger, invalidState } from '../../support/arguments.js';
import { printState } from '../../support/print-state.js';
import { checkRank } from './arguments.js';
import {
  Collectives,
  INTO,
  type IntoOptions,
  NO_OPTIONS,
  type Prepared,
  type Widened,
} from './collective-calls.js';
import { Collective, type Group, type Steps } from './collectives/group.js';
import { Neighbourhood } from './collectives/neighbours.js';
import { barrier } from './collectives/patterns.js';
import { choiceOfRanks, openContexts, split, type SplitChoice } from './collectives/split.js';
import type { Job } from './job.js';
import type { Member } from './port.js';
import { DISPOSAL_LIMITS, limitClose } from './requests.js';
import type { Strided } from './strided.js';
import { checkFlags, type GridOptions, type Shift, Topology } from './topology.js';
import type { TypedArray, TypedArrayType } from './values.js';
import { WINDOW_OPTIONS, type WindowOptions } from './windows/options.js';
import { sourceOf } from './windows/window-memory.js';
import { Window } from './windows/window.js';

export interface SplitOptions extends WaitOptions {
  /** Orders the ranks of the new communicator. Equal keys keep the order that they had. */
  readonly key?: number;
}

/** @internal A communicator's hold on a window. Unlike `Window.close`, both calls release any locks. */
export interface OpenWindow {
  /** Calls the collective that closes the window. */
  close(): Promise<void>;
  /** Returns the steps of that collective. */
  prepareClose(): Steps<void>;
}

const SPLIT = ['key', ...WAIT_OPTIONS] as const;
const GRID = ['dimensions', 'periodic', ...WAIT_OPTIONS] as const;

const checkSafeInteger = (name: string, value: unknown): number =>
  checkInteger(name, value, Number.MIN_SAFE_INTEGER, Number.MAX_SAFE_INTEGER);

const keyOf = (options: SplitOptions): number =>
  'key' in options ? checkSafeInteger('key', options.key) : 0;

/** Prepares a collective that makes a communicator or, with a topology, a grid. */
function derive(job: Job, choice: SplitChoice | undefined, topology?: Topology): Prepared {
  function* steps(group: Group, contexts: number[]): Coroutine<Communicator | null> {
    const [members, exchangers] = yield* split(group, choice, contexts);
    if (choice === undefined) return null;
    const rank = members.findIndex(({ worldRank }) => worldRank === job.rank);
    return topology === undefined
      ? new Communicator(job, members, rank)
      : new Grid(job, members, rank, topology, exchangers);
  }
  return {
    accept() {
      const contexts = choice === undefined ? [] : openContexts(job, topology ? 2 : 1);
      return (group) => steps(group, contexts);
    },
  };
}

/**
 * A group of ranks with a message space of its own: MPI_Comm. All its ranks must call its
 * collectives in the same order, and must not change a collective's arrays until it resolves.
 */
export class Communicator extends Collectives {
  /** @internal The open windows, which close with the communicator. */
  readonly windows = new Set<OpenWindow>();
  private closing: Promise<void> | undefined = undefined;

  /**
   * Makes a communicator of the ranks that pass the same `color`: MPI_Comm_split. With `null`,
   * which is MPI_UNDEFINED, this rank joins none.
   */
  split(color: number, options?: SplitOptions): Promise<Communicator>;
  split(color: number | null, options?: SplitOptions): Promise<Communicator | null>;
  split(color: number | null, options: SplitOptions = NO_OPTIONS): Promise<Communicator | null> {
    return this.collect(Collective.split, options, SPLIT, (read) => {
      const key = keyOf(read);
      const choice = color === null ? undefined : { color: checkSafeInteger('color', color), key };
      return derive(this.job, choice);
    });
  }

  /**
   * Makes a communicator of the ranks on each host: MPI_Comm_split_type with MPI_COMM_TYPE_SHARED.
   */
  splitByHost(options: SplitOptions = NO_OPTIONS): Promise<Communicator> {
    return this.collect(Collective.splitByHost, options, SPLIT, (read) => {
      const { job, group } = this;
      const color = group.members.findIndex(({ worldRank }) => job.isOnThisHost(worldRank));
      return derive(job, { color, key: keyOf(read) });
    });
  }

  /** Makes a communicator of the same ranks, with a message space of its own: MPI_Comm_dup. */
  duplicate(options: WaitOptions = NO_OPTIONS): Promise<Communicator> {
    return this.collect(Collective.duplicate, options, WAIT_OPTIONS, () =>
      derive(this.job, { color: 0, key: 0 }),
    );
  }

  /**
   * Makes a communicator of the listed ranks, in that order: MPI_Comm_create. Every rank must call
   * it, and one that is not in its own list gets `null`. Lists that share no rank may differ.
   */
  createCommunicator(
    ranks: ArrayLike<number>,
    options: WaitOptions = NO_OPTIONS,
  ): Promise<Communicator | null> {
    return this.collect(Collective.createCommunicator, options, WAIT_OPTIONS, () =>
      derive(this.job, choiceOfRanks(ranks, this.group)),
    );
  }

  /** Arranges all the ranks in a grid, where each keeps its number: MPI_Cart_create. */
  createGrid(options: GridOptions): Promise<Grid> {
    return this.collect(Collective.createGrid, options, GRID, (read) => {
      const topology = Topology.of(read, this.size);
      return derive(this.job, { color: 0, key: 0, request: topology.toString() }, topology);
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
      return { accept: () => Window.prepare(this.job, this, source, read) };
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
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const isOpen = !this.isClosed && this.job.closedReason === undefined;
    return printState(this, { ...this.printedState(), isOpen }, options);
  }

  /** @internal */
  protected printedState(): object {
    return { rank: this.rank, size: this.size };
  }

  /** @internal */
  get isClosed(): boolean {
    return this.closedReason !== undefined;
  }

  /** @internal This rank's contexts, which close with the communicator. */
  protected get contexts(): number[] {
    return [this.group.members[this.rank].context];
  }

  /** @internal */
  protected end(): Promise<void> {
    if (this.closing !== undefined || this.job.closedReason !== undefined) {
      return this.closing ?? Promise.resolve();
    }
    for (const window of this.windows) void window.close();
    const closedReason = (this.closedReason = invalidState('The communicator has been closed'));
    const { job, contexts, windows } = this;
    return (this.closing = this.group.run(Collective.close, function* (group) {
      // These were still being made at the call. A rank that had them by then has closed each in a
      // collective of its own, so the tags must be the same.
      for (const window of windows) {
        group.retag(Collective.closeWindow);
        yield* window.prepareClose()(group);
        group.continueAs(Collective.close);
      }
      yield* barrier(group);
      for (const context of contexts) job.closeContext(context, closedReason);
      job.groups.delete(group);
    }));
  }
}

/**
 * A communicator whose ranks form a Cartesian grid. Ranks are in row-major order: the last
 * coordinate varies fastest.
 */
export class Grid extends Communicator {
  /** How many ranks there are along each axis. */
  readonly dimensions: readonly number[];
  /** Whether each axis wraps round. */
  readonly periodic: readonly boolean[];
  /** This rank's position along each axis, from 0. */
  readonly coordinates: readonly number[];
  private readonly topology: Topology;
  private readonly neighbourhood: Neighbourhood;

  /** @internal `exchangers` are the members again, with their contexts for `exchange`. */
  constructor(
    job: Job,
    members: readonly Member[],
    rank: number,
    topology: Topology,
    exchangers: readonly Member[],
  ) {
    super(job, members, rank);
    this.dimensions = topology.dimensions;
    this.periodic = topology.periodic;
    this.coordinates = Object.freeze(topology.coordinatesOf(rank));
    this.topology = topology;
    const { context } = exchangers[rank];
    this.neighbourhood = new Neighbourhood(job, exchangers, context, topology.neighboursOf(rank));
  }

  /** MPI_Cart_coords. */
  coordinatesOf(rank: number): number[] {
    return this.topology.coordinatesOf(checkRank('rank', rank, this.size));
  }

  /** MPI_Cart_rank. A coordinate may be out of range only on a periodic axis, where it wraps. */
  rankOf(coordinates: ArrayLike<number>): number {
    return this.topology.rankOf(coordinates);
  }

  /**
   * Returns the ranks that this one receives from and sends to when data moves `steps` up an axis:
   * MPI_Cart_shift. The result can be the options of `sendReceive`.
   */
  shift(axis: number, steps = 1): Shift {
    return this.topology.shift(this.rank, axis, steps);
  }

  /**
   * A collective that sends to each neighbour, and resolves with a list of what they sent:
   * MPI_Neighbor_alltoall, and its v and w forms. The neighbours are the lower and then the upper one
   * on axis 0, then on axis 1, and so on. Past an edge nothing is sent or written, and the result is
   * `undefined`. `data` and `into` are each a list in that order, or an array that divides evenly.
   * Each part of `into` must be filled exactly.
   *
   * The sends and receives start inside the call, even while other collectives are in flight.
   */
  exchange<T extends TypedArray>(
    data: T | Strided<T>,
    options?: IntoOptions<T, Strided | readonly (TypedArray | Strided | null)[]>,
  ): Promise<(T | undefined)[]>;
  exchange<T>(
    data: readonly (T | Strided<T & TypedArray>)[],
    options?: IntoOptions<unknown, Strided | readonly (TypedArray | Strided | null)[]>,
  ): Promise<(Widened<T> | undefined)[]>;
  exchange(data: unknown, options: IntoOptions<unknown, unknown> = NO_OPTIONS): Promise<unknown[]> {
    return this.collect(Collective.exchange, options, INTO, (read, buffers) => {
      const exchange = this.neighbourhood.prepare(data, read.into, buffers);
      return { accept: () => this.neighbourhood.start(exchange) };
    });
  }

  /**
   * A collective that cuts the grid into grids of the axes that are kept, and resolves with this
   * rank's: MPI_Cart_sub. Of a grid with two axes, `[false, true]` gives the rows.
   */
  subGrid(keep: readonly boolean[], options: WaitOptions = NO_OPTIONS): Promise<Grid> {
    return this.collect(Collective.subGrid, options, WAIT_OPTIONS, () => {
      const { job, topology, rank } = this;
      const kept = checkFlags('keep', keep, topology.dimensions.length);
      const request = `the sub-grid [${kept.join(', ')}]`;
      const color = topology.originOf(rank, kept);
      return derive(job, { color, key: 0, request }, topology.keeping(kept));
    });
  }

  /** Makes a grid of the same ranks and shape, with a message space of its own: MPI_Comm_dup. */
  override duplicate(options: WaitOptions = NO_OPTIONS): Promise<Grid> {
    return this.collect(Collective.duplicate, options, WAIT_OPTIONS, () =>
      derive(this.job, { color: 0, key: 0 }, this.topology),
    );
  }

  /** @internal */
  protected override printedState(): object {
    const { dimensions, periodic, coordinates } = this;
    return { ...super.printedState(), dimensions, periodic, coordinates };
  }

  /** @internal */
  protected override get contexts(): number[] {
    return [...super.contexts, this.neighbourhood.context];
  }
}

/** The communicator of all the ranks of a job: MPI_COMM_WORLD. */
export class World extends Communicator {
  private alone: Communicator | undefined = undefined;

  /** The name of the adapter that this rank uses. */
  get adapter(): string {
    return this.job.adapter.name;
  }

  /**
   * A communicator of this rank alone: MPI_COMM_SELF. It is made on first use, and again if it has
   * been closed.
   */
  get self(): Communicator {
    const { job } = this;
    if (this.alone === undefined || this.alone.isClosed) {
      this.alone = new Communicator(job, [{ worldRank: job.rank, context: job.openContext() }], 0);
    }
    return this.alone;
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

  /** @internal */
  protected override printedState(): object {
    return { ...super.printedState(), adapter: this.adapter };
  }

  /**
   * @internal Closing the world finalizes, so that code can close any communicator that it is
   * given.
   */
  protected override end(): Promise<void> {
    return this.job.finalize();
  }
}
