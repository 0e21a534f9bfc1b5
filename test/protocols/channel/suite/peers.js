/** What a peer does, or sets, ends at most its own channel. An error that escapes fails the run. */
import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import { lastValueFrom, of, retry } from 'rxjs';
import { handlingPeerErrors } from '../../../../dist/runtime/streams.js';
import { failureOf, pattern, range, until } from '../../../helpers.js';
import { assertBytes, collect, KiB, MiB, numbered, numberOf } from './rig.js';

const WELCOME = Buffer.from('welcome');
const ignore = () => undefined;

/** Runs an action as a subscriber to one of our streams does. */
const inSubscriber = (action) =>
  of(0)
    .pipe(handlingPeerErrors)
    .subscribe(async () => await action());

/** Ways for a server to greet, none of which handles a failure. */
const GREETINGS = {
  dropped: (channel) => void channel.send(WELCOME),
  chained: (channel) => void channel.send(WELCOME).then(ignore).finally(ignore),
  awaited: async (channel) => await channel.send(WELCOME),
  tried: (channel) => channel.trySend(WELCOME),
  closed: (channel) => void [channel.send(WELCOME), channel.close()],
};

/** Ways to be told that the peer has closed. */
const NOTICES = {
  closed: (channel) => channel.closed,
  isOpen: (channel) => assert.equal(channel.isOpen, false),
  receive: (channel) => failureOf(channel.receive()),
  send: (channel) => failureOf(channel.send([])),
  flush: (channel) => channel.flush(),
  iteration: collect,
  completion: (channel) => lastValueFrom(channel.messages$, { defaultValue: 0 }),
};

/** Lets the channel see its peer's close, without telling the application. */
async function closeUnnoticed(rig, peer) {
  const open = rig.adapter.resources().endpoint;
  await peer.close();
  await until(() => rig.adapter.resources().endpoint <= open - 2);
}

