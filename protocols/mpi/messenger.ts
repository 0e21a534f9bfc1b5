/** A communicator's calls between two ranks. */
import type { DatError, WaitOptions } from '../../dat/index.js';
import { isPeerError } from '../../runtime/peer-errors.js';
import { checkWait, handled, WAIT_OPTIONS } from '../../runtime/pending.js';
import {
  checkNames,
  checkRank,
  checkTag,
  type Errand,
  immediate,
  isFromALimit,
  limit,
  limitsOf,
  refusal,
} from './arguments.js';
import type { Job } from './job.js';
import { type Envelope, type Mailbox, Match, Receive, type Receiver } from './mailbox.js';
import type { Send } from './outbound.js';
import { type Member, Port, SENT } from './port.js';
import {
  apartFrom,
  bodyOf,
  checkInto,
  elementSize,
  misfit,
  nameOf,
  type TypedArray,
  type TypeName,
  typeOf,
  valueOf,
} from './values.js';

export interface SendOptions extends WaitOptions {
  /** `null` is nobody, as MPI_PROC_NULL is: the call does nothing. */
  readonly to: number | null;
  /** From 0, the default, to 2^31 - 1. */
  readonly tag?: number;
}

/** Leaving `from` or `tag` out means any. Giving either as `undefined` is an error. */
export interface ProbeOptions<From = number> extends WaitOptions {
  readonly from?: From;
  readonly tag?: number;
}

export interface ReceiveOptions<T = unknown, From = number> extends ProbeOptions<From> {
  /** Where to put the message. If it does not fit, the call fails and the message is kept. */
  readonly into?: T & TypedArray;
}

/** `tag` is that of both messages, unless there is a `receiveTag`. */
export interface SendReceiveOptions<T = unknown, From = number>
  extends SendOptions, ReceiveOptions<T, From> {
  readonly receiveTag?: number;
}

export interface Message<T = unknown> {
  /** With `into`, as much of that array as was filled. */
  readonly data: T;
  readonly from: number;
  readonly tag: number;
}

/** What comes, at once, from the `null` rank. */
export interface NoMessage {
  readonly data: undefined;
  readonly from: null;
  readonly tag: null;
}

/** A message that is waiting to be received. */
export interface Status {
  readonly from: number;
  readonly tag: number;
  readonly type: TypeName;
  /** In elements; for a value, in bytes. */
  readonly length: number;
}

const SEND = ['to', 'tag', ...WAIT_OPTIONS] as const;
const PROBE = ['from', 'tag', ...WAIT_OPTIONS] as const;
const RECEIVE = ['from', 'into', 'tag', ...WAIT_OPTIONS] as const;
const SEND_RECEIVE = ['to', ...RECEIVE, 'receiveTag'] as const;
const NO_MESSAGE: NoMessage = Object.freeze({ data: undefined, from: null, tag: null });

type AnyReceiveOptions = ReceiveOptions<unknown, number | null>;
/** By rank in the world, the rank in a communicator. The world itself needs none. */
type Ranks = ReadonlyMap<number, number> | undefined;

const senderOf = ({ source }: Envelope, ranks: Ranks): number =>
  ranks?.get(source.rank) ?? source.rank;

function statusOf(envelope: Envelope, ranks: Ranks): Status {
  const { tag, type, length } = envelope;
  const from = senderOf(envelope, ranks);
  return { from, tag, type: nameOf(type), length: length / elementSize(type) };
}

class MessageReceive extends Receive<Message> {
  constructor(
    from: number,
    tag: number,
    into: TypedArray | undefined,
    private readonly ranks: Ranks,
  ) {
    super(from, tag, into);
  }

  takes({ type, length }: Envelope): boolean {
    const problem = this.into && misfit(type, length, this.into);
    if (problem !== undefined) this.reject(problem);
    return problem === undefined;
  }

  deliver(envelope: Envelope, body: TypedArray): void {
    try {
      const data = this.into === undefined ? valueOf(envelope.type, body) : body;
      this.resolve({ data, from: senderOf(envelope, this.ranks), tag: envelope.tag });
    } catch (error) {
      this.reject(error as DatError);
    }
  }
}

