/** The exchanges that every kind of `End` runs. The client measures, and the server answers. */
import { performance } from 'node:perf_hooks';
import { median } from '../../comparison.js';
import type { End, Plan } from './end.js';

export type Figure = 'round-trip' | 'rate' | 'bandwidth';

/** The warm-up is long because the JIT shares the one processor that each end is pinned to. */
const WARM_UP_MS = 2000;
const MEASURED_MS = 700;

function pingPong(end: End, trips: number): Promise<void> {
  return new Promise((resolve) => {
    end.onMessage = () => (--trips > 0 ? end.sendOne() : resolve());
    end.sendOne();
  });
}

/** Returns the median round trip, in µs. */
async function roundTrip(end: End, ms: number): Promise<number> {
  // A read of the clock costs a tenth of a trip over shared memory, so trips are timed in batches.
  const trips = 50;
  const micros: number[] = [];
  const start = performance.now();
  for (let last = start; last - start < ms;) {
    await (end.pingPong?.(trips) ?? pingPong(end, trips));
    const now = performance.now();
    micros.push(((now - last) * 1000) / trips);
    last = now;
  }
  return median(micros);
}

/** Returns messages per second. The clock stops when the server echoes the end marker. */
async function stream(end: End, burst: number, ms: number): Promise<number> {
  const start = performance.now();
  let count = 0;
  for (; performance.now() - start < ms; count += burst) await end.sendMany(burst);
  await new Promise((resolve) => {
    end.onMessage = resolve;
    end.sendEndMarker();
  });
  return count / ((performance.now() - start) / 1000);
}

/** Returns the server's handler, which checks the length of each message. */
export function serve(figure: Figure, size: number): Plan['onMessage'] {
  return (length, end) => {
    if (length === 0) end.sendEndMarker();
    else if (length !== size) throw new Error(`A message of ${length} bytes came, not ${size}`);
    else if (figure === 'round-trip') end.sendOne();
  };
}

/** The client's side: prints the figure, and closes. */
export async function measure(end: End, figure: Figure): Promise<void> {
  const run = (ms: number): Promise<number> =>
    figure === 'round-trip' ? roundTrip(end, ms) : stream(end, figure === 'rate' ? 1024 : 8, ms);
  await run(WARM_UP_MS);
  console.log(await run(MEASURED_MS));
  await end.close();
}
