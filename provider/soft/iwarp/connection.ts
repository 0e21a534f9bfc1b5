import { EPOLLIN, EPOLLOUT } from '../../../ffi/libc/epoll.js';
import { discardInput, peekInput, shutdownOutput, WOULD_BLOCK } from '../../../ffi/libc/socket.js';
import type { Alarm } from '../../../runtime/alarms.js';
import type { Timer } from '../../../runtime/timers.js';
import type { ConnectionEnd } from '../../../support/connection-end.js';
import { Errno, SystemError } from '../../../support/system-error.js';
import type { ConnectionInfo } from '../../contract.js';
import type { Watched } from '../descriptor-set.js';
import type { Grant } from '../keys.js';
import type { Connection } from '../link.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { lead } from '../serial.js';
import type { Batch } from './batch.js';
import { Deframer } from './deframer.js';
import { Debt, Flow } from './flow.js';
import { Inbox } from './inbox.js';
import { keepAlive } from './keep-alive.js';
import { CLOSE_MILLISECONDS } from './linger.js';
import type { TcpLink } from './link.js';
import type { Terms } from './mpa.js';
import { Receiver } from './receiver.js';
import { detachedMemory, Stop } from './terminate.js';
import { Transmitter } from './transmitter.js';

/** How many bytes one connection may move in each direction before others get a turn. */
const TURN_BYTES = 1 << 21;
/** For how many turns a Status waits for a reply that it could ride on. */
const STATUS_PATIENCE = 12;

const DISCONNECTED: ConnectionEnd = { reason: 'disconnected', detail: 'this side disconnected' };

export interface Route extends Pick<ConnectionInfo, 'local' | 'remote' | 'privateData'> {
  readonly socket: number;
  readonly maxPayload: number;
}

/** One iWARP stream, from the end of its MPA start-up until its socket is handed on to linger. */
export class TcpConnection implements Connection, Watched {
  /** Whether the link has it on its list of those that owe a Status. */
  indebted = false;
  private readonly socket: number;
  private readonly inbox: Inbox;
  private readonly flow: Flow | undefined;
  private readonly transmitter: Transmitter;
  private readonly receiver: Receiver;
  private readonly deframer: Deframer;
  /**
   * - `mute`: a responder may not send before it has heard from the initiator.
   * - `stopping`: only the responses that are owed still go out, and input is thrown away.
   * - `draining`: our half is shut, and a foreign peer's last messages are still delivered.
   */
  private state: 'mute' | 'open' | 'stopping' | 'draining' | 'closed';
  private announced = false;
  private stop: Stop | undefined = undefined;
  private deadline: Alarm | undefined = undefined;
  private watchdog: Timer | undefined = undefined;
  /** Frames that the socket has not taken yet. */
  private batch: Batch | undefined = undefined;
  private congested = false;
  /** The ticket of the last request that the socket has taken whole. */
  private sent = 0;
  private turnsInDebt = 0;

  constructor(
    private readonly link: TcpLink,
    private readonly queuePair: SoftQueuePair,
    private readonly route: Route,
    private readonly terms: Terms,
  ) {
    this.socket = route.socket;
    this.state = terms.initiator ? 'open' : 'mute';
    this.inbox = new Inbox(queuePair.receives, terms.extended);
    this.flow = terms.extended ? new Flow(this.inbox) : undefined;
    this.transmitter = new Transmitter(queuePair.requests, this.flow, route.maxPayload);
    this.receiver = new Receiver(queuePair, this.inbox, this.transmitter, this.flow, terms);
    this.deframer = new Deframer(link.staging, this.receiver, terms.crc);
  }

  start(silenceLimit: number | undefined): void {
    const { initiator, signal, crc } = this.terms;
    this.link.host.descriptors.watch(this.socket, EPOLLIN, this);
    const onSilence = (detail: string): void => this.sever({ reason: 'broken', detail });
    this.watchdog = keepAlive(this.socket, onSilence, silenceLimit);
    if (initiator || signal === undefined) this.announce();
    if (!initiator) return;
    const batch = (this.batch = this.link.borrowBatch(crc));
    if (signal !== undefined) this.transmitter.writeReadySignal(batch, signal);
    this.transmitter.fill(batch, true);
    this.transmit(false);
  }

