/** Runs a communicator's collectives one at a time, and provides their sends and receives. */
import { noop } from 'rxjs';
import { DatError } from '../../../dat/index.js';
import { advance, type Coroutine, resumeAfter, type Waitable } from '../../../runtime/coroutine.js';
import { engine } from '../../../runtime/engine.js';
import { Pending } from '../../../runtime/pending.js';
import { Fifo } from '../../../support/fifo.js';
import { describe, lostMemory } from '../errors.js';
import { Limit } from '../format.js';
import type { Job } from '../job.js';
import { Match } from '../match-queue.js';
import type { MatchTable, Receive, ReceiveKind } from '../match-table.js';
import { type Member, Port } from '../port.js';
import {
  byteLengthOf,
  elementSize,
  nameOf,
  isCompatible,
  Type,
  type TypedArray,
  typeOf,
} from '../values.js';
import { UserBuffers } from './user-buffers.js';

/** The names for error messages, indexed by `Collective`. */
const NAMES = [
  'barrier',
  'broadcast',
  'reduce',
  'allReduce',
  'scan',
  'gather',
  'scatter',
  'allGather',
  'allToAll',
  'split',
  'close',
  'createWindow',
  'fence',
  'closing a window',
  'reduce of a long array',
  'allReduce of a long array',
  'exclusiveScan',
  'reduceScatter',
  'duplicate',
  'splitByHost',
  'createCommunicator',
  'createGrid',
  'subGrid',
  'exchange',
] as const;

/**
 * The tag of a collective's messages, which reveals ranks that make different calls:
 *
 *     bit 29                         6 5           0
 *     | sequence number of the call   | Collective  |
 */
const NAME_BITS = 6;
const MAX_COUNT = 0xff_ffff;

/** The kinds of collective. Their numbers are wire format. */
export const enum Collective {
  barrier,
  broadcast,
  reduce,
  allReduce,
  scan,
  gather,
  scatter,
  allGather,
  allToAll,
  split,
  close,
  createWindow,
  fence,
  closeWindow,
  ringReduce,
  ringAllReduce,
  exclusiveScan,
  reduceScatter,
  duplicate,
  splitByHost,
  createCommunicator,
  createGrid,
  subGrid,
  exchange,
}

const nameOfTag = (tag: number): string => NAMES.at(tag & (2 ** NAME_BITS - 1)) ?? 'something else';

export const callOf = (tag: number): string =>
  `${nameOfTag(tag)} as collective ${tag >> NAME_BITS}`;

/**
 * The communication of one collective, which starts when those called before it have ended. It runs
 * in rounds: it starts some sends and receives, and then yields `waitAll()`.
 */
export type Steps<T> = (group: Group) => Coroutine<T>;

/** A receive of a collective. It has its `result` after the next `waitAll`. */
export interface Incoming {
  readonly result: TypedArray;
}

/** The type and the length in bytes of a message that `startProbe` has left unreceived. */
export class Unreceived {
  constructor(
    readonly type: Type,
    readonly length: number,
  ) {}
}

const NO_BUFFERS = new UserBuffers();

/** The receives of `Group.startProbe`. */
class GroupProbes implements ReceiveKind {
  constructor(
    private readonly group: Group,
    readonly takes: ReceiveKind['takes'],
  ) {}

  get call(): string {
    return this.group.call;
  }

  resultOf(value: unknown): unknown {
    return value;
  }

  isPrivate(into: TypedArray): boolean {
    return this.group.isPrivate(into);
  }
}

/** One communicator's queue of collectives, and the point-to-point calls that they are built on. */
export class Group implements ReceiveKind {
  readonly size: number;
  hasConnectedAhead = false;
  private readonly port: Port;
  private tag = 0;
  /** The sequence number of the collective that is running. */
  private count = 0;
  private isBusy = false;
  /** The caller's arrays in the collective that is running. */
  private buffers = NO_BUFFERS;
  /** A collective that has been called starts when its entry resolves. */
  private readonly queue = new Fifo<Pending<void>>();
  /** Settles when the `outstanding` operations have succeeded, or one has failed. */
  private round: Pending<void> | undefined = undefined;
  private outstanding = 0;
  private readonly probes: ReceiveKind = new GroupProbes(
    this,
    (receive, from, tag, type, length) => {
      if (tag !== this.tag) return this.checkFit(receive, from, tag, type, length);
      const isTaken =
        receive.into === undefined
          ? length <= Limit.eager || type === Type.serialized
          : receive.isFilledBy(type, length);
      if (!isTaken) receive.pending.resolve(new Unreceived(type, length));
      return isTaken;
    },
  );

