/** Turns the arguments of a reduction, with any operator, into this rank's operands. */
import { DatError } from '../../../dat/index.js';
import { isTypedArray } from '../values.js';
import { checkLocated, isLocationOperator, locationReduction } from './locations.js';
import { type Reduction, reductionOf } from './operators.js';
import { checkArrayOrView, sharesOf } from './parts.js';
import type { UserBuffers } from './user-buffers.js';

export function prepareReduction(
  data: unknown,
  operator: unknown,
  into: unknown,
  buffers: UserBuffers,
): Reduction {
  return isLocationOperator(operator)
    ? locationReduction(operator, data, into, buffers)
    : reductionOf(buffers.addData(data), operator, buffers.addInto(into));
}

/** Like `prepareReduction`, at a rank that gets no result, and so only checks `into`. */
export function prepareContribution(
  data: unknown,
  operator: unknown,
  into: unknown,
  buffers: UserBuffers,
): Reduction {
  if (into !== undefined && !isLocationOperator(operator)) checkArrayOrView('into', into);
  return prepareReduction(data, operator, undefined, buffers);
}

/** Like `sharesOf`, but every element must be in a share. */
function cut(data: unknown, counts: unknown, size: number, buffers: UserBuffers): unknown[] {
  const shares = sharesOf(data, { counts }, size, buffers);
  if (counts === undefined || !isTypedArray(data)) return shares;
  const sum = shares.reduce<number>((total, share) => total + (share as typeof data).length, 0);
  if (sum === data.length) return shares;
  const message = `counts add up to ${sum}, but data has ${data.length} elements`;
  throw new DatError('DAT_LENGTH_ERROR', message);
}

/** Returns this rank's contribution to each rank's share of a `reduceScatter`. */
export function contributionsOf(
  data: unknown,
  operator: unknown,
  counts: unknown,
  size: number,
  buffers: UserBuffers,
): unknown[] {
  if (!isLocationOperator(operator) || Array.isArray(data)) {
    return cut(buffers.addData(data), counts, size, buffers);
  }
  const pair = checkLocated(operator, data);
  const values = cut(buffers.add(pair.value), counts, size, buffers);
  const locations = cut(buffers.add(pair.location), counts, size, buffers);
  return values.map((value, rank) => ({ value, location: locations[rank] }));
}
