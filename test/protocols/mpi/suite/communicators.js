/** Derived communicators and grids: their lifetime, order and errors. */
import test from 'ava';
import { Topology } from '../../../../dist/protocols/mpi/topology.js';
import { failureOf, range, until } from '../../../helpers.js';
import { detach, isIntact, numbers, outcomeOf, withGetter } from '../hostile.js';
import { connectPairs, jobFor, onEach } from '../jobs.js';

const RING = { dimensions: 1, periodic: true };

async function ringFor(t, size) {
  const worlds = await jobFor(t, size);
  await connectPairs(worlds);
  return onEach(worlds, (world) => world.createGrid(RING));
}

test('sizes that are left out are as equal as can be, largest first', (t) => {
  for (const [size, dimensions, expected] of [
    [6, 2, [3, 2]],
    [7, 2, [7, 1]],
    [72, 2, [9, 8]],
    [16, 3, [4, 2, 2]],
    [1000, 3, [10, 10, 10]],
    [6, [0, 3, 0], [2, 3, 1]],
    [24, [4, null, null], [4, 3, 2]],
    [1, 3, [1, 1, 1]],
  ]) {
    t.deepEqual(Topology.of({ dimensions }, size).dimensions, expected);
  }
  t.deepEqual(Topology.of({ periodic: [true, false] }, 12).dimensions, [4, 3]);
});

test.serial('a duplicate, and self, have message spaces of their own', async (t) => {
  await onEach(await jobFor(t, 2), async (world) => {
    const copy = await world.duplicate();
    const { rank, self } = world;
    t.deepEqual([copy.rank, copy.size, self.rank, self.size], [rank, 2, 0, 1]);
    await world.send('world', { to: rank });
    await copy.send('copy', { to: rank });
    await self.send('self', { to: 0 });
    t.deepEqual(await self.receive(), { data: 'self', from: 0, tag: 0 });
    t.is((await copy.receive()).data, 'copy');
    t.is((await world.receive()).data, 'world');
    t.is(world.self, self);
    await self.close();
    t.is(await world.self.allReduce(5, 'sum'), 5);
    await world.finalize();
    t.is(await outcomeOf(world.self.barrier()), 'DAT_INVALID_STATE');
  });
});

test.serial('a bad grid, list of ranks or exchange is refused, and has not begun', async (t) => {
  const grids = await ringFor(t, 2);
  const [grid] = grids;
  const two = numbers(2);
  const contexts = grid.job.matchTables.size;
  const controller = new AbortController();
  const aborting = withGetter([], 0, () => controller.abort());
  for (const [call, message] of [
    [grid.createGrid(), /The options of createGrid must be an object/],
    [grid.createGrid({}), /dimensions must be a number of axes, or an array/],
    [grid.createGrid({ dimensions: 0 }), /number of axes must be an integer from 1 to 32/],
    [grid.createGrid({ dimensions: [1, 1] }), /1 by 1 cannot have exactly the 2 ranks/],
    [grid.createGrid({ dimensions: [3, null] }), /3 by any cannot have/],
    [grid.createGrid({ dimensions: [2, undefined] }), /dimensions\[1\] must be an integer/],
    [grid.createGrid({ dimensions: 2, periodic: [true] }), /a boolean for each of 2 axes/],
    [grid.createGrid({ periodic: [1] }), /periodic\[0\] must be true or false/],
    [grid.createCommunicator([0, 2]), /ranks\[1\] must be an integer from 0 to 1/],
    [grid.createCommunicator([1, 1]), /ranks must be all different/],
    [grid.createCommunicator(0), /ranks must be an array of integers/],
    [grid.subGrid([0]), /keep\[0\] must be true or false/],
    [grid.exchange([1]), /a value for each of 2 neighbours/],
    [grid.exchange([1, () => 1]), /cannot be sent/],
    [grid.exchange(two, { into: [two] }), /an entry for each of 2 neighbours/],
    [grid.exchange(two, { into: numbers(3) }), /divides into 2 equal parts/],
    [grid.exchange(two, { into: [two, undefined] }), /into\[1\] must be a typed array/],
    [grid.exchange([1, aborting], { signal: controller.signal }), /exchange was aborted/],
  ].map(([call, message]) => [failureOf(call), message])) {
    t.regex((await call).message, message);
  }
  t.is(grid.job.matchTables.size, contexts);
  t.throws(() => grid.shift(1), { message: /axis must be an integer from 0 to 0/ });
  t.throws(() => grid.shift(0, 0.5), { message: /steps must be an integer/ });
  t.throws(() => grid.rankOf([0, 0]), { message: /coordinates must be an array of 1 integers/ });
  t.throws(() => grid.coordinatesOf(2), { message: /a rank from 0 to 1/ });
  const results = await onEach(grids, (each) => each.exchange(['down', 'up']));
  t.deepEqual(results[1], ['up', 'down']);
  await onEach(grids, (each) => each.close());
  t.is(grid.job.matchTables.size, contexts - 4);
  t.is(await outcomeOf(grid.exchange([1, 2])), 'DAT_INVALID_STATE');
});