  submit(): void {
    if (this.state !== 'open') return;
    try {
      this.inbox.deliverStashed();
    } catch (error) {
      this.halt(error);
      return;
    }
    const relieves = this.flow?.canRelievePeer() === true;
    if (!this.congested && (relieves || this.transmitter.hasWork)) this.transmit(relieves);
    this.noteDebt();
  }

  disconnect(): void {
    if (this.state === 'open' || this.state === 'mute') this.halt(new Stop(DISCONNECTED));
  }

  close(): void {
    this.finish(this.stop ?? new Stop(DISCONNECTED));
  }

  sever(end: ConnectionEnd): void {
    this.finish(new Stop(end));
  }

  ready(events: number): void {
    if (events !== EPOLLOUT && this.receive() && this.state !== 'closed') {
      this.link.noteActive(this);
    }
    if ((events & EPOLLOUT) !== 0 && this.congested) this.transmit(false);
  }

  /** Reads what has come, answers it, and says whether there was anything. */
  receive(): boolean {
    if (this.state === 'closed') return false;
    const result = this.read();
    if (result === WOULD_BLOCK) return false;
    if (result <= 0) this.lose(result, 'recv');
    else if (!this.congested && this.transmitter.hasWork) this.transmit(false);
    this.noteDebt();
    return true;
  }

  /** Called on each turn while `indebted`. Returns `false` while the Status can still wait. */
  payDebt(now: boolean): boolean {
    const debt = this.debt();
    if (debt === Debt.idle && !now && ++this.turnsInDebt < STATUS_PATIENCE) return false;
    this.indebted = false;
    if (debt !== Debt.none) this.transmit(true);
    return true;
  }

  giveBack(grant: Grant): void {
    this.batch?.giveBack(grant);
  }

  /** A congested connection owes nothing: its next batch will carry the news. */
  private debt(): number {
    if (this.flow === undefined || this.state !== 'open' || this.congested) return Debt.none;
    return this.flow.debt();
  }

  private noteDebt(): void {
    if (this.indebted || this.debt() === Debt.none) return;
    this.indebted = true;
    this.turnsInDebt = 0;
    this.link.noteDebtor(this);
  }

  private announce(): void {
    const { local, remote, privateData } = this.route;
    const { extended, maxReadsOut } = this.terms;
    this.announced = true;
    this.queuePair.established({
      local,
      remote,
      link: 'tcp',
      privateData,
      placesOnCompletion: extended,
      sendWaitsForReceive: extended,
      immediateData: extended,
      atomics: extended,
      maxReadsOut,
    });
  }

  /** Returns a positive number if there was input, 0 at its end, or minus the errno. */
  private read(): number {
    if (this.state === 'stopping') return discardInput(this.socket);
    const { deframer, socket } = this;
    if (this.state === 'mute') {
      // The connection is established before anything that the first frames may do to it.
      const result = peekInput(socket);
      if (result <= 0) return result;
      this.state = 'open';
      if (!this.announced) this.announce();
    }
    try {
      let total = deframer.read(socket);
      if (total <= 0) return total;
      while (deframer.saturated && total < TURN_BYTES) {
        const result = deframer.read(socket);
        if (result <= 0 && result !== WOULD_BLOCK) return result;
        total += result;
      }
      this.complete();
    } catch (error) {
      this.halt(error);
    }
    return 1;
  }

  /** A request is done once the socket has let go of it, whatever the peer may claim. */
  private complete(): void {
    const placed = this.flow?.acknowledged ?? this.sent;
    this.queuePair.requests.placed(lead(placed, this.sent) < 0 ? placed : this.sent);
  }

  private transmit(statusDue: boolean): void {
    if (this.state !== 'open' && this.state !== 'stopping') return;
    let result: number;
    try {
      result = this.write(statusDue);
    } catch (error) {
      this.halt(error);
      return;
    }
    if (result < 0 && result !== WOULD_BLOCK) {
      this.loseOutput(result);
      return;
    }
    this.setCongested(result === WOULD_BLOCK);
    if (this.state === 'stopping' && !this.transmitter.owesResponses) this.conclude();
    else this.noteDebt();
  }

