/** The client of `udapl perf`: it warms up, times rounds of operations, and checks the bytes. */
import { performance } from 'node:perf_hooks';
import { SingleBar } from 'cli-progress';
import {
  DatError,
  type Endpoint,
  type InterfaceAdapter,
  type Link,
  type RemoteSegment,
} from '../../dat/index.js';
import { printable } from '../../support/printable.js';
import { CommandError } from '../terminal.js';
import { type Areas, fillPattern, type Initiator, Lane, SERVER_SEED } from './lane.js';
import { LATENCY_DEPTH, latencyInitiator } from './latency.js';
import { decodeHello, encodeHello, isLatency, operationOf, type Plan } from './plan.js';
import { throughputDepth, throughputInitiator } from './throughput.js';

interface Figures {
  readonly iterations: number;
  readonly p50Micros?: number;
  readonly p99Micros?: number;
  readonly messagesPerSecond?: number;
  readonly mebibytesPerSecond?: number;
}

export interface Result extends Plan, Figures {
  readonly adapter: string;
  readonly link: Link;
}

export interface Timing {
  /** By default, about a second's worth. */
  readonly iterations?: number;
  /** The warm-up ends after this many milliseconds, if the run is still getting faster. */
  readonly warmUp?: number;
  readonly onWarm?: () => void;
}

export const DEFAULT_WARM_UP_MS = 4000;

/** The JIT needs both time and repetitions; a slow link or a large message needs fewer of those. */
const WARM_UP = {
  steadyMs: 300,
  gain: 1.1,
  operations: 20_000,
  bytes: 2 ** 29,
  roundMs: 50,
};
/** Progress is drawn between rounds, while the clock is stopped. */
const ROUND_MS = 250;
const DEFAULT_RUN_MS = 1000;
const SILENCE_MS = 30_000;
const DISCONNECT_MS = 10_000;

export async function measure(
  adapter: InterfaceAdapter,
  address: { host: string; port: number },
  plan: Plan,
  { iterations, warmUp = DEFAULT_WARM_UP_MS, onWarm }: Timing,
): Promise<Result> {
  const latency = isLatency(plan.test);
  const lane = new Lane(adapter, plan, latency ? LATENCY_DEPTH : throughputDepth(plan.test));
  const initiator = latency ? latencyInitiator(lane) : throughputInitiator(lane);
  const run = new Run(lane, initiator, await connect(lane, address));
  const { endpoint } = lane;
  const link = endpoint.link as Link;
  const watchdog = watchForSilence(endpoint);
  let figures;
  try {
    const perMs = await run.warmUp(warmUp);
    onWarm?.();
    figures = await run.time(iterations ?? Math.ceil(perMs * DEFAULT_RUN_MS), perMs);
    await run.sayFarewell();
  } catch (error) {
    if (endpoint.state !== 'disconnected') throw error;
    throw endpoint.error ?? new CommandError('The server went away or fell silent during the run');
  } finally {
    clearInterval(watchdog);
  }
  await endpoint.disconnect({ timeout: DISCONNECT_MS });
  return { ...plan, adapter: adapter.name, link, ...figures };
}

async function connect(
  lane: Lane,
  address: { host: string; port: number },
): Promise<Areas<RemoteSegment>> {
  const privateData = encodeHello(lane.plan, lane.region.remote());
  try {
    const accepted = await lane.endpoint.connect({ ...address, privateData });
    return lane.locate(decodeHello(accepted.privateData).memory);
  } catch (error) {
    const said = error instanceof DatError ? error.privateData : undefined;
    const [reason] = new TextDecoder().decode(said).split('\0');
    throw reason === '' ? error : new CommandError(`The server refused: ${printable(reason)}`);
  }
}

/** A host that loses power closes nothing, so only the lack of completions shows it. */
function watchForSilence(endpoint: Endpoint): NodeJS.Timeout {
  let before = 0;
  return setInterval(() => {
    const { sends, receives, writes, reads } = endpoint.counters();
    const now = sends + receives + writes + reads;
    if (now === before) void endpoint.disconnect({ abrupt: true });
    before = now;
  }, SILENCE_MS);
}

