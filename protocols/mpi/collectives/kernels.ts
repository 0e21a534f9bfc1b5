/**
 * The loops that combine arrays. One is compiled on first use for each operator and element type,
 * because V8 runs a loop that has seen several types five to a hundred times slower.
 */
import { compileFunction } from 'node:vm';
import { nameOf, Type, type TypedArray } from '../values.js';

export type OperatorName = 'sum' | 'product' | 'min' | 'max';
export type Combine = (left: never, right: never) => unknown;

/** Sets each `out[i]` from `left[i]` and `right[i]`. `out` may be one of the inputs. */
export type Kernel = (out: TypedArray, left: TypedArray, right: TypedArray) => void;
type Loop = (out: TypedArray, left: TypedArray, right: TypedArray, combine?: Combine) => void;

const UNROLL = 8;

/**
 * Returns the source text that combines `a` and `b`. It is built only from this file's literals,
 * never from text of the application's or a peer's.
 */
function expressionOf(name: OperatorName | 'function', type: Type, a: string, b: string): string {
  const isBig = type === Type.bigInt64 || type === Type.bigUint64;
  // The product of two 32-bit integers can be too wide for a double to keep its low bits.
  const isWide = type === Type.int32 || type === Type.uint32;
  return {
    sum: `${a} + ${b}`,
    product: isWide ? `Math.imul(${a}, ${b})` : `${a} * ${b}`,
    min: isBig ? `${a} < ${b} ? ${a} : ${b}` : `Math.min(${a}, ${b})`,
    max: isBig ? `${a} > ${b} ? ${a} : ${b}` : `Math.max(${a}, ${b})`,
    function: `combine(${a}, ${b})`,
  }[name];
}

function compile(name: OperatorName | 'function', type: Type): Loop {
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
const loops: Record<OperatorName | 'function', (Loop | undefined)[]> = {
  sum: [],
  product: [],
  min: [],
  max: [],
  function: [],
};

export function kernelFor(operator: OperatorName | Combine, type: Type): Kernel {
  if (typeof operator === 'string') return (loops[operator][type] ??= compile(operator, type));
  const loop = (loops.function[type] ??= compile('function', type));
  return (out, left, right) => loop(out, left, right, operator);
}
