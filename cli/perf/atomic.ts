/**
 * The atomic tests. Each operation raises a word at the server by one, so the n-th must return n,
 * and every result is checked. The results land in a ring, with a slot for each operation in flight.
 */
import type { RemoteSegment, Segment } from '../../dat/index.js';
import { CommandError } from '../terminal.js';
import {
  type Buffers,
  type CompletionHandler,
  type Connection,
  type Initiator,
  SUPPRESS,
} from './connection.js';
import { Stopwatch } from './latency.js';
import { ATOMIC_SIZE, isLatency } from './plan.js';
import { batchSize } from './throughput.js';

const WORD_RANGE = 2 ** 32;

export class AtomicInitiator implements Initiator, CompletionHandler {
  done = false;
  /** Counts of operations since the connection began. The round ends at `last`. */
  private posted = 0;
  private checked = 0;
  private last = 0;
  private word: RemoteSegment | undefined = undefined;
  private readonly batch: number;
  private readonly swaps: boolean;
  private readonly slots: Segment[];
  private readonly results: DataView;
  private readonly stopwatch: Stopwatch | undefined;

  constructor(private readonly connection: Connection) {
    const { plan, depth } = connection;
    const latency = isLatency(plan.test);
    const length = latency ? 1 : depth;
    const ring = connection.allocate(length * ATOMIC_SIZE);
    // The first result is 0, which fresh memory would pass for.
    const { buffer, byteOffset, byteLength } = ring.bytes.fill(0xff);
    this.results = new DataView(buffer, byteOffset, byteLength);
    this.slots = Array.from({ length }, (_, slot) => ring.segment(slot * ATOMIC_SIZE, ATOMIC_SIZE));
    this.batch = latency ? 1 : batchSize(connection);
    this.swaps = plan.atomic === 'compare-swap';
    this.stopwatch = latency ? new Stopwatch() : undefined;
  }

  async run(server: Buffers<RemoteSegment>, count: number, micros: Float32Array): Promise<void> {
    const word = (this.word = server.receiveBuffer);
    const { connection, stopwatch } = this;
    this.last += count;
    this.done = false;
    if (connection.plan.style === 'promise') return this.runPromises(word, micros);
    if (stopwatch === undefined) this.fillSendQueue();
    else stopwatch.start(micros, () => this.fillSendQueue());
    await connection.drive(this);
    stopwatch?.stop();
  }

  /** No later result vouches for the last operation's effect, so this fetches the word. */
  async check(server: Buffers<RemoteSegment>): Promise<boolean> {
    const { endpoint, local } = this.connection;
    const { value } = await endpoint.fetchAdd(local.receiveBuffer, server.receiveBuffer, 0);
    return value === BigInt(this.checked);
  }

  onCompletion(): void {
    this.checkBatch();
    this.fillSendQueue();
    this.stopwatch?.lap();
  }

  /** Returns the size of the next batch, or 0 if there is none or the ring has no room for it. */
  private nextBatch(): number {
    const count = Math.min(this.batch, this.last - this.posted);
    return this.posted + count - this.checked <= this.slots.length ? count : 0;
  }

  /** Operations complete in order, so only the last of a batch needs a completion. */
  private fillSendQueue(): void {
    const { endpoint } = this.connection;
    const word = this.word as RemoteSegment;
    for (let left = this.nextBatch(); left > 0; left = this.nextBatch()) {
      endpoint.cork();
      for (; left > 0; left--) {
        const n = this.posted++;
        const slot = this.slots[n % this.slots.length];
        const options = left > 1 ? SUPPRESS : undefined;
        if (this.swaps) endpoint.postCompareSwap(slot, word, n, n + 1, options);
        else endpoint.postFetchAdd(slot, word, 1, options);
      }
      endpoint.uncork();
    }
  }

  private async runPromises(word: RemoteSegment, micros: Float32Array): Promise<void> {
    const inFlight = [];
    // Each lap includes the posting of its own operation, so there is no first posting to time.
    this.stopwatch?.start(micros, () => undefined);
    while (!this.done) {
      while (this.nextBatch() > 0) inFlight.push(this.startBatch(word));
      await inFlight.shift();
      this.checkBatch();
      this.stopwatch?.lap();
    }
  }

  private startBatch(word: RemoteSegment): Promise<unknown> | undefined {
    const { endpoint } = this.connection;
    let last;
    endpoint.cork();
    for (let left = this.nextBatch(); left > 0; left--) {
      const n = this.posted++;
      const slot = this.slots[n % this.slots.length];
      last = this.swaps
        ? endpoint.compareSwap(slot, word, n, n + 1)
        : endpoint.fetchAdd(slot, word, 1);
    }
    endpoint.uncork();
    return last;
  }

  private checkBatch(): void {
    const { results } = this;
    const end = Math.min(this.checked + this.batch, this.last);
    for (let n = this.checked; n < end; n++) {
      const at = (n % this.slots.length) * ATOMIC_SIZE;
      const value = results.getUint32(at, true) + results.getUint32(at + 4, true) * WORD_RANGE;
      if (value !== n) throw new CommandError(`An atomic operation returned ${value}, not ${n}`);
    }
    this.checked = end;
    this.done = end === this.last;
  }
}
