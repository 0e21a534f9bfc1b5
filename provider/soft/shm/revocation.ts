/**
 * Takes memory back from peers. A reader needs no waiting for, since it checks its key again after
 * copying. A writer is waited for, unless it is stopped in mid-copy. It is then evicted, and the
 * allocation moves to new pages, so that the rest of its copy lands in orphaned ones.
 */
import type { Grant } from '../keys.js';
import { lead } from '../serial.js';
import type { Arena, ArenaAllocation } from './arena.js';
import { Board } from './format.js';
import type { Guard } from './guard.js';
import { fence } from './ordering.js';

/** Pages that an allocation has left, to which sends that were posted before may still refer. */
interface Orphan {
  readonly free: () => void;
  /** For each connection, the ticket of the last such descriptor. */
  readonly tickets: readonly (readonly [Guard, number])[];
}

export class Revocation {
  /** One for each peer that may be using our memory. */
  private readonly guards = new Set<Guard>();
  private orphans: Orphan[] = [];

  constructor(private readonly arena: Arena) {}

  admit(guard: Guard): void {
    this.guards.add(guard);
  }

  /** Once this returns, no peer changes the memory with this key. */
  revoke(grant: Grant): void {
    const stopped = this.withdraw(grant);
    if (stopped.length > 0) this.move(grant, stopped);
  }

  /** Announces the end of a connection. Once this returns, its peer changes none of our memory. */
  shutOut(guard: Guard, state: number): void {
    guard.mailbox.tell(Board.state, state);
    fence();
    this.guards.delete(guard);
    const slot = guard.slotInUse;
    const grant = this.arena.grantAt(slot);
    if (grant === undefined || guard.awaitRelease(slot)) return;
    guard.evict();
    const stopped = [guard, ...this.withdraw(grant)];
    this.arena.retire(slot);
    this.move(grant, stopped);
    this.arena.list(grant);
  }

  /** Frees the orphaned pages to which no descriptor refers any more. */
  collect(): void {
    if (this.orphans.length === 0) return;
    const isUnread = ([guard, ticket]: Orphan['tickets'][number]): boolean =>
      this.guards.has(guard) && lead(guard.mailbox.requestsOut.taken, ticket) < 0;
    this.orphans = this.orphans.filter(({ free, tickets }) => {
      const isNeeded = tickets.some(isUnread);
      if (!isNeeded) free();
      return isNeeded;
    });
  }

  /** Unlists a key, waits for those who are writing with it, and returns those that it evicted. */
  private withdraw(grant: Grant): Guard[] {
    const stopped: Guard[] = [];
    const slot = this.arena.unlist(grant);
    if (slot === undefined) return stopped;
    fence();
    for (const guard of this.guards) if (!guard.awaitRelease(slot)) stopped.push(guard);
    for (const guard of stopped) guard.evict();
    if (stopped.length > 0) this.arena.retire(slot);
    return stopped;
  }

  /** Moves the memory of a key that has been withdrawn. Its other keys are unlisted meanwhile. */
  private move({ terms }: Grant, stopped: Guard[]): void {
    const { arena } = this;
    const { memory } = terms.registration;
    if (!arena.holds(memory)) return;
    const others = arena.grantsOver(memory);
    const evicted = [...stopped, ...others.flatMap((grant) => this.withdraw(grant))];
    fence();
    this.orphan(memory, evicted);
    for (const grant of others) arena.list(grant);
  }

  private orphan(allocation: ArenaAllocation, evicted: Guard[]): void {
    const free = allocation.move();
    // A reader of revision 0 trusts what it copies, so its pages stay for as long as the arena.
    if (evicted.some(({ mailbox }) => !mailbox.peerChecksCopies)) return;
    const tickets = [...this.guards].map(
      (guard) => [guard, guard.mailbox.requestsOut.sent] as const,
    );
    this.orphans.push({ free, tickets });
  }
}
