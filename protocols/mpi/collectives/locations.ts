/** Minimum and maximum with their location: MPI_MINLOC and MPI_MAXLOC. */
import { types } from 'node:util';
import { DatError } from '../../../dat/index.js';
import { checkView, invalidParameter } from '../../../support/arguments.js';
import {
  checkArray,
  copy,
  fitError,
  holdsFloats,
  isTypedArray,
  nameOf,
  startOf,
  type TypedArray,
  typeOf,
} from '../values.js';
import { locationKernelFor, type LocationOperatorName } from './kernels.js';
import { type Reduction, valueReduction } from './operators.js';
import type { UserBuffers } from './user-buffers.js';

/**
 * What 'min-location' and 'max-location' take and return, like MPI_DOUBLE_INT: a value and an
 * integer, such as a rank or an index, or else an array of each.
 */
export type Located =
  | { readonly value: number | bigint; readonly location: number }
  | { readonly value: TypedArray; readonly location: TypedArray };

type LocatedArrays = Extract<Located, { value: TypedArray }>;

export const isLocationOperator = (operator: unknown): operator is LocationOperatorName =>
  operator === 'min-location' || operator === 'max-location';

const hasArrays = (pair: Located): pair is LocatedArrays => typeof pair.value === 'object';

/** Reads both properties once. Any other would be missing from the result, and so is refused. */
function readPair(name: string, pair: unknown): { value: unknown; location: unknown } {
  const isObject = typeof pair === 'object' && pair !== null && !ArrayBuffer.isView(pair);
  if (!isObject || Object.keys(pair).some((key) => key !== 'value' && key !== 'location')) {
    throw invalidParameter(name, '{ value, location }', pair);
  }
  const { value, location } = pair as Partial<Located>;
  if (value === undefined && types.isPromise(pair)) {
    throw invalidParameter(name, '{ value, location }', pair);
  }
  return { value, location };
}

export function checkLocated(name: LocationOperatorName, data: unknown): Located {
  const pair = readPair(`For '${name}', data`, data);
  const { value, location } = pair;
  if (typeof value === 'number' || typeof value === 'bigint') {
    if (!Number.isSafeInteger(location))
      throw invalidParameter('location', 'a safe integer', location);
  } else if (!isTypedArray(value)) {
    throw invalidParameter('value', 'a number, a bigint or a typed array', value);
  } else {
    const { length } = checkView('value', value);
    const isIntegers = isTypedArray(location) && !holdsFloats(typeOf(location));
    if (!isIntegers || checkView('location', location).length !== length) {
      throw invalidParameter('location', `a typed array of ${length} integers`, location);
    }
  }
  return pair as Located;
}

const shapeOf = (part: unknown): string =>
  isTypedArray(part) ? `${nameOf(typeOf(part))}(${part.length})` : typeof part;

const pairShapeOf = (pair: Located | undefined): string =>
  `${shapeOf(pair?.value)} at ${shapeOf(pair?.location)}`;

/** Returns an operand that may be another rank's. Throws unless it has the shape of this rank's. */
function checkShape(name: LocationOperatorName, shape: string, pair: Located): Located {
  if (pairShapeOf(pair) === shape) return pair;
  const message = `Another rank gave '${name}' other data than this rank: ${pairShapeOf(pair)} came for ${shape}`;
  throw new DatError('DAT_INVALID_PARAMETER', message);
}

/** Both pairs are fresh from the decoder, so `left` may be changed. */
function combine(name: LocationOperatorName, left: Located, right: Located): Located {
  if (hasArrays(left)) {
    const { value, location } = right as LocatedArrays;
    const kernel = locationKernelFor(name, typeOf(value), typeOf(location));
    kernel(left.value, left.location, value, location);
    return left;
  }
  const { value: a } = left;
  const { value: b, location } = right as typeof left;
  if (a === b || Object.is(a, b)) return location < left.location ? right : left;
  return (name === 'min-location' ? b < a : b > a) || Number.isNaN(b) ? right : left;
}

function placeFor(name: string, array: TypedArray, into: unknown): TypedArray {
  const place = checkArray(name, into);
  const problem = fitError(typeOf(array), array.byteLength, place);
  if (problem !== undefined) throw problem;
  return startOf(place, array.byteLength);
}

function placesFor(pair: Located, value: unknown, location: unknown): LocatedArrays {
  if (!hasArrays(pair)) throw invalidParameter('With into, value', 'a typed array', pair.value);
  return {
    value: placeFor('into.value', pair.value, value),
    location: placeFor('into.location', pair.location, location),
  };
}

/** The pair is serialised, so that its two arrays travel as one operand. */
export function locationReduction(
  name: LocationOperatorName,
  data: unknown,
  into: unknown,
  buffers: UserBuffers,
): Reduction {
  const places = into === undefined ? undefined : readPair(`For '${name}', into`, into);
  const pair = checkLocated(name, data);
  const shape = pairShapeOf(pair);
  const check = (operand: unknown): Located => checkShape(name, shape, operand as Located);
  const targets =
    places && placesFor(pair, buffers.add(places.value), buffers.add(places.location));
  const reduction = valueReduction(pair, (left, right) => combine(name, check(left), check(right)));
  const resultOf = (operand: TypedArray): Located => {
    const result = check(reduction.resultOf(operand));
    if (targets === undefined) return result;
    const { value, location } = result as LocatedArrays;
    return { value: copy(value, targets.value), location: copy(location, targets.location) };
  };
  return { ...reduction, resultOf };
}
