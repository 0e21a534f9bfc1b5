/**
 * One channel's connection: its endpoint, the state of its handshake and close, and the parts that
 * move its messages.
 *
 *     send -> Outbox --eager------------------------> PacketWriter -> sends
 *                    --rendezvous--> Offers --------^
 *
 *     receives -> PacketReader -> Session --eager-------------------> Inbox -> Reader
 *                                         --rendezvous--> Fetcher --^    `-> Credit
 *                                                         (RDMA reads)
 *
 * An orderly close. Both sides may also ask at once, and each then answers the other.
 *
 *     closer                              peer
 *       | -- last messages, Close frame --> |  'closing': fails its sends, finishes its reads
 *       | <------------------ Closed frame  |  'closed'
 *       | <-------------------- disconnect  |
 */
import { timingSafeEqual } from 'node:crypto';
import { type CompletionEvent, DatError, type Endpoint } from '../../dat/index.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { markPeerError, WatchedPromise } from '../../runtime/peer-errors.js';
import { handled, Pending } from '../../runtime/pending.js';
import { nextMicrotask } from '../../runtime/timers.js';
import { Credit } from './credit.js';
import { brokenError, disconnectedError, oversizeError, protocolError } from './errors.js';
import { Fetcher, READ, Transfer } from './fetcher.js';
import { Inbox } from './inbox.js';
import { KeepAlive, PROBE } from './keep-alive.js';
import { Memory } from './memory.js';
import { Outbox, type OutboxOwner } from './outbox.js';
import { PacketReader, type Slot } from './packet-reader.js';
import { MAX_READS, MAX_REQUESTS, PacketWriter } from './packet-writer.js';
import type { Greeting } from './private-data.js';
import { Placement } from './reader.js';
import { Run } from './run.js';
import type { Settings } from './settings.js';
import type { EndpointEvent, EndpointOwner, SharedDispatcher } from './shared-dispatcher.js';
import {
  FrameKind,
  type FrameSink,
  LEAD_SIZE,
  MAX_EAGER,
  MESSAGE_OVERHEAD,
  PACKET_SLOTS,
  parsePacket,
  PROOF_SIZE,
} from './wire.js';

/**
 * How long the packet with our Closed frame may take to leave. All messages have arrived by then.
 */
const DISCONNECT_TIMEOUT_MS = 10_000;

/**
 * `'ended'` after the peer's End frame, and `'closing'` after its Close frame. `'closed'` once a
 * Closed frame has been sent or received, after which a disconnect is orderly.
 */
type PeerState = 'open' | 'ended' | 'closing' | 'closed';

interface ExpectedHello {
  readonly proof: Uint8Array;
  readonly onOpen: () => void;
}

/**
 * Passes each completion and frame to the part that handles it, and ends all the parts together.
 */
export class Session implements EndpointOwner, FrameSink, OutboxOwner {
  readonly memory: Memory;
  readonly endpoint: Endpoint;
  readonly packetWriter: PacketWriter;
  readonly outbox: Outbox;
  readonly inbox: Inbox;
  /** Keeps the process alive until the session has finished. */
  readonly loopRef: LoopRef;
  /** Resolves with `error` when the session has finished. */
  readonly finished = new Pending<DatError | undefined>(false);
  isFinished = false;
  /** What broke the connection, if anything has. */
  error: DatError | undefined = undefined;
  /** The application's view of `finished`. */
  readonly closed: WatchedPromise<'disconnected' | 'broken'>;
  private hasResolvedClosed = false;

  private readonly packetReader: PacketReader;
  private readonly fetcher: Fetcher;
  private readonly keepAlive: KeepAlive;
  /** Set on the server, until the client's hello frame has arrived. */
  private expectedHello: ExpectedHello | undefined = undefined;
  private peerState: PeerState = 'open';
  private closing = false;
  /** Whether the peer has answered our Close frame. */
  private isCloseAcknowledged = false;
  /** The receive slot of the packet that is being parsed. */
  private slot!: Slot;
  /** The offset at which that packet ends. */
  private packetEnd = 0;
  /** The batches of eager messages that have been queued from that packet. */
  private readonly runs: Run[] = [];

  constructor(
    shared: SharedDispatcher,
    private readonly settings: Settings,
  ) {
    const { adapter, dispatcher } = shared;
    const memory = (this.memory = new Memory(shared));
    const fail = (error: unknown): void => this.fail(error);
    let endpoint;
    try {
      endpoint = this.endpoint = memory.zone.createEndpoint({
        requests: dispatcher,
        receives: dispatcher,
        connection: dispatcher,
        maxRequests: MAX_REQUESTS,
        maxReceives: PACKET_SLOTS,
        maxSegments: 1,
        maxReadsOut: Math.min(MAX_READS, adapter.attributes.maxReadsOut),
      });
      this.packetReader = new PacketReader(endpoint, memory);
      this.packetWriter = new PacketWriter(endpoint, memory, this.packetReader);
    } catch (error) {
      endpoint?.close();
      memory.close();
      throw error;
    }
    const { window } = settings;
    this.outbox = new Outbox(this.packetWriter, memory, settings, this);
    this.fetcher = new Fetcher(endpoint, this.packetWriter, memory, window);
    const credit = new Credit(this.packetWriter, window);
    this.inbox = new Inbox(credit, this.fetcher, new Placement(this.breakWith), window, fail);
    this.keepAlive = new KeepAlive(endpoint, settings.keepAlive, fail);
    this.closed = WatchedPromise.create((resolve) => {
      void this.finished.promise.then((error) => {
        // Queued before `resolve`, so that the flag is set just before the application's handlers
        // run.
        nextMicrotask(() => (this.hasResolvedClosed = true));
        resolve(error === undefined ? 'disconnected' : 'broken');
      });
    });
    endpoint.context = this;
    this.loopRef = new LoopRef(adapter.loopRef);
    this.loopRef.hold();
  }

