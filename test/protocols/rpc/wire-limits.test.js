/** Each row of the limits in docs/rpc.md, at its edge and past it, at the sender and at the receiver. */
import test from 'ava';
import { lastValueFrom, NEVER, Subject } from 'rxjs';
import { connectPool, expose } from 'udapl/rpc';
import { failureOf, pattern, range, until } from '../../helpers.js';
import { fullMatrix, quickOrFull } from '../../matrix.js';
import {
  Bench,
  chunks,
  CLIENT_HELLO,
  control,
  encoded,
  Flag,
  frame,
  grant,
  handleList,
  hello,
  KiB,
  Kind,
  largeArray,
  MiB,
  offer,
  outline,
  release,
  SERVER_HELLO,
  u32,
} from './raw-peer.js';

function check(title, body) {
  for (const link of quickOrFull(['tcp'], ['shm', 'tcp'])) {
    test.serial(`${link}: ${title}`, (t) => body(t, new Bench(t, link)));
  }
}

const BROKEN = { code: 'DAT_CONNECTION_EVENT_BROKEN' };
const INVALID = { code: 'DAT_INVALID_PARAMETER' };
const TOO_LONG = { code: 'DAT_LENGTH_ERROR' };
const TOO_MANY = { code: 'DAT_INSUFFICIENT_RESOURCES' };
const FULL = { code: 'DAT_QUEUE_FULL' };

/** Values that take `size` bytes, in the encoding and outside it. */
const text = (size) => 'x'.repeat(size - 7);
const array = (size) => new Uint8Array(size - 8);
const largeCall = (peer, id, method, ...lengths) =>
  peer.call(id, method, { flags: Flag.large, body: u32(...lengths) });

/** Sends an encoding in its frame if it fits, and otherwise as a large value. */
const sendValue = (peer, body, make) =>
  body.length <= 16 * KiB
    ? peer.send(make({ body }))
    : peer.sendLarge(make({ flags: Flag.large, body: u32(body.length, body.length) }), body);

for (const [make, limit] of [
  [text, 1000],
  [text, 100_000],
  [array, 100_000],
]) {
  check(
    `a sender keeps ${make.name} within the lower maxMessageSize of ${limit}`,
    async (t, bench) => {
      const lower = { maxMessageSize: limit };
      for (const [serverOptions, clientOptions] of [[lower], [{}, lower]]) {
        await bench.serve(serverOptions, { make });
        const client = await bench.connect(clientOptions);
        await t.throwsAsync(client.call('hang', make(limit + 1)), TOO_LONG);
        await t.throwsAsync(client.call('make', limit + 1), TOO_LONG);
        await t.throwsAsync(client.stream('make', limit + 1).next(), TOO_LONG);
        t.is((await client.call('echo', make(limit))).length, make(limit).length);
      }
      t.deepEqual(bench.hung, []);
    },
  );
}

for (const limit of [1000, 100_000]) {
  check(`a receiver drops a peer that passes its maxMessageSize of ${limit}`, async (t, bench) => {
    const past =
      limit < 16 * KiB
        ? { value: text(limit + 1) }
        : { flags: Flag.large, body: u32(8, limit + 1) };
    await bench.serve({ maxMessageSize: limit }, { lengthOf: ({ length }) => length });
    const raw = await bench.rawClient();
    await sendValue(raw, encoded(text(limit)), (fields) => raw.call(1, 'lengthOf', fields));
    t.is((await raw.expect('result', 1)).value, limit - 7);
    await raw.send(raw.call(1, 'lengthOf', past));
    await t.throwsAsync(raw.next(), { name: 'DatError' });

    const { client, peer } = await bench.rawServer({ client: { maxMessageSize: limit } });
    const answers = [client.call('first'), client.call('first')];
    const [first, second] = await peer.sync();
    await sendValue(peer, encoded(text(limit)), (rest) =>
      frame(Kind.result, { id: first.id, ...rest }),
    );
    t.is(await answers[0], text(limit));
    await peer.send(frame(Kind.result, { id: second.id, ...past }));
    await t.throwsAsync(answers[1], BROKEN);
  });
}

