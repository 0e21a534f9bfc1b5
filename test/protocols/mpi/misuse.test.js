/** Unusual arrays, failed halves and mismatched ranks give the right bytes or an error. */
import test from 'ava';
import { prefixLines } from '../../../dist/cli/run/output.js';
import { failureOf, range, yieldsToEventLoop } from '../../helpers.js';
import { jobFor, onEach } from './jobs.js';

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
    const [to, from] = [world.rank, world.rank];
    for (const into of [matrix, new Vector(9)]) {
      const { data } = await world.sendReceive(Float64Array.of(7, 8), { to, from, into });
      t.deepEqual([[...data], data instanceof Vector], [[7, 8], into instanceof Vector]);
    }
  });
});

test.serial('a sendReceive whose receive fails has finished with its data', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const data = new Int32Array(10_000).fill(1);
  const failure = failureOf(a.sendReceive(data, { to: 1, from: 1, into: new Int32Array(1) }));
  await b.send(new Int32Array(2), { to: 0 });
  t.is((await failure).code, 'DAT_LENGTH_ERROR');
  data.fill(666);
  const [message] = await Promise.all([b.receive(), a.receive()]);
  t.deepEqual(message.data, new Int32Array(10_000).fill(1));
});

test.serial('a send that has failed stays failed when its buffer grows again', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const buffer = new ArrayBuffer(1000, { maxByteLength: 1000 });
  const failure = failureOf(a.send(new Uint8Array(buffer), { to: 1 }));
  buffer.resize(0);
  t.is((await failure).code, 'DAT_INVALID_PARAMETER');
  buffer.resize(1000);
  await t.throwsAsync(b.receive(), { code: 'DAT_DTO_ERR_REMOTE_RESPONDER' });
});

test.serial('lengths that choose different algorithms fail every rank', async (t) => {
  const worlds = await jobFor(t, 2);
  const reduce = (world) => failureOf(world.allReduce(new Float64Array(2048 >> world.rank), 'sum'));
  for (const { message } of await onEach(worlds, reduce)) t.regex(message, /of a long array/);
});

for (const name of ['reduce', 'allReduce']) {
  test.serial(`${name} fails the job whichever ranks have a long array`, async (t) => {
    for (const size of [3, 4]) {
      for (let longRanks = 1; longRanks < 2 ** size - 1; longRanks++) {
        const outcomes = await onEach(await jobFor(t, size), (world) => {
          const data = new Float64Array((longRanks >> world.rank) & 1 ? 4096 : 1);
          return failureOf(world[name](data, 'sum').then(() => world.barrier()));
        });
        for (const { message } of outcomes) t.regex(message, /of a long array/);
      }
    }
  });
}

test.serial('receives can be withdrawn from anywhere in the list', async (t) => {
  const [a, b] = await jobFor(t, 2);
  const controllers = range(6).map(() => new AbortController());
  const outcomes = controllers.map(({ signal }) =>
    b.receive({ signal }).then(
      ({ data }) => data,
      () => '-',
    ),
  );
  for (const index of [5, 2, 0]) controllers[index].abort();
  for (const value of 'abc') await a.send(value, { to: 1 });
  t.is((await Promise.all(outcomes)).join(''), '-a-bc-');
});

test.serial("a lone rank's loop of calls lets the event loop turn", async (t) => {
  const [world] = await jobFor(t, 1);
  t.true(await yieldsToEventLoop(() => world.barrier()));
  t.true(await yieldsToEventLoop(() => world.send(0, { to: null })));
  t.true(await yieldsToEventLoop(() => world.receive({ from: null })));
  t.true(await yieldsToEventLoop(() => world.sendReceive(0, { to: null, from: null })));
  const window = await world.createWindow(Int32Array, 1);
  t.true(await yieldsToEventLoop(() => window.get({ from: 0, length: 0 })));
  t.true(await yieldsToEventLoop(() => window.put(0, { to: null })));
  await window.close();
});

test.serial('--prefix takes a line that comes a byte at a time', async (t) => {
  const stream = prefixLines('[0] ');
  const dot = Buffer.from('.');
  for (let i = 0; i < 200_000; i++) stream.write(dot);
  const output = Buffer.concat(await stream.end('\n').toArray());
  t.is(output.length, 200_005);
});
