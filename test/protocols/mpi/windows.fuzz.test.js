/** Windows against a serial computation, and the parser of requests against any bytes. */
import assert from 'node:assert/strict';
import test from 'ava';
import fc from 'fast-check';
import { strided } from 'udapl/mpi';
import {
  encodeRequest,
  MAX_ELEMENTS_SIZE,
  serveRequest,
} from '../../../dist/protocols/mpi/windows/request-format.js';
import { fuzzSettings } from '../../fuzz-settings.js';
import { range } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';
import { jobFor, onEach } from './jobs.js';
import { isBig, isFloat, TYPES } from './properties.js';
import { KINDS, windowsOf } from './window-kinds.js';

const MAX_RANKS = 7;

/** On bigints, or for floating point on numbers. */
const OPERATORS = {
  replace: (_, b) => b,
  sum: (a, b) => a + b,
  product: (a, b) => a * b,
  min: (a, b) => (a < b ? a : b),
  max: (a, b) => (a > b ? a : b),
  and: (a, b) => BigInt(a !== 0n && b !== 0n),
  or: (a, b) => BigInt(a !== 0n || b !== 0n),
  'bit-and': (a, b) => a & b,
  'bit-or': (a, b) => a | b,
  'bit-xor': (a, b) => a ^ b,
};
const namesFor = (Type) => Object.keys(OPERATORS).slice(0, isFloat(Type) ? 5 : undefined);

/** Applies an accumulate to `model`, and returns the old elements. */
function accumulate(model, data, operator, offset) {
  const Type = model.constructor;
  const old = model.slice(offset, offset + data.length);
  const combine = OPERATORS[operator];
  old.forEach((a, i) => {
    const result = isFloat(Type) ? combine(a, data[i]) : combine(BigInt(a), BigInt(data[i]));
    model[offset + i] = isFloat(Type) || isBig(Type) ? result : Number(BigInt.asIntN(40, result));
  });
  return old;
}

/** Integers of any size, with some zeros. Floats are 1 or 2, so that any order gives the same bits. */
function elementsOf(Type, length, seed) {
  return Type.from({ length }, (_, i) => {
    const hash = Math.imul(seed + 1 + i * 7919, 0x9e3779b1);
    if (isFloat(Type)) return 1 + ((hash >>> 9) & 1);
    if (hash % 5 === 0) return isBig(Type) ? 0n : 0;
    return isBig(Type) ? BigInt(hash) * 0x1_2345_6789n : hash >> (32 - 8 * Type.BYTES_PER_ELEMENT);
  });
}

/** A view, backwards and with gaps, of the same elements. */
function spreadOut(data) {
  const array = new data.constructor(2 * data.length + 1);
  data.forEach((value, i) => (array[2 * (data.length - i)] = value));
  return strided(array, { offset: 2 * data.length, shape: [data.length], strides: [-2] });
}

const gathered = ({ array, length }) =>
  array.constructor.from({ length }, (_, i) => array[2 * (length - i)]);

/** Runs a property on windows of a random type and length, over a random number of ranks. */
async function onWindows(t, kind, arbitrary, check) {
  const worlds = await jobFor(t, MAX_RANKS, kind.job);
  const groups = [];
  for (const size of range(MAX_RANKS).map((i) => i + 1)) {
    const split = await onEach(worlds, (world) => world.split(world.rank < size ? 0 : null));
    groups.push(split.slice(0, size));
  }
  const shapes = fc.record({
    size: fc.integer({ min: 1, max: MAX_RANKS }),
    type: fc.nat(TYPES.length - 1),
    length: fc.oneof({ arbitrary: fc.integer({ min: 1, max: 9 }), weight: 4 }, fc.constant(700)),
  });
  const property = fc.asyncProperty(shapes, arbitrary, async ({ size, type, length }, value) => {
    const windows = await windowsOf(groups[size - 1], TYPES[type], length, kind.window);
    const models = range(size).map((rank) => elementsOf(TYPES[type], length, rank));
    windows.forEach((window, rank) => window.data.set(models[rank]));
    await onEach(windows, (window) => window.fence());
    await check(windows, models, value);
    await onEach(windows, (window) => window.fence());
    windows.forEach((window, rank) => assert.deepEqual(window.data, models[rank]));
    await onEach(windows, (window) => window.close());
  });
  await t.notThrowsAsync(fc.assert(property, fuzzSettings(quickOrFull(15, 30))));
}

const steps = fc.array(
  fc.record({
    rank: fc.nat(),
    call: fc.constantFrom('accumulate', 'fetchAccumulate', 'get', 'fetchAdd', 'compareSwap'),
    form: fc.constantFrom('array', 'element', 'strided', 'into'),
    operator: fc.nat(),
    offset: fc.nat(),
    length: fc.nat(),
    seed: fc.nat(1e6),
  }),
  { minLength: 1, maxLength: 40, size: 'max' },
);

function operandOf(model, { form, offset, length, seed }) {
  offset %= model.length;
  length = form === 'element' ? 1 : length % (model.length - offset + 1);
  const data = elementsOf(model.constructor, length, seed);
  const given = { element: data[0], strided: spreadOut(data) }[form] ?? data.slice();
  return { offset, data, given };
}

