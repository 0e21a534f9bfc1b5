/** The registered memory of the send and receive rings. */
import type { LocalMemoryRegion, ProtectionZone, Segment } from '../../dat/index.js';
import type { Frame } from './reassembler.js';
import { FRAGMENT_SIZE, HEADER_SIZE } from './wire.js';

const FRAME_SIZE = HEADER_SIZE + FRAGMENT_SIZE;
/** `FRAME_SIZE`, rounded up to a whole number of cache lines. */
const STRIDE = 4160;
const MAX_IDLE_BLOCKS = 4;

/**
 * Registered memory for one frame: a header and up to `FRAGMENT_SIZE` bytes. The last results of
 * `segment` and `payload` are cached, since sizes tend to repeat.
 */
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

  /** Returns the first `size` bytes as a segment to post. */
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

/** The fragments of both rings of one link, in one memory region. */
export interface Block {
  readonly region: LocalMemoryRegion;
  readonly fragments: readonly Fragment[];
}

/**
 * A pool of the blocks of closed links, so that a reconnect registers no memory. `inUse` and `idle`
 * count fragments, not blocks.
 */
export class FragmentPool {
  inUse = 0;
  private readonly idleBlocks: Block[] = [];

  constructor(private readonly zone: ProtectionZone) {}

  get idle(): number {
    return this.idleBlocks.reduce((total, block) => total + block.fragments.length, 0);
  }

  acquire(count: number): Block {
    const index = this.idleBlocks.findIndex((block) => block.fragments.length === count);
    const block = index < 0 ? this.allocate(count) : this.idleBlocks.splice(index, 1)[0];
    this.inUse += count;
    return block;
  }

  /** Returns a block to the pool. The caller guarantees that none of its fragments is posted. */
  release(block: Block): void {
    this.inUse -= block.fragments.length;
    this.idleBlocks.push(block);
    if (this.idleBlocks.length > MAX_IDLE_BLOCKS) this.idleBlocks.shift()?.region.close();
  }

  /** The caller guarantees that no block is in use. */
  close(): void {
    for (const { region } of this.idleBlocks.splice(0)) region.close();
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
