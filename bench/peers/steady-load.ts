/**
 * The receiver's processor time under evenly spaced messages: `KIND LINK server|client PORT RATE...`.
 * The server sends at each rate in turn. The client receives, and prints a JSON list of the
 * percentage of a core that all its threads took at each.
 */
import { performance } from 'node:perf_hooks';
import { setImmediate } from 'node:timers/promises';
import type { End, Kind, Plan } from './messages/end.js';
import { openEnd } from './messages/open.js';

const SIZE = 64;
/** The first rate's warm-up is the longest, since the JIT's time would count as the receiver's. */
const FIRST_WARM_UP_SECONDS = 2.5;
const WARM_UP_SECONDS = 0.75;
const MEASURED_SECONDS = 1.25;

type Arguments = [Kind, Plan['link'], role: string, port: string, ...rates: string[]];

const [kind, link, role, port, ...rates] = process.argv.slice(2) as Arguments;
const phases = rates.map(Number).flatMap((rate, i) => [
  { rate, count: rate * (i === 0 ? FIRST_WARM_UP_SECONDS : WARM_UP_SECONDS), isMeasured: false },
  { rate, count: rate * MEASURED_SECONDS, isMeasured: true },
]);

async function send(end: End): Promise<void> {
  for (const { rate, count } of phases) {
    const start = performance.now();
    for (let i = 1; i <= count; i++) {
      // Timers are too coarse, so the sender spins through its event loop.
      do await setImmediate();
      while (performance.now() < start + (i * 1000) / rate);
      end.sendOne();
    }
  }
}

const percentages: number[] = [];
let [phase, received, since, usage] = [0, 0, 0, process.cpuUsage()];

function receive(length: number, end: End): void {
  if (length !== SIZE) throw new Error(`A message of ${length} bytes came, not ${SIZE}`);
  if (++received < phases[phase].count) return;
  const { user, system } = process.cpuUsage(usage);
  const micros = (performance.now() - since) * 1000;
  if (phases[phase].isMeasured) percentages.push((100 * (user + system)) / micros);
  [received, since, usage] = [0, performance.now(), process.cpuUsage()];
  if (++phase < phases.length) return;
  console.log(JSON.stringify(percentages));
  void end.close();
}

const isServer = role === 'server';
const plan = { kind, link, size: SIZE, isServer, port: Number(port), echoes: false };
const end = await openEnd({ ...plan, onMessage: receive });
if (isServer) await send(end);