class Probe extends Receive<Status> {
  constructor(
    from: number,
    tag: number,
    private readonly ranks: Ranks,
  ) {
    super(from, tag, undefined);
  }

  takes(envelope: Envelope): boolean {
    this.resolve(statusOf(envelope, this.ranks));
    return false;
  }

  deliver(): void {
    // It takes no message.
  }
}

export abstract class Messenger {
  /** This process's place among the ranks, from 0. */
  readonly rank: number;
  readonly size: number;
  /** @internal */
  protected readonly job: Job;
  /** @internal Why the communicator takes no more calls. */
  protected closure: DatError | undefined = undefined;
  private readonly members: readonly Member[];
  private readonly ranks: Ranks;
  private readonly port: Port;

  /** @internal */
  constructor(job: Job, members: readonly Member[], rank: number) {
    this.rank = rank;
    this.size = members.length;
    this.job = job;
    this.members = members;
    this.ranks = members.every(({ worldRank }, index) => worldRank === index)
      ? undefined
      : new Map(members.map(({ worldRank }, index) => [worldRank, index]));
    this.port = new Port(job, members, job.mailboxes.get(members[rank].context) as Mailbox);
  }

  /**
   * Sends a typed array as it is, or any other value that `structuredClone` could copy. Leave an
   * array alone until this resolves, which for a large one is not before it is being received.
   */
  send(data: unknown, options: SendOptions): Promise<void> {
    try {
      this.checkOpen();
      checkNames('send', options, SEND);
      const to = this.destinationOf(options);
      const tag = 'tag' in options ? checkTag('tag', options.tag) : 0;
      const limits = limitsOf(options);
      const type = typeOf(data);
      const body = to === null ? undefined : bodyOf(type, data);
      this.checkReady('The send', limits);
      if (to === null) return immediate(undefined);
      const send = this.port.send(to, tag, type, body as TypedArray);
      if (send === undefined) return SENT;
      if (limits === undefined) return send.promise;
      return limit('The send', send.promise, limits, this.job.onUnhandled, this.sending(to, send));
    } catch (error) {
      return refusal(error);
    }
  }

  /** The earliest message that matches. Those from one rank are matched in the order of sending. */
  receive<T = unknown>(options?: ReceiveOptions<T>): Promise<Message<T>>;
  receive<T = unknown>(options: ReceiveOptions<T, number | null>): Promise<Message<T> | NoMessage>;
  receive(options: AnyReceiveOptions = {}): Promise<Message | NoMessage> {
    try {
      this.checkOpen();
      checkNames('receive', options, RECEIVE);
      const from = this.sourceOf(options);
      const tag = 'tag' in options ? checkTag('tag', options.tag) : Match.any;
      const limits = limitsOf(options);
      const into = checkInto(options.into);
      this.checkReady('The receive', limits);
      if (from === null) return immediate(NO_MESSAGE);
      const receive = new MessageReceive(from, tag, into, this.ranks);
      return this.post('The receive', receive, limits);
    } catch (error) {
      return refusal(error);
    }
  }