  get isClosing(): boolean {
    return this.closing;
  }

  /**
   * False once the session has finished, or a send has failed while it is closing. Without the
   * second case, `while (isOpen) send()` would spin on failing sends, and starve the event loop
   * that the close needs.
   */
  get isOpen(): boolean {
    if (this.isFinished) return false;
    const isEnding = this.closing || this.peerState === 'closing' || this.peerState === 'closed';
    return !(isEnding && this.outbox.hasFailedSend);
  }

  get isClosedObserved(): boolean {
    return this.hasResolvedClosed && this.closed.isObserved;
  }

  /** Sends the hello frame. On iWARP the passive side cannot send until the active side has. */
  openAsClient(peer: Greeting, helloProof: Uint8Array): void {
    const { packetWriter } = this;
    packetWriter.block.bytes.set(helloProof, packetWriter.add(FrameKind.hello, PROOF_SIZE));
    packetWriter.post();
    this.open(peer);
  }

  /** Calls `onOpen` when the client's first frame is a hello with this proof. */
  openAsServer(peer: Greeting, helloProof: Uint8Array, onOpen: () => void): void {
    this.expectedHello = {
      proof: helloProof,
      onOpen: () => {
        this.open(peer);
        onOpen();
      },
    };
  }

  private open(peer: Greeting): void {
    this.outbox.open(peer);
    this.keepAlive.start(peer);
  }

  /** Drops unread messages, and asks the peer to disconnect once it has all that we sent. */
  close(): void {
    if (this.closing) return;
    const { inbox, outbox } = this;
    this.closing = true;
    inbox.stop(undefined);
    if (this.isFinished) outbox.markSendErrorReported();
    else {
      inbox.credit.waive();
      outbox.stopSending(disconnectedError('The channel has been closed, so it sends no more'));
      const hasPeerAsked = this.peerState === 'closing' || this.peerState === 'closed';
      if (!hasPeerAsked) outbox.mark(FrameKind.close, Pending.watched());
      this.tryProgress();
    }
    inbox.pump();
  }

  /** Breaks the connection. A cause that is not itself a break is wrapped in one. */
  fail(cause: unknown): void {
    const detail = cause instanceof Error ? cause.message : String(cause);
    const isBreak = cause instanceof DatError && cause.reason === 'broken';
    this.finish(isBreak ? cause : brokenError(detail, cause));
  }

  readonly breakWith = (error: DatError): void => this.finish(error);

  /** Closes the endpoint and all the parts at once. `error` is `undefined` for an orderly close. */
  finish(error: DatError | undefined): void {
    if (this.isFinished) return;
    const { endpoint, inbox, outbox } = this;
    this.isFinished = true;
    this.error = error && markPeerError(error);
    endpoint.context = undefined;
    endpoint.close();
    this.keepAlive.stop();
    outbox.close(error ?? outbox.sendError ?? disconnectedError('The channel has closed'));
    this.fetcher.close();
    inbox.credit.close();
    inbox.end(error, true);
    inbox.releaseAbandoned();
    this.loopRef.release();
    this.memory.close();
    this.finished.resolve(error);
    // Deliver in a microtask: the application's own call, such as `abort()`, may be on the stack.
    nextMicrotask(() => inbox.pump());
  }

  handleEvent(event: EndpointEvent): void {
    try {
      if (event.type === 'completion') {
        // A failed completion is followed by a connection event, which has the better diagnosis.
        if (event.status === 'success') this.onCompletion(event);
      } else if (event.type !== 'established') this.onDisconnect(event.error);
    } catch (error) {
      this.fail(error);
    }
  }

  private onDisconnect(error: DatError | undefined): void {
    const { isOpen } = this.endpoint;
    const detail = isOpen ? 'the peer went away without closing' : 'its adapter was closed';
    this.finish(this.peerState === 'closed' ? undefined : (error ?? brokenError(detail)));
  }

  private onCompletion({ operation, cookie, length }: CompletionEvent): void {
    if (operation === 'receive') this.onPacket(cookie as Slot, length);
    else if (cookie === READ.cookie) {
      this.fetcher.completed();
      // Return finished pieces to the sender before delivering, since a handler may be slow.
      this.packetWriter.report();
      this.inbox.pump();
    } else if (cookie === PROBE.cookie) this.keepAlive.probeCompleted();
    this.keepAlive.noteCompletion();
    this.progress();
  }