check('a value may be offered at 2 GiB, and at no more', async (t, bench) => {
  const maxMessageSize = 2 ** 31;
  await t.throwsAsync(bench.serve({ maxMessageSize: maxMessageSize + 1 }), INVALID);
  await bench.serve({ maxMessageSize });
  await t.throwsAsync(bench.connect({ maxMessageSize: maxMessageSize + 1 }), INVALID);
  const raw = await bench.rawClient();
  await raw.send(largeCall(raw, 1, 'hang', 8, maxMessageSize));
  await raw.expect('fetch', 1);
  await raw.send(largeCall(raw, 2, 'hang', 8, maxMessageSize + 1));
  await t.throwsAsync(raw.sync(), { name: 'DatError' });

  const { client, peer } = await bench.rawServer({ client: { maxMessageSize } });
  // Nothing touches these pages.
  const bytes = array(maxMessageSize + 1);
  await t.throwsAsync(client.call('first', bytes), TOO_LONG);
  void client.call('first', bytes.subarray(1));
  t.deepEqual((await peer.expect('call')).body, u32(8, maxMessageSize));
});

check('an encoding may take 64 MiB', async (t, bench) => {
  await bench.serve({}, { text });
  const client = await bench.connect();
  await t.throwsAsync(client.call('echo', text(64 * MiB + 1)), TOO_LONG);
  await t.throwsAsync(client.call('text', 64 * MiB + 1), TOO_LONG);
  t.true((await client.call('echo', text(64 * MiB))) === text(64 * MiB));

  const raw = await bench.rawClient();
  await raw.send(largeCall(raw, 1, 'echo', 64 * MiB + 1, 64 * MiB + 1));
  t.deepEqual(await raw.rest(), []);
  const other = await bench.rawServer();
  const answer = other.client.call('first');
  await other.peer.send(offer(Kind.result, (await other.peer.next()).id, 64 * MiB + 1));
  await t.throwsAsync(answer, BROKEN);
});

const SHAPES = {
  'levels of nesting': {
    limit: 1000,
    make: (levels) => range(levels).reduce((inner) => [inner], 0),
    measure: (value) => JSON.stringify(value).indexOf('0'),
  },
  objects: {
    limit: 2 ** 20,
    make: (objects) => Array.from({ length: objects - 1 }, () => ({ a: 0 })),
    measure: ({ length }) => length + 1,
  },
};

for (const [name, { limit, make, measure }] of Object.entries(SHAPES)) {
  check(`a value may have ${limit} ${name}, and one with more fails alone`, async (t, bench) => {
    const past = make(limit + 1);
    await bench.serve({}, { past: () => past });
    const client = await bench.connect();
    const refusal = { ...INVALID, message: new RegExp(`more than ${limit} ${name}`) };
    await t.throwsAsync(client.call('echo', past), refusal);
    await t.throwsAsync(client.call('past'), refusal);
    t.is(measure(await client.call('echo', make(limit))), limit);

    const body = encoded(past);
    const raw = await bench.rawClient();
    await sendValue(raw, body, (fields) => raw.call(1, 'echo', fields));
    t.is((await raw.expect('error', 1)).value.code, 'DAT_DTO_ERR_BAD_RESPONSE');
    t.deepEqual(await raw.sync(), []);
    const other = await bench.rawServer();
    const answer = other.client.call('first');
    const { id } = await other.peer.expect('call');
    await sendValue(other.peer, body, (fields) => frame(Kind.result, { id, ...fields }));
    await t.throwsAsync(answer, { code: 'DAT_DTO_ERR_BAD_RESPONSE' });
    await other.peer.sync();
  });
}