  /** Returns 0 once all is sent, or else minus the errno. */
  private write(statusDue: boolean): number {
    const { transmitter, link } = this;
    const batch = (this.batch ??= link.borrowBatch(this.terms.crc));
    if (batch.empty) transmitter.fill(batch, statusDue);
    else if (!batch.intact) throw detachedMemory();
    for (let total = 0; !batch.empty;) {
      if (total >= TURN_BYTES) return WOULD_BLOCK;
      const more = batch.full || this.congested;
      const result = batch.send(this.socket);
      if (result < 0) return result;
      this.turnsInDebt = 0;
      if (!batch.empty) return WOULD_BLOCK;
      total += result;
      this.sent = transmitter.framed;
      this.complete();
      if (more) transmitter.fill(batch, false);
    }
    this.batch = undefined;
    link.returnBatch(batch);
    return 0;
  }

  private setCongested(congested: boolean): void {
    if (congested === this.congested) return;
    this.congested = congested;
    this.link.host.descriptors.watch(this.socket, congested ? EPOLLIN | EPOLLOUT : EPOLLIN, this);
    this.link.noteCongestion(this, congested);
  }

  /** What the peer sent before it went may well say why, so that is read first. */
  private loseOutput(error: number): void {
    while (this.state === 'open' && this.read() > 0);
    this.lose(error, 'send');
  }

  /** The socket gave the end of the stream, or an error. */
  private lose(result: number, call: string): void {
    const clean = result === 0 || result === -Errno.EPIPE;
    const between = !this.deframer.insideFrame && !this.receiver.insideMessage;
    let end: ConnectionEnd;
    if (!clean) {
      const cause = new SystemError(call, result);
      end = { reason: 'broken', detail: `the connection was lost: ${cause.message}`, cause };
    } else if (this.flow === undefined && between) {
      end = { reason: 'disconnected', detail: 'the peer disconnected' };
    } else {
      end = { reason: 'broken', detail: 'the peer went away without disconnecting' };
    }
    this.finish(this.stop ?? new Stop(this.announced ? end : { ...end, reason: 'accept-error' }));
  }

  /** Begins to end. Reads that came before the cause are answered first. */
  private halt(error: unknown): void {
    if (!(error instanceof Stop)) throw error;
    if (this.state === 'closed') return;
    const orderly = error.end === DISCONNECTED;
    const refuses = this.flow !== undefined && error.culprit !== undefined;
    this.stop = error;
    if (this.state === 'draining' || !(orderly || refuses) || this.batch?.intact === false) {
      this.finish(error);
      return;
    }
    this.state = 'stopping';
    this.transmitter.stopRequests();
    if (this.transmitter.owesResponses) {
      this.setDeadline();
      this.transmit(false);
    } else {
      this.conclude();
    }
  }

  /** A foreign peer counts a message as done once sent, so it is heard to the end. */
  private conclude(): void {
    if (this.flow !== undefined || this.stop?.end !== DISCONNECTED || this.batch !== undefined) {
      this.close();
      return;
    }
    this.state = 'draining';
    shutdownOutput(this.socket);
    this.setDeadline();
  }

  private setDeadline(): void {
    this.deadline ??= this.link.host.descriptors.after(CLOSE_MILLISECONDS, () => this.close());
  }

  private finish(stop: Stop): void {
    if (this.state === 'closed') return;
    const { link, queuePair, flow } = this;
    const batch = this.batch ?? link.borrowBatch(this.terms.crc);
    const rest: Buffer[] = [];
    if (batch.intact && this.state !== 'draining') {
      rest.push(batch.takeRest());
      this.transmitter.writeFarewell(batch, stop);
      rest.push(batch.takeRest());
    }
    batch.clear();
    link.returnBatch(batch);
    this.batch = undefined;
    this.state = 'closed';
    this.deadline?.cancel();
    this.watchdog?.cancel();
    link.forget(this);
    // Copied out of Buffer's pool, which a web byte stream elsewhere could detach.
    link.lingering.add(this.socket, new Uint8Array(Buffer.concat(rest)));
    queuePair.requests.placed(flow?.acknowledged ?? this.sent);
    stop.blame?.(queuePair.requests);
    queuePair.ended(stop.end);
  }
}
