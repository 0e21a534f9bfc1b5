import type { Endpoint, Segment } from '../../dat/index.js';
import type { Memory } from './memory.js';
import { BufferViews, PACKET_SIZE, PACKET_SLOTS } from './wire.js';

/** The most slots lent to readers. The peer always has others, so a borrower cannot stall it. */
const MAX_LENT = PACKET_SLOTS / 4;

/** A buffer of the channel's that a reader has borrowed. It is not reused until it is released. */
export interface Loan {
  release(): void;
}

/** One receive buffer. It is reference-counted, and reposted after its last holder releases it. */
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

/** The posted receives that the peer's packets land in. See the diagram in packet-writer.ts. */
export class PacketReader {
  readonly block: BufferViews;
  /** Slots that have been reposted, and not yet returned to the peer in a packet's header. */
  owed = 0;
  /** Slots whose packets are being parsed, or are lent to readers. */
  private held = 0;
  /** Released slots. They are reposted after any reply is sent, so as not to delay the reply. */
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

  /** Whether readers may borrow from the packet that has just been opened. */
  get mayLend(): boolean {
    return this.held <= MAX_LENT;
  }

  /** How many slots could be returned to the peer now. */
  get returnable(): number {
    return this.owed + this.spent.length;
  }

  /** Holds a slot in which a packet has arrived. The caller releases it after parsing. */
  open(slot: Slot): void {
    slot.holders = 1;
    this.held++;
  }

  recycle(slot: Slot): void {
    this.held--;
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
