/** Notices that a rank waits, and warns once if it has waited for the same things for long. */
import { callOf } from './collectives/group.js';
import { listOf } from './errors.js';
import type { MatchTable } from './match-table.js';
import { isCollective, type Send, SendMode } from './outbound.js';
import type { Peer } from './peer.js';

/** How often to call `check`. */
export const WAIT_CHECK_MS = 1000;
/** Checks are counted, not time, so that a rank which computes meanwhile does not seem to wait. */
const CHECKS_BEFORE_WARNING = 60;

/** A posted receive, an unfinished send or an unreceived message. */
interface Entry {
  readonly subject: object;
  describe(): string;
}

const entriesOf = <T extends object>(subjects: T[], describe: (subject: T) => string): Entry[] =>
  subjects.map((subject) => ({ subject, describe: () => describe(subject) }));

const describeAll = (entries: Entry[]): string => listOf(entries, (entry) => entry.describe());

function describeSend({ context, tag, mode }: Send, to: number): string {
  if (!isCollective(context)) return `send to rank ${to} with tag ${tag}`;
  return `${mode === SendMode.collective ? callOf(tag) : 'exchange'} to rank ${to}`;
}

/** It samples the queues, so that no call pays for it. */
export class WaitWatch {
  /** The receives and sends that were waiting when they last changed. */
  private seen = new WeakSet<object>();
  private seenCount = 0;
  private unchangedChecks = 0;
  hasWarned = false;

  constructor(
    private readonly rank: number,
    private readonly matchTables: ReadonlyMap<number, MatchTable>,
    private readonly peers: ReadonlyMap<number, Peer>,
  ) {}

  /** Returns whether any receive or send is waiting. */
  check(): boolean {
    const waits = this.waits();
    if (waits.length !== this.seenCount || !waits.every(({ subject }) => this.seen.has(subject))) {
      this.seen = new WeakSet(waits.map(({ subject }) => subject));
      this.seenCount = waits.length;
      this.unchangedChecks = 0;
    } else if (waits.length > 0 && ++this.unchangedChecks === CHECKS_BEFORE_WARNING) {
      this.warn(waits);
    }
    return waits.length > 0;
  }

  private waits(): Entry[] {
    const receives = [...this.matchTables.values()].flatMap((table) =>
      entriesOf(table.receives, (receive) => table.describeReceive(receive)),
    );
    const sends = [...this.peers.values()].flatMap(({ rank, outbound }) =>
      entriesOf(outbound.unfinished(), (send) => describeSend(send, rank)),
    );
    return [...receives, ...sends];
  }

  private warn(waits: Entry[]): void {
    this.hasWarned = true;
    const unreceived = describeAll(
      [...this.matchTables.values()].flatMap((table) =>
        entriesOf(table.unreceived, (envelope) => table.describeMessage(envelope)),
      ),
    );
    const seconds = (CHECKS_BEFORE_WARNING * WAIT_CHECK_MS) / 1000;
    const message = `Rank ${this.rank} has waited ${seconds} s for ${describeAll(waits)}`;
    process.emitWarning(message + (unreceived && `. Unreceived: ${unreceived}`), {
      code: 'UDAPL_MPI_WAITING',
    });
  }
}
