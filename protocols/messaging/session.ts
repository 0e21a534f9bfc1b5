/**
 * One connection of active messages: its endpoint, the state of its handshake and close, and the
 * parts that move its messages.
 *
 *     SendQueue --eager-----------------------------> Transport ==> the peer's Session
 *               --rendezvous--> RendezvousSender ----^
 *
 *     Transport -> Session --eager, in place------------------------> MessageHandler
 *                          --rendezvous--> RendezvousReceiver ------^
 *                                          (RDMA reads)
 *
 * An orderly close. Both sides may also ask at once, and each then answers the other.
 *
 *     closer                              peer
 *       | -- last messages, Close frame --> |  'closing': fails its sends, finishes its reads
 *       | <------------------ Closed frame  |  'closed'
 *       | <-------------------- disconnect  |
 */
import { timingSafeEqual } from 'node:crypto';
import { NoRecord, type CompletionEvent, type DatError, type Endpoint } from '../../dat/index.js';
import { type BusyPollable, engine } from '../../runtime/engine.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { markPeerError, WatchedPromise } from '../../runtime/peer-errors.js';
import { handled, Pending } from '../../runtime/pending.js';
import { nextMicrotask } from '../../runtime/timers.js';
import type { BufferViews } from '../../support/buffer-views.js';
import { disconnectedError } from '../../support/errors.js';
import { costOf, Credit } from './credit.js';
import { brokenError, oversizeError, protocolError } from './errors.js';
import type { Trimmable } from './idle-sweep.js';
import { KeepAlive, PROBE } from './keep-alive.js';
import type { Memory } from './memory.js';
import { PacketTransport } from './packet-transport.js';
import type { Greeting } from './private-data.js';
import { CHAIN_END, RemoteAccess } from './remote-access.js';
import { READ, RendezvousReceiver, Transfer } from './rendezvous-receiver.js';
import { RingTransport } from './ring-transport.js';
import { SendQueue, type SendQueueOwner } from './send-queue.js';
import type { SessionEndpoint } from './session-endpoint.js';
import type { Settings } from './settings.js';
import type { EndpointEvent, EndpointOwner, SharedDispatcher } from './shared-dispatcher.js';
import type { SharedReceive } from './shared-receives.js';
import type { FrameSink, Transport } from './transport.js';
import { BODY_SIZES, FrameKind, LEAD_SIZE, MAX_EAGER, PACKET_SLOTS, PROOF_SIZE } from './wire.js';

/** How long a packet with our Closed frame may take to leave. All messages have arrived by then. */
const DISCONNECT_TIMEOUT_MS = 10_000;

/** The protocol above a session. What a method throws breaks the connection. */
export interface MessageHandler {
  /** An eager message, which is 8-byte aligned. Its bytes are valid only during the call. */
  onMessage(block: BufferViews, at: number, length: number): void;
  /** A large message has been announced. Pass it to `receiver.start`, in order, to read it. */
  onRendezvous(transfer: Transfer): void;
  /** All of a large message has been read. */
  onFetched(transfer: Transfer): void;
  /** Called after each batch of the calls above, with no frame being parsed. */
  deliver(): void;
  /** The peer sends no more messages. */
  onPeerEnd(): void;
  /** The connection has ended: `error` is `undefined` after an orderly close. It must not throw. */
  onFinish(error: DatError | undefined): void;
  /** The connection is idle, so spare memory should be freed. */
  trim(): void;
}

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
export class Session implements EndpointOwner, FrameSink, SendQueueOwner, BusyPollable, Trimmable {
  readonly memory: Memory;
  readonly endpoint: Endpoint;
  readonly transport: Transport;
  readonly credit: Credit;
  readonly sendQueue: SendQueue;
  readonly receiver: RendezvousReceiver;
  /** Made by the first read or write. */
  remoteAccess: RemoteAccess | undefined = undefined;
  /** These count only if `settings.chargesEveryMessage`. */
  readonly received = { messages: 0, bytes: 0 };
  /** Set as the session opens. */
  handler: MessageHandler | undefined = undefined;
  /** Keeps the process alive until the session has finished. */
  readonly loopRef: LoopRef;
  /** Resolves with `error` when the session has finished. */
  readonly finished = new Pending<DatError | undefined>(false);
  isFinished = false;
  /** What broke the connection, if anything has. */
  error: DatError | undefined = undefined;
  /** The application's view of `finished`. */
  readonly closed: WatchedPromise<'disconnected' | 'broken'>;
  isIdle = true;
  private hasResolvedClosed = false;

