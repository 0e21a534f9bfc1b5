import { createSecretKey } from 'node:crypto';
import { BlockList } from 'node:net';
import * as namespace from 'node:path';
import { runInNewContext } from 'node:vm';
import { install } from '@sinonjs/fake-timers';
import test from 'ava';
import { decode, encode, isScratch } from '../../../dist/protocols/common/codec/index.js';
import { decodeBytes, describe, outcome, viaCodec, viaV8 } from './codec-oracle.js';

const CANNOT_SEND = { code: 'DAT_INVALID_PARAMETER', message: /^The value cannot be sent: / };
const CANNOT_READ = { code: 'DAT_DTO_ERR_BAD_RESPONSE' };

const list = (length, make = (i) => i) => Array.from({ length }, (_, i) => make(i));
const hex = (text) => Buffer.from(text.replaceAll(' ', ''), 'hex');
const withGetter = (object, key, get) =>
  Object.defineProperty(object, key, { get, enumerable: true, configurable: true });
const without = (object, key) => (delete object[key], object);
const nest = (depth, wrap) => list(depth).reduce(wrap, 0);
const detach = (buffer) => structuredClone(buffer, { transfer: [buffer] });

class Point {
  #hidden = 1;
  x = 1;
  get hidden() {
    return this.#hidden;
  }
}

const WITH_STATE = {
  Date: () => new Date(5),
  Map: () => new Map([[{}, [1]]]),
  Set: () => new Set([1, {}]),
  RegExp: () => /a\/[/]\n/dgimsuy,
  Error: () => new RangeError('text', { cause: { a: 1 } }),
  Number: () => Object(-0),
  String: () => Object('ab\ud800'),
  Boolean: () => Object(false),
  BigInt: () => Object(-(2n ** 80n)),
  ArrayBuffer: () => Uint8Array.of(1, 2).buffer,
  Array: () => [1, 2],
};

