import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import test from 'ava';
import fc from 'fast-check';
import { lastValueFrom } from 'rxjs';
import { DatError, expose } from 'udapl/rpc';
import { decode, encode } from '../../../dist/protocols/common/codec/index.js';
import { fuzzSettings } from '../../fuzz-settings.js';
import { pattern, until } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';
import { describe } from '../common/codec-oracle.js';
import {
  Bench,
  chunks,
  control,
  encoded,
  Flag,
  frame,
  grant,
  handleList,
  Kind,
  largeArray,
  release,
  u32,
} from './raw-peer.js';

const EDGES = [0, 1, 2, 64, 16_384, 16_385, 0xffff, 2 ** 21, 2 ** 26, 2 ** 31, 2 ** 32 - 1];
const edge = fc.constantFrom(...EDGES);
const at = fc.oneof(fc.nat(16), fc.nat());
const damage = fc.oneof(
  fc.record({ at, flip: fc.nat(7) }),
  fc.record({ at, byte: fc.integer({ min: 0xc0, max: 0xdf }) }),
  fc.record({ at, word: edge }),
  fc.record({ at }),
);

/** Flips a bit, sets a tag or a word, or cuts off the end. */
function damaged(original, { at, flip, byte, word }) {
  const bytes = Buffer.from(original);
  at %= bytes.length || 1;
  if (flip !== undefined) bytes[at] ^= 1 << flip;
  else if (byte !== undefined) bytes[at] = byte;
  else if (word !== undefined) u32(word).copy(bytes, at);
  else return bytes.subarray(0, at);
  return bytes;
}

const rarely = (arbitrary, usual, weight) =>
  fc.oneof({ arbitrary: fc.constant(usual), weight }, arbitrary);

/** Makes the messages that carry a value in a frame. A large one does not wait for its Fetch. */
const value = fc.oneof(
  {
    weight: 3,
    arbitrary: fc
      .oneof(fc.nat(5), fc.constant(40_000), fc.anything({ maxDepth: 2, withMap: true }))
      .map((value) => (kind, fields) => [frame(kind, { ...fields, value })]),
  },
  fc
    .tuple(fc.nat(2), fc.nat(3))
    .map(([number, flags]) => (kind, fields) => [
      grant(number, { flags, length: 8 }),
      frame(kind, { ...fields, body: handleList(1) }),
    ]),
  fc
    .tuple(
      fc.constantFrom([encoded('x'.repeat(20_000))], [largeArray(20_000), pattern(20_000)]),
      fc.constantFrom(0, 2, 4, 4),
    )
    .map(([parts, sent]) => (kind, { flags = 0, ...fields }) => {
      const body = u32(parts[0].length, Buffer.concat(parts).length);
      const start = frame(kind, { ...fields, flags: flags | Flag.large, body });
      return [start, ...[...chunks(fields.id, ...parts)].slice(0, sent)];
    }),
);

const valued = (kind) => value.map((carry) => (id) => carry(kind, { id }));
const bare = (name, argument = fc.constant(0)) =>
  argument.map((argument) => (id) => [control(name, id, argument)]);

const EITHER_SIDE = [
  { weight: 3, arbitrary: valued(Kind.item) },
  { weight: 2, arbitrary: bare('credit', fc.integer({ min: 1, max: 70 })) },
  { weight: 2, arbitrary: bare('fetch') },
  bare('end'),
  bare('revoke', fc.nat(2)),
  fc.nat(2).map((number) => () => [release(number, 1)]),
];

const noise = fc
  .record({ kind: fc.nat(15), flags: fc.nat(255), argument: edge, body: fc.uint8Array() })
  .map(({ kind, ...fields }) => (id) => [frame(kind, { id, ...fields })]);

/** Mostly right frames for a few ids, so that a script gets far before it breaks a rule. */
const scriptOf = (...utterances) =>
  fc.array(
    fc.record({
      say: fc.oneof({ weight: 30, arbitrary: fc.oneof(...utterances, ...EITHER_SIDE) }, noise),
      id: fc.nat(3),
      harm: rarely(fc.tuple(fc.nat(), damage), undefined, 15),
      pauses: fc.boolean(),
    }),
    { maxLength: 30, size: 'max' },
  );

