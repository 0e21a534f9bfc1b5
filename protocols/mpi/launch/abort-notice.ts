/** Tells every rank of `world.abort` directly, for a launcher that would lose the code. */
import { engine } from '../../../runtime/engine.js';
import { now } from '../../../runtime/timers.js';
import { Kind } from '../format.js';
import type { Peer } from '../peer.js';

/** Ranks that compute do not answer, and are left to the launcher after this long. */
const LIMIT_MS = 3000;
const LIMIT_MS_PER_RANK = 5;

export class AbortNotice {
  private readonly remaining = new Set<number>();

  /** Call this when a connection to a rank has ended, or cannot be made. */
  hasEnded(rank: number): void {
    this.remaining.delete(rank);
  }

  /** Blocks the thread until the peers have ended, and returns whether they all have in time. */
  deliver(peers: readonly Peer[], from: number, cause: string): boolean {
    const untold = new Set(peers);
    for (const { rank } of peers) this.remaining.add(rank);
    const never = new Int32Array(new SharedArrayBuffer(4));
    const end = now() + LIMIT_MS + LIMIT_MS_PER_RANK * peers.length;
    while (this.remaining.size > 0 && now() < end) {
      for (const peer of untold) {
        if (!peer.isConnected) continue;
        peer.outbound.sendControl(Kind.failed, from, Buffer.from(cause));
        untold.delete(peer);
      }
      if (!engine.step()) Atomics.wait(never, 0, 0, 1);
    }
    return this.remaining.size === 0;
  }
}