  private readonly shared: SharedDispatcher;
  private readonly releaseResources: (isBroken: boolean) => void;
  private readonly keepAlive: KeepAlive;
  /** Set on the server, until the client's hello frame has arrived. */
  private expectedHello: ExpectedHello | undefined = undefined;
  private peerState: PeerState = 'open';
  private closing = false;
  /** Whether the peer has answered our Close frame. */
  private isCloseAcknowledged = false;
  private isScheduled = false;

  /**
   * With `usesRing`, the endpoint must be connected. Otherwise this posts its receives. If it
   * throws, the caller still owns `resources`.
   */
  constructor(
    resources: SessionEndpoint,
    readonly settings: Settings,
    peer: Greeting,
    usesRing: boolean,
  ) {
    const { endpoint, memory, shared } = resources;
    this.endpoint = endpoint;
    this.memory = memory;
    this.shared = shared;
    this.releaseResources = (isBroken) => resources.release(isBroken);
    this.transport = usesRing ? this.openRing() : this.openPackets(resources, peer);
    this.credit = new Credit(this.transport, settings.window);
    this.sendQueue = new SendQueue(this.transport, this.credit, memory, settings, this);
    this.receiver = new RendezvousReceiver(endpoint, this.transport, memory, settings.window);
    this.keepAlive = new KeepAlive(endpoint, settings.keepAlive, (error) => this.fail(error));
    this.closed = WatchedPromise.create((resolve) => {
      void this.finished.promise.then((error) => {
        // Queued before `resolve`, so that the flag is set just before the application's handlers
        // run.
        nextMicrotask(() => (this.hasResolvedClosed = true));
        resolve(error === undefined ? 'disconnected' : 'broken');
      });
    });
    endpoint.context = this;
    this.loopRef = new LoopRef(shared.adapter.loopRef);
    this.loopRef.hold();
  }

  private openPackets(resources: SessionEndpoint, peer: Greeting): Transport {
    const buffers = resources.buffersFor(peer);
    const { slots = PACKET_SLOTS } = peer;
    return this.memory.evictingIfNeeded(
      () => new PacketTransport(this.endpoint, this.shared.pool, this, buffers, slots),
    );
  }

  private openRing(): Transport {
    const ring = this.endpoint.connection.info?.openMessageRing?.(() => {
      if (this.isScheduled) return;
      this.isScheduled = true;
      engine.schedule(this);
    });
    if (ring === undefined) throw brokenError(this.settings, 'it has no message ring');
    return new RingTransport(ring, this);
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
    return !(isEnding && this.sendQueue.hasFailedSend);
  }

  get isClosedObserved(): boolean {
    return this.hasResolvedClosed && this.closed.isObserved;
  }

  /** Sends the hello frame. On iWARP the passive side cannot send until the active side has. */
  openAsClient(peer: Greeting, helloProof: Uint8Array): void {
    const { transport } = this;
    transport.block.bytes.set(helloProof, transport.add(FrameKind.hello, PROOF_SIZE));
    transport.post();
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
    this.endpoint.connection.info?.acknowledgeLazily?.();
    this.credit.open(peer.window);
    this.sendQueue.open(peer);
    this.keepAlive.start(peer);
  }

  /** Stops reading large messages, and asks the peer to disconnect once it has all that we sent. */
  close(): void {
    if (this.closing) return;
    const { sendQueue } = this;
    this.closing = this.receiver.isDiscarding = true;
    if (this.isFinished) sendQueue.markSendErrorReported();
    else {
      this.credit.waive();
      sendQueue.stopSending(
        disconnectedError(`${this.settings.subject} has been closed, so it sends no more`),
      );
      const hasPeerAsked = this.peerState === 'closing' || this.peerState === 'closed';
      if (!hasPeerAsked) sendQueue.mark(FrameKind.close, Pending.watched());
      this.tryProgress();
    }
  }

