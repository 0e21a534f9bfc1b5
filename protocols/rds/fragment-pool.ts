import type { LocalMemoryRegion, ProtectionZone, Segment } from '../../dat/index.js';
import type { Frame } from './reassembler.js';
import { FRAGMENT_SIZE, HEADER_SIZE } from './wire.js';

const FRAME_SIZE = HEADER_SIZE + FRAGMENT_SIZE;
/** A whole number of cache lines. */
const STRIDE = 4160;
const MAX_IDLE_BLOCKS = 4;

/** Registered memory for one frame. It keeps its last views, since sizes tend to repeat. */
export class Fragment implements Frame {
  readonly bytes: Uint8Array;
  readonly view: DataView;
  private frame: Segment;
  private body: Uint8Array;

  constructor(readonly whole: Segment) {
    const bytes = (this.bytes = whole.bytes);
    this.view = new DataView(bytes.buffer, bytes.byteOffset, HEADER_SIZE);
    this.frame = whole;
    this.body = bytes.subarray(HEADER_SIZE);
  }

  /** The first `size` bytes, to post. */
  segment(size: number): Segment {
    if (this.frame.length !== size) this.frame = this.whole.slice(0, size);
    return this.frame;
  }

  payload(length: number): Uint8Array {
    if (this.body.length !== length) {
      this.body = this.bytes.subarray(HEADER_SIZE, HEADER_SIZE + length);
    }
    return this.body;
  }
}

export interface Block {
  readonly region: LocalMemoryRegion;
  readonly fragments: readonly Fragment[];
}

/** A device's fragments. A link gives its block back, so a reconnect registers no memory. */
export class FragmentPool {
  inUse = 0;
  private readonly spare: Block[] = [];

  constructor(private readonly zone: ProtectionZone) {}

  get idle(): number {
    return this.spare.reduce((total, block) => total + block.fragments.length, 0);
  }

  take(count: number): Block {
    const index = this.spare.findIndex((block) => block.fragments.length === count);
    const block = index < 0 ? this.allocate(count) : this.spare.splice(index, 1)[0];
    this.inUse += count;
    return block;
  }

  /** The caller guarantees that none of it is posted. */
  give(block: Block): void {
    this.inUse -= block.fragments.length;
    this.spare.push(block);
    if (this.spare.length > MAX_IDLE_BLOCKS) this.spare.shift()?.region.close();
  }

  /** The caller guarantees that no block is in use. */
  close(): void {
    for (const { region } of this.spare.splice(0)) region.close();
  }

  private allocate(count: number): Block {
    const region = this.zone.allocate(count * STRIDE);
    const fragments = Array.from(
      { length: count },
      (_, index) => new Fragment(region.segment(index * STRIDE, FRAME_SIZE)),
    );
    return { region, fragments };
  }
}
