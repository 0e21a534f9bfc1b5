/**
 * The least that a channel must do to stream with `await send()` and `for await`: one flat class on a
 * bare ring. It checks the payload, yields to the event loop, and delivers memory that can be kept and
 * that no transfer can take from other messages. It has no credit, sleeping, errors or long messages, so
 * its rate is a bound on the channel's.
 */
import { performance } from 'node:perf_hooks';
import { setImmediate } from 'node:timers/promises';
import { openAdapter } from 'udapl';
import { BufferViews, setElements } from '../../../support/buffer-views.js';
import { hasDetachKey, undetachableBuffer } from '../../../support/forbid-transfer.js';
import type { End, Plan } from './end.js';

const RING_SIZE = 1 << 17;
const LINE = 64;
const HEADER = 8;
const OVERRUN = 4096;
/** The word indexes of the consumer's and the producer's index, and of the count of end markers. */
const TAKEN = (RING_SIZE + OVERRUN) / 4;
const SENT = TAKEN + 32;
const MARKERS = SENT + 32;
const BATCH_SIZE = 4096;
const SLAB_SIZE = 1 << 16;
/** As in the channel: a longer message is quicker with a buffer of its own. */
const MAX_SHARED = hasDetachKey ? Infinity : 1024;
const CALLS_PER_CLOCK = 256;

const settled = Promise.resolve();

function indexAfter(index: number, length: number): number {
  const span = (length + HEADER + LINE - 1) & -LINE;
  const rest = RING_SIZE - (index & (RING_SIZE - 1));
  return (index + (span < rest ? span : rest)) | 0;
}

class FlatChannel {
  /** Keeping this stops V8 from dropping the loads of `awaitBatch`. */
  loaded = 0;
  /** Our own index, and the peer's as last read. */
  private index = 0;
  private peerIndex = 0;
  private batchEnd = 0;
  private calls = 0;
  private yieldAt = 0.5;
  private slab = new BufferViews(new Uint8Array(undetachableBuffer(SLAB_SIZE)));
  private slabUsed = 0;

  constructor(private readonly ring: BufferViews) {}

  send(data: Uint8Array): Promise<void> {
    if (!(data instanceof Uint8Array)) throw new TypeError('A message must be bytes');
    if (this.mustYield()) return this.afterYield(() => this.send(data));
    const { index } = this;
    const { words, bytes } = this.ring;
    const end = indexAfter(index, data.length);
    if (((end - this.peerIndex) | 0) >= RING_SIZE) {
      this.flush();
      while (((end - (this.peerIndex = words[TAKEN])) | 0) >= RING_SIZE / 2);
    }
    const at = index & (RING_SIZE - 1);
    words[at >> 2] = data.length;
    setElements(bytes, data, at + HEADER);
    this.index = end;
    if (((end - this.batchEnd) | 0) >= BATCH_SIZE) {
      this.flush();
      this.prefetchToWrite();
    }
    return settled;
  }

  /** Takes the next batch's cache lines in a tight loop, in which the misses overlap. */
  private prefetchToWrite(): void {
    const { index } = this;
    const { words } = this.ring;
    if (((index + BATCH_SIZE - this.peerIndex) | 0) >= RING_SIZE) return;
    for (let i = 0; i < BATCH_SIZE; i += LINE) words[((index + i) & (RING_SIZE - 1)) >> 2] = 0;
  }

  /** Finds how far the next batch goes, and loads its cache lines likewise. */
  private awaitBatch(): void {
    const { index } = this;
    const { words } = this.ring;
    words[TAKEN] = index;
    while (this.peerIndex === index) this.peerIndex = words[SENT];
    const length = Math.min((this.peerIndex - index) | 0, BATCH_SIZE);
    let loaded = 0;
    for (let i = 0; i < length; i += LINE) loaded |= words[((index + i) & (RING_SIZE - 1)) >> 2];
    this.loaded = loaded;
    this.batchEnd = (index + length) | 0;
  }

  flush(): void {
    this.ring.words[SENT] = this.batchEnd = this.index;
  }

  next(): Promise<IteratorResult<{ data: Uint8Array }>> {
    if (this.mustYield()) return this.afterYield(() => this.next());
    const { index, ring } = this;
    if (((index - this.batchEnd) | 0) >= 0) this.awaitBatch();
    const at = index & (RING_SIZE - 1);
    const length = ring.words[at >> 2];
    const data =
      length > MAX_SHARED
        ? new Uint8Array(ring.range(at + HEADER, length))
        : this.copyToSlab(at + HEADER, length);
    this.index = indexAfter(index, length);
    return Promise.resolve({ value: { data }, done: false });
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  private copyToSlab(at: number, length: number): Uint8Array {
    if (this.slabUsed + length > SLAB_SIZE) {
      this.slab = new BufferViews(new Uint8Array(undetachableBuffer(SLAB_SIZE)));
      this.slabUsed = 0;
    }
    const { slab, slabUsed } = this;
    this.ring.copyAligned(at, length, slab, slabUsed);
    this.slabUsed += (length + 7) & -8;
    return slab.range(slabUsed, length);
  }

  private mustYield(): boolean {
    this.calls = (this.calls + 1) % CALLS_PER_CLOCK;
    return this.calls === 0 && performance.now() > this.yieldAt;
  }

  private async afterYield<T>(call: () => Promise<T>): Promise<T> {
    await setImmediate();
    this.yieldAt = performance.now() + 1;
    return call();
  }
}

/** It serves only the rate: the client sends, and the server answers nothing but end markers. */
export function flatEnd({ size, port, isServer, onMessage }: Plan): End {
  const adapter = openAdapter('soft');
  const memory = adapter.createProtectionZone().allocateShared(`flat-${port}`, 4 * MARKERS + 4);
  const ring = new BufferViews(memory.bytes);
  const channel = new FlatChannel(ring);
  const message = new Uint8Array(size).fill(1);
  const sendNow = async (length: number): Promise<void> => {
    await channel.send(message.subarray(0, length));
    channel.flush();
  };
  async function awaitMarker(): Promise<void> {
    const markers = ring.words[MARKERS];
    await sendNow(0);
    while (ring.words[MARKERS] === markers);
    end.onMessage(0);
  }
  // A message of one byte ends the server.
  async function iterate(): Promise<void> {
    for await (const { data } of channel) {
      if (data.length === 1) break;
      end.onMessage(data.length);
    }
    adapter.close();
  }
  const end: End = {
    onMessage: (length) => onMessage(length, end),
    sendOne: () => void sendNow(size),
    async sendMany(count) {
      for (let i = 0; i < count; i++) await channel.send(message);
    },
    sendEndMarker: () => void (isServer ? ring.words[MARKERS]++ : awaitMarker()),
    close: () => sendNow(1).then(() => adapter.close()),
  };
  if (isServer) process.stdout.write('listening\n', () => void iterate());
  return end;
}
