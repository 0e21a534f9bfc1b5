/** The named MPI figures on udapl/mpi. mpi.c and mpi.py beside it do the same. */
import { deepStrictEqual, strictEqual } from 'node:assert';
import { init } from '../../protocols/mpi/index.js';
import { median } from '../comparison.js';

const LARGE = 2 ** 20 / Float64Array.BYTES_PER_ELEMENT;
/** Rounds of warm-up. For the first few thousand steps, V8's JIT shares the rank's one core. */
const WARM_UP = 30;
const ROUNDS = 15;
/**
 * More than two ranks may have to share cores, and a step may then take a thousand times as long. So
 * their warm-up starts from one step, and doubles the steps until a round takes this long.
 */
const MIN_ROUND_MICROS = 50_000;
const OBJECT = { id: 42, name: 'sensor', values: [1.5, 2.5, 3.5], ok: true };

const world = await init({ adapter: 'soft' });
const { rank, size } = world;
const input = Float64Array.from({ length: LARGE }, (_, i) => i + rank + 1);
const output = new Float64Array(LARGE);

async function pingPongs(count: number, steps: number): Promise<void> {
  const [data, into] = [input.subarray(0, count), output.subarray(0, count)];
  into[count - 1] = 0;
  for (let i = 0; i < steps; i++) {
    if (rank === 0) await world.send(data, { to: 1, tag: 0 });
    await world.receive({ from: 1 - rank, tag: 0, into });
    if (rank === 1) await world.send(data, { to: 0, tag: 0 });
  }
  strictEqual(into[count - 1], count + 1 - rank);
}

async function objectPingPongs(steps: number): Promise<void> {
  let received: unknown;
  for (let i = 0; i < steps; i++) {
    if (rank === 0) await world.send(OBJECT, { to: 1, tag: 0 });
    received = (await world.receive({ from: 1 - rank, tag: 0 })).data;
    if (rank === 1) await world.send(OBJECT, { to: 0, tag: 0 });
  }
  deepStrictEqual(received, OBJECT);
}

async function barriers(steps: number): Promise<void> {
  for (let i = 0; i < steps; i++) await world.barrier();
}

async function allReduces(count: number, steps: number): Promise<void> {
  const [data, into] = [input.subarray(0, count), output.subarray(0, count)];
  into[count - 1] = 0;
  for (let i = 0; i < steps; i++) await world.allReduce(data, 'sum', { into });
  strictEqual(into[count - 1], size * (count + (size - 1) / 2));
}

async function allToAlls(count: number, steps: number): Promise<void> {
  const [data, into] = [input.subarray(0, size * count), output.subarray(0, size * count)];
  into[size * count - 1] = 0;
  for (let i = 0; i < steps; i++) await world.allToAll(data, { into });
  strictEqual(into[size * count - 1], (rank + 1) * count + size - 1);
}

type Benchmark = readonly [run: (steps: number) => Promise<void>, steps: number];

const FIGURES = {
  'ping-pong-8': [(steps) => pingPongs(1, steps), 30_000],
  'ping-pong-96': [(steps) => pingPongs(12, steps), 10_000],
  'ping-pong-1000': [(steps) => pingPongs(125, steps), 10_000],
  'ping-pong-large': [(steps) => pingPongs(LARGE, steps), 100],
  'ping-pong-object': [objectPingPongs, 5000],
  barrier: [barriers, 10_000],
  'all-reduce-24': [(steps) => allReduces(3, steps), 10_000],
  'all-reduce-large': [(steps) => allReduces(LARGE, steps), 50],
  'all-to-all-8': [(steps) => allToAlls(1, steps), 10_000],
  'all-to-all-large': [(steps) => allToAlls(8192, steps), 200],
} satisfies Record<string, Benchmark>;

export type MpiFigure = keyof typeof FIGURES;

/** Returns the microseconds that a step takes in the median round, after warming up. */
async function measure([run, stepsOfTwo]: Benchmark): Promise<number> {
  const micros = [];
  let steps = size > 2 ? 1 : stepsOfTwo;
  for (let round = -WARM_UP; round < ROUNDS; round++) {
    await world.barrier();
    const start = performance.now();
    await run(steps);
    const elapsed = (performance.now() - start) * 1000;
    if (round >= 0) micros.push(elapsed / steps);
    else if (size > 2)
      steps = await world.broadcast(elapsed < MIN_ROUND_MICROS ? 2 * steps : steps);
  }
  return median(micros);
}

for (const name of process.argv.slice(2) as MpiFigure[]) {
  const micros = await measure(FIGURES[name]);
  if (rank === 0) console.log(name, micros);
}
await world.finalize();