async function play(peer, script, between = () => {}) {
  for (const [index, step] of script.entries()) {
    const messages = step.say(step.id, peer);
    if (step.harm !== undefined) {
      const which = step.harm[0] % messages.length;
      messages[which] = damaged(messages[which], step.harm[1]);
    }
    await peer.sendAll(messages);
    if (step.pauses) await turn();
    between(index);
  }
  await peer.channel.end().catch(() => undefined);
}

/** Any other cause would be a fault of ours that was caught. */
function assertBlamesPeer(error) {
  assert.ok(error instanceof DatError, error);
  assert.ok(error.cause === undefined || error.cause instanceof DatError, error.cause);
}

const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);

const call = fc
  .tuple(
    fc.constantFrom('echo', 'hang', 'count', 'collect', 'fail', 'hot', 'later', 'handle', 'large'),
    fc.constantFrom(0, 0, Flag.items, Flag.items | 0x10, Flag.input, Flag.input | Flag.items),
    fc.nat(3),
    value,
  )
  .map(([method, flags, window, carry]) => (id, { greeting }) => {
    const fields = { id, flags, argument: greeting.methods.indexOf(method) + window * 0x10000 };
    return flags & Flag.input ? [frame(Kind.call, fields)] : carry(Kind.call, fields);
  });
/** It frees the id first, unless the handler is slow to settle. */
const freshCall = call.map((say) => (id, peer) => [control('cancel', id), ...say(id, peer)]);

for (const link of quickOrFull(['shm'], ['shm', 'tcp'])) {
  test.serial(`${link}: any frames end at most their own connection to a server`, async (t) => {
    const bench = new Bench(t, link);
    // A damaged length would ask `bytes` for gigabytes.
    const methods = { bytes: () => 0, large: () => pattern(20_000) };
    await bench.serve({ concurrency: 4, maxStreams: 3, buffer: 2 }, methods);
    const bystander = await bench.connect();
    const before = bench.adapter.resources();
    const seen = new Set();
    const scripts = scriptOf({ weight: 5, arbitrary: freshCall }, call, bare('cancel'));
    const property = fc.asyncProperty(scripts, async (script) => {
      const peer = await bench.rawClient();
      await peer.send(peer.call(100, 'hang'));
      const emit = (index) => bench.hot$.next(index % 4 === 0 ? pattern(20_000) : index);
      const [frames] = await Promise.all([peer.rest(), play(peer, script, emit)]);
      for (const { name } of frames) seen.add(name);
      await until(() => isSame(bench.adapter.resources(), before));
      const signals = bench.hung.splice(0).map(({ signal }) => signal);
      assert.ok(signals.every(({ aborted }) => aborted));
      assertBlamesPeer(signals[0].reason);
      seen.add(signals[0].reason.reason);
      assert.equal(bench.hot$.observed, false);
      await until(() => bench.handle.grants.size === 0);

      // No place in `concurrency` has been lost.
      const abort = new AbortController();
      for (let i = 0; i < 3; i++)
        bystander.call('hang', 0, { signal: abort.signal }).catch(() => undefined);
      assert.equal(await bystander.call('echo', 1), 1);
      abort.abort();
      await bystander.call('echo');
      bench.hung.length = 0;
    });
    await fc.assert(property, fuzzSettings(quickOrFull(150, 1000)));
    const expected = 'broken chunk credit disconnected end error fetch grant item release result';
    t.is([...seen].sort().join(' '), expected);
  });

  test.serial(`${link}: any frames settle each call of a client, and leak nothing`, async (t) => {
    const bench = new Bench(t, link);
    const requests = {
      plain: (client) => client.call('first', 1),
      large: (client) => client.call('first', pattern(20_000)),
      handle: (client) => client.call('first', bench.handle),
      input: (client) => client.call('first', bench.hot$),
      stream: (client) => lastValueFrom(client.stream$('second', 1), { defaultValue: 0 }),
      async both(client) {
        for await (const item of client.stream('second', bench.hot$, { window: 2 })) {
          if (item === 0) break;
          await turn();
        }
      },
      aborted(client) {
        const abort = new AbortController();
        setImmediate(() => abort.abort());
        return client.call('first', 1, { signal: abort.signal }).catch(() => undefined);
      },
    };
    const error = fc
      .tuple(rarely(fc.constant(Flag.notStarted), 0, 9), fc.anything({ maxDepth: 1 }))
      .map(([flags, value]) => (id) => [frame(Kind.error, { id, flags, value })]);
    const closing = rarely(bare('closing'), (id) => [control('credit', id, 1)], 2);
    const scripts = scriptOf({ weight: 2, arbitrary: valued(Kind.result) }, error, closing);
    const names = fc.array(fc.constantFrom(...Object.keys(requests)), {
      minLength: 3,
      maxLength: 4,
    });
    const before = bench.adapter.resources();
    const seen = new Set();
    const property = fc.asyncProperty(names, scripts, async (chosen, script) => {
      const { client, peer, listener } = await bench.rawServer();
      const outcomes = Promise.allSettled(chosen.map((name) => requests[name](client)));
      const emit = (index) => bench.hot$.next(index % 4 === 0 ? pattern(20_000) : index);
      const [frames] = await Promise.all([peer.rest(), play(peer, script, emit)]);
      for (const { name } of frames) seen.add(name);
      for (const { status, reason } of await outcomes) {
        if (status === 'rejected') assert.ok(reason instanceof Error);
        if (reason?.reason !== undefined) assertBlamesPeer(reason);
        seen.add(reason?.reason ?? status);
      }
      assert.equal(bench.hot$.observed, false);
      await client.close();
      listener.close();
      await until(() => bench.handle.grants.size === 0);
      await until(() => isSame(bench.adapter.resources(), before));
    });
    await fc.assert(property, fuzzSettings(quickOrFull(150, 1000)));
    const expected = 'broken cancel chunk disconnected fetch fulfilled item rejected release';
    t.deepEqual(
      expected.split(' ').filter((name) => !seen.has(name)),
      [],
    );
  });
}

