/**
 * `ping-pong ROLE PORT IDLE_PORT STYLE IDLE_COUNT`: send-lat, beside idle connections and a timer.
 */
import { performance } from 'node:perf_hooks';
import { measure } from '../../cli/perf/client.js';
import type { Style } from '../../cli/perf/plan.js';
import { serve } from '../../cli/perf/server.js';
import { openAdapter } from '../../dat/index.js';
import { acceptIdle, connectIdle } from './idle.js';

export interface PingPongResult {
  readonly p50Micros: number;
  readonly timerLateMs: number;
}

const TIMER_MS = 2;

/** Returns a function that stops the timer and returns its lateness at the 99th percentile. */
function startTimer(): () => number {
  const lateness: number[] = [];
  let due = performance.now() + TIMER_MS;
  const timer = setInterval(() => {
    const now = performance.now();
    lateness.push(now - due);
    due = now + TIMER_MS;
  }, TIMER_MS);
  return () => {
    clearInterval(timer);
    // Count the last interval too, in case the timer was starved until the end.
    lateness.push(performance.now() - due);
    return lateness.sort((a, b) => a - b)[Math.ceil(lateness.length * 0.99) - 1];
  };
}

const [role, port, idlePort, style, idleCount] = process.argv.slice(2);
const adapter = openAdapter('soft');
const zone = adapter.createProtectionZone();

if (role === 'server') {
  acceptIdle(zone, Number(idlePort));
  const listener = adapter.listen({ port: Number(port) });
  console.log('listening');
  await serve(adapter, listener, 'send-lat');
} else {
  await connectIdle(zone, Number(idlePort), Number(idleCount));
  let stopTimer = (): number => NaN;
  const onWarm = (): void => void (stopTimer = startTimer());
  const plan = { test: 'send-lat', style: style as Style, size: 8 } as const;
  const address = { host: '127.0.0.1', port: Number(port) };
  const { p50Micros = NaN } = await measure(adapter, address, plan, { onWarm });
  console.log(JSON.stringify({ p50Micros, timerLateMs: stopTimer() } satisfies PingPongResult));
}
adapter.close();
