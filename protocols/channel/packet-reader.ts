import type { Endpoint, Segment } from '../../dat/index.js';
import type { Memory } from './memory.js';
import { BufferViews, PACKET_SIZE, PACKET_SLOTS } from './wire.js';

/** So few that the peer always has slots left, and a borrower can never stall the connection. */
const MAX_LENT = PACKET_SLOTS / 4;

/** Memory that must not be used again until it is released. */
export interface Loan {
  release(): void;
}

/** One posted receive. It is posted again once nobody holds it. */
export class Slot implements Loan {
  readonly postOptions: { readonly cookie: unknown } = { cookie: this };
  holders = 0;

  constructor(
    private readonly reader: PacketReader,
    readonly segment: Segment,
  ) {}

  release(): void {
    if (--this.holders === 0) this.reader.recycle(this);
  }
}

/** The receives that the peer's packets land in. */
export class PacketReader {
  readonly block: BufferViews;
  /** Slots that are free again, of which the peer has not been told. */
  owed = 0;
  private out = 0;
  /** Posting these waits until any reply has gone, which keeps it off the round trip. */
  private readonly spent: Slot[] = [];

  constructor(
    private readonly endpoint: Endpoint,
    memory: Memory,
  ) {
    const { region, bytes } = memory.undetachableSink(PACKET_SLOTS * PACKET_SIZE);
    this.block = new BufferViews(bytes.buffer);
    for (let index = 0; index < PACKET_SLOTS; index++) {
      const slot = new Slot(this, region.segment(index * PACKET_SIZE, PACKET_SIZE));
      endpoint.postReceive(slot.segment, slot.postOptions);
    }
  }

  /** Whether the packet that has just been opened may be held for longer. */
  get mayLend(): boolean {
    return this.out <= MAX_LENT;
  }

  /** How many slots the peer could be given back. */
  get returnable(): number {
    return this.owed + this.spent.length;
  }

  open(slot: Slot): void {
    slot.holders = 1;
    this.out++;
  }

  recycle(slot: Slot): void {
    this.out--;
    this.spent.push(slot);
  }

  repost(): void {
    const { endpoint, spent } = this;
    if (spent.length === 0 || endpoint.state !== 'connected') return;
    this.owed += spent.length;
    endpoint.cork();
    for (let slot; (slot = spent.pop());) endpoint.postReceive(slot.segment, slot.postOptions);
    endpoint.uncork();
  }
}
