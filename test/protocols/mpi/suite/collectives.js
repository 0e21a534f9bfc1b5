/** The order, timeouts and errors of collectives. ../collectives.fuzz.test.js checks their results. */
import test from 'ava';
import { failureOf, range } from '../../../helpers.js';
import { quickOrFull } from '../../../matrix.js';
import { detach } from '../hostile.js';
import { connectPairs, isPending, jobFor, onEach } from '../jobs.js';

test.serial('no rank leaves a barrier before the last has entered', async (t) => {
  const worlds = await jobFor(t, quickOrFull(3, 9));
  for (let size = 2; size <= worlds.length; size++) {
    const all = await onEach(worlds, (w) => w.split(w.rank < size ? 0 : null, { key: -w.rank }));
    const ranks = all.slice(0, size);
    for (const late of [ranks[0], ranks.at(-1)]) {
      const early = ranks.filter((comm) => comm !== late).map((comm) => comm.barrier());
      t.true(await isPending(Promise.race(early), worlds));
      await Promise.all([late.barrier(), ...early]);
    }
  }
});

test.serial('a sum that rounds has the same bits on every rank, whoever comes first', async (t) => {
  const ranks = await jobFor(t, quickOrFull(3, 7));
  for (const length of [5, 20_000]) {
    const dataOf = ({ rank }) =>
      Float64Array.from(range(length), (i) => Math.tan(i + rank) * 10 ** rank);
    const [first, ...rest] = await onEach(ranks, (comm) => comm.allReduce(dataOf(comm), 'sum'));
    const again = await onEach(ranks, async (comm) => {
      await new Promise((resolve) => setTimeout(resolve, 3 * ((comm.rank * 5) % 7)));
      return comm.allReduce(dataOf(comm), 'sum');
    });
    for (const result of [...rest, ...again])
      t.true(result.every((sum, i) => Object.is(sum, first[i])));
  }
});