const SAME = {
  numbers: () => [0, -0, 127, 128, -1, 2 ** 31 - 1, 2 ** 31, -(2 ** 31), NaN, -Infinity, 5e-324],
  bigints: () => list(330, (bits) => 1n << BigInt(bits)).flatMap((n) => [n - 1n, n, -n, -n - 1n]),
  'strings of each length': () =>
    ['a', '\xff', '\0', '\u0100', '\ud800'].flatMap((c) => list(140, (n) => [c.repeat(n)])),
  'runs of strings': () => list(900, (i) => (i % 97 ? 'aé\udc00'[i % 3].repeat(i % 70) : i)),
  'long strings': () => ['x'.repeat(200_000), `${'x'.repeat(200_000)}\udfff`, 1],
  'keys of each length, twice': () =>
    list(2, () => list(50, (n) => ({ ['k'.repeat(n)]: n, [`${'k'.repeat(n)}€`]: n }))),
  'keys that differ in one place': () =>
    list(18, (n) => list(n, (i) => ({ [`${'a'.repeat(i)}b`.padEnd(n, 'a')]: i, a: n }))),
  'integer-like keys': () => ({
    b: 1,
    900: 1,
    2: 1,
    '01': 1,
    '-0': 1,
    4294967295: 1,
    4294967294: 1,
  }),
  'a __proto__ key': () => JSON.parse('[{ "__proto__": { "a": 1 } }, { "0": 1, "__proto__": 2 }]'),
  'hidden and inherited keys': () =>
    Object.create({ inherited: 1 }, { hidden: { value: 1 }, [Symbol()]: { enumerable: true } }),
  'a hidden element': () => Object.defineProperty([1, 2, 3], 1, { enumerable: false }),
  'holes and names': () =>
    [3, 64, 65, 500].flatMap((length) => [
      new Array(length),
      without(list(length), 0),
      without(list(length, String), length - 1),
      Object.assign(list(length), { name: 'a', '-1': undefined }),
      Object.assign(without(list(length), 1), { name: 'a' }),
      Object.freeze(list(length, () => undefined)),
    ]),
  'the longest array': () => Object.assign([], { 7: 1, 4294967294: 2, 4294967295: 3 }),
  'instances, twice': () =>
    list(2, () => [new Point(), new (class extends Array {})(3), new URL('a:b'), Math]),
  'ordinary objects with built-in prototypes': () =>
    [null, Map.prototype, Error.prototype, Promise.prototype, Array.prototype].flatMap((type) => [
      Object.create(type),
      Object.assign(Object.create(type), { a: [1] }),
    ]),
  'objects of another realm': () =>
    runInNewContext('[{ a: [1] }, {}, new Map([[1, 2]]), new Date(1), new Uint8Array(2)]'),
  'shared references and cycles': () => {
    const shared = [...Object.values(WITH_STATE).map((make) => make()), ...list(40, () => ({}))];
    const point = Object.assign(new Point(), { shared });
    const map = new Map(shared.map((object) => [object, point]));
    shared.push(shared, map, point, Buffer.from('a'));
    return [shared, [...shared], new Error('a', { cause: point })];
  },
  errors: () => [
    ...[Error, EvalError, ReferenceError, SyntaxError, TypeError, URIError].map((T) => new T()),
    new AggregateError([1], 'a', { cause: undefined }),
    Object.assign(new Error(), { name: 'TypeError', message: 5, stack: 5, code: 'lost' }),
  ],
  views: () => [
    Buffer.from('abc'),
    new DataView(Uint8Array.of(1, 2, 3).buffer, 1),
    ...[Uint8Array, Int8Array, Uint8ClampedArray, Int16Array, Uint16Array, Int32Array]
      .concat(Uint32Array, Float32Array, Float64Array)
      .map((T) => T.of(1, -2, 3).subarray(1)),
    BigInt64Array.of(-1n),
    BigUint64Array.of(),
  ],
  buffers: () => [new ArrayBuffer(0), new ArrayBuffer(3, { maxByteLength: 9 }), new Date(NaN)],
  'built-in objects with properties': () =>
    Object.values(WITH_STATE).map((make) => Object.assign(make(), { extra: 1 })),
  'built-in objects with other prototypes': () =>
    [null, Object.prototype, Point.prototype].flatMap((type) =>
      Object.values(WITH_STATE).map((make) => Object.setPrototypeOf(make(), type)),
    ),
  'getters, among values that are not plain': (log) => {
    const logged = (name, value) => withGetter({}, name, () => (log.push(name), value));
    const foreign = Object.setPrototypeOf(logged('d', 4), Promise.prototype);
    const tagged = withGetter(new Point(), Symbol.toStringTag, () => log.push('tag'));
    const long = withGetter(list(99), 50, () => log.push('f'));
    const named = withGetter(list(99), 'name', () => log.push('g'));
    return [logged('a', logged('b')), new Set([logged('c')]), foreign, tagged, long, named];
  },
  'a getter that deletes and adds keys': () =>
    [{}, new Point(), Object.create({ b: 'inherited' })].map((object) => {
      withGetter(object, 'a', () => Object.assign(without(object, 'b'), { c: 9, d: 9 }).c);
      return Object.assign(object, { b: 1, c: 1 });
    }),
  'a getter that deletes and adds array properties': () => {
    const array = JSON.parse('[null, 1]');
    array[0] = withGetter({}, 'a', () => Object.assign(without(array, 1), { name: 1 }).length);
    return array;
  },
  'a getter that changes an array': () =>
    [(a) => (a.length = 2), (a) => a.push(1), (a) => (a.name = 1), (a) => delete a[2]].map(
      (act) => {
        // A literal may start out holey, and V8 then lists its names before its elements.
        const array = JSON.parse('[null, 1, 2, 3]');
        array[0] = withGetter({}, 'a', () => act(array));
        return array;
      },
    ),
  'a getter that changes what has been read': () => {
    const [date, bytes, map] = [new Date(1), Uint8Array.of(1), new Map()];
    const change = () => [date.setTime(2), bytes.fill(2)[0], map.delete(2), map.set(3, 3).size];
    return [date, bytes, map.set(1, withGetter({}, 'a', change)).set(2, 2)];
  },
};

for (const [name, make] of Object.entries(SAME)) {
  test(`the result is that of node:v8 for ${name}`, (t) => {
    // One call site, so that errors have the same stack.
    const [ours, theirs] = [viaCodec, viaV8].map((roundTrip) => outcome(roundTrip, make));
    t.deepEqual(ours, theirs);
  });
}

