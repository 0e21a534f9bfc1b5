/**
 * One end of a measurement of messages: `KIND FIGURE server|client PORT`. The client prints the
 * figure. Each kind runs the same three exchanges, and its server checks the length of each
 * message.
 */
import { performance } from 'node:perf_hooks';
import { median } from '../comparison.js';
import { channelEnd } from './messages/channel.js';
import type { End, Kind } from './messages/end.js';
import { netEnd } from './messages/net.js';

export type Figure = 'round-trip' | 'rate' | 'bandwidth';

const SIZES: Record<Figure, number> = { 'round-trip': 64, rate: 64, bandwidth: 2 ** 20 };
/** The warm-up is long because the JIT shares the one processor that each end is pinned to. */
const WARM_UP_MS = 3000;
const MEASURED_MS = 800;

/** Returns the median round trip, in µs. */
function roundTrip(end: End, ms: number): Promise<number> {
  const micros: number[] = [];
  const start = performance.now();
  let last = start;
  return new Promise((resolve) => {
    end.onMessage = () => {
      const now = performance.now();
      micros.push((now - last) * 1000);
      last = now;
      if (now - start < ms) end.sendOne();
      else resolve(median(micros));
    };
    end.sendOne();
  });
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

const [kind, figure, role, port] = process.argv.slice(2) as [Kind, Figure, string, string];
const size = SIZES[figure];
const open = kind.startsWith('net') ? netEnd : channelEnd;

function serve(length: number, end: End): void {
  if (length === 0) end.sendEndMarker();
  else if (length !== size) throw new Error(`A message of ${length} bytes came, not ${size}`);
  else if (figure === 'round-trip') end.sendOne();
}

const isServer = role === 'server';
const end = await open({ kind, size, isServer, port: Number(port), onMessage: serve });

if (!isServer) {
  const measure = (ms: number): Promise<number> =>
    figure === 'round-trip' ? roundTrip(end, ms) : stream(end, figure === 'rate' ? 1024 : 8, ms);
  await measure(WARM_UP_MS);
  console.log(await measure(MEASURED_MS));
  await end.close();
}
