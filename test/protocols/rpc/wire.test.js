/** A raw peer keeps to the wire format of docs/rpc.md, and then breaks each of its rules. */
import { isDeepStrictEqual } from 'node:util';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import test from 'ava';
import { lastValueFrom, of, toArray } from 'rxjs';
import { RemoteSegment } from 'udapl/channel';
import { connectPool, expose } from 'udapl/rpc';
import { failureOf, pattern, range, until } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';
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
  MAGIC,
  MiB,
  offer,
  outline,
  release,
  SERVER_HELLO,
  u32,
} from './raw-peer.js';

setFlagsFromString('--expose-gc');
const gc = runInNewContext('gc');

function check(title, body) {
  for (const link of quickOrFull(['shm'], ['shm', 'tcp'])) {
    test.serial(`${link}: ${title}`, (t) => body(t, new Bench(t, link)));
  }
}

const BROKEN = 'DAT_CONNECTION_EVENT_BROKEN';
const BAD_VALUE = 'DAT_DTO_ERR_BAD_RESPONSE';
const item = (id, value) => frame(Kind.item, { id, value });
const result = (id, value) => frame(Kind.result, { id, value });
const largeCall = (peer, id, method, encodingLength, size = encodingLength) =>
  peer.call(id, method, { flags: Flag.large, body: u32(encodingLength, size) });
const valuesOf = (frames) => frames.map(({ value }) => value);
const segmentOf = ({ body }) =>
  RemoteSegment.from({
    address: body.readBigUInt64LE(0),
    length: Number(body.readBigUInt64LE(8)),
    key: body.readUInt32LE(16),
  });

check('a server says hello, and answers with a Result or an Error', async (t, bench) => {
  await bench.serve({ concurrency: 3, maxStreams: 5, maxMessageSize: 777 });
  const peer = await bench.rawClient({ greeting: { ...CLIENT_HELLO, fromALaterRelease: 1 } });
  t.like(peer.hello, { flags: 1, argument: MAGIC });
  const methods = Object.keys(bench.service);
  t.deepEqual(peer.greeting, { methods, concurrency: 3, maxStreams: 5, maxMessageSize: 777 });

  await peer.send(Buffer.of(2, 0, 0x34, 0x12, 0, 0, 0, 0, 1, 0x82, 0x68, 0x69));
  t.deepEqual(
    [...(await peer.channel.receive()).data],
    [3, 0, 0x34, 0x12, 0, 0, 0, 0, 1, 0x82, 0x68, 0x69],
  );
  await peer.send(peer.call(0x1234, 'fail', { value: { message: 'no', code: 7, secret: 1 } }));
  const { value } = await peer.expect('error', 0x1234);
  t.deepEqual(value, { name: 'RangeError', message: 'no', code: 7, stack: undefined });
});

check('a server sends one item for each credit, and then an End', async (t, bench) => {
  await bench.serve();
  const peer = await bench.rawClient();
  await peer.send(peer.call(1, 'count', { flags: Flag.items, window: 2, value: 4 }));
  t.deepEqual(valuesOf([await peer.next(), await peer.next()]), [0, 1]);
  t.deepEqual(await peer.sync(), []);
  await peer.send(control('credit', 1, 3));
  t.deepEqual(valuesOf([await peer.next(), await peer.next()]), [2, 3]);
  await peer.expect('end', 1);
});

check('credit counts although the handler has not returned its stream yet', async (t, bench) => {
  let open;
  await bench.serve({}, { gated: () => new Promise((resolve) => (open = resolve)) });
  const peer = await bench.rawClient();
  await peer.send(peer.call(1, 'gated', { flags: Flag.items, window: 1 }), control('credit', 1, 1));
  await peer.sync();
  open(of('a', 'b', 'c'));
  t.deepEqual(valuesOf(await peer.sync()), ['a', 'b']);
});

check("a Call's flags choose the overflow", async (t, bench) => {
  await bench.serve({ buffer: 2, overflow: 'drop-newest' });
  const peer = await bench.rawClient();
  await peer.sendAll(range(4).map((id) => peer.call(id, 'hot', { flags: Flag.items | (id << 3) })));
  await peer.sync();
  for (const number of range(5)) bench.hot$.next(number);
  t.is((await peer.expect('error', 1)).value.code, 'DAT_QUEUE_FULL');
  for (const [id, expected] of [
    [0, [0, 1]],
    [2, [3, 4]],
    [3, [0, 1]],
  ]) {
    await peer.send(control('credit', id, 9));
    t.deepEqual(valuesOf(await peer.sync()), expected);
  }
});