check('a resizable buffer is refused on both sides, but a view of one is not', async (t, bench) => {
  const buffer = new ArrayBuffer(1, { maxByteLength: 2 });
  await bench.serve();
  const client = await bench.connect();
  await t.throwsAsync(client.call('echo', buffer), { ...INVALID, message: /a resizable buffer/ });
  t.deepEqual(await client.call('echo', new Uint8Array(buffer)), Uint8Array.of(0));
  const raw = await bench.rawClient();
  await raw.send(raw.call(1, 'echo', { value: buffer }));
  t.is((await raw.expect('error', 1)).value.code, 'DAT_DTO_ERR_BAD_RESPONSE');
});

check("each side cuts an error's message and stack", async (t, bench) => {
  const wide = (length) => '€'.repeat(length);
  const record = (extra) => ({ message: wide(3500 + extra), stack: wide(4000 + extra) });
  const longest = (extra) =>
    bench.service.fail({ ...record(extra), name: wide(9999), code: wide(9999) });
  await bench.serve({ sendStacks: true }, { longest });
  const raw = await bench.rawClient();
  const { client, peer } = await bench.rawServer();
  for (const extra of [-1, 0, 1]) {
    await raw.send(raw.call(1, 'longest', { value: extra }));
    t.like((await raw.expect('error', 1)).value, record(Math.min(extra, 0)));
    const failure = failureOf(client.call('first'));
    await peer.send(frame(Kind.error, { id: (await peer.next()).id, value: record(extra) }));
    t.like(await failure, record(Math.min(extra, 0)));
  }
});

check('a client may have 32,768 calls and as many streams open', async (t, bench) => {
  const most = 32_768;
  await t.throwsAsync(bench.serve({ concurrency: most + 1 }), INVALID);
  await t.throwsAsync(bench.serve({ maxStreams: most + 1 }), INVALID);
  const finishers = [];
  const wait = (input) => new Promise((resolve) => finishers.push(() => resolve(input)));
  await bench.serve({ concurrency: most, maxStreams: most }, { wait });
  const client = await bench.connect();
  const calls = range(most + 1).map((i) => client.call('wait', i));
  const streams = range(most).map((i) => lastValueFrom(client.stream$('wait', -i)));
  await until(() => finishers.length >= 2 * most);
  await t.throwsAsync(client.stream('wait').next(), TOO_MANY);
  t.is(finishers.length, 2 * most);
  for (const finish of finishers.splice(0)) finish();
  await until(() => finishers.length === 1);
  finishers[0]();
  t.true((await Promise.all(calls)).every((value, i) => value === i));
  t.true((await Promise.all(streams)).every((value, i) => value === -i));
});

check('a client keeps within the concurrency and maxStreams of the hello', async (t, bench) => {
  const { client, peer } = await bench.rawServer({ greeting: { concurrency: 2, maxStreams: 1 } });
  for (const number of range(3)) void client.call('first', number);
  void client.stream('second', 'stream').next();
  await t.throwsAsync(client.call('second', NEVER), TOO_MANY);
  const calls = await peer.sync();
  t.deepEqual(
    calls.map(({ value }) => value),
    [0, 1, 'stream'],
  );
  await peer.send(frame(Kind.result, { id: calls[1].id, value: 0 }));
  t.is((await peer.expect('call')).value, 2);
});

check('a server drops a client that passes its concurrency or maxStreams', async (t, bench) => {
  await bench.serve({ concurrency: 2, maxStreams: 3 });
  for (const flags of [0, Flag.items, Flag.input]) {
    const peer = await bench.rawClient();
    await peer.sendAll(
      range(5).map((id) => peer.call(id, 'hang', { flags: id < 2 ? 0 : Flag.items })),
    );
    t.deepEqual(await peer.sync(), []);
    await peer.send(peer.call(5, 'hang', { flags }));
    await peer.rest();
    const reasons = bench.hung.splice(0).map(({ signal }) => signal.reason.message);
    t.is(reasons.filter((reason) => /more calls than it may/.test(reason)).length, 5);
  }
});

