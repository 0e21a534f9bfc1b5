/**
 * The sending side for one peer: eager credit, rendezvous, and the queue of sends that must wait.
 *
 *     enqueue --> waiting --+-- short, with credit -----------+--> inFlight --> resolved
 *                           +-- RTS --> unanswered --+- CTS --+                     ^
 *                                                    +- FIN ------------------------+
 */
import { DatError } from '../../dat/index.js';
import { Pending } from '../../runtime/pending.js';
import { NO_BYTES } from '../../support/arguments.js';
import { Fifo } from '../../support/fifo.js';
import { WaitQueue } from '../../support/wait-queue.js';
import { costOf, type Credit } from '../messaging/index.js';
import { lostMemory, protocolViolation } from './errors.js';
import { codeOf, Kind, Limit } from './format.js';
import type { Exposure, LongBodies } from './long-bodies.js';
import { duplicate, hasLostMemory, startOf, type Type, type TypedArray } from './values.js';

/** The outcome of `Wire.receiveReply`. */
export const enum Reply {
  /** Polling found nothing, or the connection broke. */
  none,
  /** The receive must be posted, and may then poll: any frame that came is still in the transport. */
  other,
  received,
}

/** An ordered, reliable transport to a rank. The numbers are the fields of the head. */
export interface Wire {
  readonly credit: Credit;
  /** The loopback wire has none. */
  readonly longBodies?: LongBodies;
  /** Takes credit for an eager message and sends it at once, or does nothing and returns `false`. */
  sendEager(context: number, tag: number, type: Type, body: TypedArray, length: number): boolean;
  /** Sends, and calls `sent` when the body can be reused, or never if the connection is lost. */
  send(
    code: number,
    context: number,
    tag: number,
    word: number,
    body: TypedArray,
    sent?: () => void,
  ): void;
  /** For the only receive that is waiting: may poll for a while, and deliver a message. */
  pollForReply?(): void;
  /**
   * Like `pollForReply`, before the receive is posted. It takes only an eager message that has this
   * context and tag, and exactly fills `into`.
   */
  receiveReply(context: number, tag: number, into: TypedArray): Reply;
}

export const enum SendMode {
  /** A long body is exposed only if that takes no copy, since a collective needs progress anyway. */
  collective,
  /** A long body is exposed at once, so that it can be received while this rank computes. */
  standard,
  /** Like `standard`, but even a short message waits for its receive: MPI_Ssend. */
  synchronous,
}

/** A send that could not finish within its call. */
export class Send extends Pending<void> {
  /** The body's length in bytes at the call. The caller may detach or resize `body` afterwards. */
  readonly length: number;
  exposure: Exposure | undefined = undefined;
  rendezvousId = -1;
  /** Set while a `recall` is unanswered. */
  onRecalled: (() => void) | undefined = undefined;

  constructor(
    readonly context: number,
    readonly tag: number,
    readonly type: Type,
    public body: TypedArray,
    readonly mode = SendMode.collective,
  ) {
    super();
    this.length = body.byteLength;
  }

  get hasLostMemory(): boolean {
    return this.exposure?.isInPlace !== false && hasLostMemory(this.body, this.length);
  }
}

/** Collectives have odd context ids. Their sends never queue behind point-to-point sends. */
export const isCollective = (context: number): boolean => (context & 1) === 1;

export class Outbound {
  wire: Wire | undefined = undefined;
  private readonly waiting = new WaitQueue<Send>();
  /** Sends of collectives that wait for the connection. The RTS limit never holds them back. */
  private readonly waitingCollectives = new Fifo<Send>();
  /** The sends whose RTS is unanswered, keyed by rendezvous id. */
  private readonly unanswered = new Map<number, Send>();
  private nextRendezvousId = 0;
  private readonly inFlight = new Set<Send>();
  private isStarting = false;
  private goodbyeDue = false;

  constructor(private readonly rank: number) {}

  connect(wire: Wire): void {
    this.wire = wire;
    while (this.waitingCollectives.length > 0) this.start(this.waitingCollectives.shift());
    this.startQueued();
  }

  /** Sends eagerly, unless the message would have to wait or queue. Returns whether it was sent. */
  trySend(context: number, tag: number, type: Type, body: TypedArray, length: number): boolean {
    const { wire } = this;
    return (
      wire !== undefined &&
      this.waiting.length === 0 &&
      wire.sendEager(context, tag, type, body, length)
    );
  }

  enqueue(send: Send): void {
    if (!isCollective(send.context)) {
      this.waiting.push(send);
      this.startQueued();
    } else if (this.wire === undefined) this.waitingCollectives.push(send);
    else this.start(send);
  }

  /** Cancels a send that is still queued. Returns `false` if it has started. */
  withdraw(send: Send): boolean {
    return this.waiting.remove(send);
  }

  /**
   * Resolves when the caller can reuse the array of an unsettled send, which still goes. That never
   * waits for a receive to match it.
   */
  async releaseArray(send: Send): Promise<void> {
    if (this.inFlight.has(send)) await send.promise;
    else if (send.exposure === undefined) takeCopy(send);
    else if (send.exposure.isInPlace) {
      const recalled = new Promise<void>((resolve) => (send.onRecalled = resolve));
      this.sendControl(Kind.recall, send.rendezvousId);
      await Promise.race([recalled, send.promise]);
    }
  }

  recalled(rendezvousId: number): void {
    const send = this.unanswered.get(rendezvousId);
    const onRecalled = send?.onRecalled;
    if (send === undefined || onRecalled === undefined) {
      throw protocolViolation('it answered a recall that was not sent');
    }
    send.exposure?.release();
    send.exposure = send.onRecalled = undefined;
    takeCopy(send);
    onRecalled();
  }