check('a server gives credit for a streamed input', async (t, bench) => {
  await bench.serve();
  const peer = await bench.rawClient();
  await peer.send(peer.call(1, 'collect', { flags: Flag.input }));
  t.is((await peer.expect('credit', 1)).argument, 64);
  await peer.send(item(1, 'a'), item(1, undefined), control('end', 1));
  t.deepEqual((await peer.expect('result', 1)).value, ['a', undefined]);
});

check('a large value goes in chunks after a Fetch, to a server and back', async (t, bench) => {
  await bench.serve();
  const peer = await bench.rawClient();
  const array = pattern(4 * MiB + 1);
  const encoding = largeArray(array.length);
  await peer.sendLarge(largeCall(peer, 1, 'echo', 8, 8 + array.length), encoding, array);
  t.like(await peer.expect('result', 1), { flags: Flag.large, body: u32(8, 8 + array.length) });
  t.deepEqual(await peer.sync(), []);
  await peer.send(control('fetch', 1));
  const parts = [];
  for (const length of [8, 2 * MiB, 2 * MiB, 1]) {
    const { argument, bytes } = await peer.expect('chunk', 1);
    t.deepEqual([argument, bytes.length], [length, length]);
    parts.push(bytes);
  }
  t.true(Buffer.concat(parts).equals(Buffer.concat([encoding, array])));
  await peer.expect('end', 1);
});

check('a value of 16 KiB is in its frame, and one of a byte more is large', async (t, bench) => {
  await bench.serve({}, { text: (size) => 'x'.repeat(size - 7) });
  const peer = await bench.rawClient();
  await peer.send(peer.call(1, 'echo', { value: 'x'.repeat(16 * KiB - 7) }));
  t.like(await peer.expect('result', 1), { flags: 0, body: { length: 16 * KiB } });
  await peer.send(peer.call(1, 'text', { value: 16 * KiB + 1 }));
  t.like(await peer.expect('result', 1), { flags: 1, body: u32(16 * KiB + 1, 16 * KiB + 1) });
});

check('a server ends a cancelled call, and tells the handler why', async (t, bench) => {
  await bench.serve();
  const peer = await bench.rawClient();
  for (const flags of [0, Flag.timedOut]) {
    await peer.send(peer.call(1, 'hang'), frame(Kind.cancel, { id: 1, flags }));
    await peer.expect('error', 1);
  }
  const codes = bench.hung.map(({ signal }) => signal.reason.code);
  t.deepEqual(codes, ['DAT_ABORT', 'DAT_TIMEOUT_EXPIRED']);
});

check('a server grants memory, and keeps it until each Grant is released', async (t, bench) => {
  await bench.serve();
  const peer = await bench.rawClient();
  await peer.send(peer.call(1, 'handle'), peer.call(2, 'handle'));
  const frames = await peer.sync();
  t.deepEqual(outline(frames), ['grant 0', 'result 1', 'grant 0', 'result 2']);
  const [{ argument: number, flags }, { body }] = frames;
  t.deepEqual([flags, frames[2].argument, [...body]], [3, number, [1, 0xde, 0]]);

  await peer.send(release(number, 1));
  await peer.sync();
  await peer.channel.write(Uint8Array.of(200), segmentOf(frames[0]), { offset: 1 });
  t.deepEqual([...(await peer.channel.read(segmentOf(frames[0]), { length: 3 }))], [0, 200, 2]);

  const revoked = bench.handle.revoke();
  t.is((await peer.expect('revoke')).argument, number);
  await peer.send(release(number, 1), peer.call(1, 'handle'));
  await revoked;
  t.is((await peer.expect('grant')).flags, 0);
});

