/** The MPI figures on udapl/mpi, for two ranks. mpi.c beside this file does the same in C. */
import { init } from '../../protocols/mpi/index.js';
import { median } from '../comparison.js';

const COUNT = 2 ** 20 / Float64Array.BYTES_PER_ELEMENT;
/** Rounds of warm-up. For the first few thousand steps, V8's JIT shares the rank's one core. */
const WARM_UP = 30;
const ROUNDS = 15;

const world = await init({ adapter: 'soft' });
const { rank } = world;
const input = Float64Array.from({ length: COUNT }, (_, i) => i + rank);
const output = new Float64Array(COUNT);

async function pingPongs(count: number, steps: number): Promise<void> {
  const [data, into] = [input.subarray(0, count), output.subarray(0, count)];
  for (let i = 0; i < steps; i++) {
    if (rank === 0) await world.send(data, { to: 1, tag: 0 });
    await world.receive({ from: 1 - rank, tag: 0, into });
    if (rank === 1) await world.send(data, { to: 0, tag: 0 });
  }
}

async function barriers(steps: number): Promise<void> {
  for (let i = 0; i < steps; i++) await world.barrier();
}

async function allReduces(steps: number): Promise<void> {
  for (let i = 0; i < steps; i++) await world.allReduce(input, 'sum', { into: output });
}

/** Prints the microseconds that a step takes in the median round, after warming up. */
async function measure(
  name: string,
  run: (steps: number) => Promise<void>,
  steps: number,
): Promise<void> {
  const micros = [];
  for (let round = -WARM_UP; round < ROUNDS; round++) {
    await world.barrier();
    const start = performance.now();
    await run(steps);
    if (round >= 0) micros.push(((performance.now() - start) * 1000) / steps);
  }
  if (rank === 0) console.log(name, median(micros));
}

await measure('small-ping-pong', (steps) => pingPongs(1, steps), 30_000);
await measure('barrier', barriers, 10_000);
await measure('large-ping-pong', (steps) => pingPongs(COUNT, steps), 100);
if (output[COUNT - 1] !== COUNT - rank) throw new Error('The ping-pong moved the wrong data');
await measure('all-reduce', allReduces, 50);
if (output[COUNT - 1] !== 2 * COUNT - 1) throw new Error('The sum is wrong');
await world.finalize();
