/** Strided views by themselves, and their misuse. ../calls.fuzz.test.js has them in collectives. */
import { serialize } from 'node:v8';
import test from 'ava';
import fc from 'fast-check';
import { strided } from '../../../../dist/protocols/mpi/strided.js';
import { fuzzSettings } from '../../../fuzz-settings.js';
import { range } from '../../../helpers.js';
import { detach, LOSSES, numbers, outcomeOf } from '../hostile.js';
import { jobFor, onEach } from '../jobs.js';
import { arrayOf, same, TYPES } from '../properties.js';

const axis = fc.record({
  count: fc.oneof(fc.nat(4), fc.integer({ min: 1, max: 3 })),
  stride: fc.oneof(fc.integer({ min: -9, max: 9 }), fc.constantFrom(1, 2, 60)),
});
const setting = fc.record({
  Type: fc.constantFrom(...TYPES),
  outer: fc.array(axis, { maxLength: 3 }),
  inner: fc.oneof(axis, fc.constant({ count: 60, stride: 1 })),
  cuts: fc.tuple(fc.nat(), fc.nat()),
});

test('a view packs and unpacks the elements that nested loops reach', (t) => {
  const check = ({ Type, outer, inner, cuts }) => {
    const axes = [...outer, inner];
    const steps = axes.reduce(
      (starts, { count, stride }) =>
        starts.flatMap((at) => range(count).map((i) => at + i * stride)),
      [0],
    );
    const offset = -Math.min(0, ...steps) + (cuts[0] % 2);
    const indexes = steps.map((step) => offset + step);
    const array = arrayOf(Type, Math.max(0, ...indexes) + 2, 1).subarray(1);
    const [shape, strides] = ['count', 'stride'].map((name) => axes.map((each) => each[name]));
    const view = strided(array, { offset, shape, strides });
    same(
      t,
      view.pack(),
      Type.from(indexes, (index) => array[index]),
    );

    const [start, end] = cuts.map((cut) => cut % (view.length + 1)).sort((a, b) => a - b);
    const packed = arrayOf(Type, end - start, 2);
    const expected = array.slice();
    packed.forEach((value, i) => (expected[indexes[start + i]] = value));
    view.unpack(packed, start);
    same(t, array, expected);
  };
  fc.assert(fc.property(setting, check), fuzzSettings(400));
});

test('a view keeps the bits of a NaN', (t) => {
  const bits = BigUint64Array.of(0x7ff0_0000_0000_0001n, 0n, 0xfff8_1234_0000_0000n);
  const packed = strided(new Float64Array(bits.buffer), { shape: [2], strides: [2] }).pack();
  t.deepEqual([...new BigUint64Array(packed.buffer)], [bits[0], bits[2]]);
});

test('a view that is malformed, or leaves its array, is refused', (t) => {
  const array = new Int32Array(6);
  for (const [options, message] of [
    [{ shape: [3], strides: [3] }, /from index 0 to 6, but its array has 6 elements/],
    [{ offset: 1, shape: [3], strides: [-1] }, /from index -1 to 1/],
    [{ shape: [2, 2], strides: [1] }, /strides must be as long as shape/],
    [{ shape: [], strides: [] }, /shape must be an array of 1 to 32 integers/],
    [{ shape: [1.5], strides: [1] }, /Each entry of shape must be an integer/],
    [{ shape: [2 ** 20, 2 ** 20], strides: [0, 0] }, /The product of shape/],
    [{ shape: [1], stride: [1] }, /An option of strided/],
  ]) {
    t.throws(() => strided(array, options), { code: 'DAT_INVALID_PARAMETER', message });
  }
  t.throws(() => strided([1], { shape: [1], strides: [1] }), { message: /must be a typed array/ });
});

test.serial('a view inside another value is refused, not serialised', async (t) => {
  const [world] = await jobFor(t, 1);
  const view = strided(numbers(4), { shape: [2], strides: [2] });
  const message = /a strided view, which cannot be part of another value/;
  await t.throwsAsync(world.broadcast({ view }), { message });
  await t.throwsAsync(world.allToAll([[view]]), { message });
  await t.throwsAsync(world.send(new Map([[0, view]]), { to: 0 }), { message });
  t.throws(() => serialize(view), { message });
});

test.serial('a view whose array has lost its memory refuses the call', async (t) => {
  const worlds = await jobFor(t, 2);
  const [world] = worlds;
  for (const { make, lose } of Object.values(LOSSES)) {
    const view = strided(make(8), { offset: 1, shape: [4], strides: [2] });
    t.true(lose(view.array));
    for (const call of [
      world.allReduce(view, 'sum'),
      world.broadcast(numbers(4), { into: view }),
      world.allToAll([view, view]),
      world.allGather(numbers(4), { into: [numbers(4), view] }),
      world.gather(numbers(2), { into: view, counts: [2, 2] }),
    ]) {
      t.is(await outcomeOf(call), 'DAT_INVALID_PARAMETER');
    }
  }
  t.deepEqual(await onEach(worlds, (each) => each.allReduce(1, 'sum')), [2, 2]);
});

test.serial('a view that loses its memory during a collective fails it', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const into = strided(numbers(8), { shape: [4], strides: [2] });
  const call = a.broadcast(undefined, { root: 1, into });
  t.true(detach(into.array));
  void outcomeOf(b.broadcast(numbers(4), { root: 1 }));
  await t.throwsAsync(call, { code: 'DAT_INVALID_PARAMETER', message: /transferred or resized/ });
});