check('a closing server says so, and refuses a call with flag 0x20', async (t, bench) => {
  const server = await bench.serve();
  const peer = await bench.rawClient();
  await peer.send(peer.call(1, 'hang'));
  await peer.sync();
  const closed = server.close();
  await peer.expect('closing');
  await peer.send(peer.call(2, 'hang'), largeCall(peer, 3, 'hang', 20_000), control('cancel', 1));
  const errors = (await peer.rest()).map(({ name, id, flags }) => [name, id, flags]);
  t.deepEqual(errors, [
    ['error', 2, Flag.notStarted],
    ['error', 3, Flag.notStarted],
    ['error', 1, 0],
  ]);
  t.is(bench.hung.length, 1);
  await closed;
});

check('a client says hello, calls, and cancels', async (t, bench) => {
  const { client, peer } = await bench.rawServer({ client: { maxMessageSize: 999 } });
  t.like(peer.hello, { flags: 1, argument: MAGIC });
  t.deepEqual(peer.hello.value, { ...CLIENT_HELLO, maxMessageSize: 999 });

  const answer = client.call('second', 5n);
  const { id, ...call } = await peer.expect('call');
  t.like(call, { flags: 0, argument: 1, value: 5n });
  await peer.send(result(id, 'five'));
  t.is(await answer, 'five');

  const failure = failureOf(client.call('first'));
  const value = { name: 'TypeError', message: 'no', code: 'E', stack: 'there' };
  await peer.send(frame(Kind.error, { id: (await peer.expect('call')).id, value }));
  t.like(await failure, { ...value, constructor: TypeError });

  await t.throwsAsync(client.call('first', 0, { timeout: 1 }), { code: 'DAT_TIMEOUT_EXPIRED' });
  const timedOut = await peer.expect('call');
  t.is((await peer.expect('cancel', timedOut.id)).flags, Flag.timedOut);
  void client.call('first');
  t.not((await peer.expect('call')).id, timedOut.id, 'the server has not ended that call');
});

check('a client streams both ways, and sends no item before its credit', async (t, bench) => {
  const { client, peer } = await bench.rawServer();
  const options = { window: 2, overflow: 'drop-newest' };
  const items = lastValueFrom(client.stream$('second', of('a', 'b'), options).pipe(toArray()));
  const { id, flags, argument, body } = await peer.expect('call');
  t.deepEqual([flags, argument, body.length], [Flag.input | Flag.items | 0x18, 0x2_0001, 0]);
  t.deepEqual(await peer.sync(), []);
  await peer.send(control('credit', id, 1));
  t.deepEqual(valuesOf(await peer.sync()), ['a']);
  await peer.send(control('credit', id, 1));
  t.deepEqual(outline(await peer.sync()), [`item ${id}`, `end ${id}`]);
  await peer.send(item(id, 1));
  t.is((await peer.expect('credit', id)).argument, 1);
  await peer.send(item(id, 2), item(id, 3), control('end', id));
  t.deepEqual(await items, [1, 2, 3]);
});

check('a client offers a large input, and fetches a large result', async (t, bench) => {
  const { client, peer } = await bench.rawServer();
  const array = pattern(16 * KiB);
  const answer = client.call('first', array);
  const { id, flags, body } = await peer.expect('call');
  t.deepEqual([flags, body], [Flag.large, u32(8, 8 + array.length)]);
  await peer.send(control('fetch', id));
  const parts = [(await peer.next()).bytes, (await peer.next()).bytes];
  t.true(Buffer.concat(parts).equals(Buffer.concat([largeArray(array.length), array])));
  const slices = parts.flatMap((part) => [part.subarray(0, 3), part.subarray(3)]);
  await peer.sendLarge(offer(Kind.result, id, 8, 8 + array.length), ...slices);
  await peer.send(control('end', id));
  t.deepEqual(await answer, array);
});

check('a client reads granted memory, and releases it at a Revoke', async (t, bench) => {
  const { client, peer } = await bench.rawServer();
  const { address, length, key } = peer.channel.expose(pattern(9), { access: ['read'] }).remote;
  const answer = client.call('first');
  const { id } = await peer.expect('call');
  const granted = grant(7, { address, length, key });
  await peer.send(granted, granted, frame(Kind.result, { id, body: handleList(2) }));
  const [memory] = await answer;
  t.deepEqual([...(await memory.read())], range(9));
  await peer.send(control('revoke', 0, 7));
  const { argument, body } = await peer.expect('release');
  t.deepEqual([argument, body.readBigUInt64LE()], [7, 2n]);
  await t.throwsAsync(memory.read(), { code: 'DAT_INVALID_HANDLE' });
});

