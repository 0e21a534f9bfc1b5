/** Runs with the null device in place of rdma-core, and prints a `NullDeviceResult`. */
import { setImmediate } from 'node:timers/promises';
import { GCProfiler } from 'node:v8';
import { type CompletionEvent, openAdapter } from 'udapl';
import { lazyLibrary } from '../../ffi/native.js';
import { bareLoop } from './bare.js';
import type { NullDeviceResult, Rounds } from './index.js';

const SIZE = 8;
const BATCH = 32;
const OPERATIONS_PER_ROUND = 64_000;
const WARM_UP_ROUNDS = 20;
const ROUNDS = 51;
const OPERATIONS_WITHOUT_COLLECTION = 10_000_000;

const ia = openAdapter('null0');
const pz = ia.createProtectionZone();
const requests = ia.createEventDispatcher({ streams: ['dto'] });
const endpoint = pz.createEndpoint({ requests, receives: requests });
const segment = pz.allocate(SIZE).segment();
await endpoint.connect({ port: 1 });

const options = { cookie: 0 };
const completed = { count: 0 };

function check({ status, cookie }: CompletionEvent): void {
  if (status !== 'success' || cookie !== completed.count++) throw new Error('A send was lost');
}

function single(count: number): void {
  for (let id = 0; id < count; id++) {
    options.cookie = id;
    endpoint.postSend(segment, options);
    requests.drain(check);
  }
}

function corked(count: number): void {
  for (let first = 0; first < count; first += BATCH) {
    endpoint.cork();
    for (let id = first; id < first + BATCH; id++) {
      options.cookie = id;
      endpoint.postSend(segment, options);
    }
    endpoint.uncork();
    requests.drain(check);
  }
}

const suppress = { suppress: true };
const depth = endpoint.requestsAvailable;

function suppressed(count: number): void {
  for (let first = 0; first < count; first += BATCH) {
    endpoint.cork();
    for (let left = BATCH; left > 0; left--) endpoint.postSend(segment, suppress);
    endpoint.uncork();
    requests.drain(check);
    if (endpoint.requestsAvailable === depth) completed.count += BATCH;
  }
}

const bare = bareLoop(SIZE);

function nanosOf(loop: (count: number) => void, count = OPERATIONS_PER_ROUND): number {
  completed.count = 0;
  const start = performance.now();
  loop(count);
  const elapsed = performance.now() - start;
  if (loop !== bare && completed.count !== count) throw new Error('A send was lost');
  return (elapsed * 1e6) / count;
}

const rounds: { bare: number; single: number; corked: number }[] = [];
for (let round = -WARM_UP_ROUNDS; round < ROUNDS; round++) {
  // V8 ends a collection that start-up began only from the event loop, or on an allocation. Until
  // then each store of a pointer calls the collector's write barrier.
  await setImmediate();
  const nanos = { bare: nanosOf(bare), single: nanosOf(single), corked: nanosOf(corked) };
  if (round >= 0) rounds.push(nanos);
}

// These rounds come last, so that their options do not change how V8 compiles the other loops.
const suppressedRounds: { bare: number; suppressed: number }[] = [];
const device = lazyLibrary('libibverbs.so.1', { polled: 'uint32_t null_device_polled()' })();
let polled = 0;
for (let round = -WARM_UP_ROUNDS; round < ROUNDS; round++) {
  await setImmediate();
  const bareNanos = nanosOf(bare);
  const before = device.polled();
  const nanos = nanosOf(suppressed);
  polled = Math.max(polled, device.polled() - before);
  if (round >= 0) suppressedRounds.push({ bare: bareNanos, suppressed: nanos });
}

const profiler = new GCProfiler();
profiler.start();
for (const loop of [single, corked, suppressed]) nanosOf(loop, OPERATIONS_WITHOUT_COLLECTION);
const collections = profiler.stop().statistics.length;
ia.close();

const roundsOf = <Loop extends string>(
  all: Record<Loop | 'bare', number>[],
  loop: Loop,
): Rounds => ({
  ours: all.map((round) => round[loop]),
  bare: all.map((round) => round.bare),
});

const result: NullDeviceResult = {
  single: roundsOf(rounds, 'single'),
  corked: roundsOf(rounds, 'corked'),
  suppressed: roundsOf(suppressedRounds, 'suppressed'),
  sendsPerCompletion: OPERATIONS_PER_ROUND / polled,
  collections,
};
console.log(JSON.stringify(result));
