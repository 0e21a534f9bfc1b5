import { Deadline } from '../../runtime/deadline.js';
import { now } from '../../runtime/timers.js';
import { BySource } from '../../support/by-source.js';
import type { Session } from './session.js';

/** While other clients wait for room, a handshake gets only this fraction of its timeout. */
const TIMEOUT_FRACTION_UNDER_LOAD = 0.1;

/**
 * A server's half-open sessions: accepted, but with no hello frame from the client yet. Each holds
 * registered memory, so they are bounded in number and in time, like a TCP listener's SYN queue.
 */
export class Handshakes {
  /** When each handshake began, oldest first. */
  private readonly startTimes = new Map<Session, number>();
  private readonly sources = new BySource<Session>();
  private hasWaitingClients = false;
  /** The deadline of the oldest handshake, which expires at `expiryTime`. */
  private deadline: Deadline | undefined = undefined;
  private expiryTime = Infinity;

  constructor(
    private readonly limit: number,
    private readonly timeoutMs: number,
  ) {}

  /** How many handshakes come from this source address. */
  count(source: string): number {
    return this.sources.count(source);
  }

  /**
   * Whether `source` may start a handshake. An address that has none may exceed the limit, up to
   * twice the limit in all, so that one source cannot lock out the others.
   */
  hasRoomFor(source: string): boolean {
    return this.startTimes.size < (this.count(source) === 0 ? 2 * this.limit : this.limit);
  }

  add(source: string, session: Session): void {
    this.sources.add(source, session);
    this.startTimes.set(session, now());
  }

  /** Returns whether the session was half open. */
  delete(session: Session): boolean {
    this.sources.delete(session);
    return this.startTimes.delete(session);
  }

  /** Call this after `add` or `delete`, and when clients start or stop waiting for room. */
  updateDeadline(hasWaitingClients: boolean): void {
    this.hasWaitingClients = hasWaitingClients;
    const [oldest = Infinity] = this.startTimes.values();
    const expiryTime = oldest + this.allowedMs;
    // Restarting an unchanged deadline would let a flood of requests postpone it for ever.
    if (expiryTime === this.expiryTime) return;
    this.expiryTime = expiryTime;
    this.deadline?.cancel();
    if (expiryTime === Infinity) return;
    this.deadline = Deadline.after(expiryTime - now(), () => this.expire()).unref();
  }

  close(): void {
    this.deadline?.cancel();
    for (const session of this.startTimes.keys()) session.fail('its server closed');
    this.startTimes.clear();
  }

  private get allowedMs(): number {
    return this.hasWaitingClients ? this.timeoutMs * TIMEOUT_FRACTION_UNDER_LOAD : this.timeoutMs;
  }

  /** Fails the overdue handshakes. The server then calls `delete` and `updateDeadline` for each. */
  private expire(): void {
    for (const [session, startTime] of this.startTimes) {
      if (startTime + this.allowedMs > this.expiryTime) break;
      session.fail('its handshake did not finish');
    }
    this.expiryTime = Infinity;
  }
}