check('a map sends an item again, at no cost, that a closing server refused', async (t, bench) => {
  const listener = await bench.rawListener(hello(SERVER_HELLO));
  const connecting = connectPool([{ port: listener.port }], { adapter: bench.adapter });
  const [pool, first] = await Promise.all([connecting, listener.accept()]);
  const answer = lastValueFrom(pool.map$('first', ['again'], { retries: 0 }));
  const refusal = { id: (await first.expect('call')).id, flags: Flag.notStarted, value: {} };
  await first.send(control('closing'), frame(Kind.error, refusal));
  const second = await listener.accept();
  const { id, value } = await second.expect('call');
  await second.send(result(id, value));
  t.is(await answer, 'again');
  await pool.close();
});

check('either side ignores frames for an id or a handle that is not in use', async (t, bench) => {
  await bench.serve();
  const strays = [
    ...['end', 'credit', 'fetch', 'revoke'].map((name) => control(name, 9, 1)),
    ...[item(9, 1), offer(Kind.item, 9, 20_000), release(9, 1)],
    ...chunks(9, pattern(5), pattern(MiB)),
  ];
  const rawClient = await bench.rawClient();
  await rawClient.send(...strays, control('cancel', 9));
  t.deepEqual(await rawClient.sync(), []);
  const { peer } = await bench.rawServer();
  await peer.send(...strays, result(9, 1), frame(Kind.error, { id: 9, value: {} }));
  t.deepEqual(await peer.sync(), []);
});

/**
 * What either side must refuse, with a part of the reason. `start` returns a frame that offers a large
 * value for the call `id`.
 */
const VIOLATIONS = {
  'an empty message': [/frame of 0 bytes/, () => [Buffer.of()]],
  'a frame shorter than a header': [/frame of 7 bytes/, () => [Buffer.alloc(7, Kind.end)]],
  'a frame of 16,393 bytes': [/frame of 16393 bytes/, () => [Buffer.alloc(16_393, Kind.item)]],
  'a large message that is no chunk': [/frame of 1048576 bytes/, () => [pattern(MiB)]],
  'kind 0': [/kind 0/, () => [frame(0)]],
  'kind 15': [/kind 15/, () => [frame(15)]],
  'a second hello': [/kind 1$/, () => [hello(SERVER_HELLO)]],
  'a short offer': [/15 bytes, not 16/, ({ start }) => [start(20_000).subarray(0, 15)]],
  'an offer with no encoding': [/encoding of 0 bytes/, ({ start }) => [start(0, 20_000)]],
  'an encoding longer than its value': [/encoding of 9 bytes/, ({ start }) => [start(9, 8)]],
  'a value inside another': [/inside another/, ({ start, id }) => [start(20_000), item(id, 1)]],
  'an End inside a value': [/end before/, ({ start, id }) => [start(20_000), control('end', id)]],
  'an empty chunk': [/chunk of 0 bytes/, ({ id }) => [control('chunk', id, 0)]],
  'a chunk over 2 MiB': [/chunk of 2097153/, ({ id }) => [control('chunk', id, 2 * MiB + 1)]],
  'a chunk of 4 GiB': [/a chunk of/, ({ id }) => [control('chunk', id, 2 ** 32 - 1)]],
  'a chunk that spans two parts': [
    /does not fit/,
    ({ start, id }) => [start(8, 20_008), control('chunk', id, 9)],
  ],
  'a chunk shorter than it said': [
    /wrong length/,
    ({ start, id }) => [start(20_000), control('chunk', id, 9), pattern(8)],
  ],
  'a chunk longer than it said': [
    /broke/,
    ({ start, id }) => [start(20_000), control('chunk', id, 9), pattern(MiB)],
  ],
  'a short Grant': [/27 bytes, not 28/, () => [grant(1).subarray(0, 27)]],
  'a Grant of 2 ** 64 - 1 bytes': [/length/, () => [grant(1, { length: 2n ** 64n - 1n })]],
  'a Release with no count': [/8 bytes, not 16/, () => [control('release', 0, 1)]],
};

const withHandle = async (peer, grants) => {
  await peer.send(peer.call(1, 'handle'));
  return [release((await peer.expect('grant')).argument, grants)];
};
const credited = (credit) => (peer) => [
  peer.call(1, 'hot', { flags: Flag.items, window: 1 }),
  control('credit', 1, credit),
];