  /** Throws if the session is closing, or has finished. */
  openRemoteAccess(): RemoteAccess {
    if (this.isFinished || this.closing) throw markPeerError(this.endError());
    return (this.remoteAccess ??= new RemoteAccess(this.endpoint, this.memory, this));
  }

  private endError(): DatError {
    return this.error ?? disconnectedError(`${this.settings.subject} has closed`);
  }

  /** Breaks the connection. A cause that is not itself a break is wrapped in one. */
  fail(cause: unknown): void {
    this.finish(brokenError(this.settings, cause));
  }

  readonly breakWith = (error: DatError): void => this.finish(error);

  /** Closes the endpoint and all the parts at once. `error` is `undefined` for an orderly close. */
  finish(error: DatError | undefined): void {
    if (this.isFinished) return;
    const { endpoint, sendQueue } = this;
    this.isFinished = true;
    this.error = error && markPeerError(error);
    endpoint.context = undefined;
    endpoint.close();
    this.keepAlive.stop();
    this.shared.idleSweep.delete(this);
    sendQueue.close(
      error ?? sendQueue.sendError ?? disconnectedError(`${this.settings.subject} has closed`),
    );
    this.receiver.close();
    this.remoteAccess?.close(this.endError());
    this.credit.close();
    this.transport.close();
    this.handler?.onFinish(error);
    this.loopRef.release();
    this.releaseResources(error !== undefined);
    this.finished.resolve(error);
  }

  /** Records traffic, which postpones `trim`. */
  markActive(): void {
    if (!this.isIdle || this.isFinished) return;
    this.isIdle = false;
    this.shared.idleSweep.add(this);
  }

  trim(): boolean {
    this.sendQueue.trim();
    this.receiver.trim();
    this.remoteAccess?.trim();
    this.memory.trim();
    this.handler?.trim();
    return this.transport.trim();
  }

  /** The message ring has frames, or room. */
  dispatch(): void {
    this.isScheduled = false;
    if (!this.isFinished) this.receive(!engine.isInTurn);
  }

  /**
   * For the only receive that is waiting: may poll for a few round trips. Returns whether a frame has
   * arrived, for `engine.takeInput`.
   */
  pollForReply(): boolean {
    return this.transport.expectsReply && engine.busyPoll(this);
  }

  /**
   * Like `pollForReply`, for a receive that reads its message in place, without the handler. If the
   * next frame is a valid message of this length, this returns its offset in the transport's block, and
   * otherwise a `NoRecord`. The caller may then take it with `transport.skipMessage`, and must charge it
   * to the credit.
   */
  awaitMessage(length: number): number {
    if (this.peerState !== 'open' || this.receiver.announced !== undefined) return NoRecord.other;
    if (!this.transport.expectsReply || !engine.mayBusyPoll(this)) return NoRecord.none;
    const at = this.transport.awaitMessage(length);
    if (at === NoRecord.none) engine.busyPollMissed();
    return at;
  }

  spin(): boolean {
    return this.transport.spin();
  }

  takeInput(): void {
    this.receive(false);
  }

  private receive(all: boolean): void {
    try {
      this.markActive();
      this.transport.receive(all);
      this.handler?.deliver();
      this.progress();
    } catch (error) {
      this.fail(error);
    }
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
    // The peer's last frames may still be in the ring.
    this.transport.receive(true);
    const { isOpen } = this.endpoint;
    const detail = isOpen ? 'the peer went away without closing' : 'its adapter was closed';
    this.finish(
      this.peerState === 'closed' ? undefined : (error ?? brokenError(this.settings, detail)),
    );
  }

  private onCompletion({ operation, cookie, length }: CompletionEvent): void {
    const { transport } = this;
    if (operation === 'receive' && transport instanceof PacketTransport) {
      this.markActive();
      if (cookie === undefined) transport.onPacket(length);
      else transport.onSharedPacket(cookie as SharedReceive, length);
      this.handler?.deliver();
    } else if (cookie === READ.cookie) this.onRead();
    else if (cookie === CHAIN_END.cookie) this.remoteAccess?.completed();
    else if (cookie === PROBE.cookie) this.keepAlive.probeCompleted();
    else if (transport instanceof PacketTransport) transport.onSendCompleted();
    this.keepAlive.noteCompletion();
    this.progress();
  }

