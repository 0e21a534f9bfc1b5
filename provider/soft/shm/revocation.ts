/**
 * Revokes peers' direct access to our memory. Readers are not waited for, since they check the key
 * again after copying. A writer is waited for:
 *
 *     writer                          owner
 *     set the `inUse` mark            remove the key, or store a closed `state`
 *     fence                           fence
 *     check the state and the key     wait while the mark names the key's slot
 *     copy, then clear the mark
 *
 * A writer that is stopped in the middle of its copy is evicted instead. The allocation moves to
 * new pages, so that the rest of the copy lands in the old, orphaned ones.
 */
import type { Grant } from '../keys.js';
import { serialDiff } from '../serial.js';
import type { Arena, ArenaAllocation } from './arena.js';
import { Control } from './format.js';
import { fence, fullFence } from './ordering.js';
import type { RevocationFence } from './revocation-fence.js';

/**
 * The old pages of a moved allocation. Sends that were posted before the move may still refer to
 * them.
 */
interface Orphan {
  readonly free: () => void;
  /** For each connection, the ticket of the last descriptor that may refer to the old pages. */
  readonly tickets: readonly (readonly [RevocationFence, number])[];
}

export class Revocation {
  /** A fence for each peer that may be using our memory. */
  private readonly fences = new Set<RevocationFence>();
  private orphans: Orphan[] = [];

  constructor(private readonly arena: Arena) {}

  addFence(peerFence: RevocationFence): void {
    this.fences.add(peerFence);
  }

  /** Once this returns, no peer can change the memory with this key. */
  revoke(grant: Grant): void {
    const stopped = this.withdraw(grant);
    if (stopped.length > 0) this.move(grant, stopped);
  }

  /**
   * Publishes the end of a connection. Once this returns, its peer can change none of our memory.
   */
  revokeAll(peerFence: RevocationFence, state: number): void {
    peerFence.shared.store(Control.state, state);
    fence();
    this.fences.delete(peerFence);
    const slot = peerFence.slotInUse;
    const grant = this.arena.grantAt(slot);
    if (grant === undefined || peerFence.awaitRelease(slot)) return;
    peerFence.evict();
    // The key stays valid for other peers: withdraw it for the move, and then publish it again.
    const stopped = [peerFence, ...this.withdraw(grant)];
    this.arena.retire(slot);
    this.move(grant, stopped);
    this.arena.addKey(grant);
  }

  /** Frees the orphaned pages to which no descriptor refers any more. */
  collect(): void {
    if (this.orphans.length === 0) return;
    const isUnread = ([peerFence, ticket]: Orphan['tickets'][number]): boolean =>
      this.fences.has(peerFence) && serialDiff(peerFence.shared.requestsOut.taken, ticket) < 0;
    this.orphans = this.orphans.filter(({ free, tickets }) => {
      const isNeeded = tickets.some(isUnread);
      if (!isNeeded) free();
      return isNeeded;
    });
  }

  /**
   * Removes a key from the directory, and waits for the peers that are writing with it. Returns the
   * fences of those that it evicted.
   */
  private withdraw(grant: Grant): RevocationFence[] {
    const stopped: RevocationFence[] = [];
    const slot = this.arena.removeKey(grant);
    if (slot === undefined) return stopped;
    fence();
    for (const peerFence of this.fences) if (!peerFence.awaitRelease(slot)) stopped.push(peerFence);
    for (const peerFence of stopped) peerFence.evict();
    if (stopped.length > 0) this.arena.retire(slot);
    return stopped;
  }

  /**
   * Moves the allocation of a withdrawn key to new pages. The allocation's other keys are withdrawn
   * during the move, and then published again.
   */
  private move({ terms }: Grant, stopped: RevocationFence[]): void {
    const { arena } = this;
    const allocation = arena.allocationOf(terms.registration.memory);
    if (allocation === undefined) return;
    const others = arena.grantsOver(allocation);
    const evicted = [...stopped, ...others.flatMap((grant) => this.withdraw(grant))];
    // The copy's loads are plain. They must see any write whose writer has missed its eviction.
    fullFence();
    this.orphan(allocation, evicted);
    for (const grant of others) arena.addKey(grant);
  }

  private orphan(allocation: ArenaAllocation, evicted: RevocationFence[]): void {
    const free = allocation.move();
    // A revision 0 reader does not check after copying, so the old pages must keep their contents
    // for as long as the arena exists.
    if (evicted.some(({ shared }) => !shared.peerChecksCopies)) return;
    const tickets = [...this.fences].map(
      (peerFence) => [peerFence, peerFence.shared.requestsOut.sent] as const,
    );
    this.orphans.push({ free, tickets });
  }
}