const CLIENT_VIOLATIONS = {
  'a Result': [/kind 3/, () => [result(1, 0)]],
  'an Error': [/kind 5/, () => [frame(Kind.error, { value: {} })]],
  'a Closing': [/kind 14/, () => [control('closing')]],
  'a method past the last': [
    /no method/,
    ({ greeting }) => [frame(Kind.call, { id: 1, argument: greeting.methods.length, value: 0 })],
  ],
  'method 65,535': [/no method/, () => [frame(Kind.call, { id: 1, argument: 0xffff, value: 0 })]],
  'an id that is in use': [/in use/, (peer) => [peer.call(1, 'hang'), peer.call(1, 'echo')]],
  'the id of a large result that it has not fetched': [
    /in use/,
    (peer) => [peer.call(1, 'bytes', { value: MiB }), peer.call(1, 'echo')],
  ],
  'an item past its credit': [
    /no credit/,
    (peer) => [peer.call(1, 'hang', { flags: Flag.input }), ...range(65).map((i) => item(1, i))],
  ],
  'a credit of 0': [/impossible credit/, credited(0)],
  'a credit of 2 ** 32 - 1': [/impossible credit/, credited(2 ** 32 - 1)],
  'a second Fetch': [
    /second fetch/,
    (peer) => [peer.call(1, 'bytes', { value: 9 * MiB }), control('fetch', 1), control('fetch', 1)],
  ],
  'a Release of more than its Grants': [/more grants/, (peer) => withHandle(peer, 2)],
  'a Release of 2 ** 64 - 1 Grants': [/more grants/, (peer) => withHandle(peer, 2n ** 64n - 1n)],
};
for (const [name, [reason, make]] of Object.entries(VIOLATIONS)) {
  CLIENT_VIOLATIONS[name] = [
    reason,
    (peer) => make({ id: 1, start: (...lengths) => largeCall(peer, 1, 'echo', ...lengths) }),
  ];
}

for (const [name, [reason, make]] of Object.entries(CLIENT_VIOLATIONS)) {
  check(`a server drops only the client that sends ${name}`, async (t, bench) => {
    await bench.serve();
    const [bystander, peer] = await Promise.all([bench.connect(), bench.rawClient()]);
    const stream = bystander.stream('count', 3, { window: 1 });
    t.is((await stream.next()).value, 0);
    await peer.send(peer.call(100, 'hang'));
    await peer.send(...(await make(peer)), peer.call(101, 'hang', { value: 'too late' }));
    await peer.rest();
    t.is(bench.hung[0].signal.reason.code, BROKEN);
    t.regex(bench.hung[0].signal.reason.message, reason);
    t.true(bench.hung.every(({ input, signal }) => signal.aborted && input !== 'too late'));
    t.false(bench.hot$.observed);
    t.deepEqual([(await stream.next()).value, (await stream.next()).value], [1, 2]);
  });
}

/** The client has a `call`, and a `stream` with a window of 1 and an input, whose reader has stopped. */
const SERVER_VIOLATIONS = {
  'a Call': [/kind 2/, () => [frame(Kind.call, { value: 0 })]],
  'a Cancel': [/kind 7/, ({ id }) => [control('cancel', id)]],
  'an End in place of a Result': [/end before/, ({ id }) => [control('end', id)]],
  'a Result in place of items': [/in place of items/, ({ stream }) => [result(stream, 1)]],
  'items past its credit': [/no credit/, ({ stream }) => range(3).map((i) => item(stream, i))],
  'a credit of 0': [/impossible credit/, ({ stream }) => [control('credit', stream, 0)]],
  'an Error that cannot be read': [/cannot be read/, ({ id }) => [frame(Kind.error, { id })]],
  'a refusal without a Closing': [
    /refusal while open/,
    ({ id }) => [frame(Kind.error, { id, flags: Flag.notStarted, value: {} })],
  ],
  ...VIOLATIONS,
};