  private onPacket(slot: Slot, length: number): void {
    const { packetReader, inbox, runs } = this;
    const start = slot.segment.offset;
    packetReader.open((this.slot = slot));
    inbox.mayLend = packetReader.mayLend;
    this.packetEnd = start + length;
    parsePacket(packetReader.block.view, start, this.packetEnd, this.settings.maxMessageSize, this);
    inbox.pump();
    while (runs.length > 0) inbox.settle(runs.pop() as Run);
    slot.release();
  }

  tryProgress(): void {
    try {
      this.progress();
    } catch (error) {
      this.fail(error);
    }
  }

  /** Posts the reads, sends and acknowledgements that have become possible. */
  private progress(): void {
    if (this.isFinished) return;
    if (this.isCloseAcknowledged) {
      this.finish(undefined);
      return;
    }
    this.fetcher.pump();
    this.outbox.pump();
    if (this.expectedHello === undefined) this.packetWriter.report();
    if (this.peerState === 'closing' && this.fetcher.isDone) this.acknowledgeClose();
  }

  private acknowledgeClose(): void {
    if (this.outbox.undecided > 0 || this.packetWriter.add(FrameKind.closed, 0) === -1) return;
    this.packetWriter.post();
    this.peerState = 'closed';
    void handled(this.endpoint.disconnect({ timeout: DISCONNECT_TIMEOUT_MS }));
  }

  onHeader(slots: number, pieces: number): void {
    this.packetWriter.returned(slots);
    if (pieces > 0) this.outbox.taken(pieces);
  }

  onEagerFrames(at: number, end: number, cost: number, lastCost: number): void {
    this.admitMessages(cost, lastCost);
    const { block } = this.packetReader;
    // A handler may end the session, so frames bypass the queue only if none is left to parse.
    const rest = end === this.packetEnd ? this.inbox.bypass(block.view, at, end) : at;
    if (rest >= end) return;
    const run = new Run(block, rest, end, this.slot);
    this.slot.holders++;
    this.runs.push(run);
    this.inbox.add(run);
  }

  onControlFrame(kind: number, body: number): void {
    const { bytes, view } = this.packetReader.block;
    if (this.expectedHello !== undefined || kind === FrameKind.hello) this.onHello(kind, body);
    else if (kind === FrameKind.piece) this.fetcher.addPiece(bytes, body);
    else if (kind === FrameKind.credit) this.outbox.credited(view.getUint32(body, true));
    else if (kind === FrameKind.large) this.onRendezvous(view.getUint32(body, true), body + 4);
    else if (kind === FrameKind.closed) this.onCloseAcknowledged();
    else this.onPeerEnd(kind === FrameKind.close);
  }

  /** Checks that the peer may send messages now, and charges them to its credit. */
  private admitMessages(cost: number, lastCost: number): void {
    if (this.expectedHello !== undefined) throw protocolError('a message before its hello');
    if (this.peerState !== 'open') throw protocolError('a message after its last');
    if (this.fetcher.announced !== undefined) throw protocolError('a message inside another');
    this.inbox.credit.charge(cost, lastCost);
    this.packetWriter.messageReceived();
  }

  /** Handles a Large frame, which announces a rendezvous. The first bytes are at `leadAt`. */
  private onRendezvous(length: number, leadAt: number): void {
    const { maxMessageSize } = this.settings;
    if (length > maxMessageSize) throw oversizeError(length, maxMessageSize);
    if (length <= MAX_EAGER) throw protocolError('a small message as a large one');
    this.admitMessages(length + MESSAGE_OVERHEAD, length + MESSAGE_OVERHEAD);
    const lead = this.packetReader.block.bytes.slice(leadAt, leadAt + LEAD_SIZE);
    this.inbox.add((this.fetcher.announced = new Transfer(length, lead)));
  }

  /**
   * Verifies the client's hello. Throws if the first frame that a server receives is anything else,
   * or if a hello arrives at any other time.
   */
  private onHello(kind: number, body: number): void {
    const expected = this.expectedHello;
    const proof = this.packetReader.block.bytes.subarray(body, body + PROOF_SIZE);
    const isExpected = expected !== undefined && kind === FrameKind.hello;
    if (!isExpected || !timingSafeEqual(proof, expected.proof))
      throw protocolError('a wrong hello');
    this.expectedHello = undefined;
    expected.onOpen();
  }

  private onPeerEnd(isClose: boolean): void {
    const isInOrder = this.peerState === 'open' || (isClose && this.peerState === 'ended');
    if (!isInOrder || this.fetcher.announced !== undefined) {
      throw protocolError('an end out of turn');
    }
    this.peerState = isClose ? 'closing' : 'ended';
    this.inbox.end(undefined, false);
    if (isClose) this.outbox.failSends(disconnectedError('The peer has closed the channel'));
  }

  private onCloseAcknowledged(): void {
    if (!this.closing) throw protocolError('an answer to a close that was not asked for');
    this.peerState = 'closed';
    this.isCloseAcknowledged = true;
  }
}
