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
import {
  type Buffers,
  fillPattern,
  type Initiator,
  Connection,
  SERVER_SEED,
} from './connection.js';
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
  /** The number of operations to time. By default, about a second's worth. */
  readonly iterations?: number;
  /** The longest warm-up, in milliseconds. It ends sooner once the rate has stopped rising. */
  readonly warmUp?: number;
  /** Called between the warm-up and the timed run. */
  readonly onWarm?: () => void;
}

export const DEFAULT_WARM_UP_MS = 4000;

/**
 * The warm-up's thresholds; the JIT needs both time and repetitions. The warm-up ends once it has
 * done `operations` or moved `bytes`, and the rate has not risen by a factor of `gain` for
 * `steadyMs`. Its rounds double in length until one takes `roundMs`.
 */
const WARM_UP = {
  steadyMs: 300,
  gain: 1.1,
  operations: 20_000,
  bytes: 2 ** 29,
  roundMs: 50,
};
/**
 * The length of a timed round. The progress bar is drawn between rounds, with the clock stopped.
 */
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
  const connection = new Connection(
    adapter,
    plan,
    latency ? LATENCY_DEPTH : throughputDepth(plan.test),
  );
  const initiator = latency ? latencyInitiator(connection) : throughputInitiator(connection);
  const run = new Run(connection, initiator, await connect(connection, address));
  const { endpoint } = connection;
  const link = endpoint.link as Link;
  const watchdog = watchForSilence(endpoint);
  let figures;
  try {
    const perMs = await run.warmUp(warmUp);
    onWarm?.();
    figures = await run.time(iterations ?? Math.ceil(perMs * DEFAULT_RUN_MS), perMs);
    await run.signalFinished();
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
  connection: Connection,
  address: { host: string; port: number },
): Promise<Buffers<RemoteSegment>> {
  const privateData = encodeHello(connection.plan, connection.region.remote());
  try {
    const accepted = await connection.endpoint.connect({ ...address, privateData });
    return connection.peerBuffers(decodeHello(accepted.privateData).memory);
  } catch (error) {
    const rejection = error instanceof DatError ? error.privateData : undefined;
    const [reason] = new TextDecoder().decode(rejection).split('\0');
    throw reason === '' ? error : new CommandError(`The server refused: ${printable(reason)}`);
  }
}

/** Disconnects if completions stop, which is the only sign of a host that has lost power. */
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
    private readonly connection: Connection,
    private readonly initiator: Initiator,
    private readonly server: Buffers<RemoteSegment>,
  ) {}

  /** Runs until the rate stops rising. Returns that rate, in operations per millisecond. */
  async warmUp(maxMs: number): Promise<number> {
    const wanted = Math.min(WARM_UP.operations, WARM_UP.bytes / this.connection.plan.size);
    let total = 0;
    let totalMs = 0;
    let perMs = 0;
    let lastGainMs = 0;
    const isWarm = (): boolean => total >= wanted && totalMs - lastGainMs >= WARM_UP.steadyMs;
    this.resetBuffers();
    for (let count = 1; totalMs < maxMs && !isWarm();) {
      const ms = await this.round(count, this.samples(count));
      total += count;
      totalMs += ms;
      if (count / ms > perMs * WARM_UP.gain) {
        perMs = count / ms;
        lastGainMs = totalMs;
      }
      if (ms < WARM_UP.roundMs) count *= 2;
    }
    await this.checkBytes();
    return perMs;
  }

  async time(iterations: number, perMs: number): Promise<Figures> {
    const { test, size } = this.connection.plan;
    // The send queue drains at the end of each round, so a round must be many times its depth.
    const perRound = Math.max(Math.ceil(perMs * ROUND_MS), 16 * this.connection.depth);
    const micros = this.samples(iterations);
    const bar = new SingleBar({
      format: `${test} {bar} {percentage}%`,
      clearOnComplete: true,
      linewrap: true,
    });
    let ms = 0;
    this.resetBuffers();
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

  /**
   * Writes the server's `finishedFlag`. On iWARP a completed write may not be placed yet, so a read
   * follows.
   */
  async signalFinished(): Promise<void> {
    const { endpoint, local } = this.connection;
    local.finishedFlag.bytes.fill(1);
    await endpoint.write(local.finishedFlag, this.server.finishedFlag);
    await endpoint.read(local.finishedFlag, this.server.finishedFlag);
  }

  private samples(count: number): Float32Array {
    return new Float32Array(isLatency(this.connection.plan.test) ? count : 0);
  }

  private async round(count: number, micros: Float32Array): Promise<number> {
    const start = performance.now();
    await this.initiator.run(this.server, count, micros);
    return performance.now() - start;
  }

  /** Changes the buffers, so that data left by earlier rounds cannot pass the next `checkBytes`. */
  private resetBuffers(): void {
    const { local, plan } = this.connection;
    if (operationOf(plan.test) !== 'read') fillPattern(local.sendBuffer.bytes, ++this.seed);
    else {
      fillPattern(local.sendBuffer.bytes, SERVER_SEED);
      local.receiveBuffer.bytes.fill(0);
    }
  }

  /**
   * Compares the last message with what was sent. After sends or writes that are not echoed, it
   * first reads that message back from the server.
   */
  private async checkBytes(): Promise<void> {
    const { endpoint, local, plan } = this.connection;
    if (!isLatency(plan.test) && plan.test !== 'read-bw') {
      await endpoint.read(local.receiveBuffer, this.server.receiveBuffer);
    }
    if (Buffer.compare(local.receiveBuffer.bytes, local.sendBuffer.bytes) === 0) return;
    throw new CommandError('The bytes that arrived differ from those that were sent');
  }
}

/**
 * Returns the median and the 99th percentile of round-trip times, divided by `legs`: 2 for half a
 * round trip, or 1 for a whole one.
 */
function percentiles(micros: Float32Array, legs: number): { p50Micros: number; p99Micros: number } {
  micros.sort();
  const at = (share: number): number =>
    Number((micros[Math.ceil(micros.length * share) - 1] / legs).toFixed(3));
  return { p50Micros: at(0.5), p99Micros: at(0.99) };
}