  constructor(
    private readonly job: Job,
    readonly members: readonly Member[],
    readonly rank: number,
    matchTable: MatchTable,
  ) {
    this.size = members.length;
    this.port = new Port(job, members, matchTable);
    matchTable.callOfTag = callOf;
  }

  /** The collective that is running. */
  get call(): string {
    return callOf(this.tag);
  }

  static nameOf(collective: Collective): string {
    return NAMES[collective];
  }

  /**
   * Runs a collective once those called before it have ended. If collectives overlapped, later ones
   * could use up the credit and the RTS limit that an earlier one needs to finish. A collective
   * that fails part of the way fails the job, since the other ranks would wait for ever.
   */
  run<T>(collective: Collective, steps: Steps<T>, buffers = NO_BUFFERS): Promise<T> {
    try {
      const coroutine = this.isBusy
        ? this.startInTurn(collective, steps, buffers)
        : this.start(collective, steps, buffers);
      const step = advance(coroutine);
      if (step.done === true) return engine.ready(this.succeed(step.value));
      return this.finishLater(collective, step.value, coroutine);
    } catch (error) {
      const outcome = new Pending<T>(false);
      this.fail(collective, outcome, error);
      return outcome.promise;
    }
  }

  private finishLater<T>(
    collective: Collective,
    awaited: Waitable,
    coroutine: Coroutine<T>,
  ): Promise<T> {
    const outcome = new Pending<T>(false);
    const fail = (error: unknown): void => this.fail(collective, outcome, error);
    const succeed = (result: T): void =>
      this.buffers.hasLostMemory ? fail(lostMemory()) : outcome.resolve(this.succeed(result));
    resumeAfter(awaited, coroutine, succeed, fail);
    return outcome.promise;
  }

  private fail<T>(collective: Collective, outcome: Pending<T>, cause: unknown): void {
    const { job } = this;
    // A detached array can cause any error, such as a TypeError from a copy. Report the real cause.
    const error = cause !== job.failure && this.buffers.hasLostMemory ? lostMemory() : cause;
    if (error === job.failure && error !== undefined) outcome.rejectHandled(error as DatError);
    else outcome.reject(error as DatError);
    job.fail(job.rank, `failed in ${NAMES[collective]}: ${describe(error)}`, error);
    this.finish();
  }

  /** Retags the running collective, so that a rank which chose another algorithm gets an error. */
  retag(collective: Collective): void {
    this.tag = (this.count << NAME_BITS) | collective;
  }

  /** Gives the rest of the running collective the next sequence number, as if it were a new call. */
  continueAs(collective: Collective): void {
    this.count = (this.count + 1) & MAX_COUNT;
    this.retag(collective);
  }

  /** Resolves when the collectives that have been called have ended. */
  async idle(): Promise<void> {
    if (!this.isBusy) return;
    await this.enqueue().promise;
    this.finish();
  }

  private start<T>(collective: Collective, steps: Steps<T>, buffers: UserBuffers): Coroutine<T> {
    this.isBusy = true;
    this.buffers = buffers;
    this.continueAs(collective);
    if (buffers.hasLostMemory) throw lostMemory();
    return steps(this);
  }

  private *startInTurn<T>(
    collective: Collective,
    steps: Steps<T>,
    buffers: UserBuffers,
  ): Coroutine<T> {
    yield this.enqueue();
    if (this.job.failure !== undefined) throw this.job.failure;
    return yield* this.start(collective, steps, buffers);
  }

  private enqueue(): Pending<void> {
    const turn = new Pending<void>(false);
    this.queue.push(turn);
    return turn;
  }

  private succeed<T>(result: T): T {
    if (this.buffers.hasLostMemory) throw lostMemory();
    this.buffers.unpackViews(result);
    this.finish();
    return result;
  }

  private finish(): void {
    this.buffers = NO_BUFFERS;
    if (this.queue.length > 0) this.queue.shift().resolve();
    else this.isBusy = false;
  }

  /**
   * Starts a send to a rank of the group: MPI_Isend. Throws if one of the caller's arrays has been
   * detached or resized, since `body` may have been computed from that array.
   */
  startSend(to: number, body: TypedArray): void {
    if (this.buffers.hasLostMemory) throw lostMemory();
    const send = this.port.send(to, this.tag, typeOf(body), body);
    if (send !== undefined) this.addToRound(send);
  }

  /**
   * Starts a receive from a rank of the group: MPI_Irecv. With `into`, the message must fill it
   * exactly. It matches any tag, so that a rank which is in another collective causes an error and
   * not a deadlock.
   */
  startReceive(from: number, into?: TypedArray): Incoming {
    const { worldRank } = this.members[from];
    const receive = this.port.receive(this, worldRank, Match.any, into, this.tag);
    if (receive === undefined) return { result: into as TypedArray };
    this.addToRound(receive.pending);
    return receive.pending as Incoming;
  }

