/** Each collective against a serial computation, for any number of ranks, type and length. */
import test from 'ava';
import fc from 'fast-check';
import { fuzzSettings } from '../../fuzz-settings.js';
import { range } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';
import { onEach } from './jobs.js';
import { arrayOf, communicatorsUpTo, isBig, isFloat, joined, same, TYPES } from './properties.js';

const MAX_RANKS = quickOrFull(5, 9);
const communicators = communicatorsUpTo(MAX_RANKS);

/** In bytes, around each point at which a collective, or a message, changes its method. */
const byteLength = fc.oneof(
  fc.nat(80),
  fc
    .constantFrom(4096, 16384, 65536, 81920)
    .chain((at) => fc.integer({ min: at - 16, max: at + 16 })),
  { arbitrary: fc.integer({ min: 0, max: 330_000 }), weight: 1 },
);

const setting = fc.record({
  size: fc.integer({ min: 1, max: MAX_RANKS }),
  root: fc.nat(),
  Type: fc.constantFrom(...TYPES),
  bytes: byteLength,
  uneven: fc.array(fc.oneof(fc.nat(40), fc.nat(9000), fc.nat(40_000)), {
    minLength: 11,
    maxLength: 11,
  }),
  operator: fc.constantFrom('sum', 'product', 'min', 'max'),
  place: fc.constantFrom('new', 'into', 'in place'),
  seed: fc.integer(),
});

function property(title, check, runs = 40) {
  test.serial(title, async (t) => {
    const bySize = await communicators();
    const run = async ({ size, root, Type, bytes, uneven, seed, ...rest }) => {
      const count = (length) => Math.floor(length / Type.BYTES_PER_ELEMENT);
      const even = (i) => arrayOf(Type, count(bytes), seed + i);
      const ragged = (i) => arrayOf(Type, count(uneven[i % uneven.length]), seed + i);
      await check(t, { ranks: bySize[size], size, root: root % size, Type, even, ragged, ...rest });
    };
    await fc.assert(
      fc.asyncProperty(setting, run),
      fuzzSettings(quickOrFull(Math.floor(runs / 5), runs)),
    );
  });
}

const OPERATORS = {
  sum: (a, b) => a + b,
  product: (a, b) => a * b,
  min: (a, b) => (a < b ? a : b),
  max: (a, b) => (a > b ? a : b),
};

/** The results of combining the first one, two, three… arrays. */
function prefixes(arrays, operator) {
  const Type = arrays[0].constructor;
  const exact = (a, b) => Number(BigInt.asUintN(32, BigInt(a) * BigInt(b)));
  const combine =
    operator === 'product' && Type.name.includes('t32') && !isFloat(Type)
      ? exact
      : OPERATORS[operator];
  let sum;
  return arrays.map((array) => (sum = sum ? sum.map((a, i) => combine(a, array[i])) : array));
}

function reduction(name, expectedAt) {
  property(`${name} equals the serial result, and leaves its input alone`, async (t, given) => {
    const { ranks, size, root, even, operator, place, Type } = given;
    const serial = prefixes(range(size).map(even), operator);
    await onEach(ranks, async (comm) => {
      const data = even(comm.rank);
      const into = { into: new Type(data.length), 'in place': data }[place];
      const result = await comm[name](data, operator, { into, ...(name === 'reduce' && { root }) });
      const expected = expectedAt(serial, comm.rank, root);
      same(t, result, expected);
      if (expected !== undefined) t.is(result === into, into !== undefined);
      if (expected !== undefined && into !== data) t.not(result, data);
      if (expected === undefined || into !== data) same(t, data, even(comm.rank));
    });
  });
}

reduction('allReduce', (serial) => serial.at(-1));
reduction('reduce', (serial, rank, root) => (rank === root ? serial.at(-1) : undefined));
reduction('scan', (serial, rank) => serial[rank]);

property(
  'a function that does not commute meets the ranks in order',
  async (t, given) => {
    const { ranks, size, root, even, Type } = given;
    const words = range(size).map((rank) => `<${rank}>`);
    const concat = (left, right) => left + right;
    const lastOdd = (left, right) =>
      Number(isBig(Type) ? right % 2n : right % 2) === 0 ? left : right;
    const serial = range(size)
      .map(even)
      .reduce((sum, array) => sum.map((a, i) => lastOdd(a, array[i])));
    await onEach(ranks, async (comm) => {
      const { rank } = comm;
      t.is(await comm.allReduce(words[rank], concat), words.join(''));
      t.is(await comm.scan(words[rank], concat), words.slice(0, rank + 1).join(''));
      t.is(
        await comm.reduce(words[rank], concat, { root }),
        rank === root ? words.join('') : undefined,
      );
      same(t, await comm.allReduce(even(rank), lastOdd), serial);
    });
  },
  20,
);

property('broadcast gives every rank the array of the root', async (t, given) => {
  const { ranks, root, even, place, Type } = given;
  const expected = even(0);
  await onEach(ranks, async (comm) => {
    const data = comm.rank === root ? even(0) : even(1);
    const into = { into: new Type(data.length + 1), 'in place': data }[place];
    same(t, await comm.broadcast(data, { root, into }), expected);
    if (into !== undefined) same(t, into.subarray(0, data.length), expected);
    if (into !== data) same(t, data, comm.rank === root ? expected : even(1));
  });
});

