import assert from 'node:assert/strict';
import { pattern, range, until } from '../../../helpers.js';
import { detach } from '../../../hostile.js';
import { ABORTED, assertBytes, BAD, heldCalls, KiB, MiB, settle, TOO_LONG } from './rig.js';

const LARGE = 16 * KiB;
const CHUNK = 2 * MiB;
const ARRAY_KINDS = [
  ...[Int8Array, Uint8Array, Uint8ClampedArray, Int16Array, Uint16Array, Int32Array, Uint32Array],
  ...[Float32Array, Float64Array, BigInt64Array, BigUint64Array, DataView],
];

const bytesOf = (view) => new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
const nested = (depth) => range(depth).reduce((inner) => [inner], 0);
const resizable = (count) => range(count).map(() => new ArrayBuffer(1, { maxByteLength: 2 }));

export default {
  async 'a value arrives as structured cloning would copy it'(rig) {
    const { client } = await rig.open();
    const values = [
      ...[undefined, null, true, 0, -0, NaN, -Infinity, 2 ** 53, 0.1, -(2n ** 70n)],
      ...['', 'naïve 🧵', '\ud800', new Date(1e12), /a+/giu, [], [1, undefined, [2]]],
      new Map([[{ key: 1 }, new Set([1n, 'two'])]]),
      { absent: undefined, bytes: Uint16Array.of(1, 2), buffer: pattern(9).slice().buffer },
    ];
    assert.deepEqual(await Promise.all(values.map((value) => client.call('echo', value))), values);
    assert.equal(await client.call('echo'), undefined);

    const shared = { name: 'shared' };
    const cycle = { left: shared, right: shared };
    cycle.self = cycle;
    const copy = await client.call('echo', cycle);
    assert.deepEqual(copy.left, shared);
    assert.ok(copy.left === copy.right && copy.self === copy);

    class Point {
      x = 1;
    }
    assert.deepEqual(await client.call('echo', new Point()), { x: 1 });
    const keyed = await client.call('echo', JSON.parse('{ "__proto__": { "isAdmin": true } }'));
    assert.deepEqual(Object.entries(keyed), [['__proto__', { isAdmin: true }]]);
    assert.equal(Object.getPrototypeOf(keyed), Object.prototype);
  },

  async 'every kind of array keeps its type and bytes, on both sides of 16 KiB'(rig) {
    const { client } = await rig.open();
    for (const length of [0, LARGE - 8, LARGE, LARGE + 8]) {
      const views = ARRAY_KINDS.map((Kind, seed) => {
        const { buffer } = pattern(length + 16, seed).slice();
        return new Kind(buffer, 8, length / (Kind.BYTES_PER_ELEMENT ?? 1));
      });
      const { buffer } = pattern(length).slice();
      const [copy, ...copies] = await client.call('echo', [buffer, ...views]);
      assert.ok(copy instanceof ArrayBuffer);
      assertBytes(new Uint8Array(copy), pattern(length));
      for (const [i, view] of views.entries()) {
        assert.equal(copies[i].constructor, view.constructor);
        assertBytes(bytesOf(copies[i]), bytesOf(view));
      }
    }
  },

  async 'values of every size around a frame and a chunk arrive whole'(rig) {
    const { client } = await rig.open();
    const texts = range(16).map((i) => 'x'.repeat(LARGE - 12 + i));
    assert.deepEqual(await Promise.all(texts.map((text) => client.call('echo', text))), texts);
    const chunked = rig.isEmulated
      ? [CHUNK + 1]
      : [CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 9 * MiB];
    for (const length of [LARGE - 1, LARGE, LARGE + 1, LARGE + 64, LARGE + 65, ...chunked]) {
      assertBytes(await client.call('echo', pattern(length, length)), pattern(length, length));
    }
    const text = 'abcdefg'.repeat(CHUNK / 6);
    assert.ok((await client.call('echo', text)) === text, 'an encoding of more than a chunk');
  },

  async 'large arrays may be anywhere in a value, and in many calls at once'(rig) {
    const { client } = await rig.open();
    const values = range(rig.isEmulated ? 4 : 40).map((seed) => {
      const twice = pattern(LARGE + seed, seed);
      const layers = new Map([['deep', new Set([{ bytes: pattern(70_000, seed + 1) }])]]);
      return { twice, layers, small: pattern(5, seed), again: [twice] };
    });
    const copies = await Promise.all(values.map((value) => client.call('echo', value)));
    assert.deepEqual(copies, values);
    assert.ok(copies.every(({ twice, again }) => twice === again[0]));
  },

  async 'a small input is copied by the call, and a large array only as it moves'(rig) {
    const { calls, hold } = heldCalls();
    const { client } = await rig.open({ hold }, { concurrency: 1 });
    const blocker = client.call('hold');
    const inputs = [pattern(100), pattern(LARGE)];
    const results = inputs.map((input) => client.call('echo', input));
    for (const input of inputs) input.fill(7);
    await until(() => calls.length === 1);
    calls[0].resolve();
    await blocker;
    assertBytes(await results[0], pattern(100));
    assertBytes(await results[1], inputs[1]);
    assert.equal(detach(inputs[1]).length, 0, 'it can still be transferred');
  },

  async 'a value that cannot be sent fails its call alone'(rig) {
    const unsendable = [
      () => 1,
      { symbol: Symbol('s') },
      [new WeakMap()],
      nested(1001),
      resizable(1),
    ];
    const { client } = await rig.open({ unsendable: (index) => [unsendable[index]] });
    for (const [index, value] of unsendable.entries()) {
      await assert.rejects(client.call('echo', value), BAD, `input ${index}`);
      await assert.rejects(client.call('unsendable', index), BAD, `result ${index}`);
    }
    assert.equal(JSON.stringify(await client.call('echo', nested(1000))).length, 2001);

    const lost = new Uint8Array(LARGE);
    const call = client.call('echo', lost);
    detach(lost);
    await assert.rejects(call, { ...BAD, message: /transferred/ });
    if (!rig.isEmulated) {
      await assert.rejects(client.call('echo', 'x'.repeat(64 * MiB)), TOO_LONG);
      const objects = range(2 ** 20).map(() => []);
      await assert.rejects(client.call('echo', objects), BAD);
    }
    await settle(client);
    assert.equal(rig.adapter.counters().established, 2);
  },

  async "the lower of the two sides' maxMessageSize applies both ways"(rig) {
    const limit = { maxMessageSize: 50_000 };
    for (const options of [[limit], [{}, limit]]) {
      const { client } = await rig.open({ pattern: (length) => pattern(length) }, ...options);
      await assert.rejects(client.call('echo', pattern(50_001)), TOO_LONG);
      await assert.rejects(client.call('pattern', 50_001), TOO_LONG);
      await assert.rejects(client.stream('pattern', 50_001).next(), TOO_LONG);
      assertBytes(await client.call('echo', pattern(49_900)), pattern(49_900));
    }
  },

  async 'a small call passes a large value, in either direction'(rig) {
    const large = pattern((rig.isEmulated ? 3 : 16) * CHUNK);
    const moved = rig.meterTraffic();
    const { client } = await rig.open({ put: ({ length }) => length, get: () => large });
    for (const start of [() => client.call('put', large), () => client.call('get')]) {
      const before = moved();
      const call = start();
      let hasArrived = false;
      void call.then(() => (hasArrived = true));
      while (moved() - before < LARGE && !hasArrived) await client.call('echo');
      assert.equal(hasArrived, false, 'a call was answered once the value had begun to move');
      const result = await call;
      if (typeof result === 'number') assert.equal(result, large.length);
      else assertBytes(result, large);
    }
  },

  async "a cancelled call's input can be transferred after the error's completion"(rig) {
    const large = new Uint8Array(16 * CHUNK);
    const moved = rig.meterTraffic();
    const { client } = await rig.open({ put: () => assert.fail('It ran') });
    const before = moved();
    const controller = new AbortController();
    const call = client.call('put', large, { signal: controller.signal });
    while (moved() - before < LARGE) await client.call('echo');
    controller.abort();
    const { completion } = await call.catch((error) => error);
    assert.ok(completion instanceof Promise);
    await completion;
    structuredClone(large, { transfer: [large.buffer] });
    assertBytes(await client.call('echo', pattern(LARGE)), pattern(LARGE));
  },

  async 'a large value that is cancelled midway moves no further'(rig) {
    const large = new Uint8Array(32 * CHUNK);
    const moved = rig.meterTraffic();
    let puts = 0;
    const { client } = await rig.open({ put: () => puts++, get: () => large });
    for (const [method, input] of [['put', large], ['get']]) {
      const before = moved();
      const controller = new AbortController();
      const call = client.call(method, input, { signal: controller.signal });
      while (moved() - before < LARGE) await client.call('echo');
      controller.abort();
      await assert.rejects(call, ABORTED);
      assertBytes(await client.call('echo', pattern(LARGE)), pattern(LARGE));
      await settle(client);
      assert.ok(moved() - before < large.length / 2, `${moved() - before} bytes moved`);
    }
    assert.equal(puts, 0);
  },
};
