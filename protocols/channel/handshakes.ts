import { performance } from 'node:perf_hooks';
import type { Session } from './session.js';

/** While other clients wait, a handshake has only this part of its time. */
const SHARE_WHEN_CROWDED = 0.1;

/** A server's half-open channels, which hold memory and so are bounded in number and in time. */
export class Handshakes {
  /** When each began, oldest first. */
  private readonly started = new Map<Session, number>();
  private crowded = false;
  private timer: NodeJS.Timeout | undefined = undefined;

  constructor(
    private readonly limit: number,
    private readonly timeout: number,
  ) {}

  get isFull(): boolean {
    return this.started.size >= this.limit;
  }

  add(session: Session): void {
    this.started.set(session, performance.now());
  }

  /** Says whether it was half open. */
  delete(session: Session): boolean {
    return this.started.delete(session);
  }

  /** Sets the next deadline. Call it after any change. */
  watch(crowded: boolean): void {
    this.crowded = crowded;
    clearTimeout(this.timer);
    const [oldest] = this.started.values();
    if (oldest === undefined) return;
    const deadline = oldest + this.allowance;
    // Our own thread may have been the slow one, so what has come meanwhile is read first.
    const expire = (): unknown => setImmediate(() => setImmediate(() => this.expire(deadline)));
    this.timer = setTimeout(expire, Math.max(deadline - performance.now(), 0));
  }

  close(): void {
    clearTimeout(this.timer);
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
