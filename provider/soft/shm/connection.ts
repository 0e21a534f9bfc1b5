import { EPOLLIN } from '../../../ffi/libc/epoll.js';
import { WOULD_BLOCK } from '../../../ffi/libc/socket.js';
import type { ConnectionEnd } from '../../../support/connection-end.js';
import type { Watched } from '../descriptor-set.js';
import type { Connection } from '../link.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { Board, REFUSALS, State } from './format.js';
import type { ShmLink } from './link.js';
import type { Mailbox } from './mailbox.js';
import type { Opening } from './opening.js';
import { fence } from './ordering.js';
import type { Peer } from './peer.js';
import { Requester } from './requester.js';
import { Responder } from './responder.js';
import { Stop } from './stop.js';

const DOORBELLS_PER_TURN = 8;

/**
 * One established connection. While it is warm the link polls it; while it is cold the peer rings
 * its doorbell, which is a byte on the socket. The socket's closing is how an end is noticed.
 */
export class ShmConnection implements Connection, Watched {
  warm = false;
  /** Whether anything has moved since the link last looked. */
  active = false;
  private readonly requester: Requester;
  private readonly responder: Responder;
  /** Whether the peer may have fallen asleep without seeing what we last wrote. */
  private owesDoorbell = false;
  private over = false;

  constructor(
    private readonly link: ShmLink,
    private readonly queuePair: SoftQueuePair,
    private readonly socket: number,
    private readonly mailbox: Mailbox,
    private readonly peer: Peer,
    private readonly opening: Opening,
  ) {
    this.requester = new Requester(queuePair.requests, mailbox, link.arena, peer);
    this.responder = new Responder(queuePair, mailbox, peer);
    link.host.descriptors.watch(socket, EPOLLIN, this);
  }

  submit(): void {
    if (this.over) return;
    if (this.queuePair.requests.hasWaiting) {
      const { sent } = this.mailbox.requestsOut;
      try {
        this.requester.pump();
      } catch (error) {
        this.fail(error);
        return;
      }
      if (this.mailbox.requestsOut.sent !== sent) this.ringIfAsleep();
      if (this.requester.busy) this.heat();
    }
    if (this.responder.starved) this.heat();
  }

  /** Does what is ready, and says whether there was any. */
  turn(): boolean {
    if (this.over) return false;
    if (this.owesDoorbell) this.ringIfAsleep();
    const { requester } = this;
    let worked;
    try {
      worked = this.responder.serve();
      if (requester.busy) {
        if (requester.collect()) worked = true;
        if (this.queuePair.requests.hasWaiting && requester.pump()) worked = true;
      }
    } catch (error) {
      this.fail(error);
      return true;
    }
    if (!worked) return false;
    // A fence here would hold up the reply. This look misses only a peer that is just dozing off.
    if (this.mailbox.claimDoorbell()) this.link.ring(this.socket, 1);
    this.owesDoorbell = this.active = true;
    this.link.host.wake();
    return true;
  }

  private ringIfAsleep(): void {
    this.owesDoorbell = false;
    fence();
    if (this.mailbox.claimDoorbell()) this.link.ring(this.socket, 1);
  }

  heat(): void {
    this.active = true;
    if (this.warm) return;
    this.mailbox.tell(Board.asleep, 0);
    this.link.addWarm(this);
  }

  /** Asks for the doorbell and looks once more. Says whether it has gone cold, or ended. */
  cool(): boolean {
    if (this.over) return true;
    this.mailbox.tell(Board.asleep, 1);
    fence();
    if (!this.turn()) return true;
    if (!this.over) this.mailbox.tell(Board.asleep, 0);
    return false;
  }

  ready(): void {
    for (let count = 0; count < DOORBELLS_PER_TURN; count++) {
      const result = this.link.hearDoorbell(this.socket, 1);
      if (result === WOULD_BLOCK) break;
      if (result > 0) continue;
      this.peerLeft();
      return;
    }
    this.heat();
    this.turn();
  }

  disconnect(): void {
    this.turn();
    this.end(State.closed, { reason: 'disconnected', detail: 'this side disconnected' });
  }

  close(): void {
    this.end(State.closed, undefined);
  }

  sever(end: ConnectionEnd): void {
    this.end(State.broken, end);
  }

  private peerLeft(): void {
    const state = this.collectLast();
    if (state === State.closed) {
      this.end(State.closed, { reason: 'disconnected', detail: 'the peer disconnected' });
      return;
    }
    let detail = 'the peer ended without closing the connection';
    if (state === State.refused) {
      const { mailbox } = this;
      const status = REFUSALS.at(mailbox.hear(Board.refusal)) ?? 'remote-responder';
      this.requester.cutShort();
      this.queuePair.requests.failTicket(mailbox.hear(Board.refusedTicket), status);
      detail = 'the peer refused a request';
    } else if (state !== State.open) detail = 'the peer broke the connection';
    this.end(State.broken, { reason: 'broken', detail });
  }

  /** Completes what the peer had finished, and gives its state. It starts nothing new. */
  private collectLast(): number {
    try {
      this.requester.collect();
      return this.mailbox.hear(Board.state);
    } catch {
      return State.broken;
    }
  }

  private fail(error: unknown): void {
    const refusal = error instanceof Stop ? error.refusal : undefined;
    if (refusal !== undefined) {
      this.mailbox.requestsIn.acknowledge();
      this.mailbox.tell(Board.refusedTicket, this.responder.ticket);
      this.mailbox.tell(Board.refusal, REFUSALS.indexOf(refusal));
    }
    const cause = error instanceof Stop ? undefined : error;
    const end = { reason: 'broken', detail: (error as Error).message, cause } as const;
    this.end(refusal === undefined ? State.broken : State.refused, end);
  }

  private end(state: number, end: ConnectionEnd | undefined): void {
    if (this.over) return;
    this.over = true;
    const { opening, peer, link } = this;
    opening.shutOut(state);
    this.collectLast();
    link.host.descriptors.release(this.socket);
    opening.unmap();
    peer.arena.leave();
    if (end !== undefined) this.queuePair.ended(end);
  }
}