check('a window may be 65,535 items', async (t, bench) => {
  const most = 65_535;
  const { client, peer } = await bench.rawServer();
  await t.throwsAsync(client.stream('first', 0, { window: most + 1 }).next(), INVALID);
  const stream = client.stream('first', NEVER, { window: most });
  const first = stream.next();
  const { id, argument } = await peer.expect('call');
  t.is(argument >>> 16, most);
  const item = frame(Kind.item, { id, value: 1 });
  await peer.send(control('credit', id, most));
  await peer.sendAll(new Array(most).fill(item));
  t.deepEqual([await peer.sync(), (await first).value], [[], 1]);
  const failure = failureOf(client.call('first'));
  await peer.send(item);
  t.regex((await failure).message, /no credit/);

  const other = await bench.rawServer();
  const answer = other.client.call('first', NEVER);
  await other.peer.send(control('credit', (await other.peer.next()).id, most + 1));
  await t.throwsAsync(answer, BROKEN);

  await bench.serve();
  for (const method of ['hot', 'hang']) {
    const raw = await bench.rawClient();
    await raw.send(
      raw.call(1, method, { flags: Flag.items, window: most - 1 }),
      control('credit', 1, 1),
    );
    t.deepEqual(await raw.sync(), []);
    await raw.send(control('credit', 1, 1));
    await t.throwsAsync(raw.sync(), { name: 'DatError' });
  }
});

/** Fills a buffer with `length` items, and sees that only the next overflows it. */
function fill(t, subject, length, value) {
  for (let i = 0; i < length; i++) subject.next(value);
  t.true(subject.observed);
  subject.next(0);
  t.false(subject.observed);
}

// The bytes of a buffer include each item's header.
for (const [name, options, length, value] of [
  ['1024 items by default', {}, 1024, 0],
  ['`buffer` items, whatever their large arrays', { buffer: 40 }, 40, new Uint8Array(MiB)],
  ['16 MiB', {}, 16, text(MiB - 8)],
]) {
  check(`a server buffers ${name} of an Observable`, async (t, bench) => {
    await bench.serve(options);
    const peer = await bench.rawClient();
    await peer.send(peer.call(1, 'hot', { flags: Flag.items }));
    await peer.sync();
    fill(t, bench.hot$, length, value);
    t.like((await peer.expect('error', 1)).value, FULL);
  });
}

for (const [name, length, value] of [
  ['1,048,576 items', 2 ** 20, 0],
  ['256 MiB', 256, text(MiB - 8)],
]) {
  check(`a client buffers ${name} of an input`, async (t, bench) => {
    const { client, peer } = await bench.rawServer();
    const input$ = new Subject();
    const answer = client.call('first', input$);
    const { id } = await peer.expect('call');
    fill(t, input$, length, value);
    await t.throwsAsync(answer, FULL);
    await peer.expect('cancel', id);
  });

  if (!fullMatrix) continue;
  check(`a pool buffers ${name} of a map's source`, async (t, bench) => {
    const { port } = await bench.serve();
    const pool = await connectPool([{ port }], { adapter: bench.adapter });
    const items$ = new Subject();
    const last = lastValueFrom(pool.map$('echo', items$, { concurrency: 1 }));
    items$.next('in flight');
    fill(t, items$, length, value);
    await t.throwsAsync(last, FULL);
    await pool.close();
  });
}

/** Two of these values are one byte short of 16 MiB, or exactly that. */
const HALVES = [
  [[8 * MiB, 8 * MiB - 1, 20_000], 'under'],
  [[8 * MiB, 8 * MiB], 'at'],
];
const partsOf = (size) => [largeArray(size - 8), array(size)];