/** What the codec's tests send as a handle. */
class Handle {
  [Symbol.toStringTag] = 'Handle';
}

const VIEWS = [Uint8Array, Int16Array, Float64Array, BigInt64Array, DataView];
const arrayOf = (sizes) =>
  fc.tuple(sizes, fc.nat(250), fc.constantFrom(undefined, ...VIEWS)).map(([words, seed, View]) => {
    const { buffer } = pattern(8 * words, seed).slice();
    return View === undefined ? buffer : new View(buffer);
  });

/** Any value with `leaves` in it, some of whose objects are shared or in a cycle. */
const graphOf = (...leaves) =>
  fc
    .tuple(
      fc.array(
        fc.anything({
          values: [fc.jsonValue({ maxDepth: 1 }), fc.bigInt(), fc.date(), ...leaves, ...leaves],
          maxDepth: 3,
          maxKeys: 3,
          withMap: true,
          withSet: true,
          withSparseArray: true,
        }),
        { maxLength: 4 },
      ),
      fc.array(fc.nat(), { maxLength: 3 }),
    )
    .map(([values, links]) => {
      const root = [...values];
      for (const link of links) root.push(root[link % (values.length + 1)] ?? root);
      return root;
    });

const NO_LIMITS = { depth: 1000, objects: 1 << 20, resizableBuffers: 8 };
const EXTERNAL = 16;

function pack(value, limits, headroom) {
  const [arrays, handles] = [[], []];
  const bytes = encode(value, {
    limits,
    headroom,
    takeBytes: (bytes) => bytes.length >= EXTERNAL && arrays.push(bytes) > 0,
    takeHandle: (object) => (object instanceof Handle ? handles.push(object) - 1 : -1),
  });
  return { bytes: bytes.slice(headroom), arrays, handles };
}

/** Fills the arrays only after decoding, as a receiver does. Each handle becomes `handleOf` it. */
function unpack({ bytes, arrays, handles }, limits, handleOf = (handle) => handle) {
  const buffers = [];
  const value = decode(new DataView(Uint8Array.from(bytes).buffer), 0, bytes.length, {
    limits,
    bufferFor(length) {
      assert.equal(length, arrays[buffers.length].length);
      return buffers[buffers.push(new ArrayBuffer(length)) - 1];
    },
    handleAt: (index) => handleOf(handles[index] ?? assert.fail()),
  });
  buffers.forEach((buffer, index) => new Uint8Array(buffer).set(arrays[index]));
  return value;
}

