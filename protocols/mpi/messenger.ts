/** A communicator's point-to-point calls. */
import type { DatError, WaitOptions } from '../../dat/index.js';
import { engine } from '../../runtime/engine.js';
import { isPeerError } from '../../runtime/peer-errors.js';
import { checkWait, handled, WAIT_OPTIONS } from '../../runtime/pending.js';
import { checkRank, checkTag, type NameCheck, nameCheck } from './arguments.js';
import type { Job } from './job.js';
import { Match } from './match-queue.js';
import type { MatchTable, Receive, ReceiveKind } from './match-table.js';
import { Reply, type Send } from './outbound.js';
import { type Member, Port } from './port.js';
import { type Request, isTimeoutOrAbort, limitWait, limitsOf, rejectedCall } from './requests.js';
import {
  copyIfOverlapping,
  bodyOf,
  checkInto,
  elementSize,
  fitError,
  nameOf,
  temporaryBodyOf,
  Type,
  type TypedArray,
  type TypeName,
  typeOf,
} from './values.js';

export interface SendOptions extends WaitOptions {
  /** The destination. With `null`, which is MPI_PROC_NULL, the call does nothing. */
  readonly to: number | null;
  /** From 0, the default, to 2^31 - 1. */
  readonly tag?: number;
}

/**
 * Omit `from` for MPI_ANY_SOURCE, and `tag` for MPI_ANY_TAG. An explicit `undefined` is an error.
 */
export interface ProbeOptions<From = number> extends WaitOptions {
  readonly from?: From;
  readonly tag?: number;
}

export interface ReceiveOptions<T = unknown, From = number> extends ProbeOptions<From> {
  /** Where to put the message. If it does not fit, the call fails and the message is kept. */
  readonly into?: T & TypedArray;
}

/** The options of `sendReceive`. `tag` applies to both messages, unless there is a `receiveTag`. */
export interface SendReceiveOptions<T = unknown, From = number>
  extends SendOptions, ReceiveOptions<T, From> {
  readonly receiveTag?: number;
}

export interface Message<T = unknown> {
  /** With `into`, the part of that array that was filled. */
  readonly data: T;
  readonly from: number;
  readonly tag: number;
}

/** The immediate result of a receive from `null`, which is MPI_PROC_NULL. */
export interface NoMessage {
  readonly data: undefined;
  readonly from: null;
  readonly tag: null;
}

/** Describes a message that is waiting to be received: MPI_Status. */
export interface Status {
  readonly from: number;
  readonly tag: number;
  readonly type: TypeName;
  /** The length in elements or, for a serialised value, in bytes. */
  readonly length: number;
}

const RECEIVE = ['from', 'tag', 'into', ...WAIT_OPTIONS];
const checkSend = nameCheck(['to', 'tag', ...WAIT_OPTIONS]);
const checkReceive = nameCheck(RECEIVE);
const checkSendReceive = nameCheck(['to', ...RECEIVE, 'receiveTag']);
const checkProbe = nameCheck(['from', 'tag', ...WAIT_OPTIONS]);
const checkTryProbe = nameCheck(['from', 'tag']);
const NO_MESSAGE: NoMessage = Object.freeze({ data: undefined, from: null, tag: null });

type AnyReceiveOptions = ReceiveOptions<unknown, number | null>;
/** Maps ranks in the world to ranks in a communicator. It is `undefined` if they are the same. */
type RankMap = ReadonlyMap<number, number> | undefined;

class Receives implements ReceiveKind {
  constructor(private readonly ranks: RankMap) {}

  takes(receive: Receive, _from: number, _tag: number, type: Type, length: number): boolean {
    const { into } = receive;
    if (into === undefined || (length > 0 && receive.isFilledBy(type, length))) return true;
    const problem = fitError(type, length, into);
    if (problem !== undefined) receive.pending.reject(problem);
    return problem === undefined;
  }

  resultOf(data: unknown, from: number, tag: number): Message {
    return { data, from: this.ranks?.get(from) ?? from, tag };
  }
}

class Probes implements ReceiveKind {
  constructor(private readonly ranks: RankMap) {}

