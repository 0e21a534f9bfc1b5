import { type Block, copyBytes } from '../../ffi/memory/copy.js';
import type { WorkRequest } from '../work.js';
import type { Grant } from './keys.js';
import type { SoftRegistration } from './registration.js';

const EMPTY = new Uint8Array(0);
const NO_BLOCK: Block = { address: 0, bytes: EMPTY, view: new DataView(EMPTY.buffer) };

/** Whether every buffer of a work request is still attached. A detached buffer has length 0. */
export function isAttached({ spans, spanCount }: WorkRequest): boolean {
  for (let index = 0; index < spanCount; index++) {
    if ((spans[index].registration as SoftRegistration).bytes.length === 0) return false;
  }
  return true;
}

/**
 * A position in a work request's scatter/gather list, or in one range of memory. The caller must
 * stay within the total length.
 */
export class Cursor {
  block = NO_BLOCK;
  offset = 0;
  /** How many bytes are left in the current segment, from `offset` in `block`. */
  contiguous = 0;
  /** The rkey under which a peer is accessing this memory; `undefined` for local access. */
  grant: Grant | undefined = undefined;
  private work: WorkRequest | undefined = undefined;
  private nextSpan = 0;

  pointAtWork(work: WorkRequest): void {
    this.work = work;
    this.grant = undefined;
    this.nextSpan = 0;
    this.contiguous = 0;
    this.advance(0);
  }

  pointAtRange(block: Block, offset: number, length: number, grant: Grant | undefined): void {
    this.work = undefined;
    this.grant = grant;
    this.block = block;
    this.offset = offset;
    this.contiguous = length;
  }

  /** Points at nothing, so that the memory can be collected. */
  clear(): void {
    this.pointAtRange(NO_BLOCK, 0, 0, undefined);
  }

  /**
   * Whether the buffer is still attached and its rkey still valid. Callers must check this again
   * whenever user code may have run.
   */
  get intact(): boolean {
    if (this.work !== undefined) return isAttached(this.work);
    const { grant } = this;
    return grant === undefined || (grant.state === 'open' && this.block.bytes.length > 0);
  }

  /** Advances by `length`, which must be at most `contiguous`. */
  advance(length: number): void {
    this.offset += length;
    this.contiguous -= length;
    const { work } = this;
    if (this.contiguous > 0 || work === undefined || this.nextSpan === work.spanCount) return;
    const span = work.spans[this.nextSpan++];
    this.block = span.registration as SoftRegistration;
    this.offset = span.offset;
    this.contiguous = span.length;
  }

  /** Copies bytes from `source` to the cursor's memory, and advances. */
  copyFrom(source: Block, at: number, length: number): void {
    for (let done = 0; done < length;) {
      const part = Math.min(length - done, this.contiguous);
      copyBytes(this.block, this.offset, source, at + done, part);
      this.advance(part);
      done += part;
    }
  }

  /** Copies bytes from the cursor's memory to `target`, and advances. */
  copyTo(target: Block, at: number, length: number): void {
    for (let done = 0; done < length;) {
      const part = Math.min(length - done, this.contiguous);
      copyBytes(target, at + done, this.block, this.offset, part);
      this.advance(part);
      done += part;
    }
  }
}
