/**
 * Solves Poisson's equation on a square by conjugate gradients. Each rank of a grid has a tile of
 * the points. While the tile's edges go to its neighbours, it computes the interior.
 *
 *     udapl run -n 4 dist/examples/mpi-cg.js [--size 128]
 */
import { parseArgs } from 'node:util';
import { init, type Strided, strided } from 'udapl/mpi';
import { integer } from './program.js';

/** The solver stops when the residual has shrunk by this factor. */
const TOLERANCE = 1e-12;
const MAX_ERROR = 1e-6;

const world = await init();
const { values: flags } = parseArgs({ options: { size: { type: 'string', default: '128' } } });
const size = integer('--size', flags.size, 1, 4096);
const grid = await world.createGrid({ dimensions: 2 });

/** Where a part of an axis starts. It rounds up, so that any empty tiles are the last ones. */
const startOf = (axis: number, part: number): number =>
  Math.min(size, part * Math.ceil(size / grid.dimensions[axis]));
const [top, left] = grid.coordinates.map((part, axis) => startOf(axis, part));
const [rows, columns] = grid.coordinates.map(
  (part, axis) => startOf(axis, part + 1) - startOf(axis, part),
);

// A tile has a halo of one point all round. Beyond the square the halo stays 0.
const width = columns + 2;
const newTile = (): Float64Array => new Float64Array((rows + 2) * width);
const solution = newTile();
const residual = newTile();
const direction = newTile();
const product = newTile();

const row = (i: number): Float64Array => direction.subarray(i * width + 1, (i + 1) * width - 1);
const column = (j: number): Strided<Float64Array> =>
  strided(direction, { offset: width + j, shape: [rows], strides: [width] });
const edges = [row(1), row(rows), column(1), column(columns)];
const halos = [row(0), row(rows + 1), column(0), column(columns + 1)];

/** Applies the five-point Laplacian to the points in rows `i0` to `i1` and columns `j0` to `j1`. */
function stencil(i0: number, i1: number, j0: number, j1: number): void {
  for (let i = Math.max(i0, 1); i <= Math.min(i1, rows); i++) {
    for (let j = Math.max(j0, 1); j <= Math.min(j1, columns); j++) {
      const at = i * width + j;
      const around =
        direction[at - width] + direction[at + width] + direction[at - 1] + direction[at + 1];
      product[at] = 4 * direction[at] - around;
    }
  }
}

/** Sets `product` to the matrix times `direction`. */
async function multiply(): Promise<void> {
  const exchange = grid.exchange(edges, { into: halos });
  stencil(2, rows - 1, 2, columns - 1);
  await exchange;
  for (const i of [1, rows]) stencil(i, i, 1, columns);
  for (const j of [1, columns]) stencil(1, rows, j, j);
}

/** One of the tiles must have a halo of zeros. */
function dot(a: Float64Array, b: Float64Array): Promise<number> {
  let sum = 0;
  for (let at = 0; at < a.length; at++) sum += a[at] * b[at];
  return grid.allReduce(sum, 'sum');
}

/** Calls `visit` with each point's index in the tile, and its row and column in the square. */
function forEachPoint(visit: (at: number, y: number, x: number) => void): void {
  for (let i = 0; i < rows; i++) {
    for (let j = 0; j < columns; j++) visit((i + 1) * width + j + 1, top + i, left + j);
  }
}

/** The answer. The right-hand side is computed from it with no messages, so it tests the halos. */
function exact(y: number, x: number): number {
  if (y < 0 || y >= size || x < 0 || x >= size) return 0;
  const [u, v] = [(x + 1) / (size + 1), (y + 1) / (size + 1)];
  return 16 * u * (1 - u) * v * (1 - v) * Math.exp(u - 2 * v);
}

forEachPoint((at, y, x) => {
  const around = exact(y - 1, x) + exact(y + 1, x) + exact(y, x - 1) + exact(y, x + 1);
  direction[at] = residual[at] = 4 * exact(y, x) - around;
});

let squaredNorm = await dot(residual, residual);
const goal = squaredNorm * TOLERANCE ** 2;
let iterations = 0;
for (; squaredNorm > goal; iterations++) {
  if (iterations > 20 * size) throw new Error('The solver does not converge');
  await multiply();
  const step = squaredNorm / (await dot(direction, product));
  for (let at = 0; at < solution.length; at++) {
    solution[at] += step * direction[at];
    residual[at] -= step * product[at];
  }
  const previous = squaredNorm;
  squaredNorm = await dot(residual, residual);
  const kept = squaredNorm / previous;
  for (let at = 0; at < direction.length; at++) direction[at] = residual[at] + kept * direction[at];
}

let own = { value: -1, location: 0 };
forEachPoint((at, y, x) => {
  const error = Math.abs(solution[at] - exact(y, x));
  if (error > own.value || Number.isNaN(error)) own = { value: error, location: y * size + x };
});
const { value: error, location } = await grid.allReduce(own, 'max-location');
const where = `row ${Math.floor(location / size)}, column ${location % size}`;
if (!(error < MAX_ERROR)) throw new Error(`The solution is wrong by ${error}, at ${where}`);

if (grid.rank === 0) {
  const ranks = `${world.size} ranks on ${world.adapter}`;
  console.log(`Conjugate gradients on ${size} by ${size} points: ${ranks}`);
  console.log(`A grid of ${grid.dimensions.join(' by ')} converged in ${iterations} iterations`);
  console.log(`The largest error is ${error.toExponential(1)}, at ${where}`);
}
await world.finalize();
