/** A communicator's point-to-point calls. */
import type { DatError, WaitOptions } from '../../dat/index.js';
import { engine } from '../../runtime/engine.js';
import { isPeerError } from '../../runtime/peer-errors.js';
import { checkWait, handled, WAIT_OPTIONS } from '../../runtime/pending.js';
import { checkBoolean, invalidState } from '../../support/arguments.js';
import { checkRank, checkTag, type NameCheck, nameCheck } from './arguments.js';
import type { Job } from './job.js';
import { Match } from './match-queue.js';
import { type Envelope, type MatchTable, Receive, type ReceiveKind } from './match-table.js';
import { Reply, type Send, SendMode } from './outbound.js';
import { type Member, Port } from './port.js';
import {
  MatchedProbes,
  type Message,
  Probes,
  type RankMap,
  Receives,
  type Status,
  StridedReceive,
} from './receive-kinds.js';
import { type Request, isTimeoutOrAbort, limitWait, limitsOf, rejectedCall } from './requests.js';
import { isStrided, type Strided } from './strided.js';
import {
  copyIfOverlapping,
  bodyOf,
  checkInto,
  temporaryBodyOf,
  Type,
  type TypedArray,
  typeOf,
} from './values.js';

export interface SendOptions extends WaitOptions {
  /** The destination. With `null`, which is MPI_PROC_NULL, the call does nothing. */
  readonly to: number | null;
  /** From 0, the default, to 2^31 - 1. */
  readonly tag?: number;
  /** Whether to resolve only once a receive has matched the message, however short: MPI_Ssend. */
  readonly synchronous?: boolean;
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
  extends Omit<SendOptions, 'synchronous'>, ReceiveOptions<T, From> {
  /** `'any'` is MPI_ANY_TAG. */
  readonly receiveTag?: number | 'any';
}

/** The immediate result of a receive from `null`, which is MPI_PROC_NULL. */
export interface NoMessage {
  readonly data: undefined;
  readonly from: null;
  readonly tag: null;
}

/** A message that `matchedProbe` has taken out of matching: MPI_Message. */
export interface MatchedMessage extends Status {
  /** Receives this message, once: MPI_Mrecv. If it does not fit `into`, it can be received again. */
  receive<S extends Strided>(options: WaitOptions & { readonly into: S }): Promise<Message<S>>;
  receive<T = unknown>(options?: Omit<ReceiveOptions<T>, 'from' | 'tag'>): Promise<Message<T>>;
}

const RECEIVE = ['from', 'tag', 'into', ...WAIT_OPTIONS];
const checkSend = nameCheck(['to', 'tag', ...WAIT_OPTIONS, 'synchronous']);
const checkReceive = nameCheck(RECEIVE);
const checkSendReceive = nameCheck(['to', ...RECEIVE, 'receiveTag']);
const checkProbe = nameCheck(['from', 'tag', ...WAIT_OPTIONS]);
const checkTryProbe = nameCheck(['from', 'tag']);
const checkMatchedReceive = nameCheck(['into', ...WAIT_OPTIONS]);
const NO_MESSAGE: NoMessage = Object.freeze({ data: undefined, from: null, tag: null });

type AnyReceiveOptions = ProbeOptions<number | null> & { readonly into?: unknown };
type AnyExchangeOptions = Omit<SendReceiveOptions<unknown, number | null>, 'into'> &
  AnyReceiveOptions;

const checkReceiveTag = (tag: unknown): number =>
  tag === 'any' ? Match.any : checkTag("receiveTag, unless it is 'any',", tag);

const packIfStrided = (data: unknown): unknown => (isStrided(data) ? data.pack() : data);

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
  private readonly sendReceives: Receives;
  private readonly probes: Probes;
  private readonly matchedProbes = new MatchedProbes((envelope) => this.handleFor(envelope));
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
    this.receives = new Receives('receive', ranks);
    this.sendReceives = new Receives('sendReceive', ranks);
    this.probes = new Probes(ranks);
    this.port = new Port(job, members, job.matchTables.get(members[rank].context) as MatchTable);
  }

  /**
   * Sends the elements of a typed array or a strided view, or any other value that `node:v8` could
   * copy: MPI_Send, or MPI_Isend if awaited later. Do not change an array until this resolves. The
   * send of a long array resolves only after a receive has matched it.
   */
  send(data: unknown, options: SendOptions): Promise<void> {
    try {
      this.checkOpen();
      checkSend('send', options);
      const to = this.destinationOf(options);
      const tag = 'tag' in options ? checkTag('tag', options.tag) : 0;
      const limits = limitsOf(options);
      const synchronous = 'synchronous' in options ? options.synchronous : undefined;
      const type = typeOf(data);
      if (limits === undefined && synchronous === undefined && to !== null && type < Type.number) {
        this.checkOpen();
        if (this.port.trySendArray(to, tag, type, data as TypedArray)) return engine.done();
      }
      return this.startSend(data, to, tag, synchronous, limits);
    } catch (error) {
      return rejectedCall(error);
    }
  }

  private startSend(
    given: unknown,
    to: number | null,
    tag: number,
    synchronous: boolean | undefined,
    limits: WaitOptions | undefined,
  ): Promise<void> {
    const mode = checkBoolean('synchronous', synchronous ?? false)
      ? SendMode.synchronous
      : SendMode.standard;
    const data = to === null ? undefined : packIfStrided(given);
    const type = typeOf(data);
    // Checking a signal may run a getter, which may send too.
    const convert = limits === undefined ? temporaryBodyOf : bodyOf;
    const body = to === null ? undefined : convert(type, data);
    this.checkReady('The send', limits);
    if (to === null) return engine.done();
    const send = this.port.send(to, tag, type, body as TypedArray, mode);
    if (send === undefined) return engine.done();
    if (limits === undefined) return send.promise;
    return limitWait(
      'The send',
      send.promise,
      limits,
      this.job.onUnhandled,
      this.sendRequest(to, send),
    );
  }

  /**
   * Receives the earliest message that matches: MPI_Recv, or MPI_Irecv if awaited later. Messages
   * from one rank match in the order of sending.
   */
  receive<T = unknown>(options?: ReceiveOptions<T>): Promise<Message<T>>;
  receive<S extends Strided, From extends number | null = number>(
    options: ProbeOptions<From> & { readonly into: S },
  ): Promise<Message<S> | (null extends From ? NoMessage : never)>;
  receive<T = unknown>(options: ReceiveOptions<T, number | null>): Promise<Message<T> | NoMessage>;
  receive(options: AnyReceiveOptions = {}): Promise<Message | NoMessage> {
    try {
      this.checkOpen();
      checkReceive('receive', options);
      const from = this.sourceOf(options);
      const tag = 'tag' in options ? checkTag('tag', options.tag) : Match.any;
      const limits = limitsOf(options);
      const { into: target } = options;
      if (isStrided(target)) return this.receiveStrided(target, from, tag, limits);
      const into = checkInto(target);
      this.checkReady('The receive', limits);
      if (from === null) return engine.ready(NO_MESSAGE);
      const { port } = this;
      const wire = limits === undefined ? port.replyWire(from, tag, into) : undefined;
      let reply = Reply.other;
      if (wire !== undefined) {
        // The result is known beforehand, so making it need not delay the reply.
        const mayResolve = engine.countImmediateCall();
        const message = { data: into, from: this.localRankOf(from), tag };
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

  private receiveStrided(
    view: Strided,
    from: number | null,
    tag: number,
    limits: WaitOptions | undefined,
  ): Promise<Message | NoMessage> {
    const kind = new StridedReceive('receive', this.ranks, view);
    this.checkReady('The receive', limits);
    if (from === null) return engine.ready(NO_MESSAGE);
    return this.promiseOf(
      'The receive',
      this.port.post(kind, from, tag, kind.packed, true),
      limits,
    );
  }

  /**
   * Sends and receives at once, so that a ring of ranks cannot deadlock: MPI_Sendrecv. `into` may
   * be `data`, as in MPI_Sendrecv_replace.
   */
  sendReceive<T = unknown>(data: unknown, options: SendReceiveOptions<T>): Promise<Message<T>>;
  sendReceive<S extends Strided, From extends number | null = number>(
    data: unknown,
    options: Omit<SendReceiveOptions<unknown, From>, 'into'> & { readonly into: S },
  ): Promise<Message<S> | (null extends From ? NoMessage : never)>;
  sendReceive<T = unknown>(
    data: unknown,
    options: SendReceiveOptions<T, number | null>,
  ): Promise<Message<T> | NoMessage>;
  sendReceive(given: unknown, options: AnyExchangeOptions): Promise<Message | NoMessage> {
    try {
      this.checkOpen();
      checkSendReceive('sendReceive', options);
      const to = this.destinationOf(options);
      const from = this.sourceOf(options);
      const tag = 'tag' in options ? checkTag('tag', options.tag) : undefined;
      const wanted =
        'receiveTag' in options ? checkReceiveTag(options.receiveTag) : (tag ?? Match.any);
      const limits = limitsOf(options);
      const { into: target } = options;
      const data = to === null ? undefined : packIfStrided(given);
      const type = typeOf(data);
      const body = to === null ? undefined : bodyOf(type, data);
      const unpacker = isStrided(target)
        ? new StridedReceive('sendReceive', this.ranks, target)
        : undefined;
      const into = unpacker?.packed ?? checkInto(target);
      this.checkReady('The exchange', limits);
      const send =
        body &&
        this.port.send(
          to as number,
          tag ?? 0,
          type,
          copyIfOverlapping(body, unpacker?.view.array ?? into),
          SendMode.standard,
        );
      let receive, received: Promise<Message | NoMessage>;
      if (from === null) received = engine.ready(NO_MESSAGE);
      else {
        // With `limits` it must be posted, since a getter of the signal may have detached `into`.
        const replyTag = (limits ?? unpacker) === undefined ? wanted : Match.any;
        receive = this.port.receive(unpacker ?? this.sendReceives, from, wanted, into, replyTag);
        received = (receive?.pending.promise ??
          engine.ready({
            data: into,
            from: this.localRankOf(from),
            tag: wanted,
          })) as Promise<Message>;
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
    return this.startProbe('probe', this.probes, options);
  }

  /** Like `probe`, but does not wait: MPI_Iprobe. It calls `progress` first. */
  tryProbe(options: Omit<ProbeOptions, keyof WaitOptions> = {}): Status | undefined {
    const envelope = this.findMessage('tryProbe', options);
    return envelope && this.statusOf(envelope);
  }

  /**
   * Like `probe`, but only the result's `receive` can then get the message: MPI_Mprobe. Use it where
   * another receive could run between a probe and its receive.
   */
  matchedProbe(options: ProbeOptions = {}): Promise<MatchedMessage> {
    return this.startProbe('matchedProbe', this.matchedProbes, options);
  }

  /** Like `matchedProbe`, but does not wait: MPI_Improbe. It calls `progress` first. */
  tryMatchedProbe(options: Omit<ProbeOptions, keyof WaitOptions> = {}): MatchedMessage | undefined {
    const envelope = this.findMessage('tryMatchedProbe', options);
    return envelope && this.handleFor(this.port.matchTable.hold(envelope));
  }

  private startProbe<T>(call: string, kind: ReceiveKind, options: ProbeOptions): Promise<T> {
    try {
      const [from, tag] = this.patternOf(call, options, checkProbe);
      const limits = limitsOf(options);
      this.checkReady('The probe', limits);
      return this.promiseOf('The probe', this.port.post(kind, from, tag, undefined, true), limits);
    } catch (error) {
      return rejectedCall(error);
    }
  }

  private findMessage(call: string, options: ProbeOptions): Envelope | undefined {
    const [from, tag] = this.patternOf(call, options, checkTryProbe);
    this.progress();
    return this.port.matchTable.find(from, tag);
  }

  private statusOf({ from, tag, type, length }: Envelope): Status {
    return this.probes.statusOf(from, tag, type, length);
  }

  private handleFor(envelope: Envelope): MatchedMessage {
    const receive = (options: AnyReceiveOptions = {}): Promise<never> => {
      try {
        return this.receiveMatched(envelope, options);
      } catch (error) {
        return rejectedCall(error);
      }
    };
    return { ...this.statusOf(envelope), receive };
  }

  private receiveMatched<T>(envelope: Envelope, options: AnyReceiveOptions): Promise<T> {
    this.checkOpen();
    checkMatchedReceive('the receive of a matched message', options);
    const limits = limitsOf(options);
    const { into: target } = options;
    const unpacker = isStrided(target)
      ? new StridedReceive('receive', this.ranks, target)
      : undefined;
    const into = unpacker?.packed ?? checkInto(target);
    this.checkReady('The receive', limits);
    const receive = new Receive(unpacker ?? this.receives, envelope.from, envelope.tag, into);
    if (!this.port.matchTable.receiveHeld(envelope, receive)) {
      throw invalidState('This message has been received already');
    }
    receive.pending.hold();
    return this.promiseOf('The receive', receive, limits);
  }

  /**
   * Polls once, as MPI_Test does, to advance connections, messages, collectives and windows. It is
   * for code that computes without awaiting. Returns whether there was any work.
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

  private localRankOf(worldRank: number): number {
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
    // If the receive fails, the caller must be free to reuse `data`.
    // After a timeout or an abort this promise is `error.completion`, which always waits for the
    // send.
    const outcome = received.catch(async (error: unknown) => {
      if (isTimeoutOrAbort(error)) await sent;
      else if (!send.isSettled) await this.port.releaseArray(to, send);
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
