import { type Block, copyBytes } from '../../ffi/memory/copy.js';
import type { WorkRequest } from '../work.js';
import type { Grant } from './keys.js';
import type { SoftRegistration } from './registration.js';

const EMPTY = new Uint8Array(0);
const NOWHERE: Block = { address: 0, bytes: EMPTY, view: new DataView(EMPTY.buffer) };

/** Whether none of an operation's memory has been detached. */
export function isAttached({ spans, spanCount }: WorkRequest): boolean {
  for (let index = 0; index < spanCount; index++) {
    if ((spans[index].registration as SoftRegistration).bytes.length === 0) return false;
  }
  return true;
}

/** A position in the memory of one message. Its user keeps within the message's length. */
export class Cursor {
  block = NOWHERE;
  offset = 0;
  /** How many bytes from here on lie together in `block`. */
  run = 0;
  /** The key on whose authority a peer reaches this memory. */
  grant: Grant | undefined = undefined;
  private work: WorkRequest | undefined = undefined;
  private nextSpan = 0;

  overWork(work: WorkRequest): void {
    this.work = work;
    this.grant = undefined;
    this.nextSpan = 0;
    this.run = 0;
    this.advance(0);
  }

  overRange(block: Block, offset: number, length: number, grant: Grant | undefined): void {
    this.work = undefined;
    this.grant = grant;
    this.block = block;
    this.offset = offset;
    this.run = length;
  }

  /** Whether the memory may still be touched. Ask again whenever user code may have run. */
  get intact(): boolean {
    if (this.work !== undefined) return isAttached(this.work);
    const { grant } = this;
    return grant === undefined || (grant.state === 'open' && this.block.bytes.length > 0);
  }

  /** Moves on by at most `run` bytes. */
  advance(length: number): void {
    this.offset += length;
    this.run -= length;
    const { work } = this;
    if (this.run > 0 || work === undefined || this.nextSpan === work.spanCount) return;
    const span = work.spans[this.nextSpan++];
    this.block = span.registration as SoftRegistration;
    this.offset = span.offset;
    this.run = span.length;
  }

  /** Copies bytes in, and moves past them. */
  fill(source: Block, at: number, length: number): void {
    for (let done = 0; done < length;) {
      const part = Math.min(length - done, this.run);
      copyBytes(this.block, this.offset, source, at + done, part);
      this.advance(part);
      done += part;
    }
  }

  /** Copies bytes out, and moves past them. */
  pour(target: Block, at: number, length: number): void {
    for (let done = 0; done < length;) {
      const part = Math.min(length - done, this.run);
      copyBytes(target, at + done, this.block, this.offset, part);
      this.advance(part);
      done += part;
    }
  }
}
