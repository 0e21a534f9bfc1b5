import { EPOLLIN } from '../../../ffi/libc/epoll.js';
import { WOULD_BLOCK } from '../../../ffi/libc/socket.js';
import type { ConnectionEnd } from '../../../support/connection-end.js';
import type { MessageRing } from '../../message-ring.js';
import type { Watched } from '../../sockets/descriptor-set.js';
import { type ReplySource, type RingSlot, SlotState } from '../../work-ring.js';
import type { RemoteRange } from '../../work.js';
import type { Connection } from '../link.js';
import type { SoftQueuePair } from '../queue-pair.js';
import type { ConnectionMemory } from './connection-memory.js';
import { Control, REMOTE_ERRORS, State } from './format.js';
import type { Handshake } from './handshake.js';
import type { ShmLink } from './link.js';
import { type RingOwner, ShmMessageRing } from './message-ring.js';
import { fence } from './ordering.js';
import type { Peer } from './peer.js';
import { ShmReplies } from './replies.js';
import { Requester } from './requester.js';
import { Responder } from './responder.js';
import { Termination } from './termination.js';

const DOORBELLS_PER_TURN = 8;

/**
 * One established connection. While it has traffic, the link polls its rings on each turn. When
 * idle it is armed instead, like a CQ: it sets its `asleep` flag, and the peer rings the doorbell,
 * which is a byte on the Unix socket. The socket closing signals the end of the connection.
 */
export class ShmConnection implements Connection, Watched, RingOwner {
  isPolled = false;
  /** Whether this connection has done any work since the link's last sweep for idle connections. */
  active = false;
  private readonly requester: Requester;
  private readonly responder: Responder;
  /** `undefined` unless the endpoint shares its rings, and there is no message ring. */
  private replies: ShmReplies | undefined = undefined;
  private messages: ShmMessageRing | undefined = undefined;
  /** Whether the peer's `asleep` flag was last read without a fence, and so must be read again. */
  mustRecheckAsleep = false;
  isEnded = false;

  constructor(
    private readonly link: ShmLink,
    private readonly queuePair: SoftQueuePair,
    private readonly socket: number,
    private readonly shared: ConnectionMemory,
    private readonly peer: Peer,
    private readonly handshake: Handshake,
  ) {
    this.requester = new Requester(queuePair.requests, shared, link.arena, peer);
    this.responder = new Responder(queuePair, shared, peer);
    const { requests, receives } = queuePair;
    if (receives.sharesRing) {
      this.replies = new ShmReplies(requests.ring, receives.ring, requests, shared, this);
    }
    link.host.descriptors.watch(socket, EPOLLIN, this);
  }

  openMessageRing(onReady: () => void): MessageRing | undefined {
    if (this.isEnded || !this.shared.hasMessageRings) return undefined;
    this.replies = undefined;
    this.messages = new ShmMessageRing(this.shared, this, onReady);
    this.startPolling();
    return this.messages;
  }

  readDirectly(sink: Uint8Array, source: RemoteRange, bounds: readonly number[]): boolean {
    try {
      return !this.isEnded && this.requester.oneSided.gather(sink, source, bounds);
    } catch {
      // A work request meets the same fault, and ends the connection from a safe place.
      return false;
    }
  }

  submit(): void {
    const { ring } = this.queuePair.requests;
    const work = ring.waiting;
    if (work.state === SlotState.posted && !this.isEnded) {
      const { requestsOut, requestsIn } = this.shared;
      // This is `!hasSeveralWaiting`, which V8 would not inline here.
      const isLone = work.next.state !== SlotState.posted || work.next === work;
      // `putSend` cannot repeat the requester's partly sent request: a short send goes in one step.
      if (isLone && requestsOut.putSend(ring, requestsIn.acknowledged)) this.sentAlone(work);
      else this.pump();
    }
    if (this.responder.needsReceive) this.startPolling();
  }

  private sentAlone(work: RingSlot): void {
    // A peer that has just replied is seldom arming, and its next reply makes the fence needless.
    if (work.isAwaited && this.shared.requestsOut.pollsToSkip > 0) this.ringWithoutFence();
    else this.ringIfAsleep();
    this.startPolling();
  }

  private pump(): void {
    const { sent } = this.shared.requestsOut;
    try {
      this.requester.pump();
    } catch (error) {
      this.fail(error);
      return;
    }
    if (this.shared.requestsOut.sent !== sent) this.ringIfAsleep();
    if (this.requester.busy) this.startPolling();
  }

  /** Polls the rings once, and returns whether there was any work. */
  turn(): boolean {
    if (this.isEnded) return false;
    if (this.messages?.poll() !== true) return this.pollQueues();
    // A record may answer one of our requests, and carries no acknowledgement.
    this.shared.requestsOut.pollsToSkip = 0;
    this.pollQueues();
    return (this.active = true);
  }

  replySource(): ReplySource | undefined {
    const { replies } = this;
    if (replies === undefined || !replies.isDue || this.isEnded) return undefined;
    return this.requester.isPlain && this.responder.isBetweenRequests ? replies : undefined;
  }

