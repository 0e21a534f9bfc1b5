/** The ranges of a peer's memory that one read or write covers. */
import { DatError } from '../../dat/index.js';
import { checkInteger, invalidParameter } from '../../support/arguments.js';

/** A part of a peer's memory, in bytes. */
export interface Range {
  readonly offset: number;
  readonly length: number;
}

/** A checked copy of a list of ranges, without the empty ones. */
export class Ranges {
  /** Offsets and lengths by turns. */
  readonly bounds: number[] = [];
  /** The sum of the lengths. */
  readonly total: number = 0;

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
}
