/** How the values of two ranks are combined. */
import { captureContext } from '../../../runtime/streams.js';
import { invalidParameter, show } from '../../../support/arguments.js';
import {
  allocate,
  allocateLike,
  copyIfOverlapping,
  byteLengthOf,
  bodyOf,
  copy,
  duplicate,
  isTypedArray,
  fitError,
  startOf,
  Type,
  type TypedArray,
  typeOf,
  valueOf,
} from '../values.js';
import {
  checkOperatorSuits,
  type Combine,
  type Kernel,
  kernelFor,
  OPERATOR_NAMES,
  type BuiltInOperator,
} from './kernels.js';

const ON_BIGINTS: Record<BuiltInOperator, (left: bigint, right: bigint) => bigint> = {
  sum: (left, right) => left + right,
  product: (left, right) => left * right,
  min: (left, right) => (left < right ? left : right),
  max: (left, right) => (left > right ? left : right),
  and: (left, right) => (left && right ? 1n : 0n),
  or: (left, right) => (left || right ? 1n : 0n),
  'bit-and': (left, right) => left & right,
  'bit-or': (left, right) => left | right,
  'bit-xor': (left, right) => left ^ right,
};

const isArithmetic = (name: unknown): name is BuiltInOperator =>
  name === 'sum' || name === 'product' || name === 'min' || name === 'max';

/**
 * This rank's input and operator. Operands are typed arrays; any other value is serialised to one.
 */
export interface Reduction {
  readonly operand: TypedArray;
  /**
   * Allocates an array for another rank's operand. Returns `undefined` for serialised values, whose
   * lengths differ between ranks.
   */
  newOperand(): TypedArray | undefined;
  /**
   * Returns the combination of two operands, of which `left` comes from the lower ranks. The result
   * may be written to `spare`, which may be `left` or `right`.
   */
  combine(left: TypedArray, right: TypedArray, spare: TypedArray): TypedArray;
  resultOf(operand: TypedArray): unknown;
}

export class ArrayReduction implements Reduction {
  constructor(
    private readonly type: Type,
    readonly operand: TypedArray,
    readonly byteLength: number,
    private readonly into: TypedArray | undefined,
    private readonly kernel: Kernel,
    /** True for the built-in operators. An application's function is not assumed to commute. */
    readonly isCommutative: boolean,
  ) {}

  newOperand(): TypedArray {
    return allocate(typeOf(this.operand), this.byteLength);
  }

  /** Returns the array for the result. When reducing in place, that is the operand itself. */
  resultBuffer(): TypedArray {
    return this.into ?? allocate(this.type, this.byteLength);
  }

  combine(left: TypedArray, right: TypedArray, spare: TypedArray): TypedArray {
    this.kernel(spare, left, right);
    return spare;
  }

  resultOf(operand: TypedArray): unknown {
    if (this.into !== undefined) return valueOf(this.type, copy(operand, this.into));
    return valueOf(this.type, operand === this.operand ? duplicate(operand) : operand);
  }
}

/** A boolean travels as one byte, which is 0 or 1. */
class BooleanReduction extends ArrayReduction {
  constructor(value: boolean, name: BuiltInOperator) {
    super(
      Type.bytes,
      Uint8Array.of(Number(value)),
      1,
      undefined,
      kernelFor(name, Type.bytes),
      true,
    );
  }

  override resultOf(operand: TypedArray): boolean {
    return operand[0] !== 0;
  }
}

/** The engine resumes a collective, so an application's function must be bound to its call's context. */
function inThisContext<Args extends unknown[], Result>(
  action: (...args: Args) => Result,
): (...args: Args) => Result {
  const context = captureContext();
  return (...args) => context.runInAsyncScope(action, undefined, ...args);
}

export function valueReduction(value: unknown, combine: Combine): Reduction {
  const read = (operand: TypedArray): never => valueOf(Type.serialized, operand) as never;
  return {
    operand: bodyOf(Type.serialized, value),
    newOperand: () => undefined,
    combine: (left, right) => bodyOf(Type.serialized, combine(read(left), read(right))),
    resultOf: read,
  };
}

function arrayReduction(
  type: Type,
  body: TypedArray,
  operator: BuiltInOperator | Combine,
  into: TypedArray | undefined,
): Reduction {
  const isFunction = typeof operator === 'function';
  const loop = kernelFor(operator, type);
  const kernel = isFunction ? inThisContext(loop) : loop;
  const length = byteLengthOf(body, type);
  const problem = into && fitError(type, length, into);
  if (problem !== undefined) throw problem;
  const result = into?.length === body.length ? into : into && startOf(into, length);
  const operand = result === undefined || result === body ? body : copyIfOverlapping(body, result);
  return new ArrayReduction(type, operand, length, result, kernel, !isFunction);
}

function refuseInto(data: unknown, into: TypedArray | undefined): void {
  if (into !== undefined) throw invalidParameter('With into, data', 'a typed array', data);
}

/**
 * For the logical and bitwise operators. A logical one's operand is made 0 or 1 beforehand, since
 * some results, such as that of a single rank, are never combined with anything.
 */
function integerReduction(data: unknown, name: BuiltInOperator, into?: TypedArray): Reduction {
  const isLogical = name === 'and' || name === 'or';
  if (isTypedArray(data) || Number.isSafeInteger(data)) {
    const type = typeOf(data);
    checkOperatorSuits(name, type);
    const body = bodyOf(type, data);
    const operand = isLogical ? allocateLike(body) : body;
    if (isLogical) kernelFor(name, type)(operand, body, body);
    return arrayReduction(type, operand, name, into);
  }
  if (typeof data !== 'boolean' && typeof data !== 'bigint') {
    const rule = 'an array of integers, a safe integer, a bigint or a boolean';
    throw invalidParameter(`For '${name}', data`, rule, data);
  }
  refuseInto(data, into);
  if (typeof data === 'boolean') return new BooleanReduction(data, name);
  return valueReduction(isLogical ? ON_BIGINTS[name](data, data) : data, ON_BIGINTS[name]);
}

function checkOperatorName(operator: unknown): BuiltInOperator {
  if (OPERATOR_NAMES.includes(operator as BuiltInOperator)) return operator as BuiltInOperator;
  const names = [...OPERATOR_NAMES, 'min-location', 'max-location'].map(show).join(', ');
  throw invalidParameter('operator', `${names} or a function`, operator);
}

/** For every operator but those with a location. */
export function reductionOf(data: unknown, operator: unknown, into?: TypedArray): Reduction {
  const isFunction = typeof operator === 'function';
  if (!isFunction && !isArithmetic(operator)) {
    return integerReduction(data, checkOperatorName(operator), into);
  }
  const type = typeOf(data);
  if (isFunction ? isTypedArray(data) : type !== Type.serialized) {
    return arrayReduction(type, bodyOf(type, data), operator as BuiltInOperator | Combine, into);
  }
  refuseInto(data, into);
  if (isFunction) return valueReduction(data, inThisContext(operator as Combine));
  if (typeof data === 'bigint') return valueReduction(data, ON_BIGINTS[operator]);
  throw invalidParameter(`For '${operator}', data`, 'a typed array, a number or a bigint', data);
}
