/**
 * The loops that combine arrays. One is compiled on first use for each operator and element type,
 * because V8 runs a loop that has seen several types five to a hundred times slower.
 */
import { compileFunction } from 'node:vm';
import { DatError } from '../../../dat/index.js';
import { holdsBigInts, holdsFloats, nameOf, Type, type TypedArray } from '../values.js';

/** The arithmetic operators: MPI_SUM, MPI_PROD, MPI_MIN and MPI_MAX. */
export type OperatorName = 'sum' | 'product' | 'min' | 'max';
/** Adds those for integers: MPI_LAND, MPI_LOR, MPI_BAND, MPI_BOR and MPI_BXOR. */
export type BuiltInOperator = OperatorName | 'and' | 'or' | 'bit-and' | 'bit-or' | 'bit-xor';
export type Combine = (left: never, right: never) => unknown;

/** Sets each `out[i]` from `left[i]` and `right[i]`. `out` may be one of the inputs. */
export type Kernel = (out: TypedArray, left: TypedArray, right: TypedArray) => void;
type Loop = (out: TypedArray, left: TypedArray, right: TypedArray, combine?: Combine) => void;

const UNROLL = 8;

const ARITHMETIC: readonly BuiltInOperator[] = ['sum', 'product', 'min', 'max'];
export const OPERATOR_NAMES: readonly BuiltInOperator[] = [
  ...ARITHMETIC,
  'and',
  'or',
  'bit-and',
  'bit-or',
  'bit-xor',
];

/**
 * Throws unless the operator is defined for elements of this type. As in MPI, the logical and
 * bitwise ones are not defined for floating point. With `Type.number`, the caller must check that
 * the value is a safe integer.
 */
export function checkOperatorSuits(name: BuiltInOperator, type: Type): void {
  if (ARITHMETIC.includes(name) || !holdsFloats(type)) return;
  const message = `'${name}' combines integers, not the elements of a ${nameOf(type)}`;
  throw new DatError('DAT_INVALID_PARAMETER', message);
}

/**
 * Returns the source text that combines `a` and `b`. It is built only from this file's literals,
 * never from text of the application's or a peer's.
 */
function expressionOf(
  name: BuiltInOperator | 'function',
  type: Type,
  a: string,
  b: string,
): string {
  const isBig = holdsBigInts(type);
  // The product of two 32-bit integers can be too wide for a double to keep its low bits.
  const isWide = type === Type.int32 || type === Type.uint32;
  const truth = isBig ? '1n : 0n' : '1 : 0';
  // JavaScript's bitwise operators would cut a plain number to 32 bits.
  const bitwise = (sign: string): string =>
    type === Type.number ? `Number(BigInt(${a}) ${sign} BigInt(${b}))` : `${a} ${sign} ${b}`;
  return {
    sum: `${a} + ${b}`,
    product: isWide ? `Math.imul(${a}, ${b})` : `${a} * ${b}`,
    min: isBig ? `${a} < ${b} ? ${a} : ${b}` : `Math.min(${a}, ${b})`,
    max: isBig ? `${a} > ${b} ? ${a} : ${b}` : `Math.max(${a}, ${b})`,
    and: `${a} && ${b} ? ${truth}`,
    or: `${a} || ${b} ? ${truth}`,
    'bit-and': bitwise('&'),
    'bit-or': bitwise('|'),
    'bit-xor': bitwise('^'),
    function: `combine(${a}, ${b})`,
  }[name];
}

function compile(name: BuiltInOperator | 'function', type: Type): Loop {
  const step = (i: string): string =>
    `out[${i}] = ${expressionOf(name, type, `left[${i}]`, `right[${i}]`)};`;
  const steps = Array.from({ length: UNROLL }, (_, offset) => step(`i + ${offset}`));
  const source = `
    const count = out.length;
    let i = 0;
    for (; i + ${UNROLL} <= count; i += ${UNROLL}) { ${steps.join(' ')} }
    for (; i < count; i++) ${step('i')}`;
  const filename = `udapl/mpi ${name} of ${nameOf(type)}`;
  return compileFunction(source, ['out', 'left', 'right', 'combine'], { filename }) as Loop;
}

/** The compiled loops, indexed by operator and then by type code. */
const loops: Record<BuiltInOperator | 'function', (Loop | undefined)[]> = {
  sum: [],
  product: [],
  min: [],
  max: [],
  and: [],
  or: [],
  'bit-and': [],
  'bit-or': [],
  'bit-xor': [],
  function: [],
};

/** The caller guarantees that a named operator has passed `checkOperatorSuits`. */
export function kernelFor(operator: BuiltInOperator | Combine, type: Type): Kernel {
  if (typeof operator === 'string') return (loops[operator][type] ??= compile(operator, type));
  const loop = (loops.function[type] ??= compile('function', type));
  return (out, left, right) => loop(out, left, right, operator);
}

/** MPI_MINLOC and MPI_MAXLOC. */
export type LocationOperatorName = 'min-location' | 'max-location';

/** Replaces each of the first values, and its location, where the second one wins. */
type LocationKernel = (
  values: TypedArray,
  locations: TypedArray,
  otherValues: TypedArray,
  otherLocations: TypedArray,
) => void;

const locationLoops = new Map<string, LocationKernel>();

/** A NaN wins, as it does in 'min' and 'max'. Of equal values, or two NaNs, the lower location wins. */
export function locationKernelFor(
  name: LocationOperatorName,
  valueType: Type,
  locationType: Type,
): LocationKernel {
  const filename = `udapl/mpi ${name} of ${nameOf(valueType)} at ${nameOf(locationType)}`;
  let loop = locationLoops.get(filename);
  if (loop === undefined) {
    const source = `
      for (let i = 0; i < values.length; i++) {
        const a = values[i], b = otherValues[i];
        const wins = a === b || (a !== a && b !== b)
          ? otherLocations[i] < locations[i]
          : b ${name === 'min-location' ? '<' : '>'} a || b !== b;
        if (wins) { values[i] = b; locations[i] = otherLocations[i]; }
      }`;
    const parameters = ['values', 'locations', 'otherValues', 'otherLocations'];
    loop = compileFunction(source, parameters, { filename }) as LocationKernel;
    locationLoops.set(filename, loop);
  }
  return loop;
}