  statusOf(from: number, tag: number, type: Type, length: number): Status {
    from = this.ranks?.get(from) ?? from;
    return { from, tag, type: nameOf(type), length: length / elementSize(type) };
  }

  takes({ pending }: Receive, from: number, tag: number, type: Type, length: number): boolean {
    pending.resolve(this.statusOf(from, tag, type, length));
    return false;
  }

  resultOf(): void {
    // Never called, since a probe consumes no message.
  }
}

/** The point-to-point calls of a `Communicator`. */
export abstract class Messenger {
  /** This process's rank in the communicator, from 0: MPI_Comm_rank. */
  readonly rank: number;
  /** The number of ranks: MPI_Comm_size. */
  readonly size: number;
  /** @internal */
  protected readonly job: Job;
  /** @internal Once the communicator is closed, the error with which calls are refused. */
  protected closedReason: DatError | undefined = undefined;
  private readonly members: readonly Member[];
  private readonly ranks: RankMap;
  private readonly receives: Receives;
  private readonly probes: Probes;
  private readonly port: Port;

  /** @internal */
  constructor(job: Job, members: readonly Member[], rank: number) {
    this.rank = rank;
    this.size = members.length;
    this.job = job;
    this.members = members;
    const ranks = (this.ranks = members.every(({ worldRank }, index) => worldRank === index)
      ? undefined
      : new Map(members.map(({ worldRank }, index) => [worldRank, index])));
    this.receives = new Receives(ranks);
    this.probes = new Probes(ranks);
    this.port = new Port(job, members, job.matchTables.get(members[rank].context) as MatchTable);
  }

  /**
   * Sends a typed array as it is, or any other value that `structuredClone` could copy: MPI_Send,
   * or MPI_Isend if awaited later. Do not change an array until this resolves. The send of a long
   * array resolves only after a receive has matched it.
   */
  send(data: unknown, options: SendOptions): Promise<void> {
    try {
      this.checkOpen();
      checkSend('send', options);
      const to = this.destinationOf(options);
      const tag = 'tag' in options ? checkTag('tag', options.tag) : 0;
      const limits = limitsOf(options);
      const type = typeOf(data);
      if (limits === undefined && to !== null && type < Type.number) {
        this.checkOpen();
        if (this.port.trySendArray(to, tag, type, data as TypedArray)) return engine.done();
      }
      // Checking a signal may run a getter, which may send too.
      const convert = limits === undefined ? temporaryBodyOf : bodyOf;
      const body = to === null ? undefined : convert(type, data);
      this.checkReady('The send', limits);
      if (to === null) return engine.done();
      const send = this.port.send(to, tag, type, body as TypedArray);
      if (send === undefined) return engine.done();
      if (limits === undefined) return send.promise;
      return limitWait(
        'The send',
        send.promise,
        limits,
        this.job.onUnhandled,
        this.sendRequest(to, send),
      );
    } catch (error) {
      return rejectedCall(error);
    }
  }

  /**
   * Receives the earliest message that matches: MPI_Recv, or MPI_Irecv if awaited later. Messages
   * from one rank match in the order of sending.
   */
  receive<T = unknown>(options?: ReceiveOptions<T>): Promise<Message<T>>;
  receive<T = unknown>(options: ReceiveOptions<T, number | null>): Promise<Message<T> | NoMessage>;
  receive(options: AnyReceiveOptions = {}): Promise<Message | NoMessage> {
    try {
      this.checkOpen();
      checkReceive('receive', options);
      const from = this.sourceOf(options);
      const tag = 'tag' in options ? checkTag('tag', options.tag) : Match.any;
      const limits = limitsOf(options);
      const into = checkInto(options.into);
      this.checkReady('The receive', limits);
      if (from === null) return engine.ready(NO_MESSAGE);
      const { port } = this;
      const wire = limits === undefined ? port.replyWire(from, tag, into) : undefined;
      let reply = Reply.other;
      if (wire !== undefined) {
        // The result is known beforehand, so making it need not delay the reply.
        const mayResolve = engine.countImmediateCall();
        const message = { data: into, from: this.rankOf(from), tag };
        const promise = Promise.resolve(message);
        reply = wire.receiveReply(port.matchTable.context, tag, into as TypedArray);
        if (reply === Reply.received) return mayResolve ? promise : engine.resolved(message);
      }
      const receive = port.post(this.receives, from, tag, into, reply === Reply.other);
      return this.promiseOf('The receive', receive, limits);
    } catch (error) {
      return rejectedCall(error);
    }
  }

