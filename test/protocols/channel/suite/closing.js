import assert from 'node:assert/strict';
import { once } from 'node:events';
import { PassThrough, Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { firstValueFrom, lastValueFrom, toArray } from 'rxjs';
import { pattern, range } from '../../../helpers.js';
import { assertBytes, collect, KiB, MiB, numbered, numberOf } from './rig.js';

const ENDED = { code: 'DAT_CONNECTION_EVENT_DISCONNECTED' };
const BROKEN = { code: 'DAT_CONNECTION_EVENT_BROKEN' };
const reasonsOf = (pair) => Promise.all(pair.map((channel) => channel.closed));

export default {
  async 'a break completes messages$, and fails consume'(rig) {
    const [a, b] = await rig.pair();
    const messages = lastValueFrom(b.messages$.pipe(toArray()));
    const results = lastValueFrom(a.consume(() => 0));
    a.abort();
    await assert.rejects(results, { code: 'DAT_ABORT' });
    assert.deepEqual(await messages, []);
    assert.equal(b.error.code, 'DAT_CONNECTION_EVENT_BROKEN');
  },

  async 'a close drains what was sent, from either side'(rig) {
    for (const closer of [0, 1]) {
      const pair = await rig.pair({ window: 64 * KiB });
      const from = pair[closer];
      const to = pair[1 - closer];
      const sends = range(12).map((i) => from.send(numbered(i, i % 2 ? 8 * KiB : 100 * KiB)));
      const [messages] = await Promise.all([collect(to), from.close(), from.close(), ...sends]);
      assert.deepEqual(messages.map(numberOf), range(12));
      assert.deepEqual(await reasonsOf(pair), ['disconnected', 'disconnected']);
      for (const channel of pair) {
        assert.deepEqual([channel.isOpen, channel.error], [false, undefined]);
        await assert.rejects(channel.send(pattern(1)), ENDED);
        await assert.rejects(channel.receive(), ENDED);
        await channel.close();
      }
    }
  },

  async 'both sides may close at once, with their windows full'(rig) {
    const pair = await rig.pair({ window: KiB });
    for (const channel of pair)
      for (const size of [2 * MiB, 9, 40 * KiB]) void channel.send(pattern(size));
    await Promise.all(pair.map((channel) => channel.close()));
    assert.deepEqual(await reasonsOf(pair), ['disconnected', 'disconnected']);
  },

  async 'after end, the other way stays open'(rig) {
    const [a, b] = await rig.pair();
    await a.end();
    assert.throws(() => a.trySend(pattern(1)), ENDED);
    assert.deepEqual(await collect(b), []);
    await b.send(numbered(1));
    await b.close();
    assert.deepEqual((await collect(a)).map(numberOf), [1]);
  },

  async 'a close that times out breaks the channel, and what did arrive can be read'(rig) {
    const [a, b] = await rig.pair({ window: 1 });
    await a.send(numbered(1));
    const stuck = a.send(numbered(2));
    // A receive that is too short shows that the message has arrived, and leaves it there.
    await assert.rejects(b.receive({ into: new Uint8Array(1) }), { code: 'DAT_LENGTH_ERROR' });
    await assert.rejects(a.close({ timeout: 50 }), { code: 'DAT_TIMEOUT_EXPIRED' });
    await assert.rejects(stuck, BROKEN);
    assert.deepEqual(await reasonsOf([a, b]), ['broken', 'broken']);
    assert.equal(numberOf(await b.receive()), 1);
    await assert.rejects(b.receive(), BROKEN);
  },

  async 'an abort fails all that waits on both sides, and nothing goes unhandled'(rig) {
    const [a, b] = await rig.pair({ window: 1 });
    const { bytes } = a.register(new Uint8Array(MiB));
    const waits = [a.send(bytes), a.send(bytes), a.flush(), a.receive()];
    // A receive that is too short shows that the first message has been announced.
    await assert.rejects(b.receive({ into: new Uint8Array(1) }), { code: 'DAT_LENGTH_ERROR' });
    void [a.send(bytes), a.end(), a.receive(), b.send(pattern(2 * MiB)), b.send(pattern(1))];
    a.abort();
    for (const wait of waits) await assert.rejects(wait, { code: 'DAT_ABORT' });
    assert.deepEqual(await reasonsOf([a, b]), ['broken', 'broken']);
    await assert.rejects(collect(b), BROKEN);
    await assert.rejects(b.close(), BROKEN);
  },

  async 'a handler may close or abort its own channel'(rig) {
    for (const [call, reason] of Object.entries({ close: 'disconnected', abort: 'broken' })) {
      const [a, b] = await rig.pair();
      const seen = [];
      b.consume((message) => void [seen.push(numberOf(message)), b[call]()]).subscribe({
        error: () => undefined,
      });
      for (const i of range(4)) void a.send(numbered(i, i === 2 ? MiB : 4));
      assert.deepEqual(await reasonsOf([a, b]), [reason, reason]);
      assert.deepEqual(seen, [0]);
    }
  },

  async 'closing the adapter ends its channels and its servers'(rig) {
    const other = rig.openAdapter();
    const server = await rig.listen({ adapter: other });
    const [a, b] = await Promise.all([rig.connect(server), rig.accept(server)]);
    const rest = firstValueFrom(server.channels$.pipe(toArray()));
    const waiting = b.receive();
    other.close();
    await assert.rejects(waiting, { ...BROKEN, message: /adapter was closed/ });
    assert.deepEqual([await a.closed, await rest, server.isOpen], ['broken', [], false]);
  },

  async 'stream.pipeline goes through an echo, and both channels then close'(rig) {
    const pair = await rig.pair({ window: 64 * KiB, maxMessageSize: 100 * KiB });
    const [near, far] = pair.map((channel) => channel.duplex());
    const chunks = [3, 0, 250 * KiB, 20 * KiB, 1].map((size, i) => Buffer.from(pattern(size, i)));
    const [echo] = await Promise.all([
      buffer(near),
      pipeline(Readable.from(chunks), near),
      pipeline(far, far),
    ]);
    assertBytes(echo, Buffer.concat(chunks));
    assert.deepEqual(await reasonsOf(pair), ['disconnected', 'disconnected']);
  },

  async 'a stream that is only read, in either way, closes its channel in good order'(rig) {
    const piped = async (source, sink = new PassThrough()) =>
      (await Promise.all([buffer(sink), pipeline(source, sink)]))[0];
    for (const read of [buffer, piped]) {
      const [a, b] = await rig.pair();
      const sending = pipeline(Readable.from([Buffer.from('whole')]), a.duplex());
      assert.equal(`${await read(b.duplex())}`, 'whole');
      await sending;
      assert.deepEqual(await reasonsOf([a, b]), ['disconnected', 'disconnected']);
    }
  },

  async 'a half-open stream can answer after it has read to the end'(rig) {
    const [a, b] = await rig.pair();
    const answer = buffer(a.duplex().end('question'));
    await once(b.duplex({ allowHalfOpen: true }).resume(), 'end');
    await rig.roundTrip();
    b.duplex().end('answer');
    assert.equal(`${await answer}`, 'answer');
    assert.deepEqual(await reasonsOf([a, b]), ['disconnected', 'disconnected']);
  },

  async 'a stream that is cut short is an error to its reader, never an end'(rig) {
    const [a, b] = await rig.pair();
    a.duplex().write('half');
    await once(b.duplex(), 'readable');
    a.duplex().destroy();
    await assert.rejects(buffer(b.duplex()), BROKEN);
  },
};
