/** Cuts a call's `data` and `into` into a part for each rank, by counts and displacements or evenly. */
import { DatError } from '../../../dat/index.js';
import { checkView, invalidParameter } from '../../../support/arguments.js';
import { checkIntegers, entriesOf } from '../arguments.js';
import { isStrided, type Strided } from '../strided.js';
import { checkArray, isTypedArray, rangeOf, type TypedArray } from '../values.js';
import { blockOf, fillError, isList, type LocalBlock, type Targets } from './blocks.js';
import { partsOf } from './patterns.js';
import type { UserBuffers } from './user-buffers.js';

/** The options that cut an array, as the caller gave them. */
export interface Cuts {
  readonly counts?: unknown;
  readonly displacements?: unknown;
}

/** Their names in the call, for error messages. */
type CutNames = readonly [counts: string, displacements: string];

const NAMES: CutNames = ['counts', 'displacements'];

interface Range {
  readonly start: number;
  readonly end: number;
}

export const hasCuts = ({ counts, displacements }: Cuts): boolean =>
  counts !== undefined || displacements !== undefined;

function rangesOf(cuts: Cuts, names: CutNames, size: number, of: string, length: number): Range[] {
  const max = Number.MAX_SAFE_INTEGER;
  const counts = checkIntegers(names[0], cuts.counts, size, 0, max);
  const starts =
    cuts.displacements === undefined
      ? undefined
      : checkIntegers(names[1], cuts.displacements, size, 0, max);
  let end = 0;
  return counts.map((count, rank) => {
    const start = starts?.[rank] ?? end;
    end = start + count;
    if (end <= length) return { start, end };
    const message = `The part for rank ${rank}, of ${count} elements from ${start}, ends past the ${length} of ${of}`;
    throw new DatError('DAT_LENGTH_ERROR', message);
  });
}

function refuseOverlap(ranges: readonly Range[], name: string): void {
  const sorted = ranges.filter(({ start, end }) => end > start).sort((a, b) => a.start - b.start);
  const index = sorted.findIndex(({ start }, i) => i > 0 && start < sorted[i - 1].end);
  if (index < 0) return;
  const [first, second] = [ranges.indexOf(sorted[index - 1]), ranges.indexOf(sorted[index])];
  const message = `With these ${name}, the parts of into for ranks ${first} and ${second} overlap`;
  throw new DatError('DAT_INVALID_PARAMETER', message);
}

/**
 * Returns a value for each of `size` receivers, from a list or from an array that is cut. `data`
 * has been through `addData`.
 */
export function sharesOf(
  data: unknown,
  cuts: Cuts,
  size: number,
  buffers: UserBuffers,
  receivers = 'ranks',
): unknown[] {
  if (hasCuts(cuts)) {
    const array = checkArray('With counts, data', data);
    const ranges = rangesOf(cuts, NAMES, size, 'data', array.length);
    return ranges.map(({ start, end }) => rangeOf(array, start, end));
  }
  if (isTypedArray(data) && (data.length === 0 || data.length % size === 0)) {
    return partsOf(checkView('data', data), size);
  }
  if (Array.isArray(data) && data.length === size) {
    // Record every value before serialising any, since a getter may change another value.
    return entriesOf(data, size).map((value) => buffers.addData(value));
  }
  const rule = `an array with a value for each of ${size} ${receivers}, or a typed array that divides into ${size} equal parts`;
  throw invalidParameter('data', rule, data);
}

/** Records an array, or stages a view, that one block must fill. */
export function placeOf(name: string, into: unknown, buffers: UserBuffers): TypedArray {
  if (isStrided(into)) return buffers.stage(into, 0);
  if (isTypedArray(into)) return buffers.add(checkView(name, into));
  throw invalidParameter(name, 'a typed array or a strided view', into);
}

/** Like `placeOf`, for some elements of an array or a view. */
export function placeAt(
  into: TypedArray | Strided,
  { start, end }: Range,
  buffers: UserBuffers,
): TypedArray {
  if (isStrided(into)) return buffers.stage(into, start, end - start);
  return rangeOf(buffers.add(into), start, end);
}

export const checkArrayOrView = (name: string, value: unknown): TypedArray | Strided =>
  isStrided(value) ? value : checkArray(name, value);

/** Checks and records the `into` of a call that receives a block from each rank. */
export function targetsOf(
  into: unknown,
  cuts: Cuts,
  size: number,
  buffers: UserBuffers,
  names = NAMES,
): Targets {
  if (hasCuts(cuts)) {
    const whole = checkArrayOrView(`With ${names[0]}, into`, into);
    const ranges = rangesOf(cuts, names, size, 'into', whole.length);
    refuseOverlap(ranges, names[1]);
    return ranges.map((range) => placeAt(whole, range, buffers));
  }
  if (!Array.isArray(into)) return buffers.addInto(into);
  if (into.length !== size) {
    throw invalidParameter('into', `one array, or a list of one for each of ${size} ranks`, into);
  }
  return entriesOf(into, size).map((each, rank) => placeOf(`into[${rank}]`, each, buffers));
}

/** `blockOf`, for what a rank gives to itself. A misfit is refused before the collective begins. */
export function ownBlockOf(value: unknown, rank: number, into: Targets): LocalBlock {
  const block = blockOf(value, into);
  const problem = isList(into) ? fillError(rank, block, into[rank]) : undefined;
  if (problem !== undefined) throw problem;
  return block;
}
