/**
 * The loops that combine arrays. Each operator has its own for each type of element, compiled on
 * first use: V8 runs a loop that has met several types five to a hundred times slower.
 */
import { compileFunction } from 'node:vm';
import { nameOf, Type, type TypedArray } from '../values.js';

export type OperatorName = 'sum' | 'product' | 'min' | 'max';
export type Combine = (left: never, right: never) => unknown;

/** Sets `out[i]` from `left[i]` and `right[i]`. Either may be `out`. */
export type Kernel = (out: TypedArray, left: TypedArray, right: TypedArray) => void;
type Loop = (out: TypedArray, left: TypedArray, right: TypedArray, combine?: Combine) => void;

const UNROLL = 8;

/** All the compiled source comes from these literals, and none from the application or a peer. */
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

/** By operator, then by type. */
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
