import assert from 'node:assert/strict';
import { firstValueFrom, take, toArray } from 'rxjs';
import { pattern, range, until } from '../../../helpers.js';
import { assertBytes, KiB, MiB, SMALL } from './rig.js';

const BAD = { code: 'DAT_INVALID_PARAMETER' };
const regions = (rig) => rig.adapter.resources()['local-region'];

export default {
  async 'between registered buffers a message needs no memory of the channel'(rig) {
    const [a, b] = await rig.pair();
    const source = rig.own(a.allocate(5 * MiB)).bytes;
    const sink = b.register(new Uint8Array(5 * MiB + 8)).bytes;
    source.set(pattern(source.length));
    const before = regions(rig);
    const [{ data }] = await Promise.all([b.receive({ into: sink.subarray(8) }), a.send(source)]);
    assert.deepEqual([data.buffer === sink.buffer, data.byteOffset], [true, 8]);
    assertBytes(data, source);
    assert.equal(regions(rig), before, 'no staging ring was made');
    await Promise.all([b.receive({ into: new Uint8Array(MiB) }), a.send(pattern(MiB))]);
    assert.equal(regions(rig), before + 2, 'unregistered memory does need one on each side');
  },

  async 'a body that follows its header goes straight to the place chosen after that'(rig) {
    const [a, b] = await rig.pair();
    const source = a.register(pattern(200 * KiB)).bytes;
    const into = b.register(new Uint8Array(source.length)).bytes;
    const registered = regions(rig);
    const header = b.receive();
    const sent = Promise.all([a.send(pattern(8)), a.send(source)]);
    await header;
    // Had the body been fetched for nobody, it would be in memory of the channel's by now.
    const before = regions(rig);
    await Promise.all([b.receive({ into }), sent]);
    assertBytes(into, source);
    assert.deepEqual([before, regions(rig)], [registered, registered], 'nothing was staged');
  },

  async 'a large message that nobody reads is fetched although packets keep coming'(rig) {
    const [a, b] = await rig.pair();
    let taken = false;
    void a.send(a.register(pattern(200 * KiB)).bytes).then(() => (taken = true));
    a.messages$.subscribe();
    await until(() => taken || void b.trySend(pattern(SMALL)), 1);
    assertBytes((await b.receive()).data, pattern(200 * KiB));
  },

  async 'a list may mix registered and other views'(rig) {
    const [a, b] = await rig.pair();
    const registered = a.register(pattern(800 * KiB, 1)).bytes;
    const slices = range(70).map((i) => registered.subarray(i * 5000, (i + 1) * 5000));
    const list = [pattern(10), registered, pattern(300 * KiB, 2), ...slices, pattern(1, 3)];
    const [{ data }] = await Promise.all([b.receive(), a.send(list)]);
    assertBytes(data, Buffer.concat(list));
  },

  async 'a registration that is closed early lasts until its message has moved'(rig) {
    const [a, b] = await rig.pair();
    const before = regions(rig);
    const registration = a.allocate(64 * KiB);
    const sent = a.send(registration.bytes.fill(9));
    registration.close();
    const into = b.register(new Uint8Array(64 * KiB)).bytes;
    assertBytes((await b.receive({ into })).data, Buffer.alloc(64 * KiB, 9));
    await sent;
    assert.equal(regions(rig), before + 1);
  },

  async 'an allocation that is closed early lasts for messages that wait for credit'(rig) {
    const [a, b] = await rig.pair({ window: 1 });
    for (const size of [8, 64 * KiB]) {
      const allocation = a.allocate(size);
      const sends = [a.send(pattern(1)), a.send(allocation.bytes.fill(9))];
      allocation.close();
      await b.receive();
      assertBytes((await b.receive()).data, Buffer.alloc(size, 9));
      await Promise.all(sends);
    }
    const allocation = a.allocate(8);
    const sends = range(2).map(() => a.send(allocation.bytes));
    allocation.close();
    a.abort();
    await assert.rejects(sends[1], { code: 'DAT_ABORT' });
  },

  async 'a message that does not fit is kept, and nothing past one that does is touched'(rig) {
    const [a, b] = await rig.pair();
    for (const size of [24, 100 * KiB]) {
      const sent = a.send(pattern(size));
      const into = new Uint8Array(size + 8).fill(0xee);
      const short = b.receive({ into: into.subarray(0, size - 1) });
      await assert.rejects(short, { code: 'DAT_LENGTH_ERROR', message: /kept/ });
      const { data } = await b.receive({ into: new Float64Array(into.buffer) });
      assertBytes(data, pattern(size));
      assertBytes(into, Buffer.concat([pattern(size), Buffer.alloc(8, 0xee)]));
      await sent;
    }
  },

  async 'a function places each body by its head, whether it is asked early or late'(rig) {
    const [a, b] = await rig.pair();
    const sizes = [0, 5, SMALL, 40 * KiB, 16, 300 * KiB];
    for (const isLate of [false, true]) {
      const sinks = sizes.map((size) => new Uint8Array(size));
      const asked = [];
      const into = (head, length) => {
        const index = head.getUint32(0, true);
        asked.push([index, length]);
        return index === 3 ? undefined : sinks[index];
      };
      const sends = sizes.map((size, i) => a.send([Uint32Array.of(i, 0), pattern(size, i)]));
      if (isLate) await a.flush();
      const results = b.consume(({ data }) => data, { into, headSize: 8 });
      const bodies = await firstValueFrom(results.pipe(take(sizes.length), toArray()));
      bodies.forEach((body, i) => assertBytes(body, pattern(sizes[i], i)));
      assertBytes(sinks[5], bodies[5]);
      assert.deepEqual(asked, [...sizes.entries()]);
      await Promise.all(sends);
    }
  },

  async 'borrowed data is right for as long as its handler runs, and its memory is used again'(
    rig,
  ) {
    const [a, b] = await rig.pair({ window: 256 * KiB });
    const sizeOf = (i) => (i % 3 === 0 ? 60 * KiB : 9 * KiB);
    const buffers = new Set();
    let next = 0;
    const check = async ({ data }) => {
      const i = next++;
      await new Promise(setImmediate);
      assertBytes(data, pattern(sizeOf(i), i));
      if (i % 3 === 0) buffers.add(data.buffer);
    };
    const results = b.consume(check, { borrow: true, concurrency: 8 });
    const done = firstValueFrom(results.pipe(toArray()));
    for (const i of range(60)) await a.send(pattern(sizeOf(i), i));
    await a.end();
    assert.equal((await done).length, 60);
    assert.ok(buffers.size < 20, `${buffers.size} buffers`);
  },

  async 'a receive that is aborted while its message moves still gives the outcome'(rig) {
    const [a, b] = await rig.pair();
    const abort = new AbortController();
    const into = () => {
      queueMicrotask(() => abort.abort());
      return new Uint8Array(3 * MiB);
    };
    const sent = a.send(pattern(3 * MiB));
    const error = await b.receive({ into, signal: abort.signal }).catch((error) => error);
    assert.equal(error.code, 'DAT_ABORT');
    assertBytes((await error.completion).data, pattern(3 * MiB));
    await sent;
  },

  async 'memory that is transferred while its send waits fails that send alone'(rig) {
    const [a, b] = await rig.pair({ window: 1 });
    await a.send(pattern(1));
    const doomed = new Uint8Array(100 * KiB);
    const sends = Promise.all([assert.rejects(a.send(doomed), BAD), a.send(pattern(2))]);
    structuredClone(doomed.buffer, { transfer: [doomed.buffer] });
    await assert.rejects(a.send(doomed), { ...BAD, message: /transferred/ });
    for (const size of [1, 2]) assertBytes((await b.receive()).data, pattern(size));
    await sends;
  },

  async 'an allocation outlives its channel, and a registration does not'(rig) {
    const [a, b] = await rig.pair();
    const allocation = a.allocate(64);
    a.register(new ArrayBuffer(64));
    allocation.bytes.fill(5);
    await Promise.all([a.close(), b.closed]);
    await until(() => regions(rig) === 1);
    await rig.roundTrip();
    assertBytes(allocation.bytes, Buffer.alloc(64, 5));
    assert.throws(() => a.allocate(8), { code: 'DAT_INVALID_STATE' });
    allocation.close();
  },
};
