/** `expose`, `read` and `write`, and the counters and strings that came with them. */
import assert from 'node:assert/strict';
import { RemoteSegment } from 'udapl/channel';
import { failureOf, pattern, range } from '../../../helpers.js';
import { detach, detached, shrinkable, shrunk } from '../../../hostile.js';
import { assertBytes, KiB, MiB, SMALL } from './rig.js';

const BAD = { code: 'DAT_INVALID_PARAMETER' };
const TOO_LONG = { code: 'DAT_LENGTH_ERROR' };
const ENDED = { code: /^DAT_CONNECTION_EVENT_(BROKEN|DISCONNECTED)$/ };
const READ_WRITE = { access: ['read', 'write'] };

const regions = (rig) => rig.adapter.resources()['local-region'];
const concat = (parts) => new Uint8Array(Buffer.concat(parts));

/** A pair of channels, of which `b` has exposed `memory` to `a`. */
async function exposing(rig, memory, options = READ_WRITE) {
  const [a, b] = await rig.pair();
  const exposed = b.expose(memory, options);
  return { a, b, exposed, remote: exposed.remote };
}

export default {
  async 'a string is sent as its UTF-8 bytes'(rig) {
    const [a, b] = await rig.pair({ maxMessageSize: 90_000 });
    const texts = ['', 'plain', 'naïve 🧵', '\ud800', '€'.repeat(SMALL / 2), '€'.repeat(30_000)];
    for (const text of texts) assert.equal(a.trySend(text), true);
    const sent = Promise.all(texts.map((text) => a.send(text)));
    for (const text of [...texts, ...texts]) {
      assertBytes((await b.receive()).data, Buffer.from(text));
    }
    await sent;
    await assert.rejects(a.send('€'.repeat(30_001)), TOO_LONG);
    await assert.rejects(a.send(['text']), BAD);
  },

  async 'counters count the messages and bytes of each side'(rig) {
    const { a, b, remote } = await exposing(rig, new Uint8Array(1000));
    const none = { messagesSent: 0, bytesSent: 0, messagesReceived: 0, bytesReceived: 0 };
    const zero = { ...none, bytesRead: 0, bytesWritten: 0 };
    const before = a.counters();
    a.trySend('€');
    const sent = [[], [pattern(3), pattern(4)], pattern(200_000)].map((each) => a.send(each));
    for (let i = 0; i < 4; i++) await b.receive();
    await Promise.all([...sent, b.send(pattern(5)), a.receive()]);
    await Promise.all([a.read(remote), a.read(remote, { length: 1 }), a.write(pattern(7), remote)]);
    await Promise.all([a.close(), b.closed]);
    assert.deepEqual(before, zero);
    assert.deepEqual(a.counters(), {
      ...{ messagesSent: 4, bytesSent: 200_010, messagesReceived: 1, bytesReceived: 5 },
      ...{ bytesRead: 1001, bytesWritten: 7 },
    });
    assert.deepEqual(b.counters(), {
      ...zero,
      ...{ messagesSent: 1, bytesSent: 5, messagesReceived: 4, bytesReceived: 200_010 },
    });
  },

  async 'reads and writes cover what their options say, in call order'(rig) {
    const whole = pattern(300).slice();
    const [a, b] = await rig.pair();
    await b.send(b.expose(new Uint32Array(whole.buffer, 100, 25), READ_WRITE).remote.encode());
    const remote = RemoteSegment.decode((await a.receive()).data);
    const at = (offset, length) => pattern(length, 100 + offset);
    assertBytes(await a.read(remote), at(0, 100));
    assertBytes(await a.read(remote, { offset: 97 }), at(97, 3));
    assertBytes(await a.read(remote, { offset: 100 }), at(0, 0));
    assertBytes(await a.read(remote, { ranges: [] }), at(0, 0));
    const local = new Uint8Array(12);
    const into = new DataView(local.buffer, 2, 8);
    assertBytes(await a.read(remote, { into, offset: 1 }), at(1, 8));
    assertBytes(await a.read(remote, { into, length: 2 }), at(0, 2));
    assertBytes(local, concat([Buffer.of(0, 0), at(0, 2), at(3, 6), Buffer.of(0, 0)]));

    const ranges = [90, 0, 50].map((offset) => ({ offset, length: offset === 0 ? 0 : 2 }));
    const [, , , read] = await Promise.all([
      a.write(Uint8Array.of(1, 2, 3, 4), remote, { ranges }),
      a.write(Uint8Array.of(5), remote, { offset: 91 }),
      a.write(new Uint8Array(0), remote, { offset: 100 }),
      a.read(remote, { ranges: ranges.toReversed() }),
    ]);
    assertBytes(read, Uint8Array.of(3, 4, 1, 5));
    await a.write(Uint8Array.of(6), remote);
    await Promise.all([a.send([]), b.receive()]);
    assertBytes(whole, Object.assign(pattern(300), { 100: 6, 150: 3, 151: 4, 190: 1, 191: 5 }));
  },

  async 'a read does not see a write that is called after it'(rig) {
    const length = 2 * MiB;
    const { a, remote } = await exposing(rig, pattern(length));
    const [read] = await Promise.all([
      a.read(remote),
      a.write(pattern(8, 1), remote, { offset: length - 8 }),
    ]);
    assertBytes(read, pattern(length));
  },

  async 'every kind of local memory is read into and written from, staged or in place'(rig) {
    const lengths = rig.isEmulated ? [300 * KiB] : [1, 128 * KiB - 1, 128 * KiB, MiB + 1, 5 * MiB];
    const memory = new Uint8Array(lengths.at(-1) + 3);
    const { a, remote } = await exposing(rig, memory);
    const kinds = {
      plain: (length) => new Uint8Array(length + 5).subarray(5),
      shared: (length) => new Uint8Array(new SharedArrayBuffer(length + 5), 5),
      resizable: (length) => shrinkable(Uint8Array, length),
      registered: (length) => a.register(new Uint8Array(length + 5)).bytes.subarray(5),
      allocated: (length) => rig.own(a.allocate(length + 5)).bytes.subarray(5),
    };
    let seed = 0;
    for (const [kind, make] of Object.entries(kinds)) {
      for (const length of lengths) {
        const expected = pattern(length, ++seed);
        const [source, into] = [make(length), make(length)];
        source.set(expected);
        await a.write(source, remote, { offset: 3 });
        await a.read(remote, { offset: 3, into });
        for (const bytes of [into, memory.subarray(3, 3 + length)]) assertBytes(bytes, expected);
        if (kind !== 'plain') continue;
        const read = await a.read(remote, { offset: 3, length });
        assertBytes(read, expected);
        for (const bytes of [source, into, read]) assert.equal(detach(bytes).length, 0);
      }
    }
  },

  async 'registered local memory needs no staging, and other memory does'(rig) {
    const { a, remote } = await exposing(rig, pattern(50_000));
    const { bytes } = a.register(new Uint8Array(50_000));
    const before = regions(rig);
    await a.write(await a.read(remote, { into: bytes }), remote);
    assert.equal(regions(rig), before);
    // A read over shared memory can fill any array directly, but a write cannot.
    await a.write(new Uint8Array(50_000), remote);
    assert.equal(regions(rig), before + 1);
  },

  async "a server's allocation is shared by its channels, and outlives them"(rig) {
    const server = await rig.listen();
    for (const size of [-1, 1.5, '8']) assert.throws(() => server.allocate(size), BAD);
    const { bytes } = rig.own(server.allocate(100_000));
    assertBytes(bytes, new Uint8Array(100_000));
    const open = async (view, options) => {
      const [a, b] = await Promise.all([rig.connect(server), rig.accept(server)]);
      return { a, remote: b.expose(view, options).remote };
    };
    const writer = await open(bytes.subarray(1000), { access: ['write'] });
    const reader = await open(bytes);
    server.close();
    assert.throws(() => server.allocate(8), { code: 'DAT_INVALID_STATE' });
    await writer.a.write(pattern(99_000), writer.remote);
    await writer.a.close();
    const expected = concat([new Uint8Array(1000), pattern(99_000)]);
    assertBytes(await reader.a.read(reader.remote), expected);
    await reader.a.close();
    assertBytes(bytes, expected);
  },

  async 'ranges of part of an allocation are read whole across the steps of a long read'(rig) {
    const [a, b] = await rig.pair();
    const { bytes } = rig.own(b.allocate(3 * MiB + 13));
    const part = bytes.subarray(13);
    part.set(pattern(3 * MiB));
    const { remote } = b.expose(part);
    // Steps are 2 MiB: the first ends between two ranges, and the second inside one.
    const bounds = [
      [MiB, 2 * MiB - 1],
      [7, 1],
      [5, 0],
      [1, 2.5 * MiB],
      [3 * MiB - 3, 3],
    ];
    const ranges = bounds.map(([offset, length]) => ({ offset, length }));
    const expected = concat(
      bounds.map(([offset, length]) => part.subarray(offset, offset + length)),
    );
    assertBytes(await a.read(remote, { ranges }), expected);
  },

  async 'a bad argument fails its read, write or expose, and moves nothing'(rig) {
    const { a, b, remote } = await exposing(rig, pattern(100));
    const one = { offset: 0, length: 1 };
    const views = ['text', [1], null, detached(Uint8Array, 8), shrunk(Uint8Array, 8)];
    for (const options of [
      ...[null, { size: 1 }, { offset: -1 }, { offset: 0.5 }, { offset: '1' }, { offset: 1n }],
      ...[{ ranges: one }, { ranges: [null] }, { ranges: [{ offset: 0 }] }],
      ...[{ ranges: [one], offset: 0 }, { onProgress: 1 }, { timeout: -1 }, { signal: {} }],
    ]) {
      await assert.rejects(a.read(remote, options), BAD);
      await assert.rejects(a.write(pattern(1), remote, options), BAD);
    }
    for (const view of views) {
      await assert.rejects(a.read(remote, { into: view }), BAD);
      await assert.rejects(a.write(view, remote), BAD);
      assert.throws(() => b.expose(view), BAD);
    }
    await assert.rejects(a.read(remote, { length: NaN }), BAD);
    await assert.rejects(a.read(remote.encode()), BAD);
    await assert.rejects(a.write(pattern(1)), BAD);
    for (const access of [[], ['remote-read'], 'read']) {
      assert.throws(() => b.expose(pattern(1), { access }), BAD);
    }
    for (const options of [
      ...[{ offset: 101 }, { offset: 1, length: 100 }, { into: pattern(101) }],
      ...[{ into: pattern(1), length: 2 }, { ranges: [one, { offset: 2 ** 52, length: 1 }] }],
    ]) {
      await assert.rejects(a.read(remote, options), TOO_LONG);
    }
    await assert.rejects(a.write(pattern(2), remote, { offset: 99 }), TOO_LONG);
    await assert.rejects(a.write(pattern(2), remote, { ranges: [one] }), TOO_LONG);
    const signal = AbortSignal.abort();
    await assert.rejects(a.write(pattern(9, 1), remote, { signal }), { code: 'DAT_ABORT' });
    assertBytes(await a.read(remote), pattern(100));
    assert.deepEqual([a.counters().bytesRead, a.counters().bytesWritten], [100, 0]);
  },

  async 'an access that the peer refuses breaks the channel'(rig) {
    const memory = pattern(100);
    for (const refused of [
      ({ a, remote }) => a.write(pattern(100, 1), remote).then(() => a.read(remote)),
      ({ a, remote, exposed }) => (exposed.close(), a.read(remote)),
    ]) {
      const pair = await exposing(rig, memory, {});
      await assert.rejects(refused(pair), ENDED);
      assert.equal(await pair.a.closed, 'broken');
      assertBytes(memory, pattern(100));
    }
  },

  async 'progress is reported, and a stopped transfer frees its memory and the channel'(rig) {
    const memory = pattern(7 * MiB);
    const { a, remote } = await exposing(rig, memory);
    const steps = [0];
    const onProgress = (done, total) => {
      assert.ok(total === 3 * MiB && done > steps.at(-1) && done - steps.at(-1) <= 2 * MiB);
      steps.push(done);
    };
    assertBytes(await a.read(remote, { length: 3 * MiB, onProgress }), pattern(3 * MiB));
    assert.equal(steps.at(-1), 3 * MiB);
    const cause = new Error('no more');
    const throwing = () => assert.fail(cause);
    assert.equal(await failureOf(a.read(remote, { length: 8, onProgress: throwing })), cause);

    const controller = new AbortController();
    const { signal } = controller;
    const into = new Uint8Array(memory.length);
    const moving = failureOf(
      a.read(remote, { into, signal, onProgress: () => controller.abort() }),
    );
    const waiting = failureOf(a.write(pattern(8, 1), remote, { signal }));
    const error = await moving;
    assert.deepEqual([error.code, (await waiting).code], ['DAT_ABORT', 'DAT_ABORT']);
    assert.equal((await waiting).completion, undefined);
    await Promise.allSettled([error.completion]);
    assert.deepEqual([into[1], into.at(-1)], [1, 0]);
    into.fill(0);
    assertBytes(await a.read(remote, { length: 8 }), pattern(8));
    assertBytes(into, new Uint8Array(into.length));
  },

  async 'a read or write whose local memory goes in mid-transfer does not succeed'(rig) {
    const length = 7 * MiB;
    const memory = pattern(length);
    for (const isWrite of [false, true]) {
      for (const lose of [detach, ({ buffer }) => buffer.resize(0)]) {
        const { a, remote } = await exposing(rig, memory);
        const local = lose === detach ? new Uint8Array(length) : shrinkable(Uint8Array, length);
        const onProgress = () => local.length > 0 && lose(local);
        const transfer = isWrite
          ? a.write(local, remote, { onProgress })
          : a.read(remote, { into: local, onProgress });
        await assert.rejects(transfer, {
          name: 'DatError',
          message: /transferred|could not use its memory/,
        });
        // Memory that was in use in place takes the channel with it.
        if (a.isOpen) assert.equal((await a.read(remote, { length: 1 })).length, 1);
        a.abort();
      }
    }
  },

  async 'many ranges move both ways, amid heavy traffic both ways'(rig) {
    const [count, messages] = rig.isEmulated ? [150, 30] : [2000, 600];
    const lengthOf = (i) => [1, 7, 4096, 100, 3000][i % 5];
    const ranges = range(count).map((i) => ({
      offset: ((i * 7) % count) * 4096,
      length: lengthOf(i),
    }));
    const total = ranges.reduce((sum, { length }) => sum + length, 0);
    const messageAt = (i) => pattern([8, SMALL, 300, i % 20 === 3 ? 200_000 : SMALL + 1][i % 4], i);
    const access = async (channel, owner, seed) => {
      const memory = new Uint8Array(count * 4096);
      const { remote } = owner.expose(memory, READ_WRITE);
      for (const round of range(rig.isEmulated ? 1 : 3)) {
        const data = pattern(total, seed + round);
        const [, read] = await Promise.all([
          channel.write(data, remote, { ranges }),
          channel.read(remote, { ranges }),
        ]);
        assertBytes(read, data);
        const parts = ranges.map(({ offset, length }) => memory.subarray(offset, offset + length));
        assertBytes(concat(parts), data);
      }
    };
    const talk = async (channel) => {
      const sent = Promise.all(range(messages).map((i) => channel.send(messageAt(i))));
      for (const i of range(messages)) assertBytes((await channel.receive()).data, messageAt(i));
      await sent;
    };
    const [a, b] = await rig.pair();
    await Promise.all([talk(a), access(a, b, 1), talk(b), access(b, a, 100)]);
  },

  async 'a close or an abort by either side settles the transfers that are left'(rig) {
    const memory = pattern(MiB);
    const ranges = range(200).map(() => ({ offset: 0, length: MiB }));
    const into = new Uint8Array(200 * MiB);
    for (const side of ['a', 'b']) {
      for (const end of ['close', 'abort']) {
        const pair = await exposing(rig, memory);
        const { a, b, remote } = pair;
        let ended;
        const onProgress = () => (ended ??= Promise.resolve(pair[side][end]()));
        const transfers = [a.read(remote, { ranges, into, onProgress }), a.write(memory, remote)];
        const failure = side === 'a' && end === 'abort' ? { code: 'DAT_ABORT' } : ENDED;
        await Promise.all(transfers.map((each) => assert.rejects(each, failure)));
        const outcome = end === 'close' ? 'disconnected' : 'broken';
        assert.deepEqual([await a.closed, await b.closed], [outcome, outcome], `${side}.${end}`);
        await ended;
        await assert.rejects(a.read(remote), failure);
        assert.throws(() => b.expose(memory), { code: 'DAT_INVALID_STATE' });
      }
    }
  },
};
