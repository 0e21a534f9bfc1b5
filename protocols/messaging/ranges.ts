/** The ranges of a peer's memory that one read or write covers. */
import { DatError } from '../../dat/index.js';
import { checkInteger, invalidParameter } from '../../support/arguments.js';

/** A part of a peer's memory, in bytes. */
export interface Range {
  readonly offset: number;
  readonly length: number;
}

/** A checked copy of a list of ranges, without the empty ones, and a position in it. */
export class Ranges {
  /** The sum of the lengths. */
  readonly total: number = 0;
  /** Offsets and lengths by turns. The range at `next` shrinks as its bytes are skipped. */
  private readonly bounds: number[] = [];
  private next = 0;

  /** Throws unless every range lies within `size` bytes. */
  constructor(ranges: readonly Range[], size: number) {
    if (!Array.isArray(ranges)) throw invalidParameter('ranges', 'an array', ranges);
    for (const range of ranges as readonly (Range | undefined)[]) {
      const offset = checkInteger('offset', range?.offset, 0, Number.MAX_SAFE_INTEGER);
      const length = checkInteger('length', range?.length, 0, Number.MAX_SAFE_INTEGER);
      if (offset + length > size) {
        const message = `${length} bytes at offset ${offset} do not fit remote memory of ${size}`;
        throw new DatError('DAT_LENGTH_ERROR', message);
      }
      if (length > 0) this.bounds.push(offset, length);
      this.total += length;
    }
  }

  /** The bytes of the next `count` ranges, up to `limit`. */
  lengthOf(count: number, limit: number): number {
    const { bounds, next } = this;
    const end = Math.min(bounds.length, next + 2 * count);
    let length = 0;
    for (let i = next; i < end && length < limit; i += 2) length += bounds[i + 1];
    return Math.min(length, limit);
  }

  /** Returns the offsets and lengths, by turns, of the next `length` bytes. */
  peek(length: number): readonly number[] {
    const { bounds, next } = this;
    if (length === this.total) return bounds;
    let end = next;
    for (; length > 0; end += 2) length -= bounds[end + 1];
    const part = bounds.slice(next, end);
    part[part.length - 1] += length;
    return part;
  }

  /** The caller guarantees that more than `length` bytes are left. */
  skip(length: number): void {
    const { bounds } = this;
    for (; length >= bounds[this.next + 1]; this.next += 2) length -= bounds[this.next + 1];
    bounds[this.next] += length;
    bounds[this.next + 1] -= length;
  }
}
