import assert from 'node:assert/strict';
import { firstValueFrom, take, toArray } from 'rxjs';
import { pattern, range } from '../../../helpers.js';
import { assertBytes, collect, KiB, MiB, numbered, numberOf, SMALL } from './rig.js';

const SIZES = [0, 1, 7, 8, 33, 4 * KiB, SMALL - 1, SMALL, SMALL + 1, 256 * KiB + 65, 2 * MiB + 3];

export default {
  async 'every size arrives whole, aligned and in order, both ways at once'(rig) {
    const pair = await rig.pair({ window: MiB });
    const sizes = [...SIZES, ...SIZES.toReversed()];
    const exchange = async (channel) => {
      assert.equal(channel.link, rig.link);
      const sends = sizes.map((size, i) => channel.send(pattern(size, i)));
      const [messages] = await Promise.all([collect(channel), channel.end(), ...sends]);
      assert.equal(messages.length, sizes.length);
      messages.forEach(({ data }, i) => {
        assertBytes(data, pattern(sizes[i], i));
        assert.equal(data.byteOffset % 8, 0);
      });
    };
    await Promise.all(pair.map(exchange));
  },

  async 'the server may speak first, and each side knows the other'(rig) {
    const [client, server] = await rig.pair();
    await server.send(pattern(5));
    assertBytes((await client.receive()).data, pattern(5));
    assert.deepEqual([client.local, client.remote], [server.remote, server.local]);
  },

  async 'any view is a message, and so is a list of views'(rig) {
    const [a, b] = await rig.pair();
    const bytes = pattern(64 * KiB);
    const { buffer } = bytes;
    const shared = new Uint8Array(new SharedArrayBuffer(9)).fill(3);
    const cases = [
      [new Float64Array(buffer, 8, 2), bytes.subarray(8, 24)],
      [new DataView(buffer, 3, 5), bytes.subarray(3, 8)],
      [shared, shared],
      [[], new Uint8Array(0)],
      [[new Uint16Array(buffer, 0, 1), bytes.subarray(2, 2), bytes.subarray(2, 9)], pattern(9)],
      [[bytes.subarray(0, 3), new DataView(buffer, 3, 61), new Uint32Array(buffer, 64)], bytes],
    ];
    for (const [payload, expected] of cases) {
      const [{ data }] = await Promise.all([b.receive(), a.send(payload)]);
      assertBytes(data, expected);
    }
  },

  async 'memory can be reused once its send has resolved'(rig) {
    const [a, b] = await rig.pair({ window: 64 * KiB });
    const received = collect(b);
    const registered = a.register(new Uint8Array(300 * KiB)).bytes;
    const buffers = [new Uint8Array(5 * KiB), new Uint8Array(300 * KiB), registered];
    for (const i of range(12)) await a.send(buffers[i % 3].fill(i));
    await a.close();
    const messages = await received;
    assert.equal(messages.length, 12);
    messages.forEach(({ data }, i) => assertBytes(data, buffers[i % 3].fill(i)));
  },

  async 'data stays valid while more flows, and after the channel has gone'(rig) {
    const [a, b] = await rig.pair();
    const received = firstValueFrom(b.messages$.pipe(take(200), toArray()));
    for (const i of range(200)) await a.send(pattern(i * 37, i));
    const messages = await received;
    await b.close();
    messages.forEach(({ data }, i) => assertBytes(data, pattern(i * 37, i)));
  },

  async 'a large message owns a buffer that can be transferred'(rig) {
    const [a, b] = await rig.pair();
    const [{ data }] = await Promise.all([b.receive(), a.send(pattern(SMALL + 1))]);
    const moved = structuredClone(data.buffer, { transfer: [data.buffer] });
    assert.equal(data.length, 0);
    assertBytes(new Uint8Array(moved), pattern(SMALL + 1));
  },

  async 'the lower of the two limits holds, and a longer message costs nothing'(rig) {
    const [a, b] = await rig.pair({ maxMessageSize: 50_000 }, {});
    for (const [from, to] of [a, b].map((one) => [one, one === a ? b : a])) {
      assert.equal(from.maxMessageSize, 50_000);
      const error = { code: 'DAT_LENGTH_ERROR', message: /50001 bytes.*50000.*maxMessageSize/ };
      await assert.rejects(from.send(pattern(50_001)), error);
      assert.throws(() => from.trySend([pattern(50_000), pattern(1)]), error);
      const [{ data }] = await Promise.all([to.receive(), from.send(pattern(50_000))]);
      assertBytes(data, pattern(50_000));
    }
  },

  async 'messages queue for a subscriber, go to all of them, and take(1) leaves the rest'(rig) {
    const [a, b] = await rig.pair();
    for (const i of range(5)) await a.send(numbered(i));
    await a.close();
    assert.equal(numberOf(await firstValueFrom(b.messages$)), 0);
    assert.equal(numberOf(await b.receive()), 1);
    const all = [0, 1].map(() => firstValueFrom(b.messages$.pipe(toArray())));
    await assert.rejects(b.receive(), { code: 'DAT_INVALID_STATE' });
    for (const messages of await Promise.all(all)) {
      assert.deepEqual(messages.map(numberOf), [2, 3, 4]);
    }
  },

  async 'leaving a loop leaves the other messages queued'(rig) {
    const [a, b] = await rig.pair();
    for (const i of range(3)) await a.send(numbered(i));
    for await (const message of b) if (numberOf(message) === 0) break;
    await a.end();
    assert.deepEqual((await collect(b)).map(numberOf), [1, 2]);
  },

  async 'a receive that times out or is aborted loses no message'(rig) {
    const [a, b] = await rig.pair();
    await assert.rejects(b.receive({ timeout: 1 }), { code: 'DAT_TIMEOUT_EXPIRED' });
    const abort = new AbortController();
    const [first, second] = [b.receive({ signal: abort.signal }), b.receive()];
    abort.abort();
    await assert.rejects(first, { code: 'DAT_ABORT' });
    await a.send(numbered(7));
    assert.equal(numberOf(await second), 7);
  },
};