  /** Sends and receives at once, so that a ring of ranks cannot deadlock. `into` may be `data`. */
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
      checkNames('sendReceive', options, SEND_RECEIVE);
      const [to, from] = [this.destinationOf(options), this.sourceOf(options)];
      const tag = 'tag' in options ? checkTag('tag', options.tag) : undefined;
      const wanted = 'receiveTag' in options ? checkTag('receiveTag', options.receiveTag) : tag;
      const limits = limitsOf(options);
      const { into: target } = options;
      const type = typeOf(data);
      const body = to === null ? undefined : bodyOf(type, data);
      const into = checkInto(target);
      this.checkReady('The exchange', limits);
      const send = body && this.port.send(to as number, tag ?? 0, type, apartFrom(body, into));
      const receive =
        from === null ? undefined : new MessageReceive(from, wanted ?? Match.any, into, this.ranks);
      if (receive !== undefined) this.port.post(receive);
      const received: Promise<Message | NoMessage> = receive?.promise ?? immediate(NO_MESSAGE);
      const both = send === undefined ? received : this.both(to as number, send, received, receive);
      if (limits === undefined) return both;
      const errand = this.exchanging(receive, to, send);
      return limit('The exchange', both, limits, this.job.onUnhandled, errand);
    } catch (error) {
      return refusal(error);
    }
  }

  /** Waits for a message that matches, and leaves it to be received. */
  probe(options: ProbeOptions = {}): Promise<Status> {
    try {
      const [from, tag] = this.patternOf('probe', options, PROBE);
      const limits = limitsOf(options);
      this.checkReady('The probe', limits);
      return this.post('The probe', new Probe(from, tag, this.ranks), limits);
    } catch (error) {
      return refusal(error);
    }
  }

  /** Like `probe`, for a message that is here already: MPI_Iprobe. It calls `progress` first. */
  tryProbe(options: Omit<ProbeOptions, keyof WaitOptions> = {}): Status | undefined {
    const [from, tag] = this.patternOf('tryProbe', options, ['from', 'tag']);
    this.progress();
    const envelope = this.port.mailbox.find(from, tag);
    return envelope && statusOf(envelope, this.ranks);
  }

  /**
   * Moves messages and serves windows once, from code that computes without awaiting. It says
   * whether there was anything to do. New connections and collectives need the event loop.
   */
  progress(): boolean {
    this.checkOpen();
    const worked = this.job.adapter.progress();
    this.checkOpen();
    return worked;
  }

  /** @internal */
  checkOpen(): void {
    const reason = this.job.refusal ?? this.closure;
    if (reason !== undefined) throw reason;
  }

  /**
   * @internal The last check of a call. It follows all reading of the arguments, since a getter
   * may have closed the communicator or fired the signal.
   */
  checkReady(what: string, limits: WaitOptions | undefined): void {
    this.checkOpen();
    if (limits !== undefined) checkWait(what, limits);
  }

  private post<T>(what: string, receive: Receive<T>, limits: WaitOptions | undefined): Promise<T> {
    this.port.post(receive);
    if (limits === undefined) return receive.promise;
    return limit(what, receive.promise, limits, this.job.onUnhandled, this.receiving(receive));
  }

  private destinationOf({ to }: SendOptions): number | null {
    return to === null ? null : checkRank('to', to, this.size);
  }

  /** As a rank in the world. */
  private sourceOf(options: ProbeOptions<number | null>): number | null {
    if (!('from' in options)) return Match.any;
    const { from } = options;
    return from === null ? null : this.members[checkRank('from', from, this.size)].worldRank;
  }

  private patternOf(
    call: string,
    options: ProbeOptions,
    known: readonly (keyof ProbeOptions)[],
  ): [from: number, tag: number] {
    this.checkOpen();
    checkNames(call, options, known);
    const from = this.sourceOf(options) ?? checkRank('from', null, this.size);
    return [from, 'tag' in options ? checkTag('tag', options.tag) : Match.any];
  }

  private both<T>(to: number, send: Send, received: Promise<T>, receive?: Receiver): Promise<T> {
    const sent = send.promise;
    // The data must be free when the outcome is known. After a limit, that is the `completion`.
    const outcome = received.catch(async (error: unknown) => {
      if (isFromALimit(error) || !(send.isSettled || this.port.takeCopy(to, send))) await sent;
      throw error;
    });
    // A receive that outlived its call would take a message that nobody sees, or write to `into`.
    const gone = sent.catch(async (error: unknown) => {
      if (receive !== undefined && this.port.mailbox.withdraw(receive))
        receive.reject(error as DatError);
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

  private sending(to: number, send: Send): Errand {
    return errandOf(send, () => this.port.withdraw(to, send));
  }

  /** An unmatched receive must not take the message of a retry. The send may be past recall. */
  private exchanging(
    receive: Receiver | undefined,
    to: number | null,
    send: Send | undefined,
  ): Errand {
    const receiving = receive && this.receiving(receive);
    const sending = to === null || send === undefined ? undefined : this.sending(to, send);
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

  private receiving(receive: Receiver): Errand {
    return errandOf(receive, () => this.port.mailbox.withdraw(receive));
  }
}

function errandOf(call: Send | Receiver, withdraw: () => boolean): Errand {
  return {
    get isSettled() {
      return call.isSettled;
    },
    cancel(error) {
      if (!withdraw()) return false;
      // `limit` handles this promise, and only `limit` knows whether a peer is the cause.
      call.reject(error);
      return true;
    },
  };
}
