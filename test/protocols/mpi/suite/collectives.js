/** The order, timeouts and errors of collectives. ../collectives.fuzz.test.js checks their results. */
import test from 'ava';
import { failureOf, range } from '../../../helpers.js';
import { quickOrFull } from '../../../matrix.js';
import { isPending, jobFor, onEach } from '../jobs.js';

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