export default {
  async "a send over the peer's limit breaks the channel, unless it is handled"(rig) {
    for (const [name, greet] of Object.entries(GREETINGS)) {
      const server = await rig.listen();
      server.channels$.subscribe(greet);
      const [, channel] = await Promise.all([
        rig.connect(server, { maxMessageSize: 1 }),
        rig.accept(server),
      ]);
      assert.equal(await channel.closed, 'broken', name);
      assert.equal(channel.error.code, 'DAT_LENGTH_ERROR', name);
    }
    const [a, b] = await rig.pair({ maxMessageSize: 1 }, {});
    await assert.rejects(b.send(WELCOME), { code: 'DAT_LENGTH_ERROR' });
    assert.throws(() => b.trySend(WELCOME), { code: 'DAT_LENGTH_ERROR' });
    await Promise.all([b.send(Uint8Array.of(1)), a.receive()]);
    await b.close();
  },

  async 'a loop of sends while isOpen ends when either side closes'(rig) {
    for (const side of [0, 1]) {
      const pair = await rig.pair({ window: 1 });
      const loop = (async () => {
        let failures = 0;
        while (pair[0].isOpen && failures < 9) await pair[0].send(WELCOME).catch(() => failures++);
        return failures;
      })();
      await pair[side].close();
      assert.ok((await loop) <= 2);
    }
  },

  async 'a message that does not fit breaks the channel, unless that is handled'(rig) {
    for (const use of [
      (b) => b.consume(ignore, { headSize: 8, into: ignore }).subscribe(),
      (b) => inSubscriber(() => b.receive({ into: new Uint8Array(2) })),
    ]) {
      const [a, b] = await rig.pair();
      use(b);
      await a.send(WELCOME);
      assert.equal(await b.closed, 'broken');
      assert.equal(b.error.code, 'DAT_LENGTH_ERROR');
    }
  },

  async 'memory for a channel that its peer has closed is refused, with no escaping error'(rig) {
    const [a, b] = await rig.pair();
    await Promise.all([a.close(), b.closed]);
    for (const take of [() => b.allocate(8), () => b.register(new Uint8Array(8))]) {
      assert.throws(take, { code: 'DAT_INVALID_STATE' });
      inSubscriber(take);
    }
    await rig.roundTrip();
  },

  async "a write to a duplex after the peer's end breaks only the channel"(rig) {
    const [a, b] = await rig.pair({ window: 1 });
    const stream = b.duplex().resume();
    for (let i = 0; i < 3; i++) stream.write(WELCOME);
    await a.end();
    await until(() => stream.writableEnded);
    stream.write(WELCOME);
    assert.equal(await b.closed, 'broken');
  },

  async "a duplex cuts a write to the peer's limit a part at a time"(rig) {
    const [a, b] = await rig.pair({ maxMessageSize: 1, window: 4 * KiB }, {});
    const bytes = pattern(3000);
    b.duplex().end(bytes);
    assert.ok(b.bufferedAmount <= 1024);
    assertBytes(Buffer.concat((await collect(a)).map(({ data }) => data)), bytes);
  },

  async 'retrying a consumer of a broken channel leaves the event loop running'(rig) {
    const [a, b] = await rig.pair();
    a.abort();
    await b.closed;
    let gaveUp = false;
    const retries = b
      .consume(ignore)
      .pipe(retry(100_000))
      .subscribe({ error: () => (gaveUp = true) });
    await turn();
    retries.unsubscribe();
    assert.equal(gaveUp, false);
  },

  async 'a timeout that nobody handles breaks the channel'(rig) {
    const timeout = { timeout: 1 };
    for (const wait of [
      (channel) => channel.send(WELCOME, timeout),
      (channel) => channel.receive(timeout),
      (channel) => [channel.send(WELCOME), channel.flush(timeout)],
    ]) {
      const [, channel] = await rig.pair({ window: 1 });
      await channel.send([]);
      void wait(channel);
      assert.equal(await channel.closed, 'broken');
      assert.equal(channel.error.code, 'DAT_TIMEOUT_EXPIRED');
    }
  },

  async 'a break does not escape from a consumer or a stream that has no error handler'(rig) {
    for (const use of [(b) => b.consume(ignore).subscribe(), (b) => b.duplex().resume()]) {
      const [a, b] = await rig.pair();
      use(b);
      a.abort();
      assert.equal(await b.closed, 'broken');
      await rig.roundTrip();
    }
  },

  async 'trySend returns false until the application has been told of the close'(rig) {
    for (const [name, tell] of Object.entries(NOTICES)) {
      const [a, b] = await rig.pair();
      await closeUnnoticed(rig, a);
      assert.equal(b.trySend(WELCOME), false, name);
      await tell(b);
      assert.throws(() => b.trySend(WELCOME), { code: 'DAT_CONNECTION_EVENT_DISCONNECTED' }, name);
    }
  },

  async 'an end that no handler hears does not make trySend throw'(rig) {
    const [a, b] = await rig.pair();
    const results = [];
    b.messages$.subscribe(({ data }) => results.push(b.trySend(data)));
    for (let i = 0; i < 3; i++) void a.send(WELCOME);
    await closeUnnoticed(rig, a);
    assert.deepEqual([results.length, b.trySend(WELCOME)], [3, false]);
  },

  async 'maxBufferedAmount breaks the channel to a peer that does not read'(rig) {
    for (const length of [0, 4 * KiB, 64 * KiB]) {
      const [, channel] = await rig.pair({ window: KiB }, { maxBufferedAmount: 256 * KiB });
      let count = 0;
      for (; channel.isOpen; count++) void channel.send(new Uint8Array(length));
      assert.equal(channel.error.code, 'DAT_INSUFFICIENT_RESOURCES');
      const room = Math.floor((256 * KiB) / (length + 64));
      assert.ok(count > room && count <= room + 17, `${count} sends of ${length} bytes`);
    }
  },

  async 'maxBufferedAmount never stops a sender that awaits'(rig) {
    const [a, b] = await rig.pair({ window: KiB, maxBufferedAmount: 0 });
    const received = collect(b);
    for (const i of range(12)) await a.send(numbered(i, i % 4 === 0 ? 2 * MiB : KiB));
    await a.end();
    assert.deepEqual((await received).map(numberOf), range(12));
  },

  async '`await using` throws only for a loss that the application has not been told of'(rig) {
    const dispose = async (before) => {
      const [a, b] = await rig.pair({ window: 1 });
      const open = rig.adapter.resources().endpoint;
      const after = await before(a);
      b.abort();
      await until(() => rig.adapter.resources().endpoint <= open - 2);
      await after?.();
      return a[Symbol.asyncDispose]().then(
        () => 'left',
        ({ code }) => code,
      );
    };
    const lose = (a) => void [a.send([]), a.send([])];
    assert.equal(await dispose(ignore), 'left');
    assert.equal(await dispose(lose), 'DAT_CONNECTION_EVENT_BROKEN');
    assert.equal(await dispose((a) => (lose(a), () => failureOf(a.receive()))), 'left');
    assert.equal(await dispose((a) => (lose(a), () => a.closed)), 'left');
    assert.equal(await dispose((a) => (lose(a), () => assert.ok(a.error))), 'left');
    assert.equal(await dispose((a) => (lose(a), void a.send([]).catch(ignore))), 'left');

    /** A send times out after its announcement, and a message that is queued behind it is lost. */
    const loseBehindTimeout = async (a) => {
      const error = await failureOf(a.send(a.register(pattern(MiB)).bytes, { timeout: 1 }));
      lose(a);
      return error;
    };
    const unread = async (a) => void (await loseBehindTimeout(a));
    const read = (a) => loseBehindTimeout(a).then((error) => () => failureOf(error.completion));
    assert.equal(await dispose(unread), 'DAT_CONNECTION_EVENT_BROKEN');
    assert.equal(await dispose(read), 'left');
  },
};
