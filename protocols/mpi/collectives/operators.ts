/** How the values of two ranks are combined. */
import { invalidParameter } from '../../../dat/support.js';
import {
  allocate,
  apartFrom,
  blankLike,
  bodyOf,
  copy,
  duplicate,
  isTypedArray,
} from '../values.js';
import { misfit, type NumberArray, startOf, Type, type TypedArray } from '../values.js';
import { typeOf, valueOf } from '../values.js';

export type OperatorName = 'sum' | 'product' | 'min' | 'max';

/** Sets `out[i]` from `left[i]` and `right[i]`. Either may be `out`. */
type Kernel = (out: NumberArray, left: NumberArray, right: NumberArray) => void;
type Combine = (left: never, right: never) => unknown;

/** A loop for each, since one that called a function for each element would be far slower. */
const KERNELS: Record<OperatorName, Kernel> = {
  sum(out, left, right) {
    for (let i = 0, count = out.length; i < count; i++) out[i] = left[i] + right[i];
  },
  product(out, left, right) {
    for (let i = 0, count = out.length; i < count; i++) out[i] = left[i] * right[i];
  },
  min(out, left, right) {
    for (let i = 0, count = out.length; i < count; i++) out[i] = Math.min(left[i], right[i]);
  },
  max(out, left, right) {
    for (let i = 0, count = out.length; i < count; i++) out[i] = Math.max(left[i], right[i]);
  },
};

const ON_BIGINTS: Record<OperatorName, (left: bigint, right: bigint) => bigint> = {
  sum: (left, right) => left + right,
  product: (left, right) => left * right,
  min: (left, right) => (left < right ? left : right),
  max: (left, right) => (left > right ? left : right),
};

const elementwise =
  (combine: Combine): Kernel =>
  (out, left, right) => {
    for (let i = 0; i < out.length; i++)
      out[i] = combine(left[i] as never, right[i] as never) as number;
  };

function kernelFor(name: OperatorName, type: Type): Kernel {
  if (type === Type.bigInt64 || type === Type.bigUint64) return elementwise(ON_BIGINTS[name]);
  // The product of two 32-bit integers can be too wide for a double to keep its low bits.
  const isWide = type === Type.int32 || type === Type.uint32;
  return name === 'product' && isWide ? elementwise(Math.imul) : KERNELS[name];
}

/** One rank's part in a reduction. Operands are arrays; any other value is serialised to be one. */
export interface Reduction {
  readonly operand: TypedArray;
  /** Where to receive another rank's operand, if it must have the shape of this one. */
  blank(): TypedArray | undefined;
  /** `left` stands for the lower ranks. `spare` is one of the two, and may be overwritten. */
  combine(left: TypedArray, right: TypedArray, spare: TypedArray): TypedArray;
  resultOf(operand: TypedArray): unknown;
}

export class ArrayReduction implements Reduction {
  constructor(
    private readonly type: Type,
    readonly operand: TypedArray,
    private readonly into: TypedArray | undefined,
    private readonly kernel: Kernel,
    /** Only the named operators are known to be. */
    readonly isCommutative: boolean,
  ) {}

  blank(): TypedArray {
    return blankLike(this.operand);
  }

  /** Memory for the result, which is the operand itself when reducing in place. */
  home(): TypedArray {
    return this.into ?? allocate(this.type, this.operand.byteLength);
  }

  combine(left: TypedArray, right: TypedArray, spare: TypedArray): TypedArray {
    this.kernel(spare as NumberArray, left as NumberArray, right as NumberArray);
    return spare;
  }

  resultOf(operand: TypedArray): unknown {
    if (this.into !== undefined) return valueOf(this.type, copy(operand, this.into));
    return valueOf(this.type, operand === this.operand ? duplicate(operand) : operand);
  }
}

function valueReduction(value: unknown, combine: Combine): Reduction {
  const read = (operand: TypedArray): never => valueOf(Type.serialized, operand) as never;
  return {
    operand: bodyOf(Type.serialized, value),
    blank: () => undefined,
    combine: (left, right) => bodyOf(Type.serialized, combine(read(left), read(right))),
    resultOf: read,
  };
}

export function reductionOf(data: unknown, operator: unknown, into?: TypedArray): Reduction {
  const isFunction = typeof operator === 'function';
  if (!isFunction && !(typeof operator === 'string' && Object.hasOwn(KERNELS, operator))) {
    throw invalidParameter('operator', "'sum', 'product', 'min', 'max' or a function", operator);
  }
  const type = typeOf(data);
  if (isFunction ? isTypedArray(data) : type !== Type.serialized) {
    const kernel = isFunction
      ? elementwise(operator as Combine)
      : kernelFor(operator as OperatorName, type);
    const body = bodyOf(type, data);
    const problem = into && misfit(type, body.byteLength, into);
    if (problem !== undefined) throw problem;
    const home = into && startOf(into, body.byteLength);
    const operand = home === undefined || home === body ? body : apartFrom(body, home);
    return new ArrayReduction(type, operand, home, kernel, !isFunction);
  }
  if (into !== undefined) throw invalidParameter('With into, data', 'a typed array', data);
  if (isFunction) return valueReduction(data, operator as Combine);
  if (typeof data === 'bigint') return valueReduction(data, ON_BIGINTS[operator as OperatorName]);
  throw invalidParameter(`For '${operator}', data`, 'a typed array, a number or a bigint', data);
}