for (const [name, [reason, make]] of Object.entries(SERVER_VIOLATIONS)) {
  check(
    `a client fails its calls, and reconnects, if its server sends ${name}`,
    async (t, bench) => {
      const { client, peer, listener } = await bench.rawServer();
      const failure = failureOf(client.call('first'));
      void client.stream('second', bench.hot$, { window: 1 }).next();
      const [{ id }, { id: stream }] = await peer.sync();
      const start = (...lengths) => offer(Kind.result, id, ...lengths);
      await peer.sendAll(make({ id, stream, start }));
      t.is((await failure).code, BROKEN);
      t.regex((await failure).message, reason);
      t.false(bench.hot$.observed);
      await peer.rest();

      const answer = client.call('first');
      const next = await listener.accept();
      await next.send(result((await next.expect('call')).id, 'again'));
      t.is(await answer, 'again');
    },
  );
}

const BAD_HELLOS = {
  'another kind of frame': frame(Kind.end, { argument: MAGIC, flags: 1 }),
  'a message of another protocol': Buffer.from('hi'),
  'the wrong magic': hello(SERVER_HELLO, { argument: MAGIC + 1 }),
  'version 2': hello(SERVER_HELLO, { flags: 2 }),
  'no value': frame(Kind.hello, { argument: MAGIC, flags: 1 }),
  'a null': hello(null),
  'fields only under __proto__': hello({ ['__proto__']: SERVER_HELLO }),
  'a name that is no string': hello({ ...SERVER_HELLO, methods: [{}] }),
  'four billion holes as names': hello({ ...SERVER_HELLO, methods: new Array(2 ** 32 - 1) }),
  'a concurrency of 32,769': hello({ ...SERVER_HELLO, concurrency: 32_769 }),
  'a maxStreams of 32,769': hello({ ...SERVER_HELLO, maxStreams: 32_769 }),
  'a maxMessageSize of NaN': hello({ ...SERVER_HELLO, maxMessageSize: NaN }),
};

for (const [name, first] of Object.entries(BAD_HELLOS)) {
  check(`either side refuses a hello with ${name}`, async (t, bench) => {
    await bench.serve();
    const peer = await bench.rawClient({ greeting: null });
    await peer.send(first, hello(CLIENT_HELLO), peer.call(1, 'hang'));
    t.deepEqual([await peer.rest(), bench.hung], [[], []]);
    t.is(await (await bench.connect()).call('echo', 1), 1);

    const { port, accept } = await bench.rawListener(first);
    const [{ code }] = await Promise.all([failureOf(bench.connect({}, port)), accept()]);
    t.regex(code, /^DAT_CONNECTION_EVENT_(PEER_REJECTED|BROKEN)$/);
  });
}

/** Each is an encoding, and how many bytes of arrays its offer declares if it is large. */
const BAD_VALUES = {
  'no bytes': [Buffer.of()],
  'a later format': [Buffer.of(2, 0)],
  'bytes after its end': [Buffer.of(1, 0, 0)],
  'a handle with no Grant': [handleList(1)],
  'a large array in a small value': [largeArray(16 * KiB)],
  'an array of 4 GiB': [largeArray(2 ** 32 - 1), 20_000],
  'an array longer than it declared': [largeArray(20_001), 20_000],
  'an array shorter than it declared': [largeArray(19_999), 20_000],
  'a small array outside its encoding': [largeArray(16 * KiB - 1), 16 * KiB - 1],
  'a part of an element': [Buffer.of(1, 0xdd, 10, 0xc5, ...u32(20_001)), 20_001],
};

for (const [name, [body, arrayBytes]] of Object.entries(BAD_VALUES)) {
  check(`a value with ${name} fails only its call, on either side`, async (t, bench) => {
    const sendAs = (peer, make) =>
      arrayBytes === undefined
        ? peer.send(make(0, body))
        : peer.sendLarge(make(Flag.large, u32(body.length, body.length + arrayBytes)), body);
    await bench.serve();
    const raw = await bench.rawClient();
    await sendAs(raw, (flags, body) => raw.call(1, 'hang', { flags, body }));
    t.is((await raw.expect('error', 1)).value.code, BAD_VALUE);
    await raw.send(raw.call(1, 'collect', { flags: Flag.input }));
    await raw.expect('credit', 1);
    await sendAs(raw, (flags, body) => frame(Kind.item, { id: 1, flags, body }));
    t.is((await raw.expect('error', 1)).value.code, BAD_VALUE);
    t.deepEqual([await raw.sync(), bench.hung], [[], []]);

    const { client, peer } = await bench.rawServer();
    for (const kind of [Kind.result, Kind.item]) {
      const failure = failureOf(
        kind === Kind.item ? client.stream('first').next() : client.call('first'),
      );
      const { id } = await peer.expect('call');
      await sendAs(peer, (flags, body) => frame(kind, { id, flags, body }));
      t.is((await failure).code, BAD_VALUE);
      const isOpen = kind === Kind.item || arrayBytes !== undefined;
      t.deepEqual(outline(await peer.sync()), isOpen ? [`cancel ${id}`] : []);
    }
  });
}

