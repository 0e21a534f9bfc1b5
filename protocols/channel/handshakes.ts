import { nextTurn, now, Timer } from '../../runtime/timers.js';
import { BySource } from '../../support/by-source.js';
import type { Session } from './session.js';

/** While other clients wait, a handshake has only this part of its time. */
const SHARE_WHEN_CROWDED = 0.1;

/** A server's half-open channels, which hold memory and so are bounded in number and in time. */
export class Handshakes {
  /** When each began, oldest first. */
  private readonly started = new Map<Session, number>();
  private readonly sources = new BySource<Session>();
  private crowded = false;
  private timer: Timer | undefined = undefined;

  constructor(
    private readonly limit: number,
    private readonly timeout: number,
  ) {}

  count(source: string): number {
    return this.sources.count(source);
  }

  /** Past the limit there is room for one of each other source, so that none locks out the rest. */
  hasRoomFor(source: string): boolean {
    return this.started.size < (this.count(source) === 0 ? 2 * this.limit : this.limit);
  }

  add(source: string, session: Session): void {
    this.sources.add(source, session);
    this.started.set(session, now());
  }

  /** Says whether it was half open. */
  delete(session: Session): boolean {
    this.sources.delete(session);
    return this.started.delete(session);
  }

  /** Sets the next deadline. Call it after any change. */
  watch(crowded: boolean): void {
    this.crowded = crowded;
    this.timer?.cancel();
    const [oldest] = this.started.values();
    if (oldest === undefined) return;
    const deadline = oldest + this.allowance;
    // Our own thread may have been the slow one, so what has come meanwhile is read first.
    const expire = (): void => nextTurn(() => nextTurn(() => this.expire(deadline)));
    this.timer = Timer.after(deadline - now(), expire);
  }

  close(): void {
    this.timer?.cancel();
    for (const session of this.started.keys()) session.fail('its server closed');
    this.started.clear();
  }

  private get allowance(): number {
    return this.crowded ? this.timeout * SHARE_WHEN_CROWDED : this.timeout;
  }

  private expire(deadline: number): void {
    for (const [session, started] of this.started) {
      if (started + this.allowance > deadline) break;
      session.fail('its handshake did not finish');
    }
  }
}