/** Counts the objects and the levels of a value, in the order in which the codec meets them. */
function measure(value, found = new Set()) {
  if (typeof value !== 'object' || value === null || found.has(value)) return { depth: 0 };
  found.add(value);
  const isCollection = value instanceof Map || value instanceof Set;
  const inner = isCollection ? [...value.entries()].flat() : Object.values(value);
  if (value instanceof Error) inner.push(value.cause);
  const depth = inner.reduce((most, each) => Math.max(most, measure(each, found).depth), 0);
  return { depth: depth + 1, objects: found.size };
}

const handle = fc.nat().map((number) => Object.assign(new Handle(), { number }));
const packable = graphOf(arrayOf(fc.nat(4)), handle);

test.serial('a packed value arrives as its structured clone', (t) => {
  const seen = new Set();
  const property = fc.property(packable, fc.nat(16), (value, headroom) => {
    const packed = pack(value, NO_LIMITS, headroom);
    if (packed.arrays.length > 1) seen.add('arrays');
    if (packed.handles.length > 1) seen.add('handles');
    const copy = unpack(packed, NO_LIMITS, ({ number }) => ({ number }));
    assert.deepEqual(describe(copy), describe(structuredClone(value)));
  });
  fc.assert(property, fuzzSettings(300));
  t.is(seen.size, 2);
});

test.serial('encoder and decoder take a value at their limits, and refuse it past them', (t) => {
  const property = fc.property(packable, (value) => {
    const exact = { ...NO_LIMITS, ...measure(value) };
    const packed = pack(value, exact, 0);
    unpack(packed, exact);
    for (const name of ['depth', 'objects']) {
      const limits = { ...exact, [name]: exact[name] - 1 };
      assert.throws(() => pack(value, limits, 0), { code: 'DAT_INVALID_PARAMETER' });
      assert.throws(() => unpack(packed, limits), { code: 'DAT_DTO_ERR_BAD_RESPONSE' });
    }
  });
  t.notThrows(() => fc.assert(property, fuzzSettings(200)));
});

test.serial('a damaged packed value gives a value within the limits, or the error', (t) => {
  const limits = { ...NO_LIMITS, objects: 12 };
  const seen = new Set();
  const harms = fc.array(damage, { minLength: 1, maxLength: 3 });
  const property = fc.property(packable, harms, (value, harm) => {
    const packed = pack(value, NO_LIMITS, 0);
    let copy;
    try {
      copy = unpack({ ...packed, bytes: harm.reduce(damaged, packed.bytes) }, limits);
    } catch (error) {
      assert.equal(error.code, 'DAT_DTO_ERR_BAD_RESPONSE');
      seen.add('error');
      return;
    }
    assert.ok((measure(copy).objects ?? 0) <= limits.objects);
    seen.add('value');
  });
  fc.assert(property, fuzzSettings(1000));
  t.is(seen.size, 2);
});

test.serial('any value with large arrays and handles comes back as its clone', async (t) => {
  const bench = new Bench(t, 'shm');
  const read = async ([value, ...memories]) => {
    const contents = await Promise.all(memories.map((memory) => memory.read()));
    for (const memory of memories) memory.release();
    return [value, contents];
  };
  await bench.serve({}, { read });
  const client = await bench.connect();
  const values = graphOf(arrayOf(fc.constantFrom(0, 1, 2047, 2048, 2049, 5000)));
  const memories = fc.array(fc.uint8Array(), { maxLength: 3 });
  const property = fc.asyncProperty(values, memories, async (value, contents) => {
    const [copy, found] = await client.call('read', [
      value,
      ...contents.map((each) => expose(each)),
    ]);
    assert.deepEqual(describe(copy), describe(structuredClone(value)));
    assert.deepEqual(found, contents);
  });
  await t.notThrowsAsync(fc.assert(property, fuzzSettings(100)));
});