test.serial('a collective with bad arguments is refused, and has not begun', async (t) => {
  const ranks = await jobFor(t, 2);
  const [comm] = ranks;
  const four = new Int32Array(4);
  const refusals = [
    [comm.broadcast(1, { root: 2 }), /root must be a rank from 0 to 1, not 2/],
    [comm.broadcast(1, { root: undefined }), /root must be a rank/],
    [comm.gather(1, { rot: 1 }), /An option of gather must be one of 'root'/],
    [comm.allReduce(1, 'toString'), /operator must be 'sum'/],
    [comm.allReduce([1, 2], 'sum'), /data must be a typed array, a number or a bigint/],
    [comm.allReduce(new Int32Array(2), 'sum', { into: new Uint32Array(2) }), /cannot take/],
    [comm.scan(new Int32Array(2), 'sum', { into: new Int32Array(1) }), /room for 1 elements/],
    [comm.scatter([1]), /a value for each of 2 ranks/],
    [comm.allToAll(new Uint8Array(3)), /divides into 2 equal parts/],
    [comm.allGather(() => 1), /cannot be sent/],
    [
      comm.allReduce(new Float32Array(1), 'bit-or'),
      /'bit-or' combines integers, not .* Float32Array/,
    ],
    [comm.scan(new Float64Array(1), 'and'), /'and' combines integers/],
    [comm.allReduce(0.5, 'or'), /For 'or', data must be an array of integers, a safe integer/],
    [comm.allReduce(2 ** 53, 'bit-xor'), /a safe integer/],
    [comm.allReduce(true, 'sum'), /data must be a typed array, a number or a bigint/],
    [comm.allReduce(true, 'and', { into: new Uint8Array(1) }), /With into, data must be a typed/],
    [comm.allReduce(1, 'min-location'), /data must be { value, location }, not 1/],
    [comm.allReduce({ value: 1, location: 0, name: '' }, 'min-location'), /{ value, location }/],
    [comm.allReduce({ value: '1', location: 0 }, 'max-location'), /value must be a number/],
    [comm.allReduce({ value: 1, location: 0.5 }, 'max-location'), /location must be a safe/],
    [comm.scan({ value: four, location: 0 }, 'max-location'), /typed array of 4 integers/],
    [comm.scan({ value: four, location: new Float32Array(4) }, 'max-location'), /4 integers/],
    [comm.scan({ value: four, location: four }, 'max-location', { into: four }), /into must be {/],
    [comm.reduceScatter(new Int32Array(3), 'sum'), /divides into 2 equal parts/],
    [comm.reduceScatter(four, 'sum', { counts: [1, 2] }), /add up to 3, but data has 4/],
    [comm.reduceScatter(four, 'sum', { counts: [4] }), /counts must be an array of 2 integers/],
    [comm.reduceScatter(four, 'sum', { counts: [5, -1] }), /counts\[1\] must be an integer from 0/],
    [comm.reduceScatter(four, 'sum', { into: new Int32Array(1) }), /room for 1 elements, not 2/],
    [comm.scatter(four, { displacements: [0, 2] }), /counts must be an array of 2 integers/],
    [comm.scatter([1, 2], { counts: [1, 1] }), /With counts, data must be a typed array/],
    [
      comm.scatter(four, { counts: [1, 2], displacements: [0, 3] }),
      /rank 1, of 2 elements from 3, ends past the 4 of data/,
    ],
    [comm.gather(four, { counts: [4, 4] }), /With counts, into must be a typed array/],
    [comm.gather(four, { into: four, counts: [2, 2] }), /Rank 0 gave 4 elements, but .* has 2/],
    [comm.allGather(four, { into: [four] }), /a list of one for each of 2 ranks/],
    [comm.allGather(four, { into: [four, null] }), /into\[1\] must be a typed array or a strided/],
    [
      comm.allToAll(four, { into: four, receiveCounts: [2, 2], receiveDisplacements: [1, 0] }),
      /receiveDisplacements, the parts of into for ranks 1 and 0 overlap/,
    ],
    [comm.allToAll(four, { recvCounts: [2, 2] }), /An option of allToAll must be one of/],
    [comm.split(undefined), /color must be an integer/],
    [comm.barrier({ signal: AbortSignal.abort() }), /barrier was aborted/],
  ];
  await Promise.all(
    refusals.map(([call, message]) => t.throwsAsync(call, { name: 'DatError', message })),
  );
  t.deepEqual(await onEach(ranks, (each) => each.allReduce(1, 'sum')), [2, 2]);
});

test.serial('a collective that times out goes on, as the completion of its error', async (t) => {
  const [early, late] = await jobFor(t, 2);
  const error = await t.throwsAsync(early.allReduce(1, 'sum', { timeout: 5 }), {
    code: 'DAT_TIMEOUT_EXPIRED',
  });
  t.false(Object.keys(error).includes('completion'));
  t.deepEqual(await Promise.all([late.allReduce(2, 'sum'), error.completion]), [3, 3]);
});

for (const [mistake, call, message] of [
  ['another collective', (world) => world.barrier(), /called \w+ as collective 1 where/],
  ['another length', (world) => world.allReduce(new Int32Array(3), 'sum'), /Int32Array\(3\)/],
  ['another type', (world) => world.allReduce(new Float32Array(2), 'sum'), /Float32Array\(2\)/],
]) {
  test.serial(`a rank that calls ${mistake} fails the job, which says so`, async (t) => {
    const [right, wrong] = await jobFor(t, 2);
    await Promise.all([
      t.throwsAsync(right.allReduce(new Int32Array(2), 'sum'), { message }),
      t.throwsAsync(call(wrong), { message }),
    ]);
    await t.throwsAsync(right.barrier(), { name: 'RankFailedError' });
  });
}

const ints = (length) => new Int32Array(length);

for (const [mistake, call, message] of [
  [
    'counts',
    (w) => w.reduceScatter(ints(4), 'sum', { counts: [1 + w.rank, 3 - w.rank] }),
    /other data/,
  ],
  [
    'kinds of located value',
    (w) => w.allReduce({ value: w.rank ? 1 : 1n, location: 0 }, 'min-location'),
    /'min-location' other data than this rank: \w+ at number came for/,
  ],
  [
    'lengths for a list of into',
    (w) => w.allToAll(ints(2 + 2 * w.rank), { into: [ints(1 + w.rank), ints(1 + w.rank)] }),
    /gave \d elements, but its place in into has \d/,
  ],
  [
    'types to allToAll',
    (w) =>
      w.allToAll(w.rank ? ints(2) : new Float32Array(2), {
        into: w.rank ? ints(2) : new Float32Array(2),
      }),
    /cannot take/,
  ],
  [
    'collectives, one of them allToAll',
    (w) => (w.rank ? w.barrier() : w.allToAll([1, 2])),
    /called \w+ as collective 1 where/,
  ],
]) {
  test.serial(`ranks that give different ${mistake} fail the job, which says so`, async (t) => {
    const errors = await onEach(await jobFor(t, 2), (world) => failureOf(call(world)));
    for (const error of errors) t.regex(error.message, message);
  });
}

test.serial('a short allToAll in place works with no credit left', async (t) => {
  const worlds = await jobFor(t, 3);
  await onEach(worlds, async (world) => {
    const { rank } = world;
    // Unreceived messages use up the credit, so that the blocks take a rendezvous.
    const sends = range(20).map(() => world.send(ints(4096), { to: (rank + 1) % 3 }));
    const data = Int32Array.from(range(3 * 4096), (i) => 3 * rank + (i >> 12));
    await world.allToAll(data, { into: data });
    t.true(data.every((value, i) => value === 3 * (i >> 12) + rank));
    await Promise.all([...sends, ...sends.map(() => world.receive())]);
  });
});

test.serial('allToAll fails when every rank loses the array of a long block', async (t) => {
  const worlds = await jobFor(t, 2);
  await connectPairs(worlds);
  const arrays = worlds.map(() => ints(16_000));
  const calls = worlds.map((world) => failureOf(world.allToAll(arrays[world.rank])));
  arrays.forEach(detach);
  for (const { message } of await Promise.all(calls)) t.regex(message, /transferred or resized/);
});

class Matrix extends Float64Array {
  constructor(rows, columns) {
    super(rows * columns);
  }
}
class Vector extends Float64Array {}

test.serial('a subclass with a constructor of its own is like any array', async (t) => {
  const worlds = await jobFor(t, 3);
  const isAll = (array, value) => array.length > 0 && array.every((each) => each === value);
  await onEach(worlds, async (world) => {
    const matrix = new Matrix(300, 100).fill(world.rank + 1);
    await world.allReduce(matrix, 'sum', { into: matrix });
    t.true(isAll(matrix, 6));
    await world.broadcast(matrix.fill(world.rank + 1), { into: matrix });
    t.true(isAll(matrix, 1));
    t.true(isAll(await world.scatter(matrix), 1));
    await world.allGather(new Float64Array(10_000).fill(2), { into: matrix });
    t.true(isAll(matrix, 2));
    const to = world.rank;
    const from = world.rank;
    for (const into of [matrix, new Vector(9)]) {
      const { data } = await world.sendReceive(Float64Array.of(7, 8), { to, from, into });
      t.deepEqual([[...data], data instanceof Vector], [[7, 8], into instanceof Vector]);
    }
  });
});

test.serial('lengths that choose different algorithms fail every rank', async (t) => {
  const worlds = await jobFor(t, 2);
  const reduce = (world) => failureOf(world.allReduce(new Float64Array(2048 >> world.rank), 'sum'));
  for (const { message } of await onEach(worlds, reduce)) t.regex(message, /of a long array/);
});

for (const name of ['reduce', 'allReduce']) {
  test.serial(`${name} fails the job whichever ranks have a long array`, async (t) => {
    for (const size of quickOrFull([3], [3, 4])) {
      // Each bit is set for a rank whose array is long.
      for (const longRanks of quickOrFull([0b010], range(2 ** size - 1).slice(1))) {
        const outcomes = await onEach(await jobFor(t, size), (world) => {
          const data = new Float64Array((longRanks >> world.rank) & 1 ? 4096 : 1);
          return failureOf(world[name](data, 'sum').then(() => world.barrier()));
        });
        for (const { message } of outcomes) t.regex(message, /of a long array/);
      }
    }
  });
}
