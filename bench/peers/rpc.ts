/**
 * One end of a measurement of calls: `SYSTEM LINK FIGURE server|client PORT`. The client prints the figure.
 */
import { performance } from 'node:perf_hooks';
import { median } from '../comparison.js';
import { type Caller, type Plan, type Small, SMALL_OBJECT, type System } from './rpc/system.js';

export type SystemName = keyof typeof SYSTEMS;
export type Figure = keyof typeof FIGURES;

const WARM_UP_MS = 2500;
const MEASURED_MS = 1000;
const IN_FLIGHT = 64;

/** Each is loaded only by its own run. */
const SYSTEMS = {
  ours: async (): Promise<System> => (await import('./rpc/ours.js')).ours,
  birpc: async (): Promise<System> => (await import('./rpc/birpc.js')).birpc,
  grpc: async (): Promise<System> => (await import('./rpc/grpc.js')).grpc,
};

function check({ id }: Small): void {
  if (id !== SMALL_OBJECT.id) throw new Error(`An object with the id ${id} came`);
}

/** Returns the median round trip in µs. Trips are timed in batches, as a channel's are. */
async function roundTrip(caller: Caller, ms: number): Promise<number> {
  const trips = 50;
  const micros = [];
  const start = performance.now();
  for (let last = start; last - start < ms;) {
    for (let i = 0; i < trips; i++) check(await caller.echo(SMALL_OBJECT));
    const now = performance.now();
    micros.push(((now - last) * 1000) / trips);
    last = now;
  }
  return median(micros);
}

/** Repeats `step` in each of `loops`, and returns the sum of its results for each second. */
async function rateOf(ms: number, loops: number, step: () => Promise<number>): Promise<number> {
  const start = performance.now();
  let total = 0;
  const loop = async (): Promise<void> => {
    while (performance.now() - start < ms) {
      const count = await step();
      total += count;
    }
  };
  await Promise.all(Array.from({ length: loops }, loop));
  return total / ((performance.now() - start) / 1000);
}

const FIGURES = {
  'round-trip': roundTrip,
  calls: (caller: Caller, ms: number) =>
    rateOf(ms, IN_FLIGHT, async () => {
      const calls = 10;
      for (let i = 0; i < calls; i++) check(await caller.echo(SMALL_OBJECT));
      return calls;
    }),
  items: (caller: Caller, ms: number) =>
    rateOf(ms, 1, async () => {
      let count = 0;
      await caller.stream?.(20_000, (item) => {
        check(item);
        count++;
      });
      return count;
    }),
};

type Arguments = [SystemName, Plan['link'], Figure, role: string, port: string];

const [name, link, figure, role, port] = process.argv.slice(2) as Arguments;
const system = await SYSTEMS[name]();
const plan = { link, port: Number(port) };
if (role === 'server') {
  await system.serve(plan);
  console.log('listening');
} else {
  const caller = await system.connect(plan);
  await FIGURES[figure](caller, WARM_UP_MS);
  console.log(await FIGURES[figure](caller, MEASURED_MS));
  await caller.close();
}
