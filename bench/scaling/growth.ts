/**
 * `growth connections|regions COUNT`: the time to make and close them, and the memory they hold.
 */
import { performance } from 'node:perf_hooks';
import { openAdapter } from '../../dat/index.js';
import { acceptIdle, connectIdle } from './idle.js';
import { usedKibibytes } from './used-memory.js';

export interface GrowthResult {
  readonly ms: number;
  readonly kibibytes: number;
}

const REGION_SIZE = 4096;

const [kind, count] = process.argv.slice(2);
const adapter = openAdapter('soft');
const zone = adapter.createProtectionZone();
const port = acceptIdle(zone, 0);

function allocate(length: number): { close(): void }[] {
  return Array.from({ length }, () => {
    const region = zone.allocate(REGION_SIZE, { access: ['remote-write'] });
    region.bytes.fill(1);
    return region;
  });
}

const make = async (length: number): Promise<{ close(): void }[]> =>
  kind === 'regions' ? allocate(length) : connectIdle(zone, port, length);

// Keep the one-off cost of loading out of the measurement.
await make(1);
const before = usedKibibytes();
const started = performance.now();
const made = await make(Number(count));
const makingMs = performance.now() - started;
const kibibytes = usedKibibytes() - before;
const closing = performance.now();
for (const each of made) each.close();
adapter.close();
const ms = makingMs + performance.now() - closing;
console.log(JSON.stringify({ ms, kibibytes } satisfies GrowthResult));
