/**
 * Notices a host that has vanished. A peer that is computing answers nothing itself, so only an
 * answer from its kernel or its device may be waited for.
 */
import { DatError, type Endpoint, RemoteSegment } from '../../dat/index.js';
import { Timer } from '../../runtime/timers.js';
import type { Greeting } from './greeting.js';

export const PROBE = { cookie: 'probe' } as const;
/** Counting ticks, not time, means that our own thread being busy counts for one at most. */
const TICKS = 5;
const NOWHERE = RemoteSegment.from({ address: 0, length: 0, key: 0 });

export class KeepAlive {
  /** Set by anything that shows the peer's host to be there. */
  heard = true;
  private probing = false;
  private silentTicks = 0;
  private timer: Timer | undefined = undefined;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly limit: number,
    private readonly onFailure: (error: unknown) => void,
  ) {}

  start(peer: Greeting): void {
    // The software device watches its own sockets.
    if (this.endpoint.adapter.attributes.needsTargetProgress) return;
    this.timer = Timer.every(this.limit / (TICKS + 1), () => this.tick(peer)).unref();
  }

  answered(): void {
    this.probing = false;
  }

  stop(): void {
    this.timer?.cancel();
  }

  private tick(peer: Greeting): void {
    const { endpoint } = this;
    this.silentTicks = this.heard ? 0 : this.silentTicks + 1;
    this.heard = false;
    if (this.silentTicks === 0 || endpoint.state !== 'connected') return;
    if (!this.probing) {
      this.probing = true;
      // A software peer's thread would have to answer a read. A write makes TCP find out instead.
      if (peer.needsProgress) endpoint.postWrite([], NOWHERE, PROBE);
      else endpoint.postRead([], NOWHERE, PROBE);
    } else if (this.silentTicks >= TICKS && !peer.needsProgress) {
      const message = `The channel broke: the peer's host has not answered for ${this.limit} ms`;
      this.onFailure(new DatError('DAT_CONNECTION_EVENT_BROKEN', message, { reason: 'broken' }));
    }
  }
}