class Run {
  private seed = SERVER_SEED;

  constructor(
    private readonly lane: Lane,
    private readonly initiator: Initiator,
    private readonly server: Areas<RemoteSegment>,
  ) {}

  /** Runs until it has stopped getting faster. Gives the rate that it reached, in operations a millisecond. */
  async warmUp(maxMs: number): Promise<number> {
    const wanted = Math.min(WARM_UP.operations, WARM_UP.bytes / this.lane.plan.size);
    let [total, totalMs, perMs, fasterAt] = [0, 0, 0, 0];
    const isWarm = (): boolean => total >= wanted && totalMs - fasterAt >= WARM_UP.steadyMs;
    this.renewBytes();
    for (let count = 1; totalMs < maxMs && !isWarm();) {
      const ms = await this.round(count, this.samples(count));
      total += count;
      totalMs += ms;
      if (count / ms > perMs * WARM_UP.gain) [perMs, fasterAt] = [count / ms, totalMs];
      if (ms < WARM_UP.roundMs) count *= 2;
    }
    await this.checkBytes();
    return perMs;
  }

  async time(iterations: number, perMs: number): Promise<Figures> {
    const { test, size } = this.lane.plan;
    // Each round ends with an empty pipeline, so it must be many times longer than that.
    const perRound = Math.max(Math.ceil(perMs * ROUND_MS), 16 * this.lane.depth);
    const micros = this.samples(iterations);
    const bar = new SingleBar({
      format: `${test} {bar} {percentage}%`,
      clearOnComplete: true,
      linewrap: true,
    });
    let ms = 0;
    this.renewBytes();
    bar.start(iterations, 0);
    try {
      for (let done = 0; done < iterations; done += perRound) {
        bar.update(done);
        ms += await this.round(Math.min(perRound, iterations - done), micros.subarray(done));
      }
    } finally {
      bar.stop();
    }
    await this.checkBytes();
    if (isLatency(test)) return { iterations, ...percentiles(micros, test === 'read-lat' ? 1 : 2) };
    const messagesPerSecond = (iterations / ms) * 1000;
    const mebibytesPerSecond = (messagesPerSecond * size) / 2 ** 20;
    return { iterations, messagesPerSecond, mebibytesPerSecond };
  }

  /** The read proves that the write has landed, which a completion does not on iWARP. */
  async sayFarewell(): Promise<void> {
    const { endpoint, mine } = this.lane;
    mine.farewell.bytes.fill(1);
    await endpoint.write(mine.farewell, this.server.farewell);
    await endpoint.read(mine.farewell, this.server.farewell);
  }

  private samples(count: number): Float32Array {
    return new Float32Array(isLatency(this.lane.plan.test) ? count : 0);
  }

  private async round(count: number, micros: Float32Array): Promise<number> {
    const start = performance.now();
    await this.initiator.run(this.server, count, micros);
    return performance.now() - start;
  }

  /** Makes sure that what earlier rounds left behind cannot pass the next check. */
  private renewBytes(): void {
    const { mine, plan } = this.lane;
    if (operationOf(plan.test) !== 'read') fillPattern(mine.outbox.bytes, ++this.seed);
    else {
      fillPattern(mine.outbox.bytes, SERVER_SEED);
      mine.inbox.bytes.fill(0);
    }
  }

  /** The inbox holds an echo or what was read; otherwise we fetch what the server got. */
  private async checkBytes(): Promise<void> {
    const { endpoint, mine, plan } = this.lane;
    if (!isLatency(plan.test) && plan.test !== 'read-bw') {
      await endpoint.read(mine.inbox, this.server.inbox);
    }
    if (Buffer.compare(mine.inbox.bytes, mine.outbox.bytes) === 0) return;
    throw new CommandError('The bytes that arrived differ from those that were sent');
  }
}

function percentiles(micros: Float32Array, legs: number): { p50Micros: number; p99Micros: number } {
  micros.sort();
  const at = (share: number): number =>
    Number((micros[Math.ceil(micros.length * share) - 1] / legs).toFixed(3));
  return { p50Micros: at(0.5), p99Micros: at(0.99) };
}