for (const [mistake, call, message] of [
  [
    'shapes',
    (world) => world.createGrid({ dimensions: world.rank ? [2, 1] : [1, 2] }),
    /asked for a grid of \d by \d, and this rank for a grid of/,
  ],
  [
    'lists of ranks',
    (world) => world.createCommunicator(world.rank ? [1, 0] : [0, 1]),
    /did not all give this same list/,
  ],
  [
    'lengths in an exchange',
    async (world) => {
      const data = numbers(2 + 2 * world.rank);
      return (await world.createGrid(RING)).exchange(data, { into: data });
    },
    /gave \d elements, but its place in into has \d/,
  ],
]) {
  test.serial(`ranks that give different ${mistake} fail the job, which says so`, async (t) => {
    const errors = await onEach(await jobFor(t, 2), (world) => failureOf(call(world)));
    for (const error of errors) t.regex(error.message, message);
  });
}

test.serial('exchanges start inside their calls, behind a collective that waits', async (t) => {
  const grids = await ringFor(t, 3);
  const halos = grids.map(() => range(2).map(() => new Float64Array(2)));
  const run = (grid) => [
    grid.gather(0),
    ...halos[grid.rank].map((into, call) => grid.exchange(numbers(2, call), { into })),
  ];
  // Rank 0 cannot finish its gather until rank 2 has called it.
  const early = grids.slice(0, 2).flatMap(run);
  await until(() => halos[1].every(([fromBelow]) => fromBelow > 0));
  t.deepEqual(halos[1], [Float64Array.of(2, 0), Float64Array.of(1e6 + 2, 0)]);
  await Promise.all([...early, ...run(grids[2])]);
});

test.serial('progress() alone completes an exchange, and many may be in flight', async (t) => {
  const grids = await ringFor(t, 2);
  for (const [calls, length] of [
    [40, 2],
    [3, 6000],
  ]) {
    const halos = grids.map(() => range(calls).map(() => new Float64Array(2 * length)));
    const exchanges = grids.flatMap((grid) =>
      halos[grid.rank].map((into, call) => {
        const data = numbers(length, 2 * call + grid.rank);
        return grid.exchange([data, data], { into });
      }),
    );
    const hasArrived = (halo) => halo[length - 1] > 0 && halo.at(-1) > 0;
    while (!halos.flat().every(hasArrived)) grids[0].progress();
    for (const [index, results] of (await Promise.all(exchanges)).entries()) {
      const seed = 2 * (index % calls) + Number(index < calls);
      t.true(results.every((result) => isIntact(result, length, seed)));
    }
  }
});

test.serial('closing a grid lets its exchange finish', async (t) => {
  await onEach(await ringFor(t, 2), async (grid) => {
    const exchange = grid.exchange([numbers(9000, 1), numbers(9000, 2)]);
    await grid.close();
    t.true(isIntact((await exchange)[0], 9000, 2));
  });
});

test.serial('a rank that loses an array in an exchange fails the job', async (t) => {
  const [a, b] = await ringFor(t, 2);
  const into = numbers(4);
  const call = a.exchange(numbers(4), { into });
  t.true(detach(into));
  void outcomeOf(b.exchange(numbers(4)));
  await t.throwsAsync(call, { code: 'DAT_INVALID_PARAMETER', message: /transferred or resized/ });
  t.like(await failureOf(b.barrier()), { name: 'RankFailedError', rank: 0 });
});