  /**
   * Sends and receives at once, so that a ring of ranks cannot deadlock: MPI_Sendrecv. `into` may
   * be `data`, as in MPI_Sendrecv_replace.
   */
  sendReceive<T = unknown>(data: unknown, options: SendReceiveOptions<T>): Promise<Message<T>>;
  sendReceive<T = unknown>(
    data: unknown,
    options: SendReceiveOptions<T, number | null>,
  ): Promise<Message<T> | NoMessage>;
  sendReceive(
    data: unknown,
    options: SendReceiveOptions<unknown, number | null>,
  ): Promise<Message | NoMessage> {
    try {
      this.checkOpen();
      checkSendReceive('sendReceive', options);
      const to = this.destinationOf(options);
      const from = this.sourceOf(options);
      const tag = 'tag' in options ? checkTag('tag', options.tag) : undefined;
      const wanted =
        'receiveTag' in options ? checkTag('receiveTag', options.receiveTag) : (tag ?? Match.any);
      const limits = limitsOf(options);
      const { into: target } = options;
      const type = typeOf(data);
      const body = to === null ? undefined : bodyOf(type, data);
      const into = checkInto(target);
      this.checkReady('The exchange', limits);
      const send =
        body && this.port.send(to as number, tag ?? 0, type, copyIfOverlapping(body, into));
      let receive, received: Promise<Message | NoMessage>;
      if (from === null) received = engine.ready(NO_MESSAGE);
      else {
        // With `limits` it must be posted, since a getter of the signal may have detached `into`.
        const replyTag = limits === undefined ? wanted : Match.any;
        receive = this.port.receive(this.receives, from, wanted, into, replyTag);
        received = (receive?.pending.promise ??
          engine.ready({ data: into, from: this.rankOf(from), tag: wanted })) as Promise<Message>;
      }
      const both = send === undefined ? received : this.both(to as number, send, received, receive);
      if (limits === undefined) return both;
      const request = this.exchangeRequest(receive, to, send);
      return limitWait('The exchange', both, limits, this.job.onUnhandled, request);
    } catch (error) {
      return rejectedCall(error);
    }
  }

  /** Waits for a message that matches, and leaves it to be received: MPI_Probe. */
  probe(options: ProbeOptions = {}): Promise<Status> {
    try {
      const [from, tag] = this.patternOf('probe', options, checkProbe);
      const limits = limitsOf(options);
      this.checkReady('The probe', limits);
      const probe = this.port.receive(this.probes, from, tag, undefined, Match.any) as Receive;
      return this.promiseOf('The probe', probe, limits);
    } catch (error) {
      return rejectedCall(error);
    }
  }

  /** Like `probe`, but does not wait: MPI_Iprobe. It calls `progress` first. */
  tryProbe(options: Omit<ProbeOptions, keyof WaitOptions> = {}): Status | undefined {
    const [from, tag] = this.patternOf('tryProbe', options, checkTryProbe);
    this.progress();
    const envelope = this.port.matchTable.find(from, tag);
    return (
      envelope && this.probes.statusOf(envelope.from, envelope.tag, envelope.type, envelope.length)
    );
  }

  /**
   * Polls once, to advance messages and other ranks' window operations, as MPI_Test does. It is for
   * code that computes without awaiting. Returns whether there was any work. New connections and
   * collectives still need the event loop.
   */
  progress(): boolean {
    this.checkOpen();
    const worked = this.job.adapter.progress();
    this.checkOpen();
    return worked;
  }

  /** @internal */
  checkOpen(): void {
    const reason = this.job.closedReason ?? this.closedReason;
    if (reason !== undefined) throw reason;
  }