check('a client survives reading memory that its server has made up', async (t, bench) => {
  const { client, peer } = await bench.rawServer();
  const answer = client.call('first');
  const { id } = await peer.expect('call');
  const madeUp = [grant(1, { length: 2 ** 53 - 1 }), grant(2, { address: 8, length: 64, key: 5 })];
  await peer.send(...madeUp, frame(Kind.result, { id, body: handleList(2) }));
  const [endless, missing] = await answer;
  // Nothing handles the first failure of each.
  void endless.read();
  await t.throwsAsync(endless.read(), { code: 'DAT_LENGTH_ERROR' });
  await peer.sync();
  void missing.read();
  await t.throwsAsync(missing.read(), { name: 'DatError' });
  await peer.rest();
});

const POISON = JSON.parse(
  '{ "__proto__": { "polluted": 1 }, "constructor": { "prototype": { "polluted": 1 } }, "then": 1 }',
);
const PROTOTYPES = [Object, Array, Function, Error, TypeError, Map].map((type) => type.prototype);
const snapshot = () =>
  PROTOTYPES.map((prototype) =>
    Reflect.ownKeys(prototype).map((key) => [key, Object.getOwnPropertyDescriptor(prototype, key)]),
  );

function assertInert(t, object) {
  t.is(object.polluted, undefined);
  t.deepEqual(Object.getOwnPropertyDescriptor(object, '__proto__').value, { polluted: 1 });
}

check('no key of a hello, an input or a method name reaches a prototype', async (t, bench) => {
  const before = snapshot();
  await bench.serve({}, { ['__proto__']: () => 'own' });
  const peer = await bench.rawClient({ greeting: { ...POISON, ...CLIENT_HELLO } });
  const array = Object.defineProperties([], Object.getOwnPropertyDescriptors(POISON));
  const value = [POISON, array, { 0: 0, ...POISON }];
  await peer.send(peer.call(1, 'hang', { value }), peer.call(2, '__proto__'));
  t.is((await peer.expect('result', 2)).value, 'own');
  for (const object of bench.hung[0].input) assertInert(t, object);

  const client = await bench.connect();
  for (const name of ['constructor', 'toString', 'hasOwnProperty', '__defineGetter__', 'length']) {
    await t.throwsAsync(client.call(name, POISON), { code: 'DAT_INVALID_PARAMETER' });
  }
  t.true(isDeepStrictEqual(snapshot(), before));
});

check('no key of a hello, a result or an error reaches a prototype', async (t, bench) => {
  const before = snapshot();
  const methods = ['__proto__', 'constructor', 'polluted'];
  const { client, peer } = await bench.rawServer({ greeting: { ...POISON, methods } });
  const answered = async (kind, value) => {
    const answer = client.call('__proto__');
    await peer.send(frame(kind, { id: (await peer.expect('call')).id, value }));
    return answer;
  };
  assertInert(t, await answered(Kind.result, POISON));

  const texts = ['__proto__', 'constructor', 'toString', 'DatError', 'Function', POISON, undefined];
  const records = texts.flatMap((name) => texts.map((code) => ({ ...POISON, name, code })));
  for (const record of [...records, null, 5, 'text', [], { message: POISON, stack: POISON }]) {
    const error = await failureOf(answered(Kind.error, record));
    t.is(error.constructor.name, record?.name === 'DatError' ? 'DatError' : 'Error');
    t.deepEqual(
      [error.polluted, error.then, typeof error.message],
      [undefined, undefined, 'string'],
    );
    t.not(typeof error.code, 'object');
  }
  t.true(isDeepStrictEqual(snapshot(), before));
});