for (const [sizes, edge] of HALVES) {
  const sendItems = async (peer, id) => {
    for (const size of sizes) await peer.sendLarge(offer(Kind.item, id, 8, size), ...partsOf(size));
    await peer.send(offer(Kind.item, id, 8, 20_000));
    return outline(await peer.sync());
  };

  check(
    `a stream fetches ${sizes.length} large items if two are ${edge} 16 MiB`,
    async (t, bench) => {
      await bench.serve();
      const raw = await bench.rawClient();
      await raw.send(raw.call(1, 'hang', { flags: Flag.input }));
      await raw.expect('credit', 1);
      t.deepEqual(await sendItems(raw, 1), []);
      await raw.sendAll(chunks(1, largeArray(19_992)));
      await raw.rest();
      t.regex(bench.hung[0].signal.reason.message, /not asked for/);

      const { client, peer } = await bench.rawServer();
      const stream = client.stream('first');
      const first = stream.next();
      const { id } = await peer.expect('call');
      await peer.send(frame(Kind.item, { id, value: 0 }));
      await first;
      t.deepEqual(await sendItems(peer, id), []);
      t.is((await stream.next()).value.length, sizes[0] - 8);
      t.is((await peer.expect('fetch')).id, id);
    },
  );

  check(
    `a server fetches ${sizes.length} waiting inputs if two are ${edge} 16 MiB`,
    async (t, bench) => {
      await bench.serve({ concurrency: 4 });
      const [holder, peer] = [await bench.rawClient(), await bench.rawClient()];
      await holder.sendAll(range(4).map((id) => holder.call(id, 'hang')));
      await holder.sync();
      for (const [id, size] of sizes.entries()) {
        await peer.sendLarge(largeCall(peer, id, 'hang', 8, size), ...partsOf(size));
      }
      await peer.send(largeCall(peer, 9, 'hang', 8, 20_000));
      t.deepEqual(await peer.sync(), []);
      await holder.send(control('cancel', 0));
      await peer.expect('fetch', 9);
      t.is(bench.hung[4].input.length, sizes[0] - 8);
    },
  );
}

for (const [options, limit] of [
  [{ maxBufferedAmount: MiB }, MiB],
  [{ concurrency: 100, maxStreams: 28 }, 16 * MiB + 128 * 16 * KiB],
]) {
  check(`a server holds ${limit} bytes for a client that does not read`, async (t, bench) => {
    let answered = 0;
    await bench.serve(options, { answer: () => (answered++, text(16 * KiB - 8 - 256)) });
    const peer = await bench.rawClient({ window: 1 });
    await peer.send(peer.call(1, 'hang'));
    const calls = (length) => range(length).map(() => peer.call(2, 'answer'));
    const fitting = limit / (16 * KiB);
    await peer.sendAll(calls(fitting));
    await until(() => answered === fitting);
    t.false(bench.hung[0].signal.aborted);
    // The peer's window takes one more.
    await peer.sendAll(calls(2));
    await until(() => bench.hung[0].signal.aborted);
    t.like(bench.hung[0].signal.reason, BROKEN);
    t.is(await (await bench.connect()).call('echo', 1), 1);
  });
}

check('a client drops a server that asks for answers and does not read them', async (t, bench) => {
  const { client, peer } = await bench.rawServer({
    window: 1,
    client: { maxBufferedAmount: 27_200 },
  });
  let error;
  client.call('first').catch((failure) => (error = failure));
  const round = [grant(1), frame(Kind.item, { id: 9, value: 0 })];
  // Each frame counts at most 16 and 256 bytes. The Call and the marker of `sync` make 100.
  await peer.sendAll(range(98).flatMap(() => round));
  t.is((await peer.sync()).length, 1 + 98);
  await peer.sendAll(range(110).flatMap(() => round));
  await until(() => error);
  t.like(error, BROKEN);
});

check('a client queues its calls while its server does not read', async (t, bench) => {
  const greeting = { concurrency: 32_768 };
  const { client, peer } = await bench.rawServer({ window: 1, greeting });
  const value = text(16 * KiB);
  for (let i = 0; i < 1100; i++) void client.call('first', value);
  for (let i = 0; i < 1100; i++) await peer.expect('call');
  t.true(client.isConnected);
});