  /**
   * @internal The last check before a call starts. It must follow all reading of the arguments,
   * since a getter may have closed the communicator or fired the signal.
   */
  checkReady(what: string, limits: WaitOptions | undefined): void {
    this.checkOpen();
    if (limits !== undefined) checkWait(what, limits);
  }

  private rankOf(worldRank: number): number {
    return this.ranks === undefined ? worldRank : (this.ranks.get(worldRank) as number);
  }

  private promiseOf<T>(
    what: string,
    receive: Receive,
    limits: WaitOptions | undefined,
  ): Promise<T> {
    const promise = receive.pending.promise as Promise<T>;
    if (limits === undefined) return promise;
    return limitWait(what, promise, limits, this.job.onUnhandled, this.receiveRequest(receive));
  }

  private destinationOf({ to }: SendOptions): number | null {
    return to === null ? null : checkRank('to', to, this.size);
  }

  /** Returns `from` as a rank in the world, `Match.any` or `null`. */
  private sourceOf(options: ProbeOptions<number | null>): number | null {
    if (!('from' in options)) return Match.any;
    const { from } = options;
    return from === null ? null : this.members[checkRank('from', from, this.size)].worldRank;
  }

  private patternOf(
    call: string,
    options: ProbeOptions,
    checkNames: NameCheck,
  ): [from: number, tag: number] {
    this.checkOpen();
    checkNames(call, options);
    const from = this.sourceOf(options) ?? checkRank('from', null, this.size);
    return [from, 'tag' in options ? checkTag('tag', options.tag) : Match.any];
  }

  /** Joins the send and the receive of a `sendReceive` into one promise. */
  private both<T>(to: number, send: Send, received: Promise<T>, receive?: Receive): Promise<T> {
    const sent = send.promise;
    // If the receive fails, the caller must be free to reuse `data`: copy it, or wait for the send.
    // After a timeout or an abort this promise is `error.completion`, which always waits for the
    // send.
    const outcome = received.catch(async (error: unknown) => {
      if (isTimeoutOrAbort(error) || !(send.isSettled || this.port.takeCopy(to, send))) await sent;
      throw error;
    });
    // If the send fails, cancel or await the receive. Left posted, it would consume a message that
    // the application never sees, or write to `into` after the call has ended.
    const gone = sent.catch(async (error: unknown) => {
      if (receive !== undefined && this.port.matchTable.withdraw(receive))
        receive.pending.reject(error as DatError);
      await Promise.allSettled([received]);
      throw error;
    });
    const promise: Promise<T> = Promise.all([outcome, gone]).then(
      ([message]) => message,
      (error: unknown) => {
        if (isPeerError(error)) void handled(promise);
        throw error;
      },
    );
    return promise;
  }

  private sendRequest(to: number, send: Send): Request {
    return requestOf(send, () => this.port.withdraw(to, send));
  }

  /**
   * Returns the `Request` of a `sendReceive`. Cancelling it withdraws an unmatched receive even if
   * the send cannot be cancelled, or that receive would take the message that is meant for a retry.
   */
  private exchangeRequest(
    receive: Receive | undefined,
    to: number | null,
    send: Send | undefined,
  ): Request {
    const receiving = receive && this.receiveRequest(receive);
    const sending = to === null || send === undefined ? undefined : this.sendRequest(to, send);
    return {
      get isSettled() {
        return receiving?.isSettled !== false && sending?.isSettled !== false;
      },
      cancel(error) {
        if (receiving?.cancel(error) === false) return false;
        return sending === undefined || sending.isSettled || sending.cancel(error);
      },
    };
  }

  private receiveRequest(receive: Receive): Request {
    return requestOf(receive.pending, () => this.port.matchTable.withdraw(receive));
  }
}

function requestOf(call: Pick<Send, 'isSettled' | 'reject'>, withdraw: () => boolean): Request {
  return {
    get isSettled() {
      return call.isSettled;
    },
    cancel(error) {
      if (!withdraw()) return false;
      // A plain `reject`: `limitWait` handles this promise, and decides whether it is a peer error.
      call.reject(error);
      return true;
    },
  };
}
