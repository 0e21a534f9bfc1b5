import { once } from 'node:events';
import { isDeepStrictEqual } from 'node:util';
import { Worker } from 'node:worker_threads';
import test from 'ava';
import fc from 'fast-check';
import { decode, encode } from '../../../dist/protocols/common/codec/index.js';
import { fuzzSettings } from '../../fuzz-settings.js';
import { decodeBytes, describe, outcome, viaCodec, viaV8 } from './codec-oracle.js';

class Instance {}

const codeUnit = fc.nat(0xffff).map((code) => String.fromCharCode(code));
const latin1 = fc.nat(0xff).map((code) => String.fromCharCode(code));
const text = fc.oneof(
  fc.string(),
  fc.string({ unit: latin1, maxLength: 300, size: 'max' }),
  fc.string({ unit: codeUnit, maxLength: 60, size: 'max' }),
);
const primitive = fc.oneof(
  fc.constantFrom(undefined, null, true, false, -0, NaN),
  fc.integer({ min: -2, max: 130 }),
  fc.integer(),
  fc.double(),
  fc.bigInt(),
  text,
);
const name = fc.oneof(
  fc.constantFrom('__proto__', 'toString', '', '-1', '01', '1e3', '4294967295'),
  fc.string({ unit: fc.constantFrom('a', 'b', '\0', '\xff'), maxLength: 18, size: 'max' }),
  text.map((rest) => `k${rest}`),
);
const key = fc.oneof(name, fc.nat(9), fc.nat(2 ** 32 - 2));

/** A value is a primitive, or one of the graph's objects, so sharing and cycles are common. */
const slot = fc.oneof(fc.record({ value: primitive }), fc.record({ link: fc.nat(40) }));
/** What a getter does to one of the graph's objects. */
const effect = fc.record({ link: fc.nat(40), nth: fc.nat(5), kind: fc.nat(2) });
const property = fc.record({ key, slot, effect: fc.option(effect, { freq: 2 }) });
const slots = (maxLength) => fc.array(slot, { maxLength, size: 'max' });

const EMPTY = {
  object: () => ({}),
  bare: () => Object.create(null),
  instance: () => new Instance(),
  array: () => [],
  map: () => new Map(),
  set: () => new Set(),
};
const container = fc.record({
  kind: fc.constantFrom(...Object.keys(EMPTY)),
  items: fc.oneof(slots(4), slots(12), slots(90)),
  holes: fc.oneof(fc.constant([]), fc.array(fc.nat(90))),
  properties: fc.oneof(fc.constant([]), fc.array(property, { maxLength: 5 })),
});
const leaf = fc
  .oneof(
    fc.date().map((date) => () => new Date(date)),
    fc.float64Array().map((array) => () => array.slice()),
    fc.uint8Array().map((array) => () => Buffer.from(array)),
    fc.uint8Array().map((array) => () => array.slice().buffer),
    primitive.map((value) => () => Object(value)),
    text.map((stack) => () => Object.assign(new TypeError(stack), { stack })),
  )
  .map((make) => ({ make }));
const graph = fc
  .tuple(container, fc.array(fc.oneof(container, container, leaf), { maxLength: 40, size: 'max' }))
  .map(([root, rest]) => [root, ...rest]);

function build(nodes, log) {
  const objects = nodes.map(({ kind, make }) => (make ?? EMPTY[kind])());
  const valueOf = ({ value, link }) => (link === undefined ? value : objects[link % nodes.length]);
  const apply = ({ link, nth, kind }) => {
    const target = valueOf({ link });
    if (nodes[link % nodes.length].make) return;
    const found = Object.keys(target)[nth];
    if (kind === 0) delete target[found];
    // Whether V8 sees a new name on an array depends on how it happens to store the elements.
    else if (kind === 1 && !Array.isArray(target)) define(target, `new${nth}`, { value: nth });
    else if (found !== undefined) define(target, found, { value: 'changed' });
  };
  nodes.forEach(({ kind, items, holes, properties = [] }, id) => {
    const object = objects[id];
    if (kind === 'array') {
      for (const item of items) object.push(valueOf(item));
      for (const hole of holes) delete object[hole];
    }
    if (kind === 'map')
      items.forEach((item, i) => object.set(valueOf(item), valueOf(items.at(-i))));
    if (kind === 'set') for (const item of items) object.add(valueOf(item));
    for (const { key, slot, effect } of properties) {
      const get = () => (log.push([id, key]), apply(effect), valueOf(slot));
      define(object, key, effect ? { get } : { value: valueOf(slot) });
    }
  });
  return objects[0];
}

