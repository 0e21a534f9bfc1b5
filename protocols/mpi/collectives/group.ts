/** What the collectives stand on: the ranks of a communicator, one collective at a time. */
import { DatError } from '../../../dat/index.js';
import { isPeerError } from '../../../runtime/peer-errors.js';
import { handled } from '../../../runtime/pending.js';
import { Fifo } from '../../../support/fifo.js';
import { immediate, refusal } from '../arguments.js';
import { describe, lostMemory } from '../errors.js';
import type { Job } from '../job.js';
import { type Envelope, type Mailbox, Match, Receive } from '../mailbox.js';
import { type Member, Port, SENT } from '../port.js';
import { elementSize, nameOf, suits, type TypedArray, typeOf } from '../values.js';
import { Loans } from './loans.js';

/** The low bits of a collective's tag say which it is; the rest count the collectives. */
const NAMES = [
  ...['barrier', 'broadcast', 'reduce', 'allReduce', 'scan', 'gather', 'scatter', 'allGather'],
  ...['allToAll', 'split', 'close', 'createWindow', 'fence', 'closing a window'],
  ...['reduce of a long array', 'allReduce of a long array'],
] as const;
const NAME_BITS = 4;
const MAX_COUNT = 0x3ff_ffff;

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
}

const nameOfTag = (tag: number): string => NAMES.at(tag & (2 ** NAME_BITS - 1)) ?? 'something else';

const callOf = (tag: number): string => `${nameOfTag(tag)} as collective ${tag >> NAME_BITS}`;

const NO_LOANS = new Loans();

/** It takes a rank's next message whatever the tag, so that ranks out of step get an error. */
class Step extends Receive<TypedArray> {
  constructor(
    from: number,
    into: TypedArray | undefined,
    private readonly expected: number,
  ) {
    super(from, Match.any, into);
  }

  takes({ tag, type, length }: Envelope): boolean {
    const { into, expected } = this;
    let problem;
    if (tag !== expected) {
      problem = `called ${callOf(tag)} where this rank called ${callOf(expected)}`;
    } else if (into !== undefined && (length !== into.byteLength || !suits(type, into))) {
      const theirs = `${nameOf(type)}(${length / elementSize(type)})`;
      const ours = `${nameOf(typeOf(into))}(${into.length})`;
      problem = `gave ${nameOfTag(tag)} other data than this rank: ${theirs} came for ${ours}`;
    } else return true;
    this.reject(new DatError('DAT_INVALID_PARAMETER', `Rank ${this.from} ${problem}`));
    return false;
  }

  deliver(_envelope: Envelope, body: TypedArray): void {
    this.resolve(body);
  }
}

export class Group {
  readonly size: number;
  private readonly port: Port;
  private tag = 0;
  private count = 0;
  private busy = false;
  /** Those of the collective that is running. */
  private loans = NO_LOANS;
  private readonly queue = new Fifo<() => void>();

  constructor(
    private readonly job: Job,
    readonly members: readonly Member[],
    readonly rank: number,
    mailbox: Mailbox,
  ) {
    this.size = members.length;
    this.port = new Port(job, members, mailbox);
  }

  static nameOf(collective: Collective): string {
    return NAMES[collective];
  }

  /**
   * Runs a collective after those called before it. If they overlapped, the first steps of later
   * ones could take all the room that the last step of an earlier one needs. A collective that
   * fails part of the way fails the job, since the other ranks would wait for ever.
   */
  run<T>(
    collective: Collective,
    steps: (group: Group) => Promise<T>,
    loans = NO_LOANS,
  ): Promise<T> {
    const outcome = this.busy
      ? this.later(collective, steps, loans)
      : this.start(collective, steps, loans);
    const fail = (cause: unknown): never => {
      const { job } = this;
      // A step that meets a lost array fails in whatever way its copy does.
      const error = cause !== job.failure && loans.isBroken ? lostMemory() : cause;
      if (error === job.failure || isPeerError(error)) void handled(promise);
      job.fail(job.rank, `failed in ${NAMES[collective]}: ${describe(error)}`, error);
      this.finish();
      throw error;
    };
    const promise: Promise<T> = outcome.then((result) => {
      if (loans.isBroken) fail(lostMemory());
      this.finish();
      return collective === Collective.barrier ? (undefined as T) : result;
    }, fail);
    return promise;
  }

  /** Retags the running collective, so that a rank which chose another algorithm gets an error. */
  runAs(collective: Collective): void {
    this.tag = (this.count << NAME_BITS) | collective;
  }

  /** Resolves when the collectives that have been called have ended. */
  async idle(): Promise<void> {
    if (!this.busy) return;
    await new Promise<void>((resolve) => this.queue.push(resolve));
    this.finish();
  }

  private start<T>(
    collective: Collective,
    steps: (group: Group) => Promise<T>,
    loans: Loans,
  ): Promise<T> {
    this.busy = true;
    this.loans = loans;
    this.count = (this.count + 1) & MAX_COUNT;
    this.runAs(collective);
    try {
      if (loans.isBroken) throw lostMemory();
      return this.size === 1 ? steps(this).then(immediate) : steps(this);
    } catch (error) {
      return refusal(error);
    }
  }

  private later<T>(
    collective: Collective,
    steps: (group: Group) => Promise<T>,
    loans: Loans,
  ): Promise<T> {
    return new Promise<void>((resolve) => this.queue.push(resolve)).then(() => {
      if (this.job.failure !== undefined) throw this.job.failure;
      return this.start(collective, steps, loans);
    });
  }

  private finish(): void {
    this.loans = NO_LOANS;
    if (this.queue.length > 0) this.queue.shift()();
    else this.busy = false;
  }

  /** Once one of the caller's arrays is lost nothing is sent, since any body may derive from it. */
  send(to: number, body: TypedArray): Promise<void> {
    if (this.loans.isBroken) return handled(Promise.reject(lostMemory()));
    return this.port.send(to, this.tag, typeOf(body), body)?.promise ?? SENT;
  }

  /** With `into`, the message must fill it exactly. */
  receive(from: number, into?: TypedArray): Promise<TypedArray> {
    const step = new Step(this.members[from].worldRank, into, this.tag);
    this.port.post(step);
    return step.promise;
  }

  exchange(to: number, body: TypedArray, from: number, into?: TypedArray): Promise<TypedArray> {
    const sent = this.send(to, body);
    const received = this.receive(from, into);
    return sent === SENT ? received : Promise.all([received, sent]).then(([theirs]) => theirs);
  }

  /** The rank that is `distance` further round the ring. */
  along(distance: number): number {
    const rank = (this.rank + distance) % this.size;
    return rank < 0 ? rank + this.size : rank;
  }
}
