/** The arithmetic of a Cartesian grid of ranks. Ranks are in row-major order, as in MPI. */
import { DatError, type WaitOptions } from '../../dat/index.js';
import { checkBoolean, checkInteger, invalidParameter } from '../../support/arguments.js';
import { checkIntegers, entriesOf } from './arguments.js';

export interface GridOptions extends WaitOptions {
  /**
   * How many ranks there are along each axis, or only how many axes. Sizes that are left out, or
   * are `null` or 0, are chosen to be as equal as possible, largest first: MPI_Dims_create. By
   * default there is an axis for each entry of `periodic`.
   */
  readonly dimensions?: number | readonly (number | null)[];
  /** Whether each axis, or every axis, wraps round; `false` by default. */
  readonly periodic?: boolean | readonly boolean[];
}

/** The ranks at the two ends of a shift. Past an edge there is none: MPI_PROC_NULL. */
export interface Shift {
  readonly from: number | null;
  readonly to: number | null;
}

/** An exchange's tag has six bits for the two neighbours on each axis. */
const MAX_AXES = 32;
const { MIN_SAFE_INTEGER, MAX_SAFE_INTEGER } = Number;

const productOf = (factors: readonly number[]): number => factors.reduce((a, b) => a * b, 1);

/** Yields each way to write `product` as `count` factors, of at most `max`, that never increase. */
function* factorisations(product: number, count: number, max: number): Generator<number[]> {
  if (count === 0 && product === 1) yield [];
  for (let factor = 1; count > 0 && factor <= Math.min(max, product); factor++) {
    if (product % factor !== 0) continue;
    for (const rest of factorisations(product / factor, count - 1, factor)) yield [factor, ...rest];
  }
}

/** Returns the factors whose largest and smallest are closest. Of several, those that start lowest. */
function balanced(product: number, count: number): number[] {
  const spreadOf = (factors: number[]): number => factors[0] - factors[count - 1];
  return [...factorisations(product, count, product)].reduce((best, factors) =>
    spreadOf(factors) < spreadOf(best) ? factors : best,
  );
}

/** Returns 0 for each size that is to be chosen. */
function checkDimensions(dimensions: unknown): number[] {
  if (typeof dimensions === 'number') {
    return new Array<number>(checkInteger('The number of axes', dimensions, 1, MAX_AXES)).fill(0);
  }
  if (!Array.isArray(dimensions) || dimensions.length < 1 || dimensions.length > MAX_AXES) {
    const rule = `a number of axes, or an array of 1 to ${MAX_AXES} sizes`;
    throw invalidParameter('dimensions', rule, dimensions);
  }
  return Array.from(dimensions, (each, axis) =>
    each === null ? 0 : checkInteger(`dimensions[${axis}]`, each, 0, 2 ** 31),
  );
}

export function checkFlags(name: string, flags: unknown, axes: number): boolean[] {
  if (!Array.isArray(flags) || flags.length !== axes) {
    throw invalidParameter(name, `an array with a boolean for each of ${axes} axes`, flags);
  }
  return entriesOf(flags, axes).map((flag, axis) => checkBoolean(`${name}[${axis}]`, flag));
}

export class Topology {
  constructor(
    readonly dimensions: readonly number[],
    readonly periodic: readonly boolean[],
  ) {
    Object.freeze(dimensions);
    Object.freeze(periodic);
  }

  /** Checks the options of `createGrid`, for a communicator of `size` ranks. */
  static of({ dimensions, periodic = false }: GridOptions, size: number): Topology {
    const given = checkDimensions(
      dimensions === undefined && Array.isArray(periodic) ? periodic.length : dimensions,
    );
    const wraps =
      typeof periodic === 'boolean'
        ? given.map(() => periodic)
        : checkFlags('periodic', periodic, given.length);
    const fixed = given.filter((each) => each > 0);
    const free = given.length - fixed.length;
    if (free > 0 ? size % productOf(fixed) !== 0 : size !== productOf(fixed)) {
      const shape = given.map((each) => each || 'any').join(' by ');
      const message = `A grid of ${shape} cannot have exactly the ${size} ranks of its communicator`;
      throw new DatError('DAT_INVALID_PARAMETER', message);
    }
    const chosen = balanced(size / productOf(fixed), free);
    return new Topology(
      given.map((each) => each || (chosen.shift() as number)),
      wraps,
    );
  }

  coordinatesOf(rank: number): number[] {
    const coordinates = [...this.dimensions];
    for (let axis = coordinates.length - 1; axis >= 0; axis--) {
      coordinates[axis] = rank % this.dimensions[axis];
      rank = Math.floor(rank / this.dimensions[axis]);
    }
    return coordinates;
  }

  rankOf(coordinates: unknown): number {
    const { dimensions, periodic } = this;
    const axes = dimensions.length;
    const given = checkIntegers(
      'coordinates',
      coordinates,
      axes,
      MIN_SAFE_INTEGER,
      MAX_SAFE_INTEGER,
    );
    return given.reduce((rank, coordinate, axis) => {
      const size = dimensions[axis];
      if (!periodic[axis]) {
        checkInteger(
          `On an axis that is not periodic, coordinates[${axis}]`,
          coordinate,
          0,
          size - 1,
        );
      }
      return rank * size + (((coordinate % size) + size) % size);
    }, 0);
  }

  shift(rank: number, axis: number, steps: number): Shift {
    if (this.dimensions.length === 0) {
      throw new DatError('DAT_INVALID_PARAMETER', 'A grid with no axes has no shift');
    }
    checkInteger('axis', axis, 0, this.dimensions.length - 1);
    checkInteger('steps', steps, MIN_SAFE_INTEGER, MAX_SAFE_INTEGER);
    return { from: this.moved(rank, axis, -steps), to: this.moved(rank, axis, steps) };
  }

  /** Returns the lower and then the upper neighbour on each axis in turn. */
  neighboursOf(rank: number): (number | null)[] {
    return this.dimensions.flatMap((_, axis) => [-1, 1].map((by) => this.moved(rank, axis, by)));
  }

  private moved(rank: number, axis: number, steps: number): number | null {
    const size = this.dimensions[axis];
    const stride = productOf(this.dimensions.slice(axis + 1));
    const from = Math.floor(rank / stride) % size;
    const to = this.periodic[axis] ? (from + (steps % size) + size) % size : from + steps;
    return to >= 0 && to < size ? rank + (to - from) * stride : null;
  }

  /** Returns the topology of the axes that are kept. */
  keeping(keep: readonly boolean[]): Topology {
    const isKept = (_: unknown, axis: number): boolean => keep[axis];
    return new Topology(this.dimensions.filter(isKept), this.periodic.filter(isKept));
  }

  /** Returns the lowest rank of the sub-grid that `rank` is in. */
  originOf(rank: number, keep: readonly boolean[]): number {
    return this.rankOf(this.coordinatesOf(rank).map((each, axis) => (keep[axis] ? 0 : each)));
  }

  toString(): string {
    const axes = this.dimensions.map(
      (size, i) => `${size}${this.periodic[i] ? ' (periodic)' : ''}`,
    );
    return `a grid of ${axes.join(' by ')}`;
  }
}