const REFUSED = {
  'a function': () => () => 1,
  'a symbol': () => Symbol('a'),
  'a boxed symbol': () => Object(Symbol('a')),
  'a Proxy': () => new Proxy({}, new Proxy({}, { get: () => assertNoTrap() })),
  'a Proxy of an array': () => new Proxy([], {}),
  'a promise': () => Promise.resolve(),
  'a promise with no prototype': () => Object.setPrototypeOf(Promise.resolve(), null),
  'a WeakMap': () => new WeakMap(),
  'a WeakRef with a property': () => Object.assign(new WeakRef(Point), { a: {} }),
  'an iterator with a property': () => Object.assign([].values(), { a: 1 }),
  'a collator': () => new Intl.Collator(),
  'a SharedArrayBuffer': () => new SharedArrayBuffer(1),
  'a module': () => namespace,
  'a key': () => createSecretKey(Buffer.alloc(8)),
  'a port': () => new MessageChannel().port1,
  arguments: function () {
    return arguments;
  },
  'a detached buffer': () => {
    const buffer = new ArrayBuffer(1);
    detach(buffer);
    return buffer;
  },
};

function assertNoTrap() {
  throw new Error('A trap ran');
}

for (const [name, make] of Object.entries(REFUSED)) {
  test(`${name} is refused, as by node:v8`, (t) => {
    t.throws(() => viaV8({ a: [make()] }));
    for (let time = 0; time < 2; time++) {
      t.notRegex(t.throws(() => encode({ a: [make()] }), CANNOT_SEND).message, /A trap ran/);
    }
    t.deepEqual(viaCodec({ a: [1] }), { a: [1] });
  });
}

test("one of Node's objects with a JavaScript prototype fares as with node:v8", (t) => {
  const fate = (roundTrip) => {
    try {
      return roundTrip(new BlockList());
    } catch {
      return 'refused';
    }
  };
  t.deepEqual(fate(viaCodec), fate(viaV8));
});

test('a function is refused without quoting its source', (t) => {
  t.throws(() => encode({ f: () => 1 }), {
    ...CANNOT_SEND,
    message: /: it has a function, [^=]*$/,
  });
});

test('a view whose memory has gone is refused', (t) => {
  const view = new Uint8Array(4);
  const value = [withGetter({}, 'a', () => detach(view.buffer)), view];
  t.throws(() => encode(value), { ...CANNOT_SEND, message: /An array in it is in memory/ });
});

test("a getter's exception is the cause", (t) => {
  const value = withGetter({}, 'a', () => {
    throw 5;
  });
  t.like(
    t.throws(() => encode(value), CANNOT_SEND),
    { message: 'The value cannot be sent: 5', cause: 5 },
  );
});

test('a getter may encode, and owns the result', (t) => {
  const shared = { b: 'x'.repeat(999) };
  let inner;
  const value = [shared, withGetter({}, 'a', () => (inner = encode([shared])).length > 0), shared];
  t.deepEqual(viaCodec(value), [shared, { a: true }, shared]);
  t.false(isScratch(inner));
  t.deepEqual(decodeBytes(inner), [shared]);
});

test('small results share the scratch buffer, and large ones are owned', (t) => {
  t.is(encode({ a: 1 }), encode({ b: 2 }));
  t.true(isScratch(encode(1)));
  t.true(isScratch(encode('x'.repeat(5000))));
  const text = 'y'.repeat(100_000);
  const large = encode(text);
  t.false(isScratch(large));
  encode('z'.repeat(100_000));
  t.true(isScratch(encode(1)));
  t.is(decodeBytes(large), text);
});

test('a value may end anywhere around the end of the scratch buffer', (t) => {
  for (let length = 65_470; length < 65_540; length++) {
    const value = ['x'.repeat(length), { key: 1.5, '€': 'short' }, 300, 5n];
    t.deepEqual(viaCodec(value), value);
  }
});

test('each decoded view has a buffer of its own', (t) => {
  const bytes = Buffer.from('abcd');
  const views = viaCodec([bytes, bytes.subarray(1), new Float64Array(1)]);
  t.deepEqual(
    views.map(({ buffer }) => buffer.byteLength),
    [4, 3, 8],
  );
});

test('inherited setters do not run', (t) => {
  const value = [{ trap: 1 }, { 5: 1, trap: 2 }, list(9), list(9, String), list(9, () => ({}))];
  value.push(value[4][0], Object.assign([], { trap: 3 }), ...value.slice(0, 4));
  const bytes = encode(value).slice();
  const keys = ['trap', 5];
  let calls = 0;
  const count = () => calls++;
  let result;
  for (const key of keys) {
    Object.defineProperty(Object.prototype, key, { set: count, configurable: true });
  }
  try {
    result = decode(new DataView(bytes.buffer), 0, bytes.length);
  } finally {
    for (const key of keys) delete Object.prototype[key];
  }
  t.is(calls, 0);
  t.deepEqual(describe(result), describe(value));
});