  /** Handles a CTS, a FIN or a decline. */
  answered(rendezvousId: number, kind: Kind): void {
    const send = this.unanswered.get(rendezvousId);
    if (send === undefined) throw protocolViolation('it answered an RTS that was not sent');
    if (kind === (send.exposure === undefined ? Kind.fin : Kind.cts)) {
      throw protocolViolation('it gave the wrong answer to an RTS');
    }
    // Some versions of Node can detach even a registered buffer. The receiver may then have read freed
    // memory, so the job must fail.
    if (kind === Kind.fin && send.hasLostMemory) throw lostMemory();
    this.unanswered.delete(rendezvousId);
    send.exposure?.release();
    if (kind === Kind.fin) send.resolve();
    else if (kind === Kind.decline) {
      const tag = isCollective(send.context) ? 'of a collective' : `with tag ${send.tag}`;
      const message = `Rank ${this.rank} finalized, or closed the communicator, without receiving a message ${tag}`;
      send.rejectHandled(new DatError('DAT_CONNECTION_EVENT_DISCONNECTED', message));
    } else if (send.isSettled || send.hasLostMemory) {
      send.reject(lostMemory());
      // A collective needs no withdrawal: its failure ends the job, and that report reaches the
      // peer.
      if (!isCollective(send.context)) this.sendControl(Kind.withdrawn, rendezvousId);
    } else this.sendBody(Kind.data, send, rendezvousId);
    this.startQueued();
  }

  sendControl(kind: Kind, word: number, body: TypedArray = NO_BYTES): void {
    this.wire?.send(kind, 0, 0, word, body);
  }

  /** Sends `goodbye` once the queued sends have started. */
  sayGoodbye(): void {
    this.goodbyeDue = true;
    this.startQueued();
  }

  unfinished(): Send[] {
    return [
      ...this.inFlight,
      ...this.unanswered.values(),
      ...this.waiting,
      ...this.waitingCollectives,
    ];
  }

  /** Whether the array of a send in flight has been detached, or has shrunk. */
  get hasLostMemory(): boolean {
    const exposed = [...this.unanswered.values()].filter(({ exposure }) => exposure !== undefined);
    return [...this.inFlight, ...exposed].some((send) => send.hasLostMemory);
  }

  close(error: DatError): void {
    for (const send of this.unfinished()) send.rejectHandled(error);
    for (const sends of [this.waiting, this.waitingCollectives, this.unanswered, this.inFlight]) {
      sends.clear();
    }
    this.wire = undefined;
  }

  private startQueued(): void {
    // On the loopback wire a CTS arrives inside `start`, and calls this again. `isStarting` keeps
    // that from recursing once for each queued send.
    if (this.wire === undefined || this.isStarting) return;
    this.isStarting = true;
    try {
      while (this.waiting.length > 0 && this.unanswered.size < Limit.rendezvous) {
        this.start(this.waiting.shift());
      }
    } finally {
      this.isStarting = false;
    }
    if (this.goodbyeDue && this.waiting.length === 0) {
      this.goodbyeDue = false;
      this.sendControl(Kind.goodbye, 0);
    }
  }

  /**
   * Sends the message eagerly, or sends its RTS. With no credit, even a short message takes a
   * rendezvous, so that a receive can match it while earlier messages are still unreceived.
   */
  private start(send: Send): void {
    const { context, tag, type, length, mode } = send;
    const wire = this.wire as Wire;
    const isSynchronous = mode === SendMode.synchronous;
    // A send whose array was detached or shrunk still sends an RTS, so that the matching receive
    // fails too.
    if (send.hasLostMemory) send.reject(lostMemory());
    else if (!isSynchronous && spend(wire.credit, length)) {
      this.sendBody(Kind.eager, send, 0);
      return;
    } else if (isSynchronous || length > Limit.eager) {
      send.exposure = wire.longBodies?.expose(
        startOf(send.body, length),
        mode !== SendMode.collective,
      );
    }
    this.unanswered.set((send.rendezvousId = this.nextRendezvousId), send);
    this.nextRendezvousId = idAfter(this.nextRendezvousId);
    let code = codeOf(Kind.rts, type);
    if (send.exposure === undefined) wire.send(code, context, tag, length, NO_BYTES);
    else {
      send.exposure.publish((piece) => {
        wire.send(code, context, tag, length, piece.encode());
        code = Kind.piece;
      });
    }
  }

  private sendBody(kind: Kind, send: Send, word: number): void {
    const { context, tag, type, body, length } = send;
    this.inFlight.add(send);
    this.wire?.send(codeOf(kind, type), context, tag, word, startOf(body, length), () => {
      this.inFlight.delete(send);
      send.resolve();
    });
  }
}

function takeCopy(send: Send): void {
  if (send.hasLostMemory) send.reject(lostMemory());
  else if (!send.isSettled) send.body = duplicate(startOf(send.body, send.length));
}

/** Whether a message is short enough to be eager, and there is credit for it. */
export const maySpend = (credit: Credit, length: number): boolean =>
  length <= Limit.eager && costOf(length) <= credit.available;

/** Takes the credit for an eager message, if it `maySpend`. */
export function spend(credit: Credit, length: number): boolean {
  if (!maySpend(credit, length)) return false;
  credit.available -= costOf(length);
  return true;
}

/** Rendezvous ids wrap at 30 bits, so that V8 never boxes them. */
export const idAfter = (rendezvousId: number): number => (rendezvousId + 1) & 0x3fff_ffff;
