/**
 * A grid's exchange with its neighbours: MPI_Neighbor_alltoallw. Its messages have a context of
 * their own, so that they can start while other collectives of the grid are still running.
 *
 * A slot is an index into the list of neighbours: `2 * axis` for the lower one, and the next for
 * the upper. A message sent to slot `s` arrives in slot `s ^ 1`. The tag has the sender's slot,
 * which tells two messages apart where both neighbours on an axis are the same rank:
 *
 *     bit 29                             6 5      0
 *     | sequence number of the exchange   | slot   |
 */
import { noop } from 'rxjs';
import type { Waitable } from '../../../runtime/coroutine.js';
import { invalidParameter } from '../../../support/arguments.js';
import { entriesOf } from '../arguments.js';
import { withContext } from '../errors.js';
import { Limit } from '../format.js';
import type { Job } from '../job.js';
import type { MatchTable, Receive, ReceiveKind } from '../match-table.js';
import { SendMode } from '../outbound.js';
import { type Member, Port } from '../port.js';
import { Type, type TypedArray } from '../values.js';
import { blockOf, fillError, type LocalBlock } from './blocks.js';
import type { Steps } from './group.js';
import { checkArrayOrView, placeAt, placeOf, sharesOf } from './parts.js';
import type { UserBuffers } from './user-buffers.js';

const SLOT_BITS = 6;
const MAX_SEQUENCE = 0xff_ffff;
/** Further exchanges start in their turn, which bounds the unanswered RTS messages to a rank. */
const MAX_STARTED = Limit.collectiveRendezvous;

/** Takes one neighbour's message. */
class Arrival implements ReceiveKind {
  private type: Type = Type.bytes;

  constructor(
    private readonly from: number,
    private readonly buffers: UserBuffers,
  ) {}

  get call(): string {
    return 'exchange';
  }

  takes(
    { into, pending }: Receive,
    _from: number,
    _tag: number,
    type: Type,
    length: number,
  ): boolean {
    this.type = type;
    const problem = into && fillError(this.from, { type, length }, into);
    if (problem !== undefined) pending.reject(withContext(this.call, problem));
    return problem === undefined;
  }

  resultOf(data: unknown): unknown {
    return this.type === Type.number && typeof data === 'object' ? (data as TypedArray)[0] : data;
  }

  isPrivate(into: TypedArray): boolean {
    return !this.buffers.has(into.buffer);
  }
}

/** One call's messages by slot. A slot with no neighbour has no block. */
interface Exchange {
  readonly blocks: readonly (LocalBlock | undefined)[];
  readonly places: readonly (TypedArray | undefined)[];
  readonly buffers: UserBuffers;
}

interface Started {
  readonly operations: readonly Waitable[];
  readonly receives: readonly (Receive | undefined)[];
}

export class Neighbourhood {
  private readonly port: Port;
  private sequence = 0;
  /** The exchanges that have been called, and have not ended. */
  private unfinished = 0;

  constructor(
    job: Job,
    /** The grid's ranks, with the contexts that they have opened for exchanges. */
    private readonly members: readonly Member[],
    readonly context: number,
    /** By slot. */
    private readonly neighbours: readonly (number | null)[],
  ) {
    const matchTable = job.matchTables.get(context + 1) as MatchTable;
    matchTable.callOfTag = () => 'exchange';
    this.port = new Port(job, members, matchTable);
  }

  /** Checks the arguments, and has no other effect. */
  prepare(data: unknown, into: unknown, buffers: UserBuffers): Exchange {
    const { neighbours } = this;
    const places = this.placesOf(into, buffers);
    const shares = sharesOf(buffers.addData(data), {}, neighbours.length, buffers, 'neighbours');
    const blocks = shares.map((share, slot) =>
      neighbours[slot] === null ? undefined : blockOf(share, places),
    );
    return { blocks, places, buffers };
  }

  private placesOf(into: unknown, buffers: UserBuffers): (TypedArray | undefined)[] {
    if (into === undefined) return [];
    const { neighbours } = this;
    const slots = neighbours.length;
    if (Array.isArray(into) && into.length === slots) {
      return entriesOf(into, slots).map((each, slot) => {
        if (each === null) return undefined;
        if (neighbours[slot] !== null) return placeOf(`into[${slot}]`, each, buffers);
        if (each !== undefined) checkArrayOrView(`into[${slot}]`, each);
        return undefined;
      });
    }
    const whole = Array.isArray(into) ? undefined : checkArrayOrView('into', into);
    if (whole === undefined || whole.length % slots > 0) {
      const rule = `a list with an entry for each of ${slots} neighbours, or an array that divides into ${slots} equal parts`;
      throw invalidParameter('into', rule, into);
    }
    const count = whole.length / slots;
    return neighbours.map((rank, slot) =>
      rank === null
        ? undefined
        : placeAt(whole, { start: slot * count, end: (slot + 1) * count }, buffers),
    );
  }

  /** Starts the sends and receives, and returns the steps of a collective that waits for them. */
  start(exchange: Exchange): Steps<unknown[]> {
    const tag = (this.sequence = (this.sequence + 1) & MAX_SEQUENCE) << SLOT_BITS;
    const post = (): Started => this.post(exchange, tag);
    const end = (): number => this.unfinished--;
    const started = this.unfinished++ < MAX_STARTED ? post() : undefined;
    return function* (group) {
      const { operations, receives } = started ?? post();
      for (const operation of operations) group.addToRound(operation);
      yield group.waitAll();
      end();
      return receives.map((receive) => receive?.pending.result);
    };
  }

  private post({ blocks, places, buffers }: Exchange, tag: number): Started {
    const { port, members, neighbours } = this;
    const operations: Waitable[] = [];
    const track = (operation: Waitable): void => {
      // A failure is reported when the collective has its turn.
      operation.observe(noop);
      operations.push(operation);
    };
    const receives = neighbours.map((from, slot) => {
      if (from === null) return undefined;
      const kind = new Arrival(from, buffers);
      // It does not poll for the message, since the caller has work to do meanwhile.
      const receive = port.post(
        kind,
        members[from].worldRank,
        tag | (slot ^ 1),
        places[slot],
        false,
      );
      track(receive.pending);
      return receive;
    });
    for (const [slot, block] of blocks.entries()) {
      const send =
        block &&
        port.send(
          neighbours[slot] as number,
          tag | slot,
          block.type,
          block.body,
          SendMode.standard,
        );
      if (send !== undefined) track(send);
    }
    return { operations, receives };
  }
}