  /**
   * Starts a send that no round waits for until it is given to `addToRound`. Returns `undefined` if
   * it is done. The caller guarantees that `body` is intact, as it is in a collective's first step.
   */
  startLoneSend(to: number, type: Type, body: TypedArray): Waitable | undefined {
    return this.port.send(to, this.tag, type, body);
  }

  /**
   * Starts a receive of a message whose type and length are not known. It takes one that exactly
   * fills `guess` or, with no guess, a short or serialised one. For any other, its result is an
   * `Unreceived`. Returns `undefined` if `guess` has been filled already.
   */
  startProbe(from: number, guess?: TypedArray): { readonly result: unknown } | undefined {
    const { worldRank } = this.members[from];
    const pending = this.port.receive(this.probes, worldRank, Match.any, guess, this.tag)?.pending;
    if (pending !== undefined) this.addToRound(pending);
    return pending;
  }

  /** Has the next `waitAll` wait for an operation too. */
  addToRound(operation: Waitable): void {
    if (operation.isSettled && operation.rejection === undefined) return;
    const round = (this.round ??= new Pending<void>(false));
    const count = (): void => {
      if (operation.rejection !== undefined) round.reject(operation.rejection.error as DatError);
      else if (--this.outstanding === 0 && this.round !== round) round.resolve();
    };
    // The collective may fail before it yields the round, whose rejection must then be ignored.
    if (this.outstanding++ === 0) round.observe(noop);
    operation.observe(count);
    if (operation.isSettled) count();
  }

  /** Returns what to yield to wait for all that has been started: MPI_Waitall. */
  waitAll(): Pending<void> | undefined {
    const { round } = this;
    if (round === undefined) return undefined;
    this.round = undefined;
    if (this.outstanding === 0) round.resolve();
    return round;
  }

  /**
   * For a collective that uses every pair of ranks: connects to the next half of them. Most of the
   * others have then connected to this one. If every rank dialled all the others at once, each pair
   * would make two sessions, and drop one.
   */
  *connectAhead(): Coroutine<void> {
    this.hasConnectedAhead = true;
    for (let distance = 1; 2 * distance < this.size; distance++) {
      const { connection } = this.job.peer(this.members[this.rankAt(distance)].worldRank);
      connection.hold();
      this.addToRound(connection);
    }
    yield this.waitAll();
    if (this.buffers.hasLostMemory) throw lostMemory();
  }

  /** `startSend`, and then `waitAll`. */
  *send(to: number, body: TypedArray): Coroutine<void> {
    this.startSend(to, body);
    yield this.waitAll();
  }

  /** `startReceive`, and then `waitAll`. */
  *receive(from: number, into?: TypedArray): Coroutine<TypedArray> {
    const incoming = this.startReceive(from, into);
    yield this.waitAll();
    return incoming.result;
  }

  exchange(to: number, body: TypedArray, from: number, into?: TypedArray): Coroutine<TypedArray> {
    this.startSend(to, body);
    return this.receive(from, into);
  }

  takes(receive: Receive, from: number, tag: number, type: Type, length: number): boolean {
    return (
      (tag === this.tag && receive.isFilledBy(type, length)) ||
      this.checkFit(receive, from, tag, type, length)
    );
  }

  private checkFit(
    { into, pending }: Receive,
    from: number,
    tag: number,
    type: Type,
    length: number,
  ): boolean {
    const fits =
      into === undefined
        ? type < Type.number
        : isCompatible(type, into) && length === byteLengthOf(into, type);
    if (fits && tag === this.tag) return true;
    const theirs = `${nameOf(type)}(${length / elementSize(type)})`;
    const ours = into === undefined ? 'an array' : `${nameOf(typeOf(into))}(${into.length})`;
    const problem =
      tag === this.tag
        ? `gave ${nameOfTag(tag)} other data than this rank: ${theirs} came for ${ours}`
        : `called ${callOf(tag)} where this rank called ${callOf(this.tag)}`;
    pending.reject(new DatError('DAT_INVALID_PARAMETER', `Rank ${from} ${problem}`));
    return false;
  }

  isPrivate(into: TypedArray): boolean {
    return !this.buffers.has(into.buffer);
  }

  resultOf(body: unknown): unknown {
    return body;
  }

  /** Returns this rank plus `distance`, modulo the size. */
  rankAt(distance: number): number {
    const rank = (this.rank + distance) % this.size;
    return rank < 0 ? rank + this.size : rank;
  }
}