for (const name of ['gather', 'allGather']) {
  property(`${name} collects arrays of any lengths, in order of rank`, async (t, given) => {
    const { ranks, size, root, ragged, place, Type } = given;
    const expected = range(size).map(ragged);
    const whole = joined(Type, expected);
    await onEach(ranks, async (comm) => {
      const into = place === 'new' ? undefined : new Type(whole.length);
      let data = ragged(comm.rank);
      if (place === 'in place') {
        into.set(data);
        data = into.subarray(0, data.length);
      }
      const result = await comm[name](data, { into, ...(name === 'gather' && { root }) });
      const hasResult = name === 'allGather' || comm.rank === root;
      same(t, result, hasResult ? expected : undefined);
      if (hasResult && into !== undefined) same(t, into, whole);
      if (!hasResult || place !== 'in place') same(t, data, expected[comm.rank]);
    });
  });
}

property('scatter deals out a list, or the equal parts of an array', async (t, given) => {
  const { ranks, size, root, ragged, place, Type } = given;
  const list = range(size).map(ragged);
  const parts = range(size).map((rank) => arrayOf(Type, list[0].length, rank));
  await onEach(ranks, async (comm) => {
    const isRoot = comm.rank === root;
    const into = place === 'new' ? undefined : new Type(list[comm.rank].length);
    const own = await comm.scatter(isRoot ? list : undefined, { root, into });
    same(t, own, ragged(comm.rank));
    t.not(own, list[comm.rank]);
    if (into !== undefined) t.is(own, into);
    same(
      t,
      await comm.scatter(isRoot ? joined(Type, parts) : undefined, { root }),
      parts[comm.rank],
    );
  });
  same(t, list, range(size).map(ragged));
});

property(
  'allToAll transposes uneven lists, and equal parts in place',
  async (t, given) => {
    const { ranks, size, ragged, place, Type } = given;
    const piece = (from, to) => ragged(from * size + to);
    const part = (from, to) => arrayOf(Type, ragged(0).length >> 1, from * size + to);
    await onEach(ranks, async (comm) => {
      const row = (make) => range(size).map((to) => make(comm.rank, to));
      const column = (make) => range(size).map((from) => make(from, comm.rank));
      const data = row(piece);
      const whole = joined(Type, column(piece));
      const into = place === 'new' ? undefined : new Type(whole.length);
      same(t, await comm.allToAll(data, { into }), column(piece));
      if (into !== undefined) same(t, into, whole);
      same(t, data, row(piece));
      const array = joined(Type, row(part));
      await comm.allToAll(array, { into: array });
      same(t, array, joined(Type, column(part)));
    });
  },
  25,
);

property(
  'collectives of plain values match in call order when all are in flight',
  async (t, given) => {
    const { ranks, size, root, even } = given;
    const valueOf = (rank) =>
      [rank + 0.5, `rank ${rank}`, { map: new Map([[rank, 1n]]) }, null][rank % 4];
    const values = range(size).map(valueOf);
    await onEach(ranks, async (comm) => {
      const { rank } = comm;
      const results = await Promise.all([
        comm.broadcast(even(rank), { root }),
        comm.allReduce(rank + 1, 'sum'),
        comm.allReduce(BigInt(rank + 2) ** 30n, 'max'),
        comm.barrier(),
        comm.scan(rank + 1, 'sum'),
        comm.broadcast(valueOf(rank), { root }),
        comm.gather(valueOf(rank), { root }),
        comm.scatter(values, { root }),
        comm.allGather(valueOf(rank)),
        comm.allToAll(values),
      ]);
      const triangle = (n) => (n * (n + 1)) / 2;
      same(t, results, [
        even(root),
        triangle(size),
        BigInt(size + 1) ** 30n,
        undefined,
        triangle(rank + 1),
        values[root],
        rank === root ? values : undefined,
        values[rank],
        values,
        values.map(() => values[rank]),
      ]);
    });
  },
  20,
);

test.serial('split groups ranks by colour and orders them by key', async (t) => {
  const [worlds] = await communicators();
  const wish = fc.record({ color: fc.option(fc.integer({ min: -1, max: 1 })), key: fc.nat(3) });
  const wishes = fc.array(wish, { minLength: MAX_RANKS, maxLength: MAX_RANKS });
  const check = async (all) => {
    await onEach(worlds, async (world) => {
      const { color, key } = all[world.rank];
      const comm = await world.split(color, { key });
      if (color === null) return t.is(comm, null);
      const members = range(MAX_RANKS)
        .filter((rank) => all[rank].color === color)
        .sort((a, b) => all[a].key - all[b].key);
      t.deepEqual([comm.rank, comm.size], [members.indexOf(world.rank), members.length]);
      t.deepEqual(await comm.allGather(world.rank), members);
      await comm.close();
    });
  };
  await fc.assert(fc.asyncProperty(wishes, check), fuzzSettings(quickOrFull(3, 20)));
});
