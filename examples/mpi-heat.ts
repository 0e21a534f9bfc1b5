/**
 * Heat spreading over a square plate. Each rank has a band of rows, and after each step writes its
 * edge rows into its neighbours' memory by RDMA. Rank 0 checks the result and draws it.
 *
 *     udapl run -n 4 dist/examples/mpi-heat.js [--size 256] [--steps 1000] [--output heat.png]
 */
import { writeFile } from 'node:fs/promises';
import { parseArgs } from 'node:util';
import { init } from 'udapl/mpi';
import { encodePng } from './png.js';
import { integer } from './program.js';

/** Above 0.25 the scheme is unstable. */
const DIFFUSION = 0.2;
const HOT_SPOTS = [
  { x: 0.3, y: 0.35, radius: 0.16 },
  { x: 0.7, y: 0.6, radius: 0.12 },
  { x: 0.4, y: 0.8, radius: 0.08 },
];

const world = await init();
const { values: flags } = parseArgs({
  options: {
    size: { type: 'string', default: '256' },
    steps: { type: 'string', default: '1000' },
    output: { type: 'string', default: 'heat.png' },
  },
});
const size = integer('--size', flags.size, world.size, 8192);
const steps = integer('--steps', flags.steps, 0, 1e9);

/** A plane has a band of rows between two halo rows. Beyond the plate it is always cold. */
const planeLength = (rows: number): number => (rows + 2) * size;
const bandOf = (plane: Float64Array): Float64Array => plane.subarray(size, -size);

function heat(plane: Float64Array, firstRow: number): void {
  for (let i = 0; i < plane.length; i++) {
    const x = (i % size) / size;
    const y = (firstRow - 1 + Math.floor(i / size)) / size;
    const isHot = HOT_SPOTS.some((spot) => Math.hypot(x - spot.x, y - spot.y) < spot.radius);
    plane[i] = isHot && y >= 0 && y < 1 ? 1 : 0;
  }
}

function diffuse(now: Float64Array, next: Float64Array): void {
  for (let row = size; row < now.length - size; row += size) {
    for (let i = row + 1; i < row + size - 1; i++) {
      const around = now[i - 1] + now[i + 1] + now[i - size] + now[i + size];
      next[i] = now[i] + DIFFUSION * (around - 4 * now[i]);
    }
  }
}

function serial(): Float64Array {
  const planes = [0, 1].map(() => new Float64Array(planeLength(size)));
  heat(planes[0], 0);
  for (let step = 0; step < steps; step++) diffuse(planes[step % 2], planes[1 - (step % 2)]);
  return bandOf(planes[steps % 2]);
}

/**
 * Steps alternate between two planes, so a neighbour never writes the halo that this rank is
 * reading.
 */
async function parallel(): Promise<Float64Array> {
  const { rank } = world;
  const firstRow = (of: number): number => Math.floor((size * of) / world.size);
  const lengthAt = (of: number): number => planeLength(firstRow(of + 1) - firstRow(of));
  const above = rank > 0 ? rank - 1 : null;
  const below = rank < world.size - 1 ? rank + 1 : null;

  const length = lengthAt(rank);
  const window = await world.createWindow(Float64Array, 2 * length);
  const planes = [window.data.subarray(0, length), window.data.subarray(length)];
  heat(planes[0], firstRow(rank));
  await window.fence();
  for (let step = 0; step < steps; step++) {
    const turn = 1 - (step % 2);
    diffuse(planes[step % 2], planes[turn]);
    const band = bandOf(planes[turn]);
    await Promise.all([
      window.put(band.subarray(0, size), {
        to: above,
        offset: (turn + 1) * lengthAt(rank - 1) - size,
      }),
      window.put(band.subarray(-size), { to: below, offset: turn * lengthAt(rank + 1) }),
      window.fence(),
    ]);
  }
  const plate = new Float64Array(rank === 0 ? size * size : 0);
  await world.gather(bandOf(planes[steps % 2]), { into: plate });
  await window.close();
  return plate;
}

/** From black through red and yellow to white. */
function paint(plate: Float64Array): Uint8ClampedArray {
  const pixels = new Uint8ClampedArray(3 * plate.length);
  for (let i = 0; i < pixels.length; i++) pixels[i] = 255 * (3 * plate[(i / 3) | 0] - (i % 3));
  return pixels;
}

const plate = await parallel();
if (world.rank === 0) {
  console.log(
    `Heat on ${size} × ${size} for ${steps} steps: ${world.size} ranks on ${world.adapter}`,
  );
  const wrong = serial().findIndex((temperature, i) => temperature !== plate[i]);
  if (wrong !== -1) throw new Error(`Cell ${wrong} differs from the serial result`);
  await writeFile(flags.output, encodePng(paint(plate), size));
  console.log(`The result equals the serial one, and is drawn in ${flags.output}`);
}
await world.finalize();
