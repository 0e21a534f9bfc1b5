/** What moves while a rank computes: receives with no help, and everything under `progress()`. */
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import test from 'ava';
import { start, succeeds } from '../../../cli/programs.js';
import { range } from '../../../helpers.js';
import { registeredBytes } from '../../registered.js';
import { detach, isIntact, numbers } from '../hostile.js';
import { adapterOf, connectPairs, jobFor, onEach } from '../jobs.js';
import { programPath } from '../outcomes.js';

test.serial('shm: a receive completes while its sender is blocked', async (t) => {
  const folder = mkdtempSync(join(tmpdir(), 'udapl-overlap-'));
  t.teardown(() => rmSync(folder, { recursive: true }));
  const command = ['run', '-n', 2, programPath('overlap'), folder];
  t.regex(await succeeds(t, start(t, 'cli/main.js', command)), /every receive overlapped/);
});

/** No microtask runs meanwhile. */
function progressUntil(worlds, isDone) {
  while (!isDone()) for (const world of worlds) world.progress();
}

for (const link of ['shm', 'tcp']) {
  test.serial(`${link}: progress() alone connects, and moves a burst of messages`, async (t) => {
    const worlds = await jobFor(t, 2, { links: [link] });
    const lengths = [...range(60).map(() => 2000), 1, 5000, 700_000, 2];
    const arrays = lengths.map((length) => new Float64Array(length));
    const calls = lengths.flatMap((length, seed) => [
      worlds[0].send(numbers(length, seed), { to: 1 }),
      worlds[1].receive({ into: arrays[seed] }),
    ]);
    progressUntil(worlds, () => arrays.every((array) => array.at(-1) !== 0));
    await Promise.all(calls);
    t.true(arrays.every((array, seed) => isIntact(array, lengths[seed], seed)));
  });

  test.serial(`${link}: progress() alone connects, and steps a queue of collectives`, async (t) => {
    const worlds = await jobFor(t, 5, { links: [link] });
    const results = [];
    const calls = worlds.flatMap((world) =>
      [2, 60_000].flatMap((length) => {
        const data = new Float64Array(length).fill(1);
        const into = (times = 1) => {
          results.push(new Float64Array(length * times));
          return { into: results.at(-1) };
        };
        return [
          world.barrier(),
          world.allReduce(data, 'sum', into()),
          world.broadcast(data, { root: 3, ...into() }),
          world.scan(data, (left, right) => left + right, into()),
          world.allGather(data, into(5)),
          world.allToAll(Array(5).fill(data), into(5)),
        ];
      }),
    );
    progressUntil(worlds, () => results.every((result) => !result.includes(0)));
    await Promise.all(calls);
    t.is(results[0][0], 5);
  });
}

test.serial('every row of a matrix is exposed, however many are', async (t) => {
  const [a, b] = await jobFor(t, 2, { links: ['shm'] });
  await connectPairs([a, b]);
  const matrix = numbers(80 * 8192);
  const sent = range(80).map((i) => a.send(matrix.subarray(i * 8192, (i + 1) * 8192), { to: 1 }));
  const sends = a.job.peers.get(1).outbound.unfinished();
  t.deepEqual(
    sends.map(({ exposure }) => exposure?.isInPlace),
    Array(80).fill(true),
  );
  for (const i of range(80)) t.is((await b.receive()).data[0], i * 8192 + 1);
  await Promise.all(sent);
});

test.serial('an exchange whose receive fails gets its exposed array back', async (t) => {
  const worlds = await jobFor(t, 2, { links: ['shm'] });
  await connectPairs(worlds);
  await onEach(worlds, async (world) => {
    const other = 1 - world.rank;
    const data = numbers(20_000, world.rank);
    const options = { to: other, from: other, into: new Float64Array(1) };
    await t.throwsAsync(world.sendReceive(data, options), { code: 'DAT_LENGTH_ERROR' });
    data.fill(0);
    await world.barrier();
    t.true(isIntact((await world.receive()).data, 20_000, other));
  });
});

test.serial(
  'an array that came inside a value stays transferable when it is sent on',
  async (t) => {
    const [a, b] = await jobFor(t, 2, { links: ['shm'] });
    const [{ data }] = await Promise.all([b.receive(), a.send([numbers(9000)], { to: 1 })]);
    await Promise.all([a.receive(), b.send(data[0], { to: 0 })]);
    t.true(detach(data[0]));
  },
);

test.serial('snapshots are bounded, and the sends past the bound arrive too', async (t) => {
  const [a, b] = await jobFor(t, 2, { links: ['shm'] });
  await connectPairs([a, b]);
  // A call has made this array, so it is not registered.
  const [, data] = await Promise.all([
    b.broadcast(numbers(2 ** 19), { root: 1 }),
    a.broadcast(undefined, { root: 1 }),
  ]);
  const sent = Promise.all(range(70).map(() => a.send(data, { to: 1 })));
  const MiB = 2 ** 20;
  t.true(Math.abs(registeredBytes(adapterOf(a)) / MiB - 256) < 8);
  const into = new Float64Array(data.length);
  for (let i = 0; i < 70; i++) t.is((await b.receive({ into: into.fill(0) })).data.at(-1), 2 ** 19);
  await sent;
  t.true(registeredBytes(adapterOf(a)) < 72 * MiB);
});