/** Makes large results, and counts those that the server still holds. */
function tracked() {
  const made = [];
  return {
    made,
    make() {
      const bytes = new Uint8Array(64 * KiB);
      made.push(new WeakRef(bytes.buffer));
      return bytes;
    },
    async held() {
      // A WeakRef keeps its target until the end of the turn.
      await new Promise(setImmediate);
      gc();
      return made.filter((each) => each.deref() !== undefined).length;
    },
  };
}

check('a client that never fetches holds only as many results as calls', async (t, bench) => {
  const { make, held } = tracked();
  await bench.serve({ concurrency: 8 }, { make });
  const peer = await bench.rawClient();
  await peer.sendAll(range(8).map((id) => peer.call(id, 'make')));
  await peer.sync();
  t.is(await held(), 8);
  t.is(await (await bench.connect()).call('echo', 1), 1);
  await peer.send(peer.call(8, 'make'));
  await peer.rest();
  t.is(await held(), 0);
});

check('a client that fetches and cancels, and never reads, holds no results', async (t, bench) => {
  const { made, make, held } = tracked();
  await bench.serve({}, { make });
  const peer = await bench.rawClient({ window: 1 });
  const round = [peer.call(1, 'make'), control('fetch', 1), control('cancel', 1)];
  await peer.sendAll(range(500).flatMap(() => round));
  await until(() => made.length === 500);
  t.is(await (await bench.connect()).call('echo', 1), 1);
  t.true(peer.channel.isOpen);
  t.true((await held()) <= 1, `${await held()} results are held`);
});

check('a client that never reads stops its streams, whatever its credit', async (t, bench) => {
  let pulled = 0;
  async function* endless() {
    for (;;) yield (pulled++, 'x'.repeat(KiB));
  }
  await bench.serve({}, { endless });
  const peer = await bench.rawClient({ window: 64 * KiB });
  await peer.send(peer.call(1, 'endless', { flags: Flag.items, window: 0xffff }));
  await until(() => pulled > 0);
  const client = await bench.connect();
  for (const number of range(50)) t.is(await client.call('echo', number), number);
  t.true(pulled <= 2 * 64, `${pulled} items were pulled`);
  for (let i = 0; i < 1000; i++) await peer.expect('item', 1);
});

check('cancelling in a loop starts no more handlers than the concurrency', async (t, bench) => {
  const finishers = [];
  const stubborn = () => new Promise((resolve) => finishers.push(resolve));
  await bench.serve({ concurrency: 4 }, { stubborn });
  const [holder, peer] = [await bench.rawClient(), await bench.rawClient()];
  const round = (id) => [peer.call(id, 'stubborn'), control('cancel', id)];
  await holder.sendAll(range(4).flatMap(round));
  t.deepEqual(await holder.sync(), []);
  await peer.sendAll(range(2000).flatMap(() => round(1)));
  t.is((await peer.sync()).length, 2000);
  await holder.sendAll(round(4));
  t.deepEqual(await holder.rest(), []);
  for (const finish of finishers) finish();
  t.is(await (await bench.connect()).call('echo', 1), 1);
  t.is(finishers.length, 4);
});

check('a client that never releases loses the memory all the same', async (t, bench) => {
  await bench.serve({}, { fresh: () => expose(pattern(8)) });
  const bystander = await bench.connect();
  const before = bench.adapter.resources();
  const peer = await bench.rawClient();
  await peer.send(peer.call(1, 'handle'), ...range(100).map(() => peer.call(1, 'fresh')));
  const [granted] = await peer.sync();
  await bench.handle.revoke();
  await failureOf(
    peer.channel.write(Uint8Array.of(200), segmentOf(granted)).then(() => peer.sync()),
  );
  t.is(await bystander.call('echo', 1), 1);
  t.deepEqual(bench.memory, pattern(64));
  await until(() => JSON.stringify(bench.adapter.resources()) === JSON.stringify(before));
});

check('a chunk that comes after a Cancel is discarded', async (t, bench) => {
  await bench.serve();
  const peer = await bench.rawClient();
  const encoding = encoded('x'.repeat(40_000));
  await peer.sendLarge(largeCall(peer, 1, 'hang', encoding.length), encoding.subarray(0, 20_000));
  await peer.send(control('cancel', 1), ...chunks(1, encoding.subarray(20_000)));
  t.deepEqual([outline(await peer.sync()), bench.hung], [['error 1'], []]);
});