/** Starts a step, applies it to `model`, and returns its result to come and the expected one. */
function start(window, to, model, step) {
  const Type = model.constructor;
  const { call, form } = step;
  const { offset, data, given } = operandOf(model, step);
  const operator = namesFor(Type)[step.operator % namesFor(Type).length];
  const into = form === 'into' || form === 'strided' ? { into: given } : {};
  const plain = (result) => (form === 'strided' ? gathered(result) : result);
  if (call === 'fetchAdd' && isBig(Type)) {
    const [old] = accumulate(model, [BigInt(step.seed)], 'sum', offset);
    return [window.fetchAdd(step.seed, { at: to, offset }), old];
  }
  if (call === 'compareSwap' && isBig(Type)) {
    const old = model[offset];
    const isHit = step.seed % 2 === 0;
    if (isHit) model[offset] = BigInt(step.seed);
    return [window.compareSwap(isHit ? old : old ^ 1n, step.seed, { at: to, offset }), old];
  }
  if (call === 'get') {
    const { length } = data;
    const read = window.get({ from: to, offset, length, atomic: true, ...into });
    return [read.then(plain), model.slice(offset, offset + length)];
  }
  const old = accumulate(model, data, operator, offset);
  if (call === 'accumulate') return [window.accumulate(given, operator, { to, offset }), undefined];
  const fetched = window.fetchAccumulate(given, operator, { to, offset, ...into });
  return [fetched.then(plain), form === 'element' ? old[0] : old];
}

for (const [name, kind] of Object.entries(KINDS)) {
  test.serial(`${name}: one origin's accumulates and atomics take effect in call order`, (t) =>
    onWindows(t, kind, fc.tuple(steps, fc.nat()), async (windows, models, [all, shift]) => {
      const started = all.map((step) => {
        const to = (step.rank + shift) % windows.length;
        return start(windows[step.rank % windows.length], to, models[to], step);
      });
      const results = await Promise.all(started.map(([result]) => result));
      started.forEach(([, expected], i) => assert.deepEqual(results[i], expected, `step ${i}`));
    }),
  );

  test.serial(`${name}: accumulates from all ranks at once lose no element`, (t) =>
    onWindows(t, kind, fc.tuple(steps, fc.nat()), (windows, models, [all, choice]) => {
      const Type = models[0].constructor;
      // Clamping makes no difference to the order, since no operand is negative.
      const names = namesFor(Type).slice(1);
      const operator = names[choice % names.length];
      for (const step of all) {
        const to = step.seed % Math.min(2, windows.length);
        const window = windows[step.rank % windows.length];
        const { offset, data, given } = operandOf(models[to], step);
        const isAdd = step.call === 'fetchAdd' && operator === 'sum' && isBig(Type);
        accumulate(models[to], isAdd ? [1n] : data, operator, offset);
        if (isAdd) void window.fetchAdd(1, { at: to, offset });
        else void window.accumulate(given, operator, { to, offset });
      }
    }),
  );

  test.serial(`${name}: what ranks do under locks is as if they had taken turns`, (t) =>
    onWindows(t, kind, steps, (windows, models, all) =>
      onEach(range(windows.length), async (rank) => {
        const window = windows[rank];
        for (const step of all.filter((each) => each.rank % windows.length === rank)) {
          const to = step.seed % Math.min(2, windows.length);
          const model = models[to];
          const shared = step.call === 'get';
          await window.lock(to, { shared });
          const before = model.slice();
          const into = spreadOut(new model.constructor(model.length));
          assert.deepEqual(gathered(await window.get({ from: to, into })), before);
          if (kind.window.shared) assert.deepEqual(window.dataOf(to), before);
          assert.deepEqual(model, before, 'another rank wrote under the lock');
          if (!shared) {
            const { offset, data, given } = operandOf(model, step);
            model.set(data, offset);
            if (kind.window.shared && step.form === 'array') window.dataOf(to).set(data, offset);
            else void window.put(given, { to, offset });
          }
          await window.unlock(to);
        }
      }),
    ),
  );
}

test('a request is applied within its range, or refused with nothing changed', (t) => {
  const outcomes = new Set();
  const requests = fc.record({
    window: fc.constantFrom(0, 0, 0, 1),
    area: fc.constantFrom(0, 0, 0, 1, 2),
    operator: fc.constantFrom('compare-swap', 'no-op', 'unknown', ...Object.keys(OPERATORS)),
    at: fc.oneof({ arbitrary: fc.constantFrom(0, 8, 56, 64, -8, 3), weight: 5 }, fc.double()),
    size: fc.constantFrom(8, 8, 8, 16, 0, 3, 2 ** 32 - 8),
    operand: fc.constantFrom(8, 8, 16, 0).map((length) => new Uint8Array(length).fill(3)),
    old: fc.constantFrom(undefined, []),
  });
  const cuts = fc.oneof({ arbitrary: fc.constant(0), weight: 5 }, fc.nat(24));
  const property = fc.property(fc.constantFrom(...TYPES), requests, cuts, (Type, request, cut) => {
    const bytes = new Uint8Array(64);
    const length = encodeRequest(request, bytes) - cut;
    const memory = new Uint8Array(80).fill(1);
    const data = new Type(memory.buffer, 8, 64 / Type.BYTES_PER_ELEMENT);
    const reply = new Uint8Array(MAX_ELEMENTS_SIZE);
    let [from, to] = [0, 0];
    try {
      serveRequest(bytes.subarray(0, length), reply, (id) => (id === 0 ? data : undefined));
      [from, to] = [8 + request.at, 8 + request.at + request.size];
      assert.ok(from >= 8 && to <= 72);
      outcomes.add('applied');
    } catch (error) {
      if (error.code !== 'DAT_DTO_ERR_BAD_RESPONSE') throw error;
      outcomes.add(error.message);
    }
    return memory.every((byte, i) => byte === 1 || (i >= from && i < to));
  });
  fc.assert(property, fuzzSettings(3000));
  t.is(outcomes.size, 6, [...outcomes].join('; '));
});