  private onRead(): void {
    const transfer = this.receiver.completed();
    this.markActive();
    // Return finished pieces to the sender before delivering, since a handler may be slow.
    this.transport.report();
    if (transfer.missing === 0) this.handler?.onFetched(transfer);
    this.handler?.deliver();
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
    this.receiver.pump();
    this.sendQueue.pump();
    if (this.expectedHello === undefined) this.transport.report();
    this.remoteAccess?.pump();
    if (this.peerState === 'closing' && this.receiver.isDone) this.acknowledgeClose();
  }

  private acknowledgeClose(): void {
    if (this.sendQueue.undecided > 0 || this.transport.add(FrameKind.closed, 0) === -1) return;
    this.transport.post();
    this.peerState = 'closed';
    void handled(this.endpoint.disconnect({ timeout: DISCONNECT_TIMEOUT_MS }));
  }

  onPiecesReturned(count: number): void {
    this.sendQueue.piecesReturned(count);
  }

  onFrame(kind: number, block: BufferViews, at: number, length: number): void {
    if (kind === FrameKind.message) this.admit(length).onMessage(block, at, length);
    else this.onControlFrame(kind, block, at, length);
  }

  private onControlFrame(kind: number, block: BufferViews, at: number, length: number): void {
    if (BODY_SIZES[kind] !== length) throw protocolError(`a frame of kind ${kind}, ${length} long`);
    if (this.expectedHello !== undefined || kind === FrameKind.hello) {
      this.onHello(kind, block.range(at, length));
    } else if (kind === FrameKind.piece) this.receiver.addPiece(block.range(at, length));
    else if (kind === FrameKind.credit) this.credit.granted(block.view.getUint32(at, true));
    else if (kind === FrameKind.large) this.onRendezvous(block, at);
    else if (kind === FrameKind.closed) this.onCloseAcknowledged();
    else this.onPeerEnd(kind === FrameKind.close);
  }

  /** Checks that the peer may send this message now, charges it, and returns its handler. */
  private admit(length: number): MessageHandler {
    const { handler, settings } = this;
    if (length > settings.maxMessageSize) throw oversizeError(length, settings.maxMessageSize);
    if (handler === undefined) throw protocolError('a message before its hello');
    if (this.peerState !== 'open') throw protocolError('a message after its last');
    if (this.receiver.announced !== undefined) throw protocolError('a message inside another');
    if (!settings.chargesEveryMessage) return handler;
    this.credit.charge(costOf(length));
    this.received.messages++;
    this.received.bytes += length;
    return handler;
  }

  /** Handles a Large frame, which announces a rendezvous. */
  private onRendezvous(block: BufferViews, at: number): void {
    const length = block.view.getUint32(at, true);
    if (length <= MAX_EAGER) throw protocolError('a small message as a large one');
    const handler = this.admit(length);
    const transfer = new Transfer(length, block.range(at + 4, LEAD_SIZE).slice());
    handler.onRendezvous((this.receiver.announced = transfer));
  }

  /**
   * Verifies the client's hello. Throws if the first frame that a server receives is anything else,
   * or if a hello arrives at any other time.
   */
  private onHello(kind: number, proof: Uint8Array): void {
    const expected = this.expectedHello;
    const isExpected = expected !== undefined && kind === FrameKind.hello;
    if (!isExpected || !timingSafeEqual(proof, expected.proof)) {
      throw protocolError('a wrong hello');
    }
    this.expectedHello = undefined;
    expected.onOpen();
  }

  private onPeerEnd(isClose: boolean): void {
    const isInOrder = this.peerState === 'open' || (isClose && this.peerState === 'ended');
    if (!isInOrder || this.receiver.announced !== undefined) {
      throw protocolError('an end out of turn');
    }
    this.peerState = isClose ? 'closing' : 'ended';
    this.handler?.onPeerEnd();
    if (isClose) this.sendQueue.failSends(disconnectedError('The peer has closed the channel'));
  }

  private onCloseAcknowledged(): void {
    if (!this.closing) throw protocolError('an answer to a close that was not asked for');
    this.peerState = 'closed';
    this.isCloseAcknowledged = true;
  }
}