function define(object, key, descriptor) {
  Object.defineProperty(object, key, { ...descriptor, enumerable: true, configurable: true });
}

/** Returns `undefined` if the bytes are refused with the right error. */
function tryDecode(read) {
  try {
    return { value: read() };
  } catch (error) {
    if (error.code === 'DAT_DTO_ERR_BAD_RESPONSE') return undefined;
    throw error;
  }
}

test('any graph arrives as through node:v8, and its getters run in the same order', (t) => {
  const isSame = (nodes) => {
    const make = (log) => build(nodes, log);
    return isDeepStrictEqual(outcome(viaCodec, make), outcome(viaV8, make));
  };
  t.notThrows(() => fc.assert(fc.property(graph, isSame), fuzzSettings(300)));
});

test("any of fast-check's values arrives as through node:v8", (t) => {
  const anything = fc.anything({
    stringUnit: 'binary',
    withBigInt: true,
    withBoxedValues: true,
    withDate: true,
    withMap: true,
    withSet: true,
    withNullPrototype: true,
    withSparseArray: true,
    withTypedArray: true,
  });
  const isSame = (value) => isDeepStrictEqual(describe(viaCodec(value)), describe(viaV8(value)));
  t.notThrows(() => fc.assert(fc.property(anything, isSame), fuzzSettings(500)));
});

test('a message that is cut short is refused', (t) => {
  const isRefused = (nodes, cut) => {
    const bytes = encode(build(nodes, [])).slice();
    return !tryDecode(() => decode(new DataView(bytes.buffer), 0, cut % bytes.length));
  };
  t.notThrows(() => fc.assert(fc.property(graph, fc.nat(), isRefused), fuzzSettings(100)));
});

test('damaged bytes give a value or the error, whatever lies around them', (t) => {
  const byte = fc.oneof(fc.nat(4), fc.integer({ min: 0xc0, max: 0xdc }), fc.nat(255));
  const damaged = fc
    .tuple(graph, fc.array(fc.tuple(fc.nat(), byte), { minLength: 1, maxLength: 3 }))
    .map(([nodes, changes]) => {
      const bytes = encode(build(nodes, [])).slice();
      for (const [at, value] of changes) bytes[at % bytes.length] = value;
      return bytes;
    });
  const random = fc.array(byte).map((bytes) => Uint8Array.of(1, ...bytes));
  const seen = new Set();
  const isContained = (bytes) => {
    const [first, second] = [0, 0xc4].map((filler) => tryDecode(() => decodeBytes(bytes, filler)));
    seen.add(first ? 'value' : 'error');
    return isDeepStrictEqual(describe(first), describe(second));
  };
  fc.assert(fc.property(fc.oneof(damaged, random), isContained), fuzzSettings(500));
  t.deepEqual([...seen].sort(), ['error', 'value']);
});

test('bytes that change during decoding do not affect other messages', async (t) => {
  const value = { first: 'some text that is long', other: [1, 2.5, { fyrst: 300 }] };
  const original = encode(value).slice();
  const shared = new Uint8Array(new SharedArrayBuffer(original.length));
  const scribble = `
    const { parentPort, workerData: { shared, original } } = require('node:worker_threads');
    shared.set(original);
    parentPort.postMessage('started');
    for (let n = 0; ; n++) {
      const at = n % shared.length;
      Atomics.store(shared, at, (n * 7) % 251);
      Atomics.store(shared, at, original[at]);
    }`;
  const worker = new Worker(scribble, { eval: true, workerData: { shared, original } });
  t.teardown(() => worker.terminate());
  await once(worker, 'message');
  const view = new DataView(shared.buffer);
  let wrong = 0;
  for (let run = 0; run < 10 * fuzzSettings(500).numRuns; run++) {
    tryDecode(() => decode(view, 0, shared.length));
    if (!isDeepStrictEqual(decodeBytes(original), value)) wrong++;
  }
  t.is(wrong, 0);
});
