import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import { firstValueFrom, from, lastValueFrom, mergeMap, toArray } from 'rxjs';
import { pattern, range, until } from '../../../helpers.js';
import { quickOrFull } from '../../../matrix.js';
import { assertBytes, collect, KiB, numbered, numberOf } from './rig.js';

/** What a message costs in credit besides its length. */
const OVERHEAD = 64;

const SLOW_CONSUMERS = {
  consume: (channel, handle) => lastValueFrom(channel.consume(handle)),
  async 'for await'(channel, handle) {
    for await (const message of channel) await handle(message);
  },
};

function slowConsumerCheck(consume) {
  return async (rig) => {
    const window = 32 * KiB;
    const size = 64;
    const total = rig.isEmulated ? 1000 : quickOrFull(1000, 10_000);
    const fits = window / (size + OVERHEAD);
    const [a, b] = await rig.pair({ window });
    let sent = 0;
    let handled = 0;
    let lead = 0;
    const send = (i) =>
      a.send(numbered(i, size)).then(() => (lead = Math.max(lead, ++sent - handled)));
    const sending = lastValueFrom(from(range(total)).pipe(mergeMap(send)));
    const consuming = consume(b, async (message) => {
      assert.equal(numberOf(message), handled);
      if (handled === 0) await until(() => sent >= fits).then(() => rig.roundTrip());
      if (handled % 16 === 0) await turn();
      handled++;
    });
    await Promise.all([sending.then(() => a.end()), consuming]);
    assert.equal(handled, total);
    assert.ok(lead >= fits && lead <= fits + 1, `the sender led by ${lead}, and ${fits} fit`);
  };
}

export default {
  ...Object.fromEntries(
    Object.entries(SLOW_CONSUMERS).map(([name, consume]) => [
      `a flood of sends leads a slow ${name} by exactly the window`,
      slowConsumerCheck(consume),
    ]),
  ),

  async 'trySend says no at the window, and flush waits until it would say yes'(rig) {
    const [a, b] = await rig.pair({ window: 10 * (960 + OVERHEAD) });
    const buffer = new Uint32Array(240);
    while (a.trySend(buffer)) buffer[0]++;
    assert.equal(buffer[0], 10);
    await assert.rejects(a.flush({ timeout: 20 }), { code: 'DAT_TIMEOUT_EXPIRED' });
    const received = collect(b);
    await a.flush();
    assert.ok(a.trySend(buffer));
    await a.end();
    assert.deepEqual((await received).map(numberOf), range(11));
  },

  async 'a send that gives up is withdrawn, or if it has begun gives its outcome'(rig) {
    const [a, b] = await rig.pair({ window: 1 });
    const { bytes } = a.register(numbered(0, 100 * KiB));
    const abort = new AbortController();
    const begun = a.send(bytes, { signal: abort.signal }).catch((error) => error);
    const waiting = a.send(numbered(1), { timeout: 5 }).catch((error) => error);
    const last = a.send(numbered(2));
    abort.abort();
    const errors = await Promise.all([begun, waiting]);
    assert.deepEqual(
      errors.map(({ code }) => code),
      ['DAT_ABORT', 'DAT_TIMEOUT_EXPIRED'],
    );
    assert.deepEqual(
      errors.map((error) => 'completion' in error),
      [true, false],
    );
    await assert.rejects(a.send(numbered(3), { signal: abort.signal }), { code: 'DAT_ABORT' });
    const [messages] = await Promise.all([collect(b), errors[0].completion, last, a.end()]);
    assert.deepEqual([messages.map(numberOf), a.bufferedAmount], [[0, 2], 0]);
  },

  async 'trySend copies a large message'(rig) {
    const [a, b] = await rig.pair();
    const { bytes } = a.register(pattern(100 * KiB));
    assert.ok(a.trySend(bytes));
    bytes.fill(0);
    assertBytes((await b.receive()).data, pattern(100 * KiB));
  },

  async 'bufferedAmount counts what has not left'(rig) {
    const [a, b] = await rig.pair({ window: 1 });
    await a.send(pattern(1));
    await a.flush();
    assert.equal(a.bufferedAmount, 0);
    for (const size of [100, 50 * KiB]) void a.send(pattern(size));
    assert.equal(a.bufferedAmount, 100 + 50 * KiB);
    b.messages$.subscribe();
    await a.flush();
    assert.equal(a.bufferedAmount, 0);
  },

  async 'both sides can fill a window before either reads'(rig) {
    const pair = await rig.pair({ window: 1024 * KiB });
    const sizes = [...range(40).fill(9 * KiB), 200 * KiB, 200 * KiB];
    const sendAll = async (channel) => {
      const { bytes } = channel.register(pattern(200 * KiB));
      for (const size of sizes) await channel.send(bytes.subarray(0, size));
      await channel.end();
    };
    await Promise.all(pair.map(sendAll));
    for (const channel of pair) {
      const lengths = (await collect(channel)).map(({ data }) => data.length);
      assert.deepEqual(lengths, sizes);
    }
  },

  async 'consume keeps to its concurrency, and emits each result as it comes'(rig) {
    const [a, b] = await rig.pair();
    const running = [];
    const handler = (message) => new Promise((done) => running.push(() => done(numberOf(message))));
    const results = firstValueFrom(b.consume(handler, { concurrency: 3 }).pipe(toArray()));
    for (const i of range(4)) await a.send(numbered(i));
    await a.close();
    await until(() => running.length >= 3);
    await rig.roundTrip();
    assert.equal(running.length, 3);
    running[2]();
    await until(() => running.length === 4);
    for (const i of [3, 0, 1]) running[i]();
    assert.deepEqual(await results, [2, 3, 0, 1]);
  },

  async 'a batch holds what is there, and never waits to be full'(rig) {
    const [a, b] = await rig.pair();
    for (const i of range(7)) await a.send(numbered(i));
    await a.close();
    const batches = b.consume((messages) => messages.map(numberOf), { batch: 3 });
    assert.deepEqual(await firstValueFrom(batches.pipe(toArray())), [[0, 1, 2], [3, 4, 5], [6]]);
  },

  async 'a handler that fails ends its own stream, and the channel goes on'(rig) {
    const [a, b] = await rig.pair({ window: 1 });
    for (const i of range(3)) void a.send(numbered(i));
    const error = new Error('mine');
    const throws = () => {
      throw error;
    };
    for (const handler of [throws, async () => throws()]) {
      await assert.rejects(firstValueFrom(b.consume(handler)), error);
    }
    assert.equal(numberOf(await b.receive()), 2);
  },
};