test('fake timers do not change the class of a date', (t) => {
  const clock = install({ toFake: ['Date'] });
  try {
    t.deepEqual(describe(viaCodec(new Date(5))), describe(viaV8(new Date(5))));
  } finally {
    clock.uninstall();
  }
});

test('deep nesting arrives, and nesting too deep for the stack is an error', (t) => {
  for (const wrap of [(a) => [a], (a) => ({ a }), (a) => new Set([a]), (a) => ({ 0: a })]) {
    let depth = 0;
    for (let value = viaCodec(nest(1900, wrap)); value !== 0; depth++) {
      [value] = value instanceof Set ? value : Object.values(value);
    }
    t.is(depth, 1900);
    t.throws(() => encode(nest(100_000, wrap)), CANNOT_SEND);
  }
  t.throws(() => decodeBytes(hex(`01${'d101'.repeat(100_000)}`)), CANNOT_READ);
});

test('the format is the one that other releases read', (t) => {
  const samples = [
    [{ id: 7, at: [true] }, 'd0 826964 07 826174 d101c3c4 c4'],
    [[undefined, null, false, -2, 1.5], 'd105 c0 c1 c2 c6feffffff c7000000000000f83f c4'],
    [{ 200: '€', a: 'a'.repeat(41) }, `d0 c5c8000000 c901ac20 8161 c829${'61'.repeat(41)} c4`],
    [2n - 2n ** 64n, 'ca02 ffffffffffffffff 0200000000000000'],
    [-(2n ** 256n), `cb c842 2d31${'30'.repeat(64)}`],
    [list(8, () => 'a'), `d108 cd08 88${'61'.repeat(8)} ${'01'.repeat(8)} c4`],
    [without([1, 2], 0), 'd202 0102 c4'],
    [new Map([[1, new Set([new Date(0)])]]), 'd3 01 d4 d50000000000000000 c4 c4'],
    [[/a/g, Object(1), new ArrayBuffer(1)], 'd103 d681618167 d701 d90100 c4'],
    [[Int16Array.of(1), new ArrayBuffer(0, { maxByteLength: 2 })], 'd102 db05020100 da0200 c4'],
    [Object.assign(new TypeError('a'), { stack: 'b' }), 'd8 05 8161 8162 c4'],
    [Array(2).fill({}), 'd102 d0c4 cc01 c4'],
  ];
  for (const [value, text] of samples) {
    t.deepEqual(Buffer.from(encode(value)), hex(`01${text}`));
    t.deepEqual(describe(decodeBytes(hex(`01${text}`))), describe(viaV8(value)));
  }
});

test('malformed messages are refused', (t) => {
  const messages = {
    empty: '',
    'another version': '0200',
    'trailing bytes': '010000',
    'an unknown tag': '01ff',
    'a reference ahead': '01 d101 cc01 c4',
    'a string longer than the message': '01 c8c5ffffffff',
    'an index as a name': '01 d0 8139 00 c4',
    'an index beyond the length': '01 d201 0100 c4',
    'a length property': '01 d100 866c656e677468 7f c4',
    'too long a run': '01 d101 cd02 80 0000 c4',
    'a run with too little text': '01 d101 cd01 80 01 c4',
    'a boxed object': '01 d7 d0c4',
    'a BigInt of too many words': `01 ca05 ${'00'.repeat(40)}`,
    'half an element': '01 db05 0100',
    'too many resizable buffers': `01 d4 ${'da0100'.repeat(1025)} c4`,
  };
  for (const [name, text] of Object.entries(messages)) {
    t.throws(() => decodeBytes(hex(text)), CANNOT_READ, name);
  }
  const buffers = list(1025, () => new ArrayBuffer(0, { maxByteLength: 1 }));
  t.throws(() => encode(buffers), CANNOT_SEND);
});

test('lengths and indexes allocate in proportion to the message', (t) => {
  const items = {
    'a long empty array': 'd2 c580c3c901 c4',
    'an array that stops early': 'd1 c5e8030000 c4 c4',
    'an element far along': 'd2 c5e8030000 c5e7030000 00 c4',
    'a high index': 'd0 c5e8030000 00 c4',
  };
  for (const [name, item] of Object.entries(items)) {
    const bytes = hex(`01 d4 ${item.repeat(20_000)} c4`);
    const before = process.memoryUsage().heapUsed;
    const set = decodeBytes(bytes);
    t.true(process.memoryUsage().heapUsed - before < 200 * bytes.length, name);
    t.is(set.size, 20_000);
  }
});