  private pollQueues(): boolean {
    if (this.mustRecheckAsleep) this.ringIfAsleep();
    const hasRequest = this.shared.requestsIn.isReady;
    return (hasRequest || !this.requester.skipsPoll()) && this.serveQueues(hasRequest);
  }

  private serveQueues(hasRequest: boolean): boolean {
    const { requester } = this;
    const { requests } = this.queuePair;
    let hasStored;
    let hasCollected = false;
    try {
      hasStored = hasRequest && this.responder.serve();
      if (requester.busy) {
        // Taking a response frees room in the peer's ring, but an acknowledgement changes nothing.
        const awaitsResponse = requests.pendingReads.length > 0;
        hasCollected = requester.collect();
        if (hasCollected && awaitsResponse) hasStored = true;
        if (requests.hasWaiting && requester.pump()) hasStored = true;
      }
    } catch (error) {
      this.fail(error);
      return true;
    }
    if (!hasStored && !hasCollected) return false;
    if (hasStored) this.ringWithoutFence();
    this.active = true;
    return true;
  }

  ringIfAsleep(): void {
    this.mustRecheckAsleep = false;
    if (this.isEnded) return;
    fence();
    if (this.shared.claimDoorbell()) this.link.ringDoorbell(this.socket, 1);
  }

  /**
   * A fence would delay the reply. Without one, this load of the peer's `asleep` flag may pass our
   * stores to the rings and miss a peer that is arming. The next turn repeats the check after one.
   */
  ringWithoutFence(): void {
    if (this.shared.claimDoorbell()) this.link.ringDoorbell(this.socket, 1);
    this.mustRecheckAsleep = true;
  }

  startPolling(): void {
    this.active = true;
    if (this.isPolled || this.isEnded) return;
    this.shared.store(Control.asleep, 0);
    this.link.addPolled(this);
  }

  /**
   * Sets the `asleep` flag, and polls once more for work that arrived before the peer saw the flag.
   * Returns `true` if polling can stop: the connection is armed, or has ended.
   */
  tryArm(): boolean {
    if (this.isEnded) return true;
    this.shared.requestsOut.pollsToSkip = 0;
    this.shared.store(Control.asleep, 1);
    fence();
    if (!this.turn()) return true;
    if (!this.isEnded) this.shared.store(Control.asleep, 0);
    return false;
  }

  ready(): void {
    const result = this.link.readDoorbell(this.socket, DOORBELLS_PER_TURN);
    if (result <= 0 && result !== WOULD_BLOCK) {
      this.peerLeft();
      return;
    }
    this.startPolling();
    this.turn();
  }

  disconnect(): void {
    this.turn();
    this.end(State.closed, { reason: 'disconnected', detail: 'this side disconnected' });
  }

  close(): void {
    this.end(State.closed, undefined);
  }

  abort(end: ConnectionEnd): void {
    this.end(State.broken, end);
  }

  private peerLeft(): void {
    const state = this.collectLast();
    if (state === State.closed) {
      this.end(State.closed, { reason: 'disconnected', detail: 'the peer disconnected' });
      return;
    }
    let detail = 'the peer ended without closing the connection';
    if (state === State.requestFailed) {
      const { shared } = this;
      const status = REMOTE_ERRORS.at(shared.loadPeer(Control.remoteError)) ?? 'remote-responder';
      this.requester.markStarted();
      this.queuePair.requests.failTicket(shared.loadPeer(Control.failedTicket), status);
      detail = 'the peer refused a request';
    } else if (state !== State.open) detail = 'the peer broke the connection';
    this.end(State.broken, { reason: 'broken', detail });
  }

  /**
   * Completes the requests that the peer has finished, and returns the peer's `State`. It starts no
   * new request.
   */
  private collectLast(): number {
    try {
      this.shared.requestsOut.pollsToSkip = 0;
      this.requester.collect();
      return this.shared.loadPeer(Control.state);
    } catch {
      return State.broken;
    }
  }

  private fail(error: unknown): void {
    const remoteError = error instanceof Termination ? error.remoteError : undefined;
    if (remoteError !== undefined) {
      this.shared.requestsIn.acknowledge();
      this.shared.store(Control.failedTicket, this.responder.ticket);
      this.shared.store(Control.remoteError, REMOTE_ERRORS.indexOf(remoteError));
    }
    const cause = error instanceof Termination ? undefined : error;
    const end = { reason: 'broken', detail: (error as Error).message, cause } as const;
    this.end(remoteError === undefined ? State.broken : State.requestFailed, end);
  }

  private end(state: number, end: ConnectionEnd | undefined): void {
    if (this.isEnded) return;
    this.isEnded = true;
    this.messages?.stopSending();
    if (this.isPolled) this.link.pollsEnded = true;
    const { handshake, peer, link } = this;
    handshake.revokeAll(state);
    // Complete the requests that the peer has finished, before the rest are flushed.
    this.collectLast();
    link.host.descriptors.release(this.socket);
    handshake.unmap();
    peer.arena.leave();
    if (end !== undefined) this.queuePair.ended(end);
  }
}