const MAX_HANDLES = 16_384;
const memory = pattern(8);
const handles = (length) => range(length).map(() => expose(memory));

check('a sender lets its peer hold 16,384 handles', async (t, bench) => {
  await bench.serve({}, { handles });
  const raw = await bench.rawClient();
  await raw.send(raw.call(1, 'handles', { value: MAX_HANDLES + 1 }));
  t.like((await raw.expect('error', 1)).value, TOO_MANY);
  await raw.send(
    raw.call(1, 'handles', { value: MAX_HANDLES }),
    raw.call(2, 'handles', { value: 1 }),
  );
  const frames = await raw.sync();
  t.deepEqual(outline(frames.slice(MAX_HANDLES - 1)), ['grant 0', 'result 1', 'error 2']);
  t.like(frames.at(-1).value, TOO_MANY);
  await raw.send(release(frames[0].argument, 1));
  await raw.send(raw.call(2, 'handles', { value: 2 }), raw.call(3, 'handles', { value: 1 }));
  t.deepEqual(outline(await raw.sync()), ['error 2', 'grant 0', 'result 3']);

  const client = await bench.connect();
  await t.throwsAsync(client.call('hang', handles(MAX_HANDLES + 1)), TOO_MANY);
  void client.call('hang', handles(MAX_HANDLES));
  await until(() => bench.hung.length === 1);
  await t.throwsAsync(client.call('hang', handles(1)), TOO_MANY);
  t.deepEqual(await bench.hung[0].input.at(-1).read(), memory);
});

check('a receiver drops a peer that grants too many handles', async (t, bench) => {
  const grants = (first, length) => range(length).map((index) => grant(first + index));
  const body = handleList(MAX_HANDLES);
  await bench.serve();
  const raw = await bench.rawClient();
  // It allows twice the limit, for handles whose owner has stopped waiting for their Release.
  for (const id of range(2)) {
    await raw.sendAll(grants(id * MAX_HANDLES, MAX_HANDLES));
    await sendValue(raw, body, (fields) => raw.call(id, 'hang', fields));
  }
  await raw.send(grant(2 * MAX_HANDLES));
  await raw.rest();
  t.deepEqual(
    bench.hung.map(({ input }) => input.length),
    [MAX_HANDLES, MAX_HANDLES],
  );
  t.regex(bench.hung[0].signal.reason.message, /too many handles/);

  const { client, peer } = await bench.rawServer();
  const answers = [client.call('first'), client.call('first')];
  const [{ id }] = await peer.sync();
  await peer.sendAll(grants(0, MAX_HANDLES));
  await sendValue(peer, body, (fields) => frame(Kind.result, { id, ...fields }));
  t.is((await answers[0]).length, MAX_HANDLES);
  await peer.sendAll(new Array(MAX_HANDLES + 1).fill(grant(0, { flags: 0 })));
  await t.throwsAsync(answers[1], { ...BROKEN, message: /too many handles/ });
});

check("a service's names may fill a hello", async (t, bench) => {
  const named = (length) => ({ ['n'.repeat(length)]: () => length });
  await bench.serve({}, named(10_000));
  const { hello: first } = await bench.rawClient({ greeting: CLIENT_HELLO });
  const longest = 10_000 + 16 * KiB - first.body.length;
  t.true(longest > 16_000);
  await t.throwsAsync(bench.serve({}, named(longest + 1)), INVALID);
  await bench.serve({}, named(longest));
  t.is(await (await bench.connect()).call('n'.repeat(longest)), longest);

  const methods = ['n'.repeat(16 * KiB)];
  const { port, accept } = await bench.rawListener(hello({ ...SERVER_HELLO, methods }));
  const [{ code }] = await Promise.all([failureOf(bench.connect({}, port)), accept()]);
  t.is(code, 'DAT_CONNECTION_EVENT_PEER_REJECTED');
});
